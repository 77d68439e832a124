import optuna
import pytest
from optuna.trial import TrialState

from ipd.errors import InputError
from sweep.stages.decomposition.datasets import DecomposerData
from sweep.stages.decomposition.stage import DecompositionStage
from sweep.study.header import FORMAT_VERSION
from sweep.study.migrations import migrate_trial, parse_header

FORMAT_1_HEADER = {
    "version": 1,
    "identity": {
        "train": {"start_from": "shipped"},
        "fit": {"function": "f.py:fit", "password": "unmasked"},
        "data": {"benchmark": "b", "extras": "e"},
    },
    "spec": {"train": {"start_from": "shipped"}, "custom": {"fit": {"password": "unmasked"}}},
    "decomposition": {"benchmark": "b", "metric": "whdr_ratio", "notes": []},
    "store": "s3://bucket",
    "folder": "sweeps/a-0",
    "code": "0.1.0",
    "started": 0,
    "state": "finished",
}


def test_format_1_header_keeps_its_initial_model_and_masks_its_secrets():
    header = parse_header(FORMAT_1_HEADER, "a")
    assert DecomposerData.from_header(header).extras.digest == "e"
    assert "unmasked" not in header.model_dump_json()
    assert parse_header(header.model_dump(), "a") == header


def test_newer_format_is_rejected():
    with pytest.raises(InputError, match="needs a later release"):
        parse_header(FORMAT_1_HEADER | {"version": FORMAT_VERSION + 1}, "a")


def test_source_sweeps_are_derived_from_the_spec():
    spec = {"learn_from": "b", "refine": {"finalists_from": "c"}}
    assert parse_header(FORMAT_1_HEADER | {"spec": spec}, "a").source_sweeps == ["b", "c"]
    assert parse_header(FORMAT_1_HEADER, "a").source_sweeps == []


def test_derived_stage_groups_match_the_stage_and_exclude_custom_stages():
    header = parse_header(FORMAT_1_HEADER | {"spec": {"custom": {"refine": {}}}}, "a")
    assert header.stage_groups == DecompositionStage.STAGE_GROUPS
    groups = [header.get_stage_group(stage) for stage in ("train", "seeds", "refine", "illuminant")]
    assert groups == ["the decomposer", None, "refine", "illuminant"]


@pytest.mark.parametrize(
    ("attrs", "has_diverged"),
    [
        ({"error": "FloatingPointError: overflow"}, True),
        ({"error": "loss was NaN or infinite"}, True),
        ({"error": "KeyError: 'x'"}, False),
        ({"error": "FloatingPointError: overflow", "diverged": False}, False),
    ],
)
def test_divergence_is_inferred_from_the_error_only_if_it_is_not_stored(attrs, has_diverged):
    trial = optuna.create_trial(state=TrialState.FAIL, user_attrs=attrs)
    assert migrate_trial(trial).user_attrs["diverged"] is has_diverged
