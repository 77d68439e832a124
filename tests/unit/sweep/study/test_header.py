import pytest

from ipd.errors import InputError
from sweep.spec.identity import SweepIdentity
from sweep.study.header import SearchHeader, SweepHeader


def create_identity(settings):
    return SweepIdentity(settings={"custom": {"f": {"y": 1, **settings}}}, data={}, code={})


def test_renamed_fields_are_stored_under_their_original_keys():
    search = SearchHeader(
        stage="f",
        directions=[("loss", 1)],
        constraints={"cost": {"max": 1}},
        budget=1,
        resources={},
        reports_per_trial=8,
    )
    header = SweepHeader(
        identity=create_identity({}),
        store="s3://bucket",
        prefix="sweeps/a-0",
        spec={},
        release="",
        start_time=5,
        searches={"f": search},
        stage_summary_keys={"f": "key"},
        metadata={"f": {}},
        uses_legacy_defaults=True,
    )
    fields = header.model_dump()
    header_keys = ("folder", "started", "conclusions", "notes", "before_auto")
    assert [fields[key] for key in header_keys] == ["sweeps/a-0", 5, {"f": "key"}, {"f": {}}, True]
    search_values = [fields["searches"]["f"][key] for key in ("signs", "limits", "reports")]
    assert search_values == [[("loss", 1)], {"cost": {"max": 1}}, 8]
    assert SweepHeader.model_validate(fields) == header


def check_can_resume(stored_settings, new_settings):
    stored_identity = create_identity(stored_settings).mask_secrets()
    return create_identity(new_settings).check_can_resume(stored_identity, "a", accept_code=False)


@pytest.mark.parametrize(
    ("stored_settings", "new_settings"),
    [
        ({"x": float("nan"), "y": 1}, {"y": 1, "x": float("nan")}),
        ({"x": "a://me:old@host"}, {"x": "a://me:new@host"}),
    ],
)
def test_named_sweep_resumes_with_equivalent_settings(stored_settings, new_settings):
    assert check_can_resume(stored_settings, new_settings) is None


@pytest.mark.parametrize(
    ("stored_settings", "new_settings"),
    [
        ({"x": 1}, {"x": True}),
        ({"x": None}, {}),
        ({"x": "a://me:old@host"}, {"x": "a://me:old@other"}),
    ],
)
def test_named_sweep_rejects_changed_settings(stored_settings, new_settings):
    with pytest.raises(InputError, match=r"custom\.f\.x"):
        check_can_resume(stored_settings, new_settings)
