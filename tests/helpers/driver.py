"""An in-process driver for the trial runner, with a real study, store and MLflow but no Ray."""

import contextlib
import math
import os
import time
import uuid
from dataclasses import replace
from unittest import mock

from optuna.trial import TrialState

from sweep import environment
from sweep.execution.messages import ShardResult
from sweep.execution.runner import TrialRunner
from sweep.execution.worker import WorkerContext, run_attempt
from sweep.naming import to_safe_name
from sweep.spec.identity import SweepIdentity
from sweep.spec.stage_config import StageConfig
from sweep.storage.backends import open_store
from sweep.study.header import SweepHeader
from sweep.study.storage import StudyStorage
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.mirror import MlflowMirror
from sweep.tuning.search_definition import SearchDefinition
from tests.helpers.harness import create_isolated_env

OPTUNA_STATES = {
    "paused": TrialState.WAITING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


@contextlib.contextmanager
def use_sweep_home(directory):
    env = create_isolated_env({"SWEEP_HOME": str(directory)})
    with mock.patch.dict(os.environ, env, clear=True):
        yield


def create_search(objective, **options):
    """Return the search `f`, which minimises `loss`. `options` are the keys of its stage."""
    config = StageConfig(**{"minimize": "loss", **options})
    return SearchDefinition("f", "f", config, config.create_objective_spec(), objective)


class Driver:
    """Runs one sweep. Each `start` simulates a new process, which has only the stored state."""

    def __init__(self, *, mirrored=False, seed=0):
        """If `mirrored` is True, the trials are also written to MLflow."""
        self.name, self.seed = f"s{uuid.uuid4().hex[:8]}", seed
        self.storage, self.store = StudyStorage(), open_store(environment.resolve_store_url())
        self.client = connect_to_mlflow() if mirrored else None
        self.mirror = None
        self.header = SweepHeader(
            identity=SweepIdentity(settings={}, data={}, code={}),
            store=self.store.url,
            prefix=f"sweeps/{self.name}-0",
            spec={},
            release="test",
            start_time=time.time(),
        )
        self.messages = []
        self.attempts = {}
        """The message generator of each active trial, by trial number."""

    def log(self, line):
        self.messages.append(line)

    def on_change(self, result, record):
        if self.mirror:
            self.mirror.on_change(result, record)

    def start(self, search, **runner_options):
        prefix = f"{self.header.prefix}/f"
        self.attempts = {}
        self.study = self.storage.open_study(self.name, "f", search.objective_spec)
        self.runner = TrialRunner(
            search, self.study, self.store, prefix, self, seed=self.seed, **runner_options
        )
        self.result = self.runner.result
        self.worker_context = WorkerContext(
            search.objective,
            search.objective_spec.primary_metric,
            self.store,
            prefix,
            cpus=1,
            saves_final_checkpoint=search.final_checkpoint_count > 0,
            best_by=search.best_step_objectives,
        )
        if self.client:
            if self.mirror:
                self.mirror.stop()
            self.mirror = MlflowMirror(self.client, self.name, self.header, self.store, self.log)
            self.header.searches["f"] = None
            self.mirror.sync_search(self.result)
        self.runner.recover_running_trials()

    def set_objective(self, objective):
        self.worker_context = replace(self.worker_context, objective=objective)

    def generate_shards(self):
        for request in self.runner.shard_tracker.pop_requests():
            request.load(self.store)
            self.runner.shard_tracker.set_result(ShardResult(request.key))

    def begin_trial(self, slots=1):
        """Start an attempt at the next trial, if fewer than `slots` are active."""
        self.runner.enqueue_trials(slots)
        if assignment := self.runner.assign_next_trial(slots):
            self.attempts[assignment.number] = run_attempt(self.worker_context, assignment)
            self.runner.on_start(assignment.number)

    def step(self, number):
        """Deliver the next message of trial `number` to the runner."""
        if not self.runner.on_message(number, next(self.attempts[number])):
            self.attempts.pop(number).close()

    def lose_worker(self, number):
        self.attempts.pop(number)
        self.runner.on_worker_lost(number, "it was killed")

    def finish(self, slots=1):
        """Run the search to its end, and return its result."""
        while self.runner.has_work:
            self.begin_trial(slots)
            self.generate_shards()
            for number in list(self.attempts):
                self.step(number)
        self.runner.close()
        if self.mirror:
            self.mirror.flush()
        return self.result

    def run(self, objective, **options):
        self.start(create_search(objective, **options))
        return self.finish()

    def get_runs(self):
        """Return the active MLflow run of each trial, by trial number."""
        runs = self.client.search_runs([self.mirror.experiment.id], "tags.stage = 'f'")
        numbers = [int(run.data.tags["sweep.key"].rpartition("/")[2]) for run in runs]
        assert len(set(numbers)) == len(numbers), "a trial has two runs"
        return dict(zip(numbers, runs, strict=True))

    def get_run_curve(self, run, metric="loss"):
        history = self.client.get_metric_history(run.info.run_id, to_safe_name(metric))
        points = sorted(history, key=lambda point: point.step)
        return [normalize_nan(point.value) for point in points]


def normalize_nan(value):
    """Replace NaN with a string, so that it compares equal to itself."""
    return "NaN" if math.isnan(value) else value


def get_curve(record, metric="loss"):
    return [normalize_nan(report.metrics[metric]) for report in record.reports]
