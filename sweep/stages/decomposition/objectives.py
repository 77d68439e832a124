"""The objective functions of `train` and `refine`, which run on the workers."""

import functools
import itertools
import json
import operator
import time
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import torch

from ipd.devices import set_thread_count
from ipd.evaluation.holdout import record_training
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.paradigms.shards import Shard
from ipd.training.dictionaries import Dictionaries
from ipd.training.settings import Recipe
from ipd.training.trainer import Trainer
from sweep.analysis.importance import subsample_evenly
from sweep.stages.decomposition.datasets import STACK_ERROR, DecomposerData
from sweep.stages.decomposition.scores import (
    MODEL_FILE,
    SampleScores,
    load_stored_model,
)
from sweep.trial import Report, Trial

EXAMPLE_COUNT = 3
"""The maximum number of samples whose layers are logged with each report."""


@functools.lru_cache(maxsize=1)
def _get_cached_dictionaries(
    data: DecomposerData, device: str, cpus: int, gpus: float
) -> Dictionaries:
    """Return this actor's dictionaries, which the next trial reuses if it has the same shards."""
    return Dictionaries([], lambda shard: {}, torch.device(device), cpus, gpus or 1)


def _optimise_model(model: Model, image_count: int, trial: Trial) -> Model:
    """Compile `model` if `image_count` justifies it, outside `seconds` and the scoring time."""
    model = model.optimise_for(image_count)
    if model.compile:
        with trial.timer.measure("compiling"):
            model(np.ones((341, 512, 3), np.float32))
    return model


def _score_select_split(
    model: Model, data: DecomposerData, trial: Trial, metric: str, max_count: int | None
) -> SampleScores:
    """Score at most `max_count` benchmark images, or that many scenes of each group."""
    with trial.timer.measure("scoring"):
        if metric == STACK_ERROR:
            get_group = operator.attrgetter("group")
            all_scenes = sorted(data.list_scenes(trial.store, "select"), key=get_group)
            scenes = [
                scene
                for _, group in itertools.groupby(all_scenes, get_group)
                for scene in subsample_evenly(list(group), max_count)
            ]
            model = _optimise_model(model, sum(len(scene.frames) for scene in scenes), trial)
            example_scenes = subsample_evenly(scenes, EXAMPLE_COUNT)
            return SampleScores.compute_on_stacks(model, scenes, example_scenes)
        items = subsample_evenly(data.list_benchmark_items(trial.store, "select"), max_count)
        model = _optimise_model(model, len(items), trial)
        example_items = subsample_evenly(items, EXAMPLE_COUNT)
        return SampleScores.compute_on_benchmark(model, items, metric, example_items)


def _create_final_report(
    model: Model, dataset_scores: list[SampleScores], metrics: dict[str, float]
) -> Report:
    """Return a trial's last report, with its model file and score distributions.

    `dataset_scores` has the scores on the stacks, if the sweep has any, then on the benchmark.
    """
    benchmark_scores = dataset_scores[-1]
    model = replace(
        model,
        threshold=benchmark_scores.threshold,
        metadata={**model.metadata, "metric": benchmark_scores.metric},
    )
    artifacts = {MODEL_FILE: model.to_bytes()}
    for scores in dataset_scores:
        artifacts |= scores.create_artifacts()
    return Report(
        metrics,
        artifacts=artifacts,
        images=dataset_scores[0].example_images,
        distributions={scores.metric: scores.values.tolist() for scores in dataset_scores},
    )


def _collect_metrics(dataset_scores: list[SampleScores]) -> dict[str, float]:
    """Return the score of each scene group, and the mean of every metric."""
    metrics = {
        f"{scores.metric}/{group}": score
        for scores in dataset_scores
        for group, score in scores.compute_group_scores().items()
    }
    for scores in dataset_scores:
        metrics |= scores.compute_means()
    return metrics


@dataclass(frozen=True)
class Finalist:
    """A `train` trial whose weights `refine` can select."""

    name: str
    trial_prefix: str
    weight_prefixes: tuple[str, ...]
    """The store prefix of the weight averages for each seed, starting with the trial's seed."""
    weight_names: tuple[str, ...]

    def list_model_keys(self, weight_name: str) -> list[str]:
        """Return the store key of each seed's model with the weight average `weight_name`."""
        return [f"{prefix}/{weight_name}" for prefix in self.weight_prefixes]


@dataclass(frozen=True)
class TrainObjective:
    """Trains one recipe, and reports its score on `select` `report_count` times."""

    data: DecomposerData
    scoring: Inference
    report_count: int
    max_scored_images: int

    def _load_dictionaries(self, recipe: Recipe, trial: Trial) -> Dictionaries:
        requests = self.data.create_shard_requests(recipe)

        def load_shard(shard: Shard) -> dict[str, np.ndarray]:
            return safetensors.numpy.load(requests[shard].load(trial.store))

        dictionaries = _get_cached_dictionaries(self.data, trial.device, trial.cpus, trial.gpus)
        dictionaries.load_shards(list(requests), load_shard)
        return dictionaries

    def _create_trainer(self, recipe: Recipe, trial: Trial) -> Trainer:
        """Return a compiled trainer, restored from the trial's checkpoint if there is one."""
        initial_model = self.data.load_initial_model(trial.store)
        recipe = self.data.resolve_colour_prior(trial.store, recipe)
        with trial.timer.measure("shards"):
            dictionaries = self._load_dictionaries(recipe, trial)
        initial_decomposer = initial_model.decomposer if initial_model else None
        trainer = Trainer(recipe, dictionaries, initial_decomposer, plugins=self.data.plugins)
        if isinstance(trial.checkpoint, bytes):
            trainer.restore_checkpoint(trial.checkpoint)
        with trial.timer.measure("compiling"):
            trainer.prepare()
        return trainer

    def _create_models(self, trainer: Trainer, recipe: Recipe, trial: Trial) -> dict[str, Model]:
        """Return a model for each weight average, with its recipe and training fingerprints."""
        metadata = {"metric": self.data.metric, "recipe": recipe.to_dict()}
        fingerprints = self.data.list_training_fingerprints(trial.store)
        models = {}
        for name in recipe.averaging.list_weight_names():
            model = trainer.create_model(
                name, inference=self.scoring, metadata=metadata | {"weights": name}
            )
            models[name] = record_training(model, fingerprints)
        return models

    def __call__(self, trial: Trial) -> Generator[Report, None, Report]:
        start_time, training_seconds = time.perf_counter(), 0.0
        set_thread_count(trial.cpus)
        data, max_count = self.data, self.max_scored_images
        recipe = data.create_recipe(trial.store, trial.settings)
        trainer = self._create_trainer(recipe, trial)
        timing = {"time/start_up_s": time.perf_counter() - start_time}
        for step in trainer.list_report_steps(self.report_count):
            interval_start, image_count = time.perf_counter(), (step - trainer.step) * recipe.batch
            with trial.timer.measure("training"):
                losses = trainer.train_until(step)
            interval_seconds = time.perf_counter() - interval_start
            training_seconds += interval_seconds
            model = trainer.create_model("last", inference=self.scoring)
            dataset_scores = [_score_select_split(model, data, trial, data.objective, max_count)]
            timing["time/images_per_s"] = image_count / interval_seconds
            timing["time/training_share"] = training_seconds / (time.perf_counter() - start_time)
            report = Report(
                losses | _collect_metrics(dataset_scores) | timing,
                step * recipe.batch,
                images=dataset_scores[0].example_images,
            )
            timing = {}
            if step < recipe.step_count:
                yield replace(report, checkpoint=trainer.create_checkpoint())
        if data.stacks:
            dataset_scores.append(_score_select_split(model, data, trial, data.metric, max_count))
        models = self._create_models(trainer, recipe, trial)
        metrics = {**report.metrics, **_collect_metrics(dataset_scores)}
        final_report = _create_final_report(models["last"], dataset_scores, metrics)
        settings_file = json.dumps(recipe.to_dict(), indent=2).encode()
        return replace(
            final_report,
            step=report.step,
            checkpoint=trainer.create_checkpoint(),
            artifacts={**final_report.artifacts, "settings.json": settings_file},
            keep={name: model.to_bytes() for name, model in models.items()},
        )


@dataclass(frozen=True)
class RefineObjective:
    """Scores one finalist with one weight average and one set of inference settings."""

    data: DecomposerData
    finalists: tuple[Finalist, ...]
    max_benchmark_images: int
    """With stacks, the maximum number of images on which `benchmark_margin` is checked."""

    def _score_model(self, model: Model, trial: Trial) -> list[SampleScores]:
        data, max_count = self.data, self.max_benchmark_images
        dataset_scores = [_score_select_split(model, data, trial, data.objective, None)]
        if data.stacks:
            dataset_scores.append(_score_select_split(model, data, trial, data.metric, max_count))
        return dataset_scores

    def __call__(self, trial: Trial) -> Report:
        set_thread_count(trial.cpus)
        refinement = self.data.create_refinement(trial.store, trial.settings)
        inference = refinement.to_inference()
        models = [
            replace(load_stored_model(trial.store, key, trial.device), inference=inference)
            for key in self.finalists[refinement.finalist].list_model_keys(refinement.weights)
        ]
        seed_scores = [self._score_model(model, trial) for model in models]
        seed_metrics = [_collect_metrics(dataset_scores) for dataset_scores in seed_scores]
        means = {
            name: float(np.mean([metrics[name] for metrics in seed_metrics]))
            for name in seed_metrics[0]
        }
        # Returning the best seed's model instead of the first seed's would add selection bias.
        return _create_final_report(models[0], seed_scores[0], means)
