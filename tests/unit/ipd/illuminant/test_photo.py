"""Illuminant estimation and white balancing of a single photo."""

import numpy as np
import pytest

from ipd.illuminant.colorimetry import uv_to_srgb
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.photo import apply_white_balance, estimate_light
from ipd.illuminant.prior import create_normal_prior
from ipd.illuminant.settings import ResolutionSettings, SamplingSettings
from tests.helpers.illuminant_fixtures import render_surfaces

WARM_UV = np.array([0.24, 0.51])


def test_white_balance_maps_the_illuminant_to_white():
    image = uv_to_srgb(WARM_UV[None, None]).astype(np.float32)
    assert apply_white_balance(image, WARM_UV)[0, 0] == pytest.approx([1, 1, 1], abs=2e-3)


def test_white_balance_keeps_a_clipped_highlight_white():
    highlight, grey = apply_white_balance(np.float32([[[1, 1, 1], [0.3, 0.3, 0.3]]]), WARM_UV)[0]
    assert highlight == pytest.approx([1, 1, 1]) and grey[2] > 2 * grey[0]


def test_credible_radius_covers_lights_sampled_from_the_prior():
    prior = create_normal_prior(0.012, 0.008, 40)
    estimator = Estimator(
        prior, "mean", sampling=SamplingSettings(draws=1), resolution=ResolutionSettings(0.004)
    )
    is_covered = []
    for seed, true_uv in enumerate(prior.sample(100, np.random.default_rng(0))):
        light = estimate_light(render_surfaces(true_uv, seed), estimator)
        is_covered.append(np.linalg.norm(light.uv - true_uv) <= light.radius_90)
    assert 0.8 <= np.mean(is_covered) <= 0.98


@pytest.mark.parametrize("colour", [(0.3, 0.3, 0.3), (0.9, 0.01, 0.01), (0.001, 0.001, 0.9)])
def test_uniform_photo_has_a_finite_estimate(colour):
    light = estimate_light(np.tile(np.float32(colour), (40, 40, 1)), Estimator.load())
    assert np.isfinite([*light.uv, light.radius_90, *np.ravel(light.covariance)]).all()
