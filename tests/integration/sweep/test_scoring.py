"""`aggregate`, `repeat`, `target` and `plateau`, on the real trial runner and study."""

import math
import random
import statistics
from dataclasses import replace

import pytest

from ipd.errors import InputError
from sweep import Report
from sweep.objectives.repetition import apply_repeat
from sweep.spec.custom_config import CustomStageConfig
from sweep.tuning.search_definition import SearchDefinition

UNIT_RANGE = {"uniform": [0, 1]}
OVERFITTING_CURVE = [5, 3, 1, 2, 4, 6, 7]


def create_custom_search(objective, **options):
    config = CustomStageConfig(**{"function": "f", "minimize": "loss", **options})
    config.check("f")
    spec = config.create_objective_spec()
    search = SearchDefinition("f", "f", config, spec, objective, final_checkpoint_count=2)
    return apply_repeat(search, config)


def run_search(driver, objective, slots=1, **options):
    driver.start(create_custom_search(objective, **options))
    return driver.finish(slots)


def read_final_checkpoint(driver, record, directory):
    path = directory / f"checkpoint-{record.number}"
    return path.read_text() if driver.runner.get_checkpoint_store(record).download(path) else None


def create_overfitting_objective(*, uses_files=False, checkpoint_interval=1):
    def objective(trial):
        for epoch in range(trial.reports, len(OVERFITTING_CURVE)):
            checkpoint = f"epoch {epoch}".encode()
            if uses_files:
                (trial.directory / "model").write_bytes(checkpoint)
                checkpoint = trial.directory / "model"
            metrics = {"loss": OVERFITTING_CURVE[epoch] + trial.settings.get("fold", 0)}
            has_checkpoint = (epoch + 1) % checkpoint_interval == 0
            yield Report(
                metrics | {"epoch": epoch}, checkpoint=checkpoint if has_checkpoint else None
            )

    return objective


@pytest.mark.parametrize("uses_files", [False, True])
@pytest.mark.parametrize("is_resumable", [False, True])
@pytest.mark.parametrize(("options", "epoch"), [({}, 6), ({"aggregate": "best"}, 2)], ids=str)
def test_the_scored_step_and_its_checkpoint_survive_a_driver_crash(
    driver, tmp_path, options, epoch, is_resumable, uses_files
):
    objective = create_overfitting_objective(uses_files=uses_files)
    search = replace(create_custom_search(objective, **options), is_resumable=is_resumable)
    driver.start(search)
    driver.begin_trial()
    for _ in range(6):
        driver.step(0)
    driver.start(search)
    (record,) = driver.finish().records
    expected_metrics = {"loss": OVERFITTING_CURVE[epoch], "epoch": epoch}
    assert record.metrics == driver.study.load_trial(0).record.metrics == expected_metrics
    assert driver.storage.optuna.get_best_trial(driver.study.id).value == expected_metrics["loss"]
    assert read_final_checkpoint(driver, record, tmp_path) == f"epoch {epoch}"
    chunks = driver.store.list_sizes(f"{driver.result.get_trial_prefix(record)}")
    assert len(chunks) == 1 + uses_files


def test_a_checkpoint_of_another_step_is_not_kept_as_the_best(driver, tmp_path):
    objective = create_overfitting_objective(checkpoint_interval=2)
    (record,) = run_search(driver, objective, aggregate="best").records
    assert read_final_checkpoint(driver, record, tmp_path) is None
    assert "has no checkpoint of its best step (3)" in driver.messages[-1]


def test_aggregate_changes_the_winner(driver):
    curves = {"steady": [3, 2, 2], "overfits": [3, 1, 5]}

    def objective(trial):
        yield from curves[trial.settings["curve"]]

    options = {"curve": {"choice": list(curves)}, "pruner": "none", "aggregate": "best"}
    assert run_search(driver, objective, **options).get_best_trial().params == {"curve": "overfits"}


def test_every_trial_on_the_pareto_front_keeps_its_checkpoint(driver):
    def objective(trial):
        x, penalty = trial.settings["x"], trial.settings["penalty"]
        return Report({"loss": x + penalty, "size": penalty - x}, checkpoint=b"model")

    space = {"x": {"int": [1, 4]}, "penalty": {"choice": [0, 9]}}
    result = run_search(driver, objective, **space, minimize=["loss", "size"], trials=8)
    for record in result.records:
        has_checkpoint = driver.runner.get_checkpoint_store(record).has_final()
        assert has_checkpoint == (record.settings["penalty"] == 0)


def compute_fold_loss(x, fold):
    return (x - 0.3) ** 2 + 0.1 * fold + random.Random(f"{x} {fold}").gauss(0, 0.002)


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random"])
def test_a_poor_trial_is_not_given_every_fold_and_no_fold_runs_twice(driver, sampler):
    calls = []

    def objective(trial):
        calls.append((trial.settings["x"], trial.settings["fold"]))
        yield 99
        return compute_fold_loss(*calls[-1])

    options = {"x": UNIT_RANGE, "repeat": {"fold": 5}, "sampler": sampler}
    run_search(driver, objective, **options, trials=8)
    result = run_search(driver, objective, **options, trials=16)
    assert len(set(calls)) == len(calls) < 0.85 * 5 * 16
    best = result.get_best_trial()
    losses = [compute_fold_loss(best.settings["x"], fold) for fold in range(5)]
    assert best.metrics["loss"] == pytest.approx(statistics.mean(losses))
    assert [best.metrics[f"loss/{label}"] for label in result.run_labels] == losses
    assert abs(best.settings["x"] - 0.3) < 0.1


@pytest.mark.parametrize(("aggregate", "epoch"), [("last", 6), ("best", 2)])
def test_aggregate_scores_each_run_and_selects_the_last_runs_checkpoint(
    driver, tmp_path, aggregate, epoch
):
    objective = create_overfitting_objective(uses_files=True)
    (record,) = run_search(driver, objective, repeat={"fold": 3}, aggregate=aggregate).records
    assert record.metrics["loss"] == OVERFITTING_CURVE[epoch] + 1
    assert read_final_checkpoint(driver, record, tmp_path) == f"epoch {epoch}"


def test_repeat_combines_its_settings_and_resumes_after_the_finished_runs(driver, tmp_path):
    calls = []

    def objective(trial):
        calls.append((trial.settings["data"]["site"], trial.settings["seed"]))
        yield Report({"loss": len(calls)}, artifacts={"notes.txt": b"text"})

    search = create_custom_search(objective, repeat={"data": {"site": ["a", "b"]}, "seed": 2})
    driver.start(search)
    driver.begin_trial()
    driver.step(0)
    driver.step(0)
    driver.lose_worker(0)
    (record,) = driver.finish().records
    assert calls == [("a", 0), ("a", 1), ("b", 0), ("b", 1)] and record.metrics["loss"] == 2.5
    assert record.reports[1].files == ("artifacts/data.site_a_seed_1/notes.txt",)
    assert read_final_checkpoint(driver, record, tmp_path) is None


@pytest.mark.parametrize(
    ("metrics", "expected_error"),
    [({"loss": math.nan}, "NaN or infinite at step 1 of fold_1"), ({}, "is missing in fold_1")],
)
def test_a_trial_fails_if_one_run_has_no_score(driver, metrics, expected_error):
    def objective(trial):
        yield metrics if trial.settings["fold"] == 1 else {"loss": 1}

    (record,) = run_search(driver, objective, repeat={"fold": 3}).records
    assert record.state == "failed" and expected_error in record.error


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"repeat": {"fold": 3}, "fold": 0}, "also a setting"),
        ({"repeat": {"fold": [1, 1]}}, "duplicate"),
        ({"repeat": {"fold": 20, "seed": 20}}, "at most 100 runs"),
        ({"repeat": {"seed": 2}, "seeds": 2}, "already runs"),
        ({"repeat": {"fold": 5}, "total_reports": 4}, "at least 5"),
    ],
)
def test_an_invalid_repeat_is_rejected(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_custom_search(None, **options)


@pytest.mark.parametrize("sampler", ["auto", "tpe", "grid"])
def test_a_search_ends_at_its_target_and_continues_when_it_is_raised(driver, sampler):
    def objective(trial):
        return {"gain": trial.settings["x"], "parity": trial.settings["x"] % 2}

    options = {"x": {"int": [0, 40]}, "sampler": sampler, "trials": 41, "minimize": []}
    options |= {"maximize": "gain", "constraints": {"parity": {"max": 0}}}
    for target in (29, 29, 40):
        result = run_search(driver, objective, **options, target=target)
        values = [record.settings["x"] for record in result.records]
        reaching = [value for value in values if value >= target and value % 2 == 0]
        assert reaching == values[-1:]
        assert driver.study.load_stop_reason() == f"gain reached the target {target}"
    assert len(run_search(driver, objective, **options).records) == 41
    assert driver.study.load_stop_reason() == ""


def test_reaching_the_target_prunes_the_running_trials_but_not_a_baseline(driver):
    def objective(trial):
        yield from [trial.settings["x"]] * (3 if trial.settings["x"] == 0 else 30)

    options = {"x": {"int": [0, 9]}, "sampler": "grid", "pruner": "none", "target": 0}
    result = run_search(driver, objective, slots=3, **options, baselines={"b": {"x": 20}})
    assert [record.state for record in result.records] == ["complete", "complete", "pruned"]


@pytest.mark.parametrize(
    ("plateau", "expected_count"), [(2, 4), (3, 9), ({"trials": 3, "min_delta": 0.5}, 5)], ids=str
)
def test_a_plateau_ends_the_search_at_the_same_trial_after_a_resume(
    driver, plateau, expected_count
):
    losses = [9, 5, 6, 7, 4.9, 4.8, 8, 8, 4.8, 1]

    def objective(trial):
        return losses[trial.settings["x"]]

    options = {"x": {"int": [0, 9]}, "sampler": "grid", "plateau": plateau}
    for trial_count in (3, 10, 20):
        result = run_search(driver, objective, **options, trials=trial_count)
        assert len(result.records) == min(trial_count, expected_count)
    assert "in a row brought no improvement" in driver.messages[-1]


def test_with_two_objectives_a_plateau_means_that_the_front_has_not_grown(driver):
    points = [(1, 9), (2, 8), (3, 7), (4, 8), (5, 9), (0, 0)]

    def objective(trial):
        return dict(zip(("loss", "size"), points[trial.settings["x"]], strict=True))

    options = {"x": {"int": [0, 5]}, "sampler": "grid", "minimize": ["loss", "size"]}
    assert len(run_search(driver, objective, **options, plateau=2).records) == 5
