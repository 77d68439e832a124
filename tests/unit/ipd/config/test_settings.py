import pickle

import pytest

from ipd.errors import InputError, UnknownSettingError
from ipd.training.settings import Recipe


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"batch": True}, "batch: expected an integer, got true"),
        ({"batch": 1}, "batch: expected a value from 2 to 4096, got 1"),
        ({"optimiser": {"kind": "sgd"}}, "optimiser.kind: expected one of adam, muon, got 'sgd'"),
        ({"averaging": {"ema": 0.5}}, "averaging.ema: expected a list, got 0.5"),
        ({"loss": None}, "loss: expected a mapping, got null"),
    ],
)
def test_invalid_value_is_reported_with_its_path(values, message):
    with pytest.raises(InputError) as error_info:
        Recipe.from_dict(values)
    assert str(error_info.value) == message


def test_unknown_setting_error_has_the_path_and_a_suggestion_after_pickling():
    with pytest.raises(UnknownSettingError) as error_info:
        Recipe.from_dict({"discriminator": {"patch_pixels": 3}})
    error = pickle.loads(pickle.dumps(error_info.value))
    assert (error.key, error.suggestion) == ("discriminator.patch_pixels", "patch_px")
    assert str(error) == "discriminator.patch_pixels: unknown setting. Did you mean patch_px?"
