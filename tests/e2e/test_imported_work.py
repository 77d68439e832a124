"""A W&B sweep file and an Optuna study, used through an installed wheel."""

import json

import optuna
import pytest
import sqlalchemy

from sweep.environment import select_postgresql_driver
from sweep.spec.model import OptunaSource
from sweep.tuning.external_study import ExternalStudy, open_read_only
from tests.helpers.harness import run_stack

WANDB_SWEEP = """
program: train.py
method: bayes
run_cap: 3
project: demo
metric: {name: val/loss, goal: minimize}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - ${args_no_boolean_flags}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-1}
  batch: {distribution: q_log_uniform_values, q: 8, min: 32, max: 256}
  augment: {value: true}
  gpus: {value: 8}
"""
TRAINING_SCRIPT = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--batch", type=int)
parser.add_argument("--gpus", type=int)
parser.add_argument("--augment", action="store_true")
args = parser.parse_args()
assert args.augment and args.gpus == 8 and args.batch % 8 == 0
print(json.dumps({"val/loss": abs(args.lr - 0.0123)}))
"""


def create_optuna_study(storage_url):
    def compute_loss(trial):
        trial.suggest_int("batch", 32, 256, step=8)
        return abs(trial.suggest_float("lr", 1e-4, 1, log=True) - 0.0123)

    study = optuna.create_study(study_name="old", storage=storage_url)
    for lr in (0.001, 0.0123, 0.05, 0.5):
        study.enqueue_trial({"lr": lr, "batch": 64})
    study.optimize(compute_loss, n_trials=4)


@pytest.mark.long
def test_imported_wandb_sweep_runs_and_learns_from_an_optuna_study(users, wheel_env_vars):
    user = users()
    user.env_vars |= wheel_env_vars
    (project := user.directory / "project").mkdir()
    (project / "wandb.yaml").write_text(WANDB_SWEEP)
    (user.directory / "sweep.py").write_text("raise SystemExit('this file must not be imported')")
    (project / "train.py").write_text(TRAINING_SCRIPT)
    create_optuna_study(f"sqlite:///{user.directory}/old.db")
    old_content = (user.directory / "old.db").read_bytes()
    assert "sweep import" in user.start_sweep("run", "project/wandb.yaml").wait_for_exit(2).log
    job = user.start_sweep("import", "project/wandb.yaml", "--out", "spec.yaml").wait_for_exit()
    assert "project has no equivalent" in job.log

    source = {"storage": "sqlite:///old.db", "study": "old"}
    job = user.start_sweep("run", "spec.yaml", "--json", f"--set=learn_from={json.dumps(source)}")
    stage = job.wait_for_exit().json["stages"]["train"]
    assert "warm-starting from 3 compatible trials of the Optuna study old" in job.log
    assert stage["trials"]["complete"] == 3
    assert (stage["best"]["params"]["lr"], stage["best"]["metrics"]["val/loss"]) == (0.0123, 0)
    assert (user.directory / "old.db").read_bytes() == old_content


@pytest.mark.long
def test_postgresql_study_is_read_through_a_connection_that_cannot_write(tmp_path):
    with run_stack(tmp_path, ["postgres"]) as stack:
        url = stack.get_env_vars()["SWEEP_STUDY_DB"]
        create_optuna_study(select_postgresql_driver(url))
        assert len(ExternalStudy.load(OptunaSource(storage=url, study="old")).trials) == 4
        with (
            open_read_only(url).engine.begin() as connection,
            pytest.raises(sqlalchemy.exc.DBAPIError, match="read-only transaction"),
        ):
            connection.execute(sqlalchemy.text("DELETE FROM trial_params"))
