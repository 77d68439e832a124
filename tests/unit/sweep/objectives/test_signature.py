import pytest

import sweep
from sweep.objectives.function.signature import CallSignature

TRIAL = sweep.Trial(7, {"x": 1, "y": 2}, None, 0, 1, "cpu", None)


def get_trial_number(x: sweep.Trial):
    return x.number


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: (x, y), (1, 2)),
        (lambda y, x=9, z=3: (x, y, z), (1, 2, 3)),
        (lambda z=3, *, x, y: (x, y, z), (1, 2, 3)),
        (lambda **settings: settings, {"x": 1, "y": 2}),
        (lambda t: t.number, 7),
        (lambda trial=None: trial.number, 7),
        (lambda t, x=9: (t.number, x), (7, 9)),
        (lambda *arguments, **options: (arguments[0].number, options), (7, {})),
        (lambda trial, y: (trial.number, y), (7, 2)),
        (get_trial_number, 7),
    ],
)
def test_a_function_receives_settings_or_a_trial_according_to_its_signature(function, expected):
    signature = CallSignature.from_function(function, TRIAL.settings)
    signature.check_settings(TRIAL.settings, has_seeds=False)
    assert signature.call_function(function, TRIAL, has_seeds=False) == expected


def test_a_misspelled_setting_does_not_make_an_optional_parameter_receive_the_trial():
    signature = CallSignature.from_function(lambda rate=0.1: rate, ["rat"])
    with pytest.raises(sweep.BadInput, match=r"no parameter rat\. Did you mean rate\?"):
        signature.check_settings(["rat"], has_seeds=False)


def test_annotations_may_name_types_that_are_not_imported():
    def fit(trial: Trial, x: Tensor):  # noqa: F821
        return x

    assert CallSignature.from_function(fit, ["x"]) == CallSignature(True, ("x",), (), False)
