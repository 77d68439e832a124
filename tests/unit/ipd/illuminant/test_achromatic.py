"""Inference of the achromatic surface, and the constancy analysis that uses it."""

import numpy as np
import pytest
from scipy.optimize import least_squares

from ipd.illuminant.achromatic import infer_achromatic_surface, predict_achromatic_settings
from ipd.illuminant.colorimetry import (
    D65_UV,
    compute_light_spectrum,
    lms_to_uv,
    load_cone_sensitivities,
)
from ipd.illuminant.constancy import analyse_constancy
from ipd.illuminant.scene_loader import load_scene_directory
from ipd.illuminant.surfaces import load_nickerson_model

SURFACES = load_nickerson_model()


def test_inferred_surface_is_the_least_squares_solution():
    rng = np.random.default_rng(0)
    lights = rng.normal(D65_UV, 0.02, (17, 2))
    settings = predict_achromatic_settings(lights, np.array([1, 0.1, -0.05]), SURFACES)
    settings += rng.normal(0, 0.01, (17, 2))

    def compute_residuals(free_weights):
        spectra = compute_light_spectrum(lights) * (SURFACES.basis @ [1, *free_weights])
        return (lms_to_uv(spectra @ load_cone_sensitivities().T) - settings).ravel()

    expected = [1, *least_squares(compute_residuals, [0, 0], xtol=1e-12).x]
    assert infer_achromatic_surface(lights, settings, SURFACES) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("true_index", [0.0, 0.6, 1.0])
def test_constancy_index_is_recovered_from_settings_without_images(tmp_path, true_index):
    lights = np.array([(0.2, 0.47), (0.23, 0.44), (0.18, 0.43), (0.22, 0.5), (0.18, 0.48)])
    settings = lights[0] + true_index * (lights - lights[0])
    header = "illuminant_u,illuminant_v,setting_u,setting_v"
    rows = [",".join(map(str, row)) for row in np.c_[lights, settings]]
    (tmp_path / "experiment.csv").write_text("\n".join([header, *rows]))
    metrics = analyse_constancy(load_scene_directory(tmp_path, 128), SURFACES).metrics
    assert metrics["constancy_index"] == pytest.approx(true_index, abs=0.02)
    lights_sd_uv = np.sqrt(lights.var(axis=0).sum())
    assert metrics["epsilon_a"] == pytest.approx(
        (1 - true_index) * lights_sd_uv, abs=1e-3, rel=0.06
    )


def test_real_observers_have_partial_constancy(shared_data):
    observations = load_scene_directory(shared_data / "achromatic-vr", 128)
    analysis = analyse_constancy(observations, SURFACES, resample_count=100)
    metrics = analysis.metrics
    assert len(analysis.contexts) == 10
    assert 0.3 < metrics["constancy_index_low"] < metrics["constancy_index_high"] < 0.9
