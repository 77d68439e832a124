"""The trial runner's handling of failures, restarts, pruning, shards, timeouts and secrets."""

import math
from dataclasses import replace

import pytest

from sweep import Report
from sweep.errors import SweepFailed
from sweep.execution.messages import ShardResult
from sweep.storage.shards import ShardRequest
from tests.helpers.driver import create_search, get_curve


def get_states(result):
    return [record.state for record in result.records]


def report_constant_loss(trial):
    yield from [trial.settings["x"]] * 3
    return trial.settings["x"]


def test_failure_is_rerun_as_a_linked_trial_and_divergence_is_not(driver, tmp_path):
    def objective(trial):
        x = trial.settings["x"]
        if x == 3:
            return math.nan
        if x == 4:
            raise FloatingPointError("the loss became inf")
        return x + (x < 3 and len((tmp_path / "data").read_bytes()))

    options = {"x": {"int": [1, 5]}, "sampler": "grid", "failures_in_a_row": 9}
    assert driver.run(objective, **options).rank_trials()[0].settings == {"x": 5}
    assert [record.rerun_of for record in driver.run(objective, **options).records[5:]] == [0, 1]
    (tmp_path / "data").touch()
    result = driver.run(objective, **options)
    reruns = [(record.rerun_of, record.state) for record in result.records[7:]]
    assert reruns == [(5, "complete"), (6, "complete")]
    assert result.rank_trials()[0].settings == {"x": 1} and result.budget == 9
    assert len(driver.run(objective, **options).records) == 9


def test_reruns_of_scattered_failures_do_not_stop_a_resumed_search(driver):
    def objective(trial):
        return 1 / (trial.settings["x"] % 2)

    options = {"x": {"int": [1, 12]}, "sampler": "grid"}
    driver.run(objective, **options, trials=10)
    assert driver.run(objective, **options, trials=12).count_states()["complete"] == 6


def test_reports_of_a_crashed_attempt_do_not_affect_pruning(driver):
    curves = iter([[0.5] * 3, [0.01] * 3, [0.9] * 3, [0.4] * 3])

    def objective(trial):
        yield from next(curves)

    driver.start(create_search(objective, x={"int": [0, 2]}, sampler="grid", grace=1))
    for _ in range(4):
        driver.begin_trial()
        driver.step(0)
    driver.begin_trial()
    driver.step(1)
    driver.lose_worker(1)
    result = driver.finish()
    assert get_states(result) == ["complete", "pruned", "complete"]
    assert get_curve(result.records[1]) == [0.9]


def test_shorter_restart_deletes_the_extra_reports_of_the_crashed_attempt(driver):
    curves = iter([[0.8, 0.6, 0.1], [0.8, 0.6]])
    driver.start(create_search(lambda trial: (loss for loss in next(curves))))
    driver.begin_trial()
    for _ in range(3):
        driver.step(0)
    driver.lose_worker(0)
    driver.finish()
    assert [get_curve(trial.record) for trial in driver.study.iter_trials()] == [[0.8, 0.6]]


def test_halving_respects_grace_exempts_baselines_and_restores_its_rungs(driver):
    options = {"x": {"choice": [1, 5, 6]}, "baselines": {"b": {"x": 0}, "c": {"x": 9}}}
    driver.run(report_constant_loss, **options, sampler="grid", trials=3)
    records = driver.run(report_constant_loss, **options, sampler="grid", trials=5).records
    outcomes = [(record.state, len(record.reports)) for record in records]
    assert outcomes == [("complete", 4)] * 2 + [("pruned", 2)] * 3


def test_median_pruner_counts_baselines_outside_the_space(driver):
    options = {"x": {"choice": [5]}, "baselines": {"a": {"x": 0}, "b": {"x": 1}}}
    result = driver.run(report_constant_loss, **options, pruner="median")
    assert get_states(result) == ["complete", "complete", "pruned"]


def test_final_nan_is_stored_and_fails_the_trial_only_in_a_required_metric(driver):
    def objective(trial):
        yield {"loss": 2, "auxiliary": 0.5, "cost": 1}
        return {"loss": 1, trial.settings["infinite_metric"]: math.inf}

    result = driver.run(
        objective,
        infinite_metric={"choice": ["auxiliary", "cost"]},
        sampler="grid",
        constraints={"cost": {"max": 3}},
    )
    complete, failed = (trial.record for trial in driver.study.iter_trials())
    assert get_states(result) == ["complete", "failed"] and failed.diverged
    assert get_curve(complete, "auxiliary") == [0.5, "NaN"]
    assert math.isnan(complete.metrics["auxiliary"])


def test_minutes_accumulate_across_drivers(driver):
    now = 0

    def objective(trial):
        nonlocal now
        now += 25
        return 1

    def get_time():
        return now

    options = {"x": {"uniform": [0, 1]}, "baselines": {"b": {}}}
    for minutes, expected_count in ((1, 3), (1, 3), (2, 5)):
        driver.start(create_search(objective, **options, minutes=minutes), clock=get_time)
        assert len(driver.finish().records) == expected_count
        driver.runner.save_elapsed_seconds()
        now += 1000


def test_timed_out_trial_fails_and_is_rerun_only_with_a_longer_timeout(driver):
    def start_search(trial_minutes):
        search = create_search(lambda trial: 0, trials=1, trial_minutes=trial_minutes)
        driver.start(search, clock=lambda: now)

    now = 0
    start_search(2)
    runner = driver.runner
    driver.begin_trial()
    now = 119
    assert not runner.list_timed_out_trials()
    driver.lose_worker(0)
    now = 500
    driver.begin_trial()
    assert not runner.list_timed_out_trials()
    now = 921
    runner.extend_timeouts(302)
    assert not runner.list_timed_out_trials()
    now = 923
    assert runner.list_timed_out_trials() == [0]
    runner.on_timeout(0)
    assert "trial_minutes (2)" in driver.result.records[0].error
    assert not runner.list_timed_out_trials()
    start_search(2)
    assert not driver.runner.has_work
    start_search(3)
    assert get_states(driver.finish()) == ["failed", "complete"]


def test_trial_waits_for_its_shards_and_fails_if_one_fails(driver):
    def get_shard_requests(settings):
        return [ShardRequest("shards/all", bytes), ShardRequest(f"shards/{settings['x']}", bytes)]

    search = create_search(report_constant_loss, x={"int": [0, 1]}, sampler="grid")
    driver.start(replace(search, get_shard_requests=get_shard_requests))
    runner, tracker = driver.runner, driver.runner.shard_tracker
    runner.enqueue_trials(2)
    keys = [request.key for request in tracker.pop_requests()]
    assert keys == ["shards/all", "shards/0", "shards/1"]
    tracker.set_result(ShardResult("shards/1"))
    assert runner.assign_next_trial(2) is None
    tracker.set_result(ShardResult("shards/0", "no photos"))
    tracker.set_result(ShardResult("shards/all"))
    assert runner.assign_next_trial(2).number == 1
    assert "no photos" in driver.result.records[0].error


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(3),
        OSError(28, "No space left on device"),
        ValueError("\x1b[2J\0 \udc80" + "long " * 9999),
        type("Unprintable", (Exception,), {"__str__": None})(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_error_in_a_trial_does_not_stop_the_search(driver, error):
    def objective(trial):
        if trial.number == 0:
            raise error
        return 1

    first, second = driver.run(objective, x={"int": [0, 1]}).records
    assert first.error.startswith(type(error).__name__) and second.state == "complete"
    assert first.error.isprintable() and len(first.error) < 600


def test_failed_store_write_stops_the_search_without_failing_the_trial(driver):
    driver.store.write(f"{driver.header.prefix}/f/0/artifacts", b"a file, not a directory")
    with pytest.raises(SweepFailed, match="store refused"):
        driver.run(lambda trial: Report({"loss": 1}, artifacts={"a": b""}))
    assert get_states(driver.result) == ["running"]


def test_trial_receives_secrets_after_a_restart_although_they_are_never_stored(driver, home):
    sources = [f"postgresql://me:hunter{number}secret@db/a" for number in (2, 3)]
    baseline_source = "https://host/?api_key=hunter4secret"
    options = {
        "source": {"choice": sources},
        "sampler": "grid",
        "db": {"password": "opensesame"},
        "baselines": {"b": {"source": baseline_source}},
    }
    received_settings = []

    def objective(trial):
        received_settings.append(trial.settings)
        raise ValueError(f"cannot open {trial.settings}, with {trial.settings['db']['password']}")

    driver.start(create_search(objective, **options))
    driver.runner.enqueue_trials(3)
    driver.run(objective, **options)
    assert [settings["source"] for settings in received_settings] == [baseline_source, *sources]
    assert {settings["db"]["password"] for settings in received_settings} == {"opensesame"}
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"hunter" not in stored and b"opensesame" not in stored and b"me:***@db/a (2)" in stored
