"""The illuminant prior's density, samples and fit."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from scipy import stats

from ipd.illuminant.colorimetry import SRGB_TO_XYZ, xyz_to_uv
from ipd.illuminant.light_sampling import sample_linear_rgb
from ipd.illuminant.prior import create_daylight_prior, create_normal_prior, fit_mixture_prior
from tests.helpers.illuminant_fixtures import MINIMAL_PRIOR_DOCUMENT


@given(st.floats(0.01, 0.2), st.floats(0.1, 0.9), st.floats(1, 179))
def test_axes_round_trip_through_the_covariance(sd_major, ratio, angle_deg):
    axes = (sd_major, sd_major * ratio, angle_deg)
    assert create_normal_prior(*axes).axes == pytest.approx(axes)


def test_log_densities_match_scipy_up_to_a_constant():
    prior = create_normal_prior(0.02, 0.01, 30)
    uv = prior.sample(50, np.random.default_rng(0))
    normal = stats.multivariate_normal(prior.mean, prior.covariance)
    assert np.ptp(prior.compute_log_density(uv) - normal.logpdf(uv)) < 1e-9
    student = stats.multivariate_t(prior.mean, prior.covariance * 3 / 5, df=5)
    assert np.ptp(replace(prior, tail_dof=5).compute_log_density(uv) - student.logpdf(uv)) < 1e-9


@pytest.mark.parametrize("tail_dof", [None, 3])
def test_ellipse_encloses_90_percent_of_the_samples(tail_dof):
    prior = replace(create_normal_prior(0.02, 0.01, 30), tail_dof=tail_dof)
    samples = prior.sample(20_000, np.random.default_rng(0))
    is_inside = Polygon(prior.compute_ellipse()).contains_points(samples)
    assert is_inside.mean() == pytest.approx(0.9, abs=0.01)


def test_mixture_recovers_two_clusters_and_preserves_the_moments():
    rng = np.random.default_rng(0)
    lights = np.r_[
        rng.normal((0.2, 0.47), 0.004, (700, 2)), rng.normal((0.26, 0.52), 0.004, (300, 2))
    ]
    prior = fit_mixture_prior(lights, 2)
    assert sorted(prior.mixture.weights) == pytest.approx([0.3, 0.7], abs=0.01)
    at_major, at_midpoint, at_minor = prior.compute_log_density(
        np.array([(0.2, 0.47), (0.23, 0.495), (0.26, 0.52)])
    )
    assert at_major - at_minor == pytest.approx(np.log(7 / 3), abs=0.15)
    assert at_midpoint < at_minor - 10
    samples = prior.sample(50_000, rng)
    assert samples.mean(axis=0) == pytest.approx(lights.mean(axis=0), abs=5e-4)
    assert np.cov(samples.T) == pytest.approx(prior.covariance, rel=0.03)


def test_daylight_prior_matches_the_granada_measurements(shared_data):
    path = shared_data / "spectra" / "granada-daylight-uv.csv"
    daylights_uv = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(1, 2))
    assert create_daylight_prior().covariance == pytest.approx(np.cov(daylights_uv.T), rel=2e-3)


def test_sampled_rgb_lights_have_the_moments_of_the_prior(tmp_path):
    (tmp_path / "prior.json").write_text(json.dumps(MINIMAL_PRIOR_DOCUMENT))
    uv = xyz_to_uv(sample_linear_rgb(tmp_path / "prior.json", 20_000, 0) @ SRGB_TO_XYZ.T)
    assert uv.mean(axis=0) == pytest.approx(MINIMAL_PRIOR_DOCUMENT["mean"], abs=5e-4)
    assert np.cov(uv.T) == pytest.approx(np.array(MINIMAL_PRIOR_DOCUMENT["covariance"]), rel=0.05)


def test_sampled_rgb_lights_of_a_broad_prior_are_positive_and_deterministic(tmp_path):
    document = MINIMAL_PRIOR_DOCUMENT | {"covariance": [[0.04, 0], [0, 0.04]]}
    (tmp_path / "prior.json").write_text(json.dumps(document))
    colours = sample_linear_rgb(tmp_path / "prior.json", 500, 7)
    assert colours.shape == (500, 3) and colours.min() > 0
    assert np.array_equal(colours, sample_linear_rgb(tmp_path / "prior.json", 500, 7))
