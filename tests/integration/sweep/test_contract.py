"""A complete trial has the result of an uninterrupted run, even if its code resumes incorrectly."""

import json
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from sweep import Report
from sweep.trial import Trial
from tests.helpers.driver import Driver, create_search, get_curve

FAULTY_RESUME_MODES = ("never_loads", "restarts_epochs", "adds_epochs", "loses_momentum", "raises")
RATE_SPACE = {"rate": {"log": [0.02, 0.3]}}


@dataclass(frozen=True)
class Program:
    """Gradient descent with momentum. `resume_mode` selects how it handles its checkpoint."""

    resume_mode: str = "exact"
    has_steps: bool = True
    returns_result: bool = False
    has_late_constraint: bool = False

    def __call__(self, trial):
        rate, epoch_count = trial.settings["rate"], trial.settings.get("epochs", 8)
        weight, momentum, epoch = 1.0, 0.0, 0
        if trial.checkpoint and self.resume_mode != "never_loads":
            weight, momentum, epoch = json.loads(trial.checkpoint)
            if self.resume_mode == "raises":
                raise KeyError("optimiser")
            momentum *= self.resume_mode != "loses_momentum"
            epoch_count += epoch * (self.resume_mode == "adds_epochs")
            epoch *= self.resume_mode != "restarts_epochs"
        while epoch < epoch_count:
            momentum = 0.3 * momentum + weight
            weight, epoch = weight - rate * momentum, epoch + 1
            state = json.dumps([weight, momentum, epoch]).encode()
            yield Report({"loss": abs(weight)}, 10 * epoch if self.has_steps else None, state)
        if self.has_late_constraint:
            return {"latency": rate}
        return {"loss": abs(weight) / 2} if self.returns_result else None


def run_standalone(program, settings):
    """Return the metrics of each report of `program`, run without a search."""
    reports, metrics = program(Trial(0, settings, None, 0, 1, "cpu", None)), []
    try:
        while True:
            metrics.append(dict(next(reports).metrics))
    except StopIteration as stop:
        return metrics + ([stop.value] if stop.value else [])


def create_verified_search(objective, is_resumable=True, **options):
    search = create_search(objective, **options)
    return replace(search, is_resumable=is_resumable, verifies_resumption=is_resumable)


def run_search(driver, objective, slots=1, **options):
    driver.start(create_verified_search(objective, **options))
    return driver.finish(slots)


def run_with_kills(driver, search, rng, slots):
    """Run `search`, killing the driver at 2% of the steps and the worker at 4%."""
    driver.start(search)
    while driver.runner.has_work:
        driver.begin_trial(slots)
        for number in list(driver.attempts):
            draw = rng.random()
            if draw < 0.02:
                driver.start(search)
                break
            if draw < 0.06:
                driver.lose_worker(number)
            else:
                driver.step(number)
    return driver.result


def assert_matches_standalone(result, program):
    assert result.filter_by_state("complete") and not result.filter_by_state("failed")
    for record in result.filter_by_state("complete"):
        expected = run_standalone(program, record.settings)
        assert [report.metrics for report in record.reports] == expected


@pytest.mark.parametrize("seed", range(36))
def test_generated_programs_match_their_standalone_results_despite_kills(home, seed):
    rng = random.Random(seed)
    resume_mode = ("exact", *FAULTY_RESUME_MODES)[seed % 6]
    program = Program(resume_mode, *(rng.random() < 0.5 for _ in range(3)))
    options = {**RATE_SPACE, "trials": 12, "restarts": 99, "is_resumable": rng.random() < 0.85}
    if has_variable_length := rng.random() < 0.4:
        options["epochs"] = {"choice": [5, 10, 20]}
    if program.has_late_constraint:
        options["constraints"] = {"latency": {"max": 0.1}}
    search = create_verified_search(program, **options)
    result = run_with_kills(Driver(seed=seed), search, rng, slots=rng.choice([1, 3]))

    assert_matches_standalone(result, program)
    if not result.rank_trials():
        assert all(record.settings["rate"] > 0.1 for record in result.records)
    for record in result.filter_by_state("paused") + result.filter_by_state("pruned"):
        if not has_variable_length:
            assert len(record.reports) < 8, "a trial was stopped after its last report"
        if result.rank_trials() and not program.has_late_constraint:
            assert record.metrics["loss"] >= result.rank_trials()[0].metrics["loss"]


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("resume_mode", FAULTY_RESUME_MODES)
def test_faulty_resume_is_logged_once_and_disables_pausing(driver, resume_mode, has_steps):
    program = Program(resume_mode, has_steps)
    result = run_search(driver, program, trials=14, **RATE_SPACE)
    assert_matches_standalone(result, program)
    assert sum("resuming is disabled" in line for line in driver.messages) == 1
    assert not any(record.state == "paused" for record in result.records[-4:])


def test_correct_resumes_repeat_only_the_probe_and_stay_within_the_budget(driver):
    epoch_counts = Counter()

    def objective(trial):
        for report in Program()(trial):
            epoch_counts[trial.number] += 1
            yield report

    result = run_search(driver, objective, total_reports=120, epochs=16, **RATE_SPACE)
    repeat_counts = [epoch_counts[record.number] - len(record.reports) for record in result.records]
    first_rung = 2
    assert sorted(repeat_counts)[-2:] == [0, first_rung + 1] and epoch_counts.total() <= 120
    assert result.filter_by_state("paused") and not driver.messages


def test_trial_longer_than_the_complete_ones_resumes_after_a_crash(driver):
    driver.start(
        create_verified_search(Program(), rate=0.1, epochs={"choice": [5, 20]}, sampler="grid")
    )
    for number, step_count in enumerate((6, 3)):
        driver.begin_trial()
        for _ in range(step_count):
            driver.step(number)
    driver.lose_worker(1)
    result = driver.finish()
    assert len(result.rank_trials()) == 2
    assert not any("disabled" in line for line in driver.messages)
    assert_matches_standalone(result, Program())


def test_non_resumable_objective_is_never_paused_and_receives_no_checkpoint(driver):
    def objective(trial):
        assert trial.checkpoint is None and not trial.reports
        return Program()(trial)

    search = create_verified_search(
        objective, is_resumable=False, trials=12, restarts=99, **RATE_SPACE
    )
    result = run_with_kills(driver, search, random.Random(0), slots=2)
    assert result.count_states().keys() == {"complete", "pruned", "failed"}
    assert result.count_states()["pruned"]
    assert_matches_standalone(result, Program())


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize(
    "options", [{}, {"is_resumable": False}, {"sampler": "grid"}, {"pruner": "median"}], ids=str
)
def test_longest_trial_ranks_first_if_its_final_loss_is_lowest(home, options, slots):
    def objective(trial):
        for epoch in range(trial.reports + 1, trial.settings["epochs"] + 1):
            yield Report({"loss": 1 / epoch + trial.settings["epochs"] / 1e4}, checkpoint=b".")

    for seed in range(3):
        space = {"epochs": {"choice": [5, 10, 20, 40]}}
        result = run_search(Driver(seed=seed), objective, slots, **space, **options)
        assert result.rank_trials()[0].settings == {"epochs": 40}


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("options", [{}, {"sampler": "random"}], ids=str)
def test_only_feasible_trial_ranks_first_despite_the_worst_loss(home, options, is_late, slots):
    def objective(trial):
        width = trial.settings["width"]
        for epoch in range(1, 11):
            yield {"loss": 1 / epoch + 10 / width} | ({} if is_late else {"latency": width})
        return {"latency": width}

    widths = {"choice": [512, 256, 16, 128, 64, 32]}
    options = options | {
        "width": widths,
        "constraints": {"latency": {"max": 20}},
        "is_resumable": False,
    }
    for seed in range(3):
        result = run_search(Driver(seed=seed), objective, slots, **options)
        assert [record.settings["width"] for record in result.rank_trials()] == [16]


@pytest.mark.parametrize("options", [{}, {"is_resumable": False}, {"sampler": "random"}], ids=str)
def test_trial_whose_last_epoch_is_a_rung_completes(driver, options):
    result = run_search(driver, Program(), 3, trials=9, epochs=4, **RATE_SPACE, **options)
    assert {record.state for record in result.records if len(record.reports) == 4} == {"complete"}


def test_trial_is_not_stopped_at_a_draining_report(driver):
    def objective(trial):
        return (replace(report, is_draining=True) for report in Program()(trial))

    assert run_search(driver, objective, trials=8, **RATE_SPACE).count_states()["complete"] == 8


def test_pruning_at_a_draining_report_is_deferred_to_the_next_report(driver):
    def objective(trial):
        for index in range(1, 12):
            yield Report({"loss": trial.number + 1 / index}, is_draining=index % 2 == 0)

    records = run_search(driver, objective, x={"int": [0, 1]}, sampler="grid").records
    assert (records[1].state, len(records[1].reports)) == ("pruned", 3)


@pytest.mark.parametrize("resume_mode", ["exact", "restarts_epochs", "never_loads"])
@pytest.mark.parametrize("epochs", [2, 12])
def test_continuation_has_the_curve_of_its_overridden_settings(driver, resume_mode, epochs):
    search = replace(
        create_verified_search(Program(resume_mode), rate=0.1, epochs=8), final_checkpoint_count=1
    )
    for continuations in ({}, {0: {"epochs": epochs}}):
        driver.start(replace(search, continuations=continuations))
        result = driver.finish()
    assert len(get_curve(result.records[1])) == epochs
    assert_matches_standalone(result, Program())
