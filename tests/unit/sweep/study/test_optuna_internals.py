"""Tests that compare the uses of Optuna's private API with Optuna's public behaviour."""

import optuna
import pytest

from sweep.study import optuna_internals


def report_twice(trial):
    yield 2
    return {"loss": trial.settings["x"], "cost": 3}


def load_optuna_study(driver):
    return optuna.load_study(study_name=f"{driver.name}/f", storage=driver.storage.optuna)


def test_pages_contain_the_trials_that_optuna_reads(driver, monkeypatch):
    monkeypatch.setattr("sweep.study.storage.TRIALS_PER_PAGE", 3)
    driver.run(report_twice, x={"uniform": [0, 1]}, trials=7)
    page = optuna_internals.read_trial_page(driver.storage.optuna, driver.study.id, -1, 99)
    assert list(page.values()) == load_optuna_study(driver).trials
    assert [trial.record for trial in driver.study.iter_trials()] == driver.result.records


def test_optuna_reads_the_stored_metric_names_and_constraints(driver):
    driver.run(report_twice, x=1, constraints={"cost": {"max": 1}})
    study = load_optuna_study(driver)
    assert study.metric_names == ["loss"] and study.trials[0].constraints == {"cost max": 2}


def test_deleted_report_is_removed_from_the_optuna_trial(driver):
    study = optuna.create_study(storage=driver.storage.optuna)
    trial = study.ask()
    trial_id = driver.storage.optuna.get_trial_id_from_study_id_trial_number(
        driver.storage.get_study_id(study.study_name), 0
    )
    for step in (1, 2):
        trial.report(0.5, step)
        driver.storage.optuna.set_trial_system_attr(trial_id, f"key {step}", step)
    optuna_internals.set_report(driver.storage.optuna, trial_id, "key 2", None, 2, None)
    stored_trial = driver.storage.optuna.get_trial(trial_id)
    assert (stored_trial.intermediate_values, stored_trial.system_attrs) == ({1: 0.5}, {"key 1": 1})


@pytest.mark.parametrize("name", ["CmaEsSampler", "NSGAIISampler", "NSGAIIISampler", "QMCSampler"])
def test_sampler_state_is_found_and_is_an_integer(name):
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage, sampler=getattr(optuna.samplers, name)(seed=0))
    study.optimize(
        lambda trial: trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1), 52
    )
    state = optuna_internals.get_generation_attrs(study.trials[-1].system_attrs)
    state |= optuna_internals.get_sequence_attrs(storage.get_study_system_attrs(0))
    (value,) = state.values()
    assert type(value) is int and value > 0
