"""Surface models derived from reflectance tables."""

import numpy as np
import pytest

from ipd.errors import InputError
from ipd.illuminant.surfaces import load_nickerson_model, load_surface_model


def test_shipped_model_matches_the_nickerson_data(shared_data):
    expected = load_surface_model(shared_data / "spectra" / "nickerson.csv")
    for name in ("basis", "mean", "covariance"):
        actual = getattr(load_nickerson_model(), name)
        assert actual == pytest.approx(getattr(expected, name), abs=1e-7)


def test_model_is_derived_from_a_third_party_table(shared_data):
    assert load_surface_model(shared_data / "spectra" / "vrhel.csv").basis.shape == (31, 3)


@pytest.mark.parametrize(
    ("max_wavelength_nm", "scale", "message"),
    [(700, 100, "expected -0.1 to 2"), (600, 1, "must cover 400 to 700")],
    ids=["percentages", "narrow wavelength range"],
)
def test_invalid_reflectance_table_is_rejected(tmp_path, max_wavelength_nm, scale, message):
    reflectances = scale * np.random.default_rng(0).random((7, 12))
    rows = np.c_[np.linspace(400, max_wavelength_nm, 7), reflectances]
    header = "Wavelength (nm)," + ",".join(f"s{index}" for index in range(12))
    np.savetxt(tmp_path / "reflectances.csv", rows, delimiter=",", header=header, comments="")
    with pytest.raises(InputError, match=message):
        load_surface_model(tmp_path / "reflectances.csv")
