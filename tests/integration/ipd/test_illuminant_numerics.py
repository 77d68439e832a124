"""The likelihood and the grid's point estimates, compared with slow reference calculations."""

import numpy as np
import pytest

from benchmarks.direct_estimator import search_posterior_mode
from ipd.illuminant.colorimetry import (
    compute_feasible_polygon,
    compute_light_spectrum,
    has_no_negative_power,
    load_cone_sensitivities,
)
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.likelihood import Likelihood
from ipd.illuminant.prior import create_daylight_prior, create_normal_prior
from ipd.illuminant.sampling import sample_points
from ipd.illuminant.settings import SamplingSettings
from ipd.illuminant.simulate import simulate_scenes
from ipd.illuminant.surfaces import load_nickerson_model
from tests.helpers.illuminant_fixtures import sample_cone_responses

SURFACES = load_nickerson_model()


def integrate_by_monte_carlo(points, uv, noise, rng, sample_count=200_000, scale_count=48):
    """Compute the log of equation 2 from random surfaces, uniform scales and the noise density."""
    transfer = load_cone_sensitivities() * compute_light_spectrum(np.array(uv)) @ SURFACES.basis
    min_scale = (SURFACES.basis @ np.linalg.solve(transfer, points.T)).max()
    noise_sd = noise * points.mean(axis=0)
    total = 0.0
    for scale in min_scale * (1 + 2 * (np.arange(scale_count) + 0.5) / scale_count):
        weights = rng.multivariate_normal(SURFACES.mean, SURFACES.covariance, sample_count)
        responses = scale * weights @ transfer.T
        densities = [
            np.exp(-0.5 * ((point - responses) ** 2 @ noise_sd**-2)).mean() for point in points
        ]
        total += np.prod(np.array(densities) / np.prod(noise_sd * np.sqrt(2 * np.pi)))
    return np.log(2 * min_scale * total / scale_count)


@pytest.mark.parametrize(("noise", "point_count", "tolerance"), [(0.15, 6, 0.03), (0.04, 3, 0.08)])
def test_likelihood_matches_monte_carlo_integration(noise, point_count, tolerance):
    points = sample_cone_responses((0.21, 0.48), point_count, 3)
    lights = np.array([(0.21, 0.48), (0.19, 0.44), (0.26, 0.5)])
    rng = np.random.default_rng(0)
    expected = [integrate_by_monte_carlo(points, uv, noise, rng) for uv in lights]
    assert np.ptp(expected) > 2 * tolerance
    assert Likelihood(lights, SURFACES, noise)(points) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("prior", [create_daylight_prior(), create_normal_prior(0.02, 0.012, 40)])
def test_grid_modes_match_direct_search(prior):
    views = list(simulate_scenes(SURFACES, 0, 128).views[::3])
    estimator = Estimator(prior)
    modes = [
        [
            search_posterior_mode(points, prior, SURFACES, 0.01, 2e-5)
            for points in sample_points(view, SamplingSettings())
        ]
        for view in views
    ]
    estimates = estimator.estimate_uv(estimator.compute_log_likelihoods(views))
    assert np.linalg.norm(estimates - np.mean(modes, axis=1), axis=1).max() < 0.0005


def search_constrained_mode(points, prior, initial_uv):
    """Find the feasible mode by coarse-to-fine grid search, as Nelder–Mead stalls at boundaries."""
    best_uv, vertices = np.array(initial_uv), compute_feasible_polygon()
    boundary = np.linspace(vertices, np.roll(vertices, -1, axis=0), 1000).reshape(-1, 2)
    for radius in (0.04, 0.008, 0.002):
        candidates = best_uv + radius * np.mgrid[-1:1:61j, -1:1:61j].reshape(2, -1).T
        candidates = np.r_[
            candidates[has_no_negative_power(candidates)],
            boundary[np.abs(boundary - best_uv).max(1) < radius],
        ]
        log_likelihoods = Likelihood(candidates, SURFACES, 0.01)(points)
        best_uv = candidates[(log_likelihoods + prior.compute_log_density(candidates)).argmax()]
    return best_uv


@pytest.mark.parametrize(
    "light_uv", [(0.172, 0.478), (0.165, 0.49), (0.18, 0.515), (0.25, 0.535), (0.3, 0.545)]
)
def test_grid_modes_match_constrained_search_at_the_feasible_boundary(light_uv):
    prior = create_normal_prior(0.08, 0.06, 40)
    draws = [sample_cone_responses(light_uv, 24, seed) for seed in range(10)]
    grid = Estimator(prior).grid
    likelihood = Likelihood(grid.uv, SURFACES, 0.01)
    table = np.array([likelihood(points) for points in draws])
    modes = grid.find_modes(table, prior.compute_log_density(grid.uv))
    expected = np.array([search_constrained_mode(points, prior, light_uv) for points in draws])
    is_on_boundary = compute_light_spectrum(expected).min(axis=1) < 1e-9
    assert is_on_boundary.any()
    assert has_no_negative_power(modes).all()
    assert np.linalg.norm(modes.mean(axis=0) - expected.mean(axis=0)) < 0.0005
