"""The text of settings' values."""

from sweep.results.formatting import format_param, sort_choices


def test_equal_values_of_different_types_have_different_text():
    values = [1, 1.0, True, "1", "true", None, "null", "", "adam", 0.123456]
    expected = ["1", "1.0", "true", '"1"', '"true"', "null", '"null"', '""', "adam", "0.1235"]
    assert list(map(format_param, values)) == expected


def test_numeric_choices_precede_the_others_in_increasing_order():
    assert sort_choices([128, "auto", 16, None, 64, 16, 0.5]) == [0.5, 16, 64, 128, "auto", None]
