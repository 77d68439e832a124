"""Validation of the `illuminant` section and its default search space, before any trial runs."""

import pytest

from ipd.errors import InputError
from sweep.pipeline import Pipeline
from sweep.spec.loader import load_spec
from tests.helpers.illuminant_fixtures import write_two_fold_scenes


def load_inputs(*overrides, **options):
    spec = load_spec("illuminant", [f"illuminant.{override}" for override in overrides], **options)
    (stage,) = Pipeline(spec, "illuminant").stages
    stage.load_data(list)
    return stage.inputs


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Return the path of a directory of scenes with measured lights."""
    return str(write_two_fold_scenes(tmp_path_factory.mktemp("scenes")))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"paper", "learned"}),
        (["likelihood=paper"], {"paper"}),
        (["likelihood=learned"], {"learned"}),
    ],
)
def test_measured_lights_use_both_likelihoods_unless_one_is_set(scenes, overrides, expected):
    probes = load_inputs(*overrides, scenes=scenes).search_config.iter_probe_settings()
    assert {settings.get("likelihood", "paper") for settings in probes} == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("start.sd_alng=0.1", "Did you mean sd_along"),
        ("start.sd_along={log: [0.01, 3]}", "sd_along: expected a value from 0.001 to 0.2"),
        ("sampling.sigma_deg={uniform: [1, 8]}", "List the values with `choice`"),
        ("simulation.sd_along={choice: [0.01, 0.02]}", "cannot be searched"),
        ("likelihood=learned", "requires measured lights, not observers"),
        ("kind=rendered", "requires --scenes with measured lights"),
        ("rendering.copies=2", "no effect without"),
        ("folds=1", "folds: expected 0 or at least 2, got 1"),
        ("minimize=whdr", "whdr is not a metric"),
    ],
)
def test_invalid_section_is_rejected_with_the_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_inputs("sampling.draws=3", "resolution.grid_step=0.006", override)


def test_search_space_that_the_scenes_cannot_support_is_rejected(scenes):
    with pytest.raises(InputError, match="field of view"):
        load_inputs("sampling.sigma_deg={choice: [0, 4]}", scenes=scenes)


def test_scenes_without_an_illuminant_section_are_rejected(scenes):
    with pytest.raises(InputError, match="no illuminant section"):
        Pipeline(load_spec("smoke", ["illuminant=null"], scenes=scenes), "smoke")


def test_default_baselines_do_not_override_fixed_settings(scenes):
    inputs = load_inputs("prior.shape=normal", "sampling.emphasis=none", scenes=scenes)
    probes = inputs.search_config.iter_probe_settings()
    values = {(settings["prior"]["shape"], settings["sampling"]["emphasis"]) for settings in probes}
    assert values == {("normal", "none")}


def test_measured_lights_are_cross_validated_even_with_zero_folds(scenes):
    assert list(load_inputs("folds=0", scenes=scenes).splits) == ["a", "b"]
