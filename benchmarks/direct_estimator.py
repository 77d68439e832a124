"""The paper's original procedure: one numerical optimisation per draw.

It is slow, and serves as the reference for the grid estimator's accuracy and speed.
"""

import numpy as np
from scipy.optimize import minimize

from ipd.illuminant.colorimetry import has_no_negative_power
from ipd.illuminant.likelihood import compute_scale_quadrature
from ipd.illuminant.prior import Prior
from ipd.illuminant.surfaces import SurfaceModel


def compute_log_likelihood(
    uv: np.ndarray, points: np.ndarray, surfaces: SurfaceModel, relative_noise: float
) -> float:
    """Compute log p(points | uv) for LMS `points` (n, 3), inverting each scale's covariance."""
    if not has_no_negative_power(uv):
        return -np.inf
    transfer = surfaces.compute_transfer_matrix(uv)
    min_scale = (surfaces.basis @ np.linalg.solve(transfer, points.T)).max()
    nodes, weights = compute_scale_quadrature(len(points))
    scales = min_scale * nodes[:, None, None]
    noise_covariance = np.diag((relative_noise * points.mean(0)) ** 2)
    covariances = scales**2 * (transfer @ surfaces.covariance @ transfer.T) + noise_covariance
    residuals = points - scales * (transfer @ surfaces.mean)
    squared_distances = (residuals @ np.linalg.inv(covariances) * residuals).sum(axis=(1, 2))
    log_determinants = np.linalg.slogdet(2 * np.pi * covariances)[1]
    log_integrand = -(squared_distances + len(points) * log_determinants) / 2
    return float(np.logaddexp.reduce(log_integrand + np.log(min_scale * weights)))


def search_posterior_mode(
    points: np.ndarray,
    prior: Prior,
    surfaces: SurfaceModel,
    relative_noise: float,
    tolerance_uv: float = 1e-4,
) -> np.ndarray:
    """Find the MAP illuminant in u′v′ by Nelder–Mead, starting from the prior's mean."""

    def compute_negative_log_posterior(uv: np.ndarray) -> float:
        log_likelihood = compute_log_likelihood(uv, points, surfaces, relative_noise)
        return -log_likelihood - prior.compute_log_density(uv[None])[0]

    options = {
        "xatol": tolerance_uv,
        "fatol": np.inf,
        "initial_simplex": prior.mean + 0.01 * np.eye(3, 2, -1),
    }
    return minimize(
        compute_negative_log_posterior, prior.mean, method="Nelder-Mead", options=options
    ).x
