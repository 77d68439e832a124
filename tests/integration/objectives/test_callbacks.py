"""The callbacks on the real libraries: a resumed training must equal an uninterrupted one."""

import importlib
import os
import random
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from sweep import Trial, TrialStopped
from sweep import trial as trial_module
from sweep.callbacks.lightning import LightningCallback
from sweep.callbacks.pytorch_lightning import PyTorchLightningCallback
from sweep.callbacks.transformers import TransformersCallback

pytestmark = pytest.mark.filterwarnings("ignore")
LIGHTNING_CALLBACKS = {
    "lightning.pytorch": LightningCallback,
    "pytorch_lightning": PyTorchLightningCallback,
}


class Training(NamedTuple):
    reports: list
    weights: list


@pytest.fixture
def run_training(tmp_path, monkeypatch):
    """Return a function that runs `fit`. With `interrupt`, each odd checkpoint ends an attempt."""
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the libraries set variables

    def run_attempts(fit, *, interrupt):
        reports, checkpoints = [], [None]
        directory = tmp_path / f"interrupt={interrupt}"
        directory.mkdir()

        def handle_report(report):
            reports.append(report)
            checkpoint_count = sum(bool(report.checkpoint) for report in reports)
            if report.checkpoint and interrupt and (checkpoint_count % 2 or report.is_draining):
                copy = shutil.copytree if report.checkpoint.is_dir() else shutil.copy
                checkpoints.append(copy(report.checkpoint, directory / str(len(reports))))
                raise TrialStopped

        monkeypatch.setitem(trial_module._report_handlers, os.getpid(), handle_report)
        while True:
            options = {"attempt_directory": directory / "attempt"}
            trial = Trial(0, {}, checkpoints[-1], len(reports), 1, "cpu", None, **options)
            try:
                model = fit(trial)
                return Training(reports, [weight.tolist() for weight in model.parameters()])
            except TrialStopped:
                shutil.rmtree(trial.attempt_directory)

    return run_attempts


def get_scores(training, metric):
    reports = training.reports
    return [(report.step, report.metrics[metric]) for report in reports if metric in report.metrics]


def fit_lightning(trial, package="lightning.pytorch", *, resumes=True, validates=True, **options):
    library = importlib.import_module(package)

    class Regressor(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))

        def training_step(self, batch):
            noise = 0.1 * (random.random() + np.random.rand())
            loss = (self.network(batch[0]) - 1 + noise).square().mean()
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", (self.network(batch[0]) - 1).square().mean())

        def on_train_epoch_end(self):
            self.log("logged_last", float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            # In `max` mode, a falling loss reduces the learning rate after every epoch.
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.7, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "train_loss"}]

    library.seed_everything(0, verbose=False)
    dataset, model = TensorDataset(torch.randn(16, 3)), Regressor()
    callbacks = [LIGHTNING_CALLBACKS[package](trial)]
    if options.pop("stops_early", False):
        callbacks.append(library.callbacks.EarlyStopping("val_loss", mode="max", patience=2))
    options = {"max_epochs": 4, "enable_checkpointing": False, "logger": False} | options
    trainer = library.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        default_root_dir=trial.directory,
        enable_progress_bar=False,
        **options,
    )
    validation_loader = DataLoader(dataset, 8) if validates else None
    checkpoint = trial.checkpoint if resumes else None
    trainer.fit(model, DataLoader(dataset, 4, True), validation_loader, ckpt_path=checkpoint)
    trainer.validate(model, DataLoader(dataset, 8), verbose=False)
    return model


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({}, [4, 8, 12, 16]),
        ({"package": "pytorch_lightning", "enable_checkpointing": True}, [4, 8, 12, 16]),
        ({"validates": False}, [4, 8, 12, 16]),
        ({"stops_early": True, "max_epochs": 9}, [4, 8, 12]),
        ({"check_val_every_n_epoch": 2}, [8, 16]),
        ({"val_check_interval": 0.5, "max_epochs": 3}, [2, 4, 6, 8, 10, 12]),
        ({"val_check_interval": 3, "max_epochs": 3}, [3, 7, 11]),
        ({"accumulate_grad_batches": 3}, [2, 4, 6, 8]),
        ({"max_epochs": -1, "max_steps": 16}, [4, 8, 12, 16]),
        ({"max_epochs": 4, "max_steps": 99}, [4, 8, 12, 16]),
    ],
    ids=str,
)
def test_resumed_lightning_training_matches_uninterrupted_one(
    run_training, options, expected_steps
):
    expected, actual = (
        run_training(lambda trial: fit_lightning(trial, **options), interrupt=interrupt)
        for interrupt in (False, True)
    )
    metric = "val_loss" if options.get("validates", True) else "train_loss"
    assert [step for step, _ in get_scores(expected, metric)] == expected_steps
    assert get_scores(actual, metric) == get_scores(expected, metric)
    assert actual.weights == expected.weights
    assert [report.is_draining for report in actual.reports[-2:]] == [False, True]
    assert actual.reports[-1].checkpoint


def test_lightning_report_has_what_the_module_logs_at_the_end_of_the_epoch(run_training):
    training = run_training(fit_lightning, interrupt=False)
    assert get_scores(training, "logged_last") == [(4, 0), (8, 1), (12, 2), (16, 3)]


def fit_transformers(trial, *, resumes=True, stops_early=False, **options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    dataset = [{"input_ids": torch.randint(10, [4]), "labels": index % 2} for index in range(16)]
    defaults = {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": 3}
    args = transformers.TrainingArguments(
        trial.directory,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        use_cpu=True,
        disable_tqdm=True,
        **defaults | options,
    )
    callbacks = [TransformersCallback(trial)]
    if stops_early:
        callbacks.append(transformers.EarlyStoppingCallback(2))
    trainer = transformers.Trainer(
        model, args, train_dataset=dataset, eval_dataset=dataset, callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=trial.checkpoint if resumes else None)
    trainer.evaluate()
    return model


# The best model has the highest loss, so that it is not the last one.
LOADS_BEST_MODEL = {
    "load_best_model_at_end": True,
    "greater_is_better": True,
    "save_strategy": "epoch",
    "save_total_limit": 1,
}


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({}, [4, 8, 12]),
        ({"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}, [3, 6, 9, 12]),
        ({"save_strategy": "steps", "save_steps": 1}, [4, 8, 12]),
        (LOADS_BEST_MODEL, [4, 8, 12]),
    ],
    ids=str,
)
def test_resumed_trainer_matches_uninterrupted_one(run_training, options, expected_steps):
    expected, actual = (
        run_training(lambda trial: fit_transformers(trial, **options), interrupt=interrupt)
        for interrupt in (False, True)
    )
    assert [step for step, _ in get_scores(expected, "eval_loss")] == expected_steps
    assert get_scores(actual, "eval_loss") == get_scores(expected, "eval_loss")
    assert actual.weights == expected.weights
    assert [report.is_draining for report in actual.reports[-2:]] == [False, True]


def test_trainer_stops_early_at_the_same_step_and_never_trains_past_it(run_training, tmp_path):
    def fit(trial):
        return fit_transformers(trial, stops_early=True, num_train_epochs=9, **LOADS_BEST_MODEL)

    report_count = len(run_training(fit, interrupt=False).reports)
    with pytest.raises(RuntimeError, match="checkpoint of its last step"):
        run_training(fit, interrupt=True)
    assert max(int(path.name) for path in tmp_path.glob("*=True/[0-9]*")) == report_count < 9


@pytest.mark.parametrize(
    ("fit", "options", "expected_message"),
    [
        (fit_lightning, {"max_steps": 99, "validates": False}, "only after a validation"),
        (fit_lightning, {"resumes": False}, "ckpt_path=trial.checkpoint"),
        (fit_transformers, {"resumes": False}, "resume_from_checkpoint=trial.checkpoint"),
        (fit_transformers, {"eval_strategy": "no"}, "requires eval_strategy"),
        (fit_transformers, {"save_only_model": True}, "whole training state"),
    ],
)
def test_training_that_cannot_resume_is_refused(run_training, fit, options, expected_message):
    with pytest.raises((ValueError, RuntimeError), match=expected_message):
        run_training(lambda trial: fit(trial, **options), interrupt=True)
