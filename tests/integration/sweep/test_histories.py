"""Seeded random fault injection. Afterwards the study, MLflow and the objective must agree."""

import contextlib
import math
import random
import sqlite3
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from sweep import Report
from sweep.storage.shards import ShardRequest
from sweep.study import optuna_internals
from tests.helpers.driver import OPTUNA_STATES, Driver, create_search, get_curve, normalize_nan
from tests.helpers.harness import MLFLOW_STATUSES

OBJECTIVE_KINDS = [
    "checkpointed",
    "noisy",
    "noisy and checkpointed",
    "diverges",
    "needs a file",
    "returns nothing",
]
STUDY_WRITE_FUNCTIONS = {
    name: getattr(optuna_internals, name) for name in ("insert_trial", "set_report", "set_state")
}


class DriverKilled(BaseException):
    pass


@pytest.fixture(scope="module")
def database_locked_error(tmp_path_factory):
    """Return a real "database is locked" error from SQLite."""
    path = tmp_path_factory.mktemp("locked") / "db"
    first, second = sqlite3.connect(path), sqlite3.connect(path, timeout=0)
    with contextlib.closing(first), contextlib.closing(second):
        first.execute("BEGIN EXCLUSIVE")
        with pytest.raises(sqlite3.OperationalError) as error_info:
            second.execute("BEGIN EXCLUSIVE")
    return error_info.value


class Simulation:
    """One search, with random reports, database outages, and killed workers and drivers."""

    def __init__(self, seed, outage_error, monkeypatch):
        self.rng, self.outage_error = random.Random(seed), outage_error
        self.driver = Driver(mirrored=True, seed=seed)
        self.options = {
            "x": {"uniform": [0, 1]},
            "kind": {"choice": OBJECTIVE_KINDS},
            "baselines": {"first": {"x": 0.5, "kind": self.rng.choice(OBJECTIVE_KINDS)}},
            "sampler": self.rng.choice(["tpe", "random", "qmc", "cmaes", "nsga2"]),
            "pruner": self.rng.choice(["halving", "median", "hyperband", "none"]),
            "grace": 1,
            "trials": 6,
            "restarts": 2,
            "failures_in_a_row": 99,
        }
        if seed % 5 < 2:
            self.options |= {"sampler": "auto", "pruner": "auto", "trials": 14}
        self.file_exists, self.injects_faults = False, True
        self.expected_curves = {}
        """The losses of each trial's latest attempt, as recorded by the objective itself."""
        self.finished_outcomes = {}
        self.event_counts = Counter()
        for name, write in STUDY_WRITE_FUNCTIONS.items():
            monkeypatch.setattr(optuna_internals, name, self._add_faults(write))

    def objective(self, trial):
        assert trial.number not in self.finished_outcomes, "a finished trial ran again"
        kind = trial.settings["kind"]
        losses = list(map(float, trial.checkpoint.split())) if trial.checkpoint else []
        self.expected_curves[trial.number] = losses
        is_noisy = "noisy" in kind
        has_random_length = is_noisy or kind == "returns nothing"
        while len(losses) < (self.rng.randint(1, 5) if has_random_length else 4):
            if len(losses) == 1 and kind == "needs a file" and not self.file_exists:
                raise FileNotFoundError("data.csv")
            loss = self.rng.random() if is_noisy else trial.settings["x"] + 1 / (len(losses) + 1)
            losses.append(math.nan if kind == "diverges" and len(losses) == 2 else loss)
            checkpoint = " ".join(map(str, losses)).encode() if "checkpointed" in kind else None
            yield Report({"loss": losses[-1]}, checkpoint=checkpoint)
        if kind == "returns nothing":
            return None
        losses.append(losses[-1] / 2)
        return losses[-1]

    def _add_faults(self, write):
        def maybe_fail():
            draw = self.rng.random() if self.injects_faults else 1
            if draw < 0.008:
                self.event_counts["driver killed in a write"] += 1
                raise DriverKilled
            if draw < 0.04:
                self.event_counts["outage"] += 1
                raise self.outage_error

        def write_with_faults(*arguments):
            maybe_fail()
            result = write(*arguments)
            maybe_fail()  # The write is committed, but its response is lost.
            return result

        return write_with_faults

    def start_driver(self):
        def get_shard_requests(settings):
            key = f"shards/{self.driver.name}/{settings['kind']}"
            return [ShardRequest(key, lambda store: b"")]

        search = create_search(self.objective, **self.options)
        with mock.patch("sweep.tracking.run_writer.RunWriter.interrupt_unfinished"):
            self.driver.start(replace(search, get_shard_requests=get_shard_requests))

    def apply_random_event(self):
        driver, draw = self.driver, self.rng.random()
        number = self.rng.choice(list(driver.attempts)) if driver.attempts else None
        if draw < 0.03:
            self.event_counts["driver killed"] += 1
            raise DriverKilled
        if draw < 0.13:
            driver.mirror.flush()
        elif draw < 0.23:
            driver.generate_shards()
        elif draw < 0.4 or number is None:
            driver.begin_trial(slots=3)
        elif draw < 0.47:
            self.event_counts["worker killed"] += 1
            if draw < 0.44:
                next(driver.attempts[number])  # The checkpoint is saved, but the report is lost.
            driver.lose_worker(number)
        else:
            driver.step(number)

    def run(self):
        needs_start = True
        while needs_start or self.driver.runner.has_work:
            try:
                self.start_driver() if needs_start else self.apply_random_event()
                needs_start = False
            except DriverKilled:
                needs_start = True
            self.assert_finished_trials_unchanged(self.driver.result.records)
            self.event_counts["paused"] += bool(self.driver.result.filter_by_state("paused"))
        self.driver.mirror.flush()

    def assert_finished_trials_unchanged(self, records):
        for record in records:
            if record.has_ended:
                outcome = (record.state, record.settings, get_curve(record))
                assert self.finished_outcomes.setdefault(record.number, outcome) == outcome

    def assert_study_has_each_trial_once(self):
        records = [trial.record for trial in self.driver.study.iter_trials()]
        self.assert_finished_trials_unchanged(records)
        unpaused_numbers = [record.number for record in records if record.state != "paused"]
        assert unpaused_numbers == sorted(self.finished_outcomes)
        settings = [str(record.settings) for record in records if record.rerun_of is None]
        assert len(set(settings)) == len(settings) == self.options["trials"]
        reruns = [record for record in records if record.rerun_of is not None]
        for rerun in reruns:
            failed = records[rerun.rerun_of]
            assert failed.state == "failed" and not failed.diverged
            assert (rerun.settings, rerun.label) == (failed.settings, failed.label)
        assert len({rerun.rerun_of for rerun in reruns}) == len(reruns)

    def assert_outcomes_agree(self):
        """Compare the state and curve of each trial in the runner, Optuna and MLflow."""
        driver, runs = self.driver, self.driver.get_runs()
        optuna_trials = driver.storage.optuna.get_all_trials(driver.study.id)
        assert sorted(runs) == [trial.number for trial in optuna_trials]
        for record, trial in zip(driver.result.records, optuna_trials, strict=True):
            run, curve = runs[record.number], get_curve(record)
            assert trial.state == OPTUNA_STATES[record.state]
            assert run.info.status == MLFLOW_STATUSES[record.state]
            assert run.data.tags["outcome"] == record.state
            assert driver.get_run_curve(run) == curve
            assert all(
                curve[step - 1] == value for step, value in trial.intermediate_values.items()
            )
            if "its process died" not in str(record.error):
                assert curve == list(map(normalize_nan, self.expected_curves[record.number]))
            if record.state == "complete":
                assert trial.value == curve[-1]
            assert record.diverged == ("NaN" in curve)
            assert not (record.label and record.state in ("pruned", "paused"))
            self.event_counts[record.state] += 1
        complete_state = OPTUNA_STATES["complete"]
        scores = [trial.value for trial in optuna_trials if trial.state == complete_state]
        assert [record.metrics["loss"] for record in driver.result.rank_trials()] == sorted(scores)


def run_simulation(seed, outage_error, monkeypatch):
    """Run a search, extend it, and resume it without faults. Return the count of each event."""
    simulation = Simulation(seed, outage_error, monkeypatch)
    for extra_trials in (0, 2):
        simulation.options["trials"] += extra_trials
        simulation.run()
        simulation.assert_study_has_each_trial_once()
        simulation.assert_outcomes_agree()
        simulation.file_exists = True
    simulation.injects_faults = False
    simulation.start_driver()
    result = simulation.driver.finish()
    rerun_numbers = {record.rerun_of for record in result.records}
    for record in result.filter_by_state("failed"):
        assert record.diverged or record.number in rerun_numbers
    simulation.start_driver()
    assert not simulation.driver.runner.has_work
    simulation.driver.mirror.stop()
    return simulation.event_counts


@pytest.mark.parametrize("first_seed", [0, 8])
def test_study_stays_complete_and_consistent_under_random_faults(
    first_seed, home, database_locked_error, monkeypatch
):
    monkeypatch.setattr("sweep.storage.retry.INITIAL_BACKOFF_S", 0)
    monkeypatch.setattr("sweep.tracking.mirror.DEBOUNCE_S", 999)  # Write only on `flush`.
    event_counts = Counter()
    for seed in range(first_seed, first_seed + 8):
        event_counts += run_simulation(seed, database_locked_error, monkeypatch)
    assert len(event_counts) == 8, f"some kinds of event never occurred: {event_counts}"
