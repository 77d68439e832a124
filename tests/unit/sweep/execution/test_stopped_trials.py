"""The trial runner's handling of trials that a user stops."""

import pytest
from optuna.trial import TrialState

from sweep import Report
from tests.helpers.driver import create_search

REASON = "stopped by user a"


def report_losses(trial):
    for step in range(int(trial.checkpoint or 0) + 1, 10):
        yield Report({"loss": trial.settings["x"] + 1 / step}, checkpoint=str(step).encode())


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random"])
@pytest.mark.parametrize("report_count", [0, 1])
def test_stopped_trial_is_neither_rerun_nor_ranked_nor_counted_as_a_failure(
    driver, sampler, report_count
):
    options = {"x": {"uniform": [0, 1]}, "sampler": sampler, "trials": 7, "failures_in_a_row": 2}
    driver.start(create_search(report_losses, **options))
    for number in range(3):
        driver.begin_trial()
        for _ in range(report_count if number == 0 else 0):
            driver.step(number)
        driver.attempts.pop(number, None)
        driver.runner.stop_trial(number, REASON)
    assert not driver.runner.active_trials

    result = driver.run(report_losses, **options)
    stopped = result.filter_by_state("stopped")
    assert [(record.number, record.error) for record in stopped] == [(n, REASON) for n in range(3)]
    assert len(result.records) == 7 and {record.rerun_of for record in result.records} == {None}
    assert min(record.number for record in result.rank_trials()) >= 3
    trial = driver.storage.optuna.get_all_trials(driver.study.id)[0]
    assert (trial.state, trial.user_attrs["outcome"]) == (TrialState.PRUNED, "stopped")


def test_stop_ends_a_paused_trial_and_leaves_a_complete_one_unchanged(driver):
    options = {"x": {"uniform": [0, 1]}, "trials": 12}
    result = driver.run(report_losses, **options)
    best, paused = result.get_best_trial(), result.filter_by_state("paused")[0]
    checkpoint_prefix = f"{result.get_trial_prefix(paused)}/checkpoints"
    assert driver.store.list_sizes(checkpoint_prefix)
    for record in (best, paused):
        driver.runner.stop_trial(record.number, REASON)
    records = driver.run(report_losses, **options | {"trials": 14}).records
    assert (records[best.number].state, records[paused.number].state) == ("complete", "stopped")
    assert not driver.store.list_sizes(checkpoint_prefix)
