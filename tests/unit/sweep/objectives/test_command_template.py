import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.objectives.command.template import CommandTemplate


@given(st.text(), st.text())
def test_any_value_is_passed_as_one_unmodified_argument(first, second):
    arguments = CommandTemplate("run --a {a} '--b={b} {{a}}'").render({"a": first, "b": second}, {})
    assert arguments == ["run", "--a", first, f"--b={second} {{a}}"]


@pytest.mark.parametrize(
    ("command", "settings", "expected"),
    [
        ("t --sizes {n} --on {flag}", {"n": [1, 2], "flag": True}, "t --sizes 1 2 --on true"),
        ("t --momentum {m} --decay={d} -v", {"m": None}, "t -v"),
        (
            "t model.norm={n} {n} --set a={n} b={other}",
            {"n": None},
            "t model.norm=null null --set a=null",
        ),
        ("t {flag}\xa0x", {"flag": []}, "t x"),
        ("t {lr} {settings}", {"lr": 1e-5, "a": {"b": "c"}, "z": None}, "t 1e-05 --a.b=c"),
        ("t {a.b} {gpus} {trial}", {"a": {"b": 0}, "trial": "custom"}, "t 0 2 custom"),
        (["t", '{"x": {x}}'], {"x": 1}, """t '{"x": 1}'"""),
    ],
)
def test_settings_become_arguments(command, settings, expected):
    assert CommandTemplate(command).render(settings, {"gpus": 2, "trial": 7}) == shlex.split(
        expected
    )
