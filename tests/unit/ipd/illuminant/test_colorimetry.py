"""The stored spectra and the colour conversions, compared with colour-science and CIE values."""

import colour
import numpy as np
import pytest

from ipd.illuminant.colorimetry import (
    D65_UV,
    WAVELENGTHS_NM,
    XYZ_TO_LMS,
    compute_colour_temperature,
    compute_feasible_polygon,
    compute_light_spectrum,
    load_cone_sensitivities,
    load_daylight_basis,
)

ILLUMINANT_A_UV = (0.25597, 0.52429)


def test_stored_spectra_match_colour_science():
    observer = colour.MSDS_CMFS["CIE 1931 2 Degree Standard Observer"][WAVELENGTHS_NM].T
    components = colour.colorimetry.SDS_BASIS_FUNCTIONS_CIE_ILLUMINANT_D_SERIES
    basis = np.stack([components[name][WAVELENGTHS_NM] for name in ("S0", "S1", "S2")], axis=1)
    assert load_cone_sensitivities() == pytest.approx(XYZ_TO_LMS @ observer, abs=1e-12)
    assert load_daylight_basis() == pytest.approx(
        basis @ np.linalg.inv(observer @ basis), abs=1e-12
    )


def test_daylight_basis_reproduces_d65():
    spectrum = compute_light_spectrum(np.array(D65_UV))
    expected = colour.SDS_ILLUMINANTS["D65"][WAVELENGTHS_NM]
    assert spectrum / spectrum.mean() == pytest.approx(expected / expected.mean(), abs=0.02)


def test_feasible_region_ends_close_to_d65():
    vertices = compute_feasible_polygon()
    boundary = np.linspace(vertices, np.roll(vertices, -1, axis=0), 500)
    assert np.linalg.norm(boundary - D65_UV, axis=-1).min() == pytest.approx(0.027, abs=0.002)


def test_colour_temperatures_match_the_standard_illuminants():
    temperatures_k, _ = compute_colour_temperature(np.array([D65_UV, ILLUMINANT_A_UV]))
    assert temperatures_k == pytest.approx([6504, 2856], abs=5)
