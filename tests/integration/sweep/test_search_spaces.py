"""Stepped and log ranges, typed choices, conditions and failing regions, with every sampler."""

import random
import statistics

import optuna
import pytest

from sweep.results.records import ReportRecord, TrialRecord
from sweep.spec.stage_config import StageConfig
from sweep.tuning.failure_regions import FailureModel
from sweep.tuning.sampler import TrialSampler
from tests.helpers.driver import create_search

SAMPLERS = ["auto", "tpe", "random", "grid", "qmc", "nsga2", "nsga3", "gp", "cmaes"]
UNIT_SQUARE = {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}}


def list_values(result, name):
    return [record.settings[name] for record in result.records]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samplers_respect_steps_and_conditions_across_a_resume(driver, sampler):
    options = {
        "width": {"int": [16, 1024], "log": True},
        "heads": {"int": [3, 12], "step": 3},
        "batch": {"int": [16, 256], "log": True, "step": 16},
        "dropout": {"uniform": [0, 0.3], "step": 0.1},
        "conditions": "width % heads == 0",
        "sampler": sampler,
    }
    for trial_count in (4, 6):
        result = driver.run(lambda trial: trial.settings["width"], **options, trials=trial_count)
    assert result.count_states()["complete"] == 6
    for settings in (record.settings for record in result.records):
        assert settings["width"] % settings["heads"] == 0 and settings["heads"] in (3, 6, 9, 12)
        assert settings["batch"] in range(16, 257, 16) and type(settings["width"]) is int
        assert settings["dropout"] in (0, 0.1, 0.2, 0.3)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_equal_choices_of_different_types_each_run_once(driver, sampler):
    received = []

    def objective(trial):
        received.append(repr(trial.settings["x"]))
        return len(received)

    for items in ([True, "1"], [1, True, "1"], [1, 1.0, True, "1", [1], [1.0]]):
        result = driver.run(objective, x={"choice": items}, sampler=sampler)
    assert sorted(received) == sorted(map(repr, items))
    assert list(map(repr, list_values(result, "x"))) == received
    study = optuna.load_study(study_name=f"{driver.name}/f", storage=driver.storage.optuna)
    assert len({trial.params["x"] for trial in study.trials}) == len(items)


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random", "grid", "qmc"])
def test_a_finite_space_ends_after_the_points_that_satisfy_the_conditions(driver, sampler):
    options = {"a": {"int": [1, 6]}, "b": {"int": [1, 6]}, "conditions": "a * b == 6"}
    result = driver.run(lambda trial: 1, **options, sampler=sampler, trials=30)
    assert sorted(list_values(result, "a")) == [1, 2, 3, 6] and result.budget == 4


def test_a_finer_step_keeps_the_finished_trials(driver):
    for step in (0.5, 0.25):
        result = driver.run(lambda trial: 1, x={"uniform": [0, 1], "step": step}, sampler="tpe")
    assert sorted(list_values(result, "x")) == [0, 0.25, 0.5, 0.75, 1]


def sample_trials(compute_loss, trial_count, seed, **options):
    """Return the records of a search without storage. A loss of None fails the trial."""
    config = StageConfig(minimize="loss", trials=trial_count, **options)
    sampler = TrialSampler(config, config.create_objective_spec(), lambda settings: None, seed)
    records = []
    for number in range(trial_count):
        record = sampler.sample_trial(number).record
        loss = compute_loss(record.settings)
        record.state = "failed" if loss is None else "complete"
        record.reports += [] if loss is None else [ReportRecord(1, 1, 0, 0, {"loss": loss})]
        sampler.finish_trial(record)
        records.append(record)
    return records


def compute_bounded_loss(settings):
    x, y = settings["x"], settings["y"]
    return None if x > 0.8 else (x - 0.6) ** 2 + (y - 0.3) ** 2


@pytest.mark.parametrize("sampler", ["tpe", "cmaes", "nsga2"])
def test_a_sampler_converges_although_most_points_violate_a_condition(sampler):
    def compute_late_loss(name):
        options = {"width": {"int": [16, 1024]}, "heads": {"int": [7, 16]}, "sampler": name}
        records = [
            record
            for seed in range(2)
            for record in sample_trials(
                lambda settings: abs(settings["width"] - 700),
                50,
                seed,
                **options,
                conditions="width % heads == 0",
            )[30:]
        ]
        return statistics.median(record.metrics["loss"] for record in records)

    assert compute_late_loss(sampler) < 0.7 * compute_late_loss("random")


@pytest.mark.parametrize(
    "sampler",
    ["tpe", "random", "qmc", "cmaes", "nsga2", "nsga3", pytest.param("gp", marks=pytest.mark.long)],
)
def test_a_sampler_avoids_the_fifth_of_the_space_that_fails(sampler):
    searches = [
        sample_trials(compute_bounded_loss, 60, seed, **UNIT_SQUARE, sampler=sampler)
        for seed in range(3)
    ]
    counts = [sum(record.state == "failed" for record in records[30:]) for records in searches]
    assert statistics.mean(counts) < 3  # Sampling regardless of the failures gives 6.


@pytest.mark.filterwarnings("ignore:Clip non-finite", "error::RuntimeWarning")
@pytest.mark.parametrize("sampler", ["tpe", "nsga2", "nsga3", "gp"])
def test_failures_combine_with_two_objectives_and_a_constraint(driver, sampler):
    def objective(trial):
        x, y = trial.settings["x"], trial.settings["y"]
        assert trial.number > 2 and trial.number % 3
        return {"loss": x, "gain": x * y, "size": y}

    options = {"maximize": "gain", "constraints": {"size": {"max": 0.7}}, "sampler": sampler}
    trial_count = 9 if sampler == "gp" else 24
    result = driver.run(
        objective, **UNIT_SQUARE, **options, trials=trial_count, failures_in_a_row=9
    )
    assert result.count_states()["complete"] == 2 * (trial_count - 3) // 3


def test_failures_that_are_independent_of_the_settings_rarely_form_a_region():
    space, region_count = StageConfig(**UNIT_SQUARE).space, 0
    for seed in range(40):
        generator, model = random.Random(seed), FailureModel(space)
        for number in range(60):
            record = TrialRecord(number, {}, space.draw_params(generator))
            record.state = "failed" if generator.random() < 0.2 else "complete"
            model.add_trial(record, record.params)
            model.finish_trial(record)
        region_count += bool(model.find_regions())
    assert region_count <= 4


def test_the_failing_remainder_of_a_finite_space_does_not_stop_the_sweep(driver):
    def objective(trial):
        assert trial.settings["x"] < 20
        return trial.settings["x"]

    result = driver.run(objective, x={"int": [0, 29]}, sampler="tpe", trials=30)
    assert result.count_states() == {"complete": 20, "pruned": 0, "failed": 10}


def test_a_region_is_sampled_again_once_its_reruns_succeed(driver):
    def objective(trial):
        assert is_fixed or trial.settings["x"] < 0.7
        return -trial.settings["x"]

    options = {"x": {"uniform": [0, 1]}, "sampler": "tpe", "failures_in_a_row": 30}
    for is_fixed, trial_count in ((False, 20), (True, 30)):  # noqa: B007
        driver.start(create_search(objective, **options, trials=trial_count))
        result = driver.finish()
    assert statistics.median(list_values(result, "x")[-10:]) > 0.7
