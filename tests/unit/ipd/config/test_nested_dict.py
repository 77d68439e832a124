import pytest

from ipd.config.nested_dict import merge_dicts, unflatten_dict
from ipd.config.overrides import parse_overrides
from ipd.errors import InputError


@pytest.mark.parametrize("conflict", [{"a": {"b": 2}}, {"a": 2}, {"a.b.c": 2}])
def test_setting_with_two_conflicting_keys_is_rejected(conflict):
    with pytest.raises(InputError, match="is given twice"):
        unflatten_dict({"a.b": 1, **conflict})


def test_overrides_merge_in_order_without_modifying_the_base():
    base = {"a": {"b": 1, "c": 2}, "d": {"e": 1}}
    overrides = parse_overrides(["a.b=5", "a.b = [1, x]", "d={}", "f.g=a=b"])
    expected = {"a": {"b": [1, "x"], "c": 2}, "d": {}, "f": {"g": "a=b"}}
    assert merge_dicts(base, *overrides) == expected
    assert base == {"a": {"b": 1, "c": 2}, "d": {"e": 1}}
