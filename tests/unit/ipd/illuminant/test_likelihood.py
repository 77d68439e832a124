"""The paper's likelihood, compared with direct calculations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from benchmarks.direct_estimator import compute_log_likelihood
from ipd.illuminant.likelihood import Likelihood
from ipd.illuminant.surfaces import load_nickerson_model
from tests.helpers.illuminant_fixtures import sample_cone_responses

SURFACES = load_nickerson_model()


@pytest.mark.parametrize("point_count", [24, 400])
def test_scale_quadrature_matches_a_dense_simpson_rule(point_count):
    uv, points = np.array([0.2, 0.46]), sample_cone_responses((0.21, 0.48), point_count, 0)
    transfer = SURFACES.compute_transfer_matrix(uv)
    noise_covariance = np.diag((0.01 * points.mean(axis=0)) ** 2)
    scales = (SURFACES.basis @ np.linalg.solve(transfer, points.T)).max() * np.linspace(1, 3, 1501)
    mean, covariance = transfer @ SURFACES.mean, transfer @ SURFACES.covariance @ transfer.T
    distributions = (
        stats.multivariate_normal(scale * mean, scale**2 * covariance + noise_covariance)
        for scale in scales
    )
    log_integrand = np.array([normal.logpdf(points).sum() for normal in distributions])
    log_peak = log_integrand.max()
    expected = log_peak + np.log(integrate.simpson(np.exp(log_integrand - log_peak), x=scales))
    assert Likelihood(uv[None], SURFACES, 0.01)(points)[0] == pytest.approx(expected, abs=0.01)


@given(st.floats(0.18, 0.3), st.floats(0.38, 0.49), st.integers(4, 80), st.floats(-6, 6))
def test_polynomial_form_matches_matrix_inversion_at_any_exposure(u, v, point_count, log_exposure):
    points = 10**log_exposure * sample_cone_responses((0.22, 0.47), point_count, point_count)
    uv = np.array([u, v])
    expected = compute_log_likelihood(uv, points, SURFACES, 0.01)
    assert Likelihood(uv[None], SURFACES, 0.01)(points)[0] == pytest.approx(expected, abs=1e-3)
