import pytest

from sweep.spec.custom_config import CustomStageConfig

UNIT_RANGE = {"uniform": [0, 1]}


@pytest.mark.parametrize("objective", [{"function": "f.py:fit"}, {"command": "sh t.sh"}], ids=str)
def test_seeds_and_settings_are_stage_keys_of_functions_and_commands(objective):
    config = CustomStageConfig(**objective, seeds=3, x=1, settings={"seeds": 5})
    assert (config.seeds, config.finalists) == (3, 2)
    assert config.user_settings == {"x": 1, "seeds": 5}


def test_a_function_keeps_the_order_of_settings_that_are_named_like_command_keys():
    settings = dict.fromkeys(("a", "folder", "b", "settings", "command"), UNIT_RANGE)
    config = CustomStageConfig(function="f.py:fit", **settings)
    masked_config, _ = config.mask_secrets()
    assert not config.is_command
    assert list(config.space.sampled) == list(masked_config.space.sampled) == list(settings)


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (
            {"function": "/a/f.py:fit", "folder": "b", "seeds": 2, "trials": 5},
            {"function": "f.py:fit", "folder": "b"},
        ),
        ({"function": "f:fit", "settings": {"seeds": 3}}, {"function": "f:fit", "seeds": 3}),
        (
            {"function": "f:fit", "grace": 3, "settings": {"grace": 4}},
            {"function": "f:fit", "grace": 3, "settings.grace": 4},
        ),
        (
            {"command": "t", "folder": "b", "resumable": True, "settings": {"grace": 4}},
            {"command": "t", "settings": {"grace": 4}},
        ),
    ],
)
def test_identity_settings_have_the_layout_that_stored_sweeps_are_named_by(section, expected):
    assert CustomStageConfig(**section).get_identity_settings() == expected
