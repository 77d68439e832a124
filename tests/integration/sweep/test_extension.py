"""Extending a sweep with a wider search space."""

import optuna
import pytest

from ipd.errors import InputError
from sweep.spec.identity import SweepIdentity
from tests.helpers.driver import create_search

CASE = {"cases": {"kind": {"a": {"y": 1}}}}


@pytest.mark.parametrize(
    ("old_space", "new_space", "is_wider"),
    [
        ({"x": {"log": [1, 2]}}, {"x": {"log": [0.5, 2]}}, True),
        ({"x": {"int": [1, 2]}}, {"x": {"int": [1, 9]}}, True),
        ({"x": {"choice": ["a", [1]]}}, {"x": {"choice": [[1], "b", "a"]}}, True),
        ({"x": 2}, {"x": {"int": [1, 3]}}, True),
        (CASE, {"cases": {"kind": {"a": {"y": 1}, "b": {"z": {"int": [1, 2]}}, "c": None}}}, True),
        (CASE, {"cases": {"kind": {"a": {"y": 1}, "b": CASE}}}, True),
        ({"cases": {"k": {"0.1": {"y": 1}}}}, {"cases": {"k": {"0.1": {"y": 1}, "0.2": {}}}}, True),
        ({"x": {"log": [1, 2]}}, {"x": {"log": [1.5, 9]}}, False),
        ({"x": {"log": [1, 2]}}, {"x": {"uniform": [0, 9]}}, False),
        ({"x": {"choice": [1, 2]}}, {"x": {"choice": [True, 2, 3]}}, False),
        ({"x": 5}, {"x": {"int": [1, 3]}}, False),
        ({"x": 1}, {"x": 1, "y": {"int": [1, 3]}}, False),
        ({"x": {"int": [1, 2]}, "y": 1}, {"x": {"int": [1, 3]}, "y": 2}, False),
        (CASE, {"cases": {"kind": {"a": {"y": 1, "z": 2}}}}, False),
        (CASE, {"cases": {"kind": {"a": {"y": 1}}, "other": {"b": {"y": 2}}}}, False),
    ],
)
def test_sweep_resumes_only_if_the_new_space_contains_the_old(old_space, new_space, is_wider):
    stored, new = (
        SweepIdentity(settings={"f": space}, data={}, code={}) for space in (old_space, new_space)
    )
    if is_wider:
        new.check_can_resume(stored, "s", accept_code=False)
    else:
        with pytest.raises(InputError, match="a different spec"):
            new.check_can_resume(stored, "s", accept_code=False)
    assert new.is_widening_of(stored) == is_wider and not stored.is_widening_of(new)


@pytest.mark.parametrize("sampler", ["tpe", "qmc", "cmaes", "nsga2"])
def test_widened_search_learns_from_its_stored_trials_and_samples_new_values(driver, sampler):
    def objective(trial):
        return -trial.settings["x"] - trial.settings["n"] - (trial.settings["kind"] == "new")

    narrow = {"x": {"uniform": [0, 1]}, "kind": {"choice": ["a", "b"]}, "n": 1}
    wide = {"x": {"uniform": [0, 9]}, "kind": {"choice": ["new", "b", "a"]}, "n": {"int": [1, 3]}}
    old_records = driver.run(objective, trials=6, sampler=sampler, **narrow).records
    driver.start(create_search(objective, trials=24, sampler=sampler, **wide))
    assert len(driver.runner.trial_queue.sampler.study.get_trials()) == 6
    new_settings = [record.settings for record in driver.finish().records[6:]]
    assert max(settings["x"] for settings in new_settings) > 1
    assert "new" in {settings["kind"] for settings in new_settings}
    study = optuna.load_study(study_name=f"{driver.name}/f", storage=driver.storage.optuna)
    assert [trial.params for trial in study.trials[:6]] == [record.params for record in old_records]
    assert len(study.trials) == 24
