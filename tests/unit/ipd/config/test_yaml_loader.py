import pytest

from ipd.config.yaml_loader import parse_yaml
from ipd.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, text) for text in ("2024-01-31", "2024-13-45", "12:30", "007", "=", "1.2.3")],
        *[("1e-3", 0.001), (".5e3", 500.0), ("1_000", 1000), ("-0x10", -16), ("2.", 2.0)],
        ("{on: yes, 10: ~}", {"on": True, "10": None}),
        ("[&a {x: 1, y: 2}, {<<: *a, y: 3}]", [{"x": 1, "y": 2}, {"x": 1, "y": 3}]),
    ],
)
def test_values_are_parsed_as_json_compatible_types(text, expected):
    actual = parse_yaml(text, "spec")
    assert (actual, type(actual)) == (expected, type(expected))


def create_exponential_aliases(template):
    """Return a document of nine levels, each with nine aliases of the previous one."""
    levels = [f"a{n}: &a{n} {template.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 10)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (create_exponential_aliases("[{}]"), "over the limit"),
        (create_exponential_aliases("{{<<: [{}]}}"), "over the limit"),
        ("a: &a {b: *a}", "alias of itself"),
        ("[" * 50 + "]" * 50, "nest at most"),
        ("[" * 5000 + "]" * 5000, "nest at most"),
        ("a: !!binary aGk=", "unsupported type binary"),
        ("a: !!int x", "cannot parse a value"),
        ('a: "\\ud800"', "not UTF-8"),
        ("{[1]: 2}", "a key must be a string"),
        ("a: 1\na: 2", "line 2: a is given twice"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_document_is_rejected_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text, "spec")
