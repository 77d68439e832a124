"""Stage keys and distributions that a custom stage's own settings could be mistaken for."""

import re

import pytest

from ipd.errors import InputError
from sweep.api.request import create_request
from sweep.spec.identity import SweepIdentity
from tests.helpers.driver import Driver

UNIT_RANGE = {"uniform": [0, 1]}
ADDED_SETTINGS = {
    "aggregate": "best",
    "conditions": "age > 3",
    "plateau": 5,
    "register": "abc",
    "repeat": {"times": 2},
    "target": 0.5,
}


def get_config(pipeline):
    return pipeline.spec.custom["f"]


def store_sweep(driver, stage_settings):
    driver.header.identity = SweepIdentity(
        settings={"custom": {"f": stage_settings}}, data={}, code={}
    )
    driver.storage.save_header(driver.name, driver.header)


@pytest.fixture
def stored_sweep(project):
    driver = Driver()
    yield driver
    driver.storage.delete_sweep(driver.name)


def test_function_parameters_remain_settings_with_the_same_identity(project, caplog):
    source = f"def fit(age, {', '.join(ADDED_SETTINGS)}):\n    return target + repeat['times']\n"
    project.write_files({"f.py": source})
    settings = {"age": {"uniform": [0, 9]}, **ADDED_SETTINGS}
    records = project.run_search(function="f.py:fit", trials=2, **settings)
    assert [record.metrics for record in records] == [{"loss": 2.5}] * 2
    expected_identity = {"function": "f.py:fit", "minimize": ["loss"], **settings}
    assert project.identity.settings["custom"]["f"] == expected_identity
    assert caplog.text.count("is passed to your code") == len(ADDED_SETTINGS)


def test_a_setting_that_a_function_reads_from_its_trial_remains_one(project, caplog):
    project.write_files({"f.py": "def fit(trial):\n    return trial.settings['target']\n"})
    config = get_config(project.create_pipeline(function="f.py:fit", target=0.5, plateau=3, x=1))
    assert (config.user_settings, config.target) == ({"x": 1, "target": 0.5}, None)
    assert config.plateau.trials == 3
    assert "custom.f.plateau configures the search, and is not passed" in caplog.text


def test_a_placeholder_makes_the_key_a_setting_unless_settings_has_it(project):
    config = get_config(project.create_pipeline(command="echo {target}", target=0.5))
    assert (config.user_settings, config.target) == ({"target": 0.5}, None)
    stage = {"command": "echo {target}", "target": 0.5, "settings": {"target": 7}}
    config = get_config(project.create_pipeline(**stage))
    assert (config.user_settings, config.target) == ({"target": 7}, 0.5)


def test_a_stored_sweep_keeps_its_setting_and_a_new_one_is_warned(project, stored_sweep, caplog):
    stage = {"command": "echo {settings}", "x": 1, "aggregate": "best"}
    assert get_config(project.create_pipeline(**stage)).aggregate == "best"
    assert "aggregate configures the search" in caplog.text
    old_identity = stage | {"minimize": ["loss"]}
    assert project.identity.settings["custom"]["f"] != old_identity
    store_sweep(stored_sweep, old_identity)
    assert get_config(project.create_pipeline(**stage)).aggregate == "last"
    assert project.identity.settings["custom"]["f"] == old_identity


@pytest.mark.parametrize(
    ("key", "value"), [("target", "price"), ("aggregate", "mean"), ("conditions", ["rain", "sun"])]
)
def test_an_invalid_value_is_a_setting_if_the_code_accepts_it(project, caplog, key, value):
    config = get_config(project.create_pipeline(command="echo {settings}", **{key: value}))
    assert config.user_settings == {key: value} and f"{key}: expected" in caplog.text
    with pytest.raises(InputError, match=f"custom.f: {key}: expected"):
        project.create_pipeline(command="echo", **{key: value})
    with pytest.raises(InputError, match=f"sweep.search: {key}: expected"):
        create_request(lambda **settings: 0, {"x": 1}, {"minimize": "loss", key: value})


def test_the_space_of_a_search_call_may_use_the_names_of_its_options():
    options = {"minimize": "loss", "target": 0.1}
    config = create_request(lambda target: 0, {"target": 3}, options).spec.custom["lambda"]
    assert (config.target, config.user_settings) == (0.1, {"target": 3})


def test_target_and_plateau_do_not_rename_a_sweep_but_the_other_keys_do(project):
    def get_identity(**keys):
        project.create_pipeline(command="echo {x} {seed}", x=UNIT_RANGE, **keys)
        return project.identity.compute_default_name("spec")

    assert get_identity() == get_identity(target=1, plateau=4, aggregate="last")
    keys = [{}, {"aggregate": "best"}, {"conditions": "x > 0.5"}, {"repeat": {"seed": 2}}]
    assert len({get_identity(**item) for item in keys}) == len(keys)


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ({"loguniform": [1, 2]}, "Did you mean {log: [...]}"),
        ({"rate": {"unifrom": [1, 2]}}, "custom.f.x.rate: a mapping of unifrom is not"),
        ({"itn": [1, 9], "step": 2}, "Did you mean {int: [...]}"),
        ({"min": 1, "max": 2}, "Did you mean {uniform: [...]}"),
        ({"distribution": "uniform", "low": 1, "high": 2}, "Did you mean {uniform: [...]}"),
        ({"values": [1, 2]}, "Did you mean {choice: [...]}"),
        ({"choice": [1, 2], "weights": [1, 3]}, "a mapping of choice and weights"),
        ({"int": [1, 2, 3], "log": True}, "Did you mean {int: [...]}"),
        ({"int": [1, 9], "setp": 2}, "int has no option setp. Did you mean step?"),
        ([{"int": [1, 2]}], "inside a list"),
    ],
)
def test_a_mapping_that_resembles_a_distribution_is_an_error(project, value, expected_message):
    for settings in ({"x": value}, {"settings": {"x": value}}):
        with pytest.raises(InputError, match=re.escape(expected_message)):
            project.create_pipeline(command="echo {settings}", **settings)


@pytest.mark.parametrize(
    "value",
    [
        {"choice": [{"min": 0, "max": 1}]},
        {"log": True, "step": 10},
        {"init": [0, 1]},
        {"path": "a.csv", "options": ["fast"]},
    ],
    ids=str,
)
def test_ordinary_mappings_are_not_mistaken_for_distributions(project, value):
    assert project.create_pipeline(command="echo {settings}", x=value, y=UNIT_RANGE).warnings == []


def test_a_stored_sweep_that_passed_such_a_mapping_still_resumes(project, stored_sweep):
    stage = {"command": "echo {settings}", "clip": {"min": 0, "max": 1}}
    store_sweep(stored_sweep, stage)
    assert get_config(project.create_pipeline(**stage)).space.fixed == {
        "clip.min": 0,
        "clip.max": 1,
    }
