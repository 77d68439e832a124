"""The likelihood of an illuminant's chromaticity (the paper's equation 2), vectorised over lights.

Under a light of scale a, a surface gives cone responses y ~ N(a·m, a²·M + Σ), where m = A·u and
M = A·K·Aᵀ. The determinant and adjugate of that covariance are polynomials in a. Each coefficient
is the product of a factor that depends only on the light and a factor that depends only on the
draw. So the integrand for every light, draw and scale comes from a few matrix products, and no
matrix is inverted per draw.
"""

import math

import numpy as np

from ipd.illuminant.surfaces import SurfaceModel

MAX_SCALE_RATIO = 3.0
"""The scale is integrated from a_min to this multiple of a_min."""

_UNIT_DIAGONALS = np.eye(3)[:, None] * np.eye(3)
_MIN_CONVEX_HULL_POINTS = 32


def _compute_mixed_adjugate(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Compute adj(P + Q) − adj(P) − adj(Q) for symmetric (..., 3, 3). P = Q gives 2·adj(P)."""
    next_rows, previous_rows = [1, 2, 0], [2, 0, 1]
    return np.cross(p[..., next_rows, :], q[..., previous_rows, :]) + np.cross(
        q[..., next_rows, :], p[..., previous_rows, :]
    )


def compute_scale_quadrature(point_count: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute Gauss–Legendre nodes and weights for a / a_min.

    The integrand's width is proportional to 1 / √point_count, so the order grows with that root.
    """
    order = max(16, math.ceil(4 * math.sqrt(point_count)))
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half_width = (MAX_SCALE_RATIO - 1) / 2
    return 1 + half_width * (nodes + 1), half_width * weights


def _find_extreme_points(points: np.ndarray) -> np.ndarray:
    """Return a subset of `points` that contains the maximum of every linear function."""
    if len(points) < _MIN_CONVEX_HULL_POINTS:
        return points
    from scipy.spatial import ConvexHull  # Slow to import, and the decomposer never needs it.

    return points[ConvexHull(points / points.mean(axis=0), qhull_options="QJ").vertices]


class Likelihood:
    """A callable that computes log p(points | light) at a fixed set of lights."""

    def __init__(self, uv: np.ndarray, surfaces: SurfaceModel, relative_noise: float) -> None:
        """Precompute the factors that depend only on the light.

        Args:
            uv: The lights in u′v′, shape (lights, 2).
            surfaces: The prior over surfaces.
            relative_noise: Each cone's noise standard deviation, relative to its mean response.
        """
        self.relative_noise = relative_noise
        transfer = surfaces.compute_transfer_matrix(uv)
        to_reflectance = surfaces.basis @ np.linalg.inv(transfer)
        self._to_reflectance = np.ascontiguousarray(to_reflectance.transpose(1, 2, 0), np.float32)
        mean = transfer @ surfaces.mean
        covariance = transfer @ surfaces.covariance @ transfer.transpose(0, 2, 1)
        adjugate = _compute_mixed_adjugate(covariance, covariance) / 2
        adjugate_mean = (adjugate @ mean[..., None])[..., 0]
        cone_terms = np.einsum(
            "gjkl,gl->gjk", _compute_mixed_adjugate(covariance[:, None], _UNIT_DIAGONALS), mean
        )
        mean_outer = mean[:, :, None] * mean[:, None]
        mixed_diagonal = np.diagonal(_compute_mixed_adjugate(covariance, mean_outer), 0, 1, 2)
        factors = [mean, mean**2, covariance, cone_terms, adjugate, mixed_diagonal, adjugate_mean]
        self._light_factors = [
            np.ascontiguousarray(factor.reshape(len(uv), -1).T) for factor in factors
        ]
        self._leading_coefficient = (adjugate_mean * mean).sum(axis=1)
        self._determinant = np.linalg.det(covariance)

    def compute_min_scale(self, points: np.ndarray) -> np.ndarray:
        """Compute a_min (lights,): the lowest scale at which no point's reflectance exceeds 1."""
        extreme_points = _find_extreme_points(points).astype(np.float32)
        min_scale = np.zeros(self._to_reflectance.shape[-1], np.float32)
        for wavelength_matrix in self._to_reflectance:
            np.maximum(min_scale, (extreme_points @ wavelength_matrix).max(axis=0), out=min_scale)
        return min_scale.astype(float)

    def __call__(self, points: np.ndarray, effective_count: float | None = None) -> np.ndarray:
        """Compute the log-likelihood of each light, shape (lights,).

        Args:
            points: Positive LMS cone responses at any scale, shape (n, 3).
            effective_count: The number of independent points that they count as, by default n.
        """
        effective_count = effective_count or len(points)
        point_mean, second_moment = points.mean(axis=0), points.T @ points / len(points)
        noise_variance = (self.relative_noise * point_mean) ** 2
        noise_adjugate = noise_variance.prod() / noise_variance
        mean, mean_squared, covariance, cone_terms, adjugate, mixed_diagonal, adjugate_mean = (
            self._light_factors
        )
        min_scale = self.compute_min_scale(points)
        scale_powers = np.cumprod([np.ones_like(min_scale), *[min_scale] * 6], axis=0)

        # The polynomial coefficients in a / a_min of tr(adj(C)·S) and det(C), where C is the
        # covariance and S is the scatter matrix of the points around a·m.
        noise_moment = _compute_mixed_adjugate(np.diag(noise_variance), second_moment)
        trace_coefficients = scale_powers * [
            np.full_like(min_scale, noise_adjugate @ second_moment.diagonal()),
            -2 * (noise_adjugate * point_mean) @ mean,
            noise_adjugate @ mean_squared + noise_moment.ravel() @ covariance,
            -2 * np.outer(noise_variance, point_mean).ravel() @ cone_terms,
            second_moment.ravel() @ adjugate + noise_variance @ mixed_diagonal,
            -2 * point_mean @ adjugate_mean,
            self._leading_coefficient,
        ]
        determinant_coefficients = scale_powers[::2] * [
            np.full_like(min_scale, noise_variance.prod()),
            noise_adjugate @ covariance[::4],
            noise_variance @ adjugate[::4],
            self._determinant,
        ]
        nodes, weights = compute_scale_quadrature(effective_count)
        node_powers = np.vander(nodes, 7, increasing=True)
        determinant = node_powers[:, ::2] @ determinant_coefficients
        # The deviance is −2 × the mean log-density of a point, up to a constant.
        deviance = node_powers @ trace_coefficients
        deviance /= determinant
        deviance += np.log(determinant, out=determinant)
        min_deviance = deviance.min(axis=0)
        exponents = ((min_deviance - deviance) * (effective_count / 2)).astype(np.float32).clip(-60)
        integral = weights.astype(np.float32) @ np.exp(exponents, out=exponents)
        log_peak = -effective_count / 2 * (min_deviance + 3 * math.log(2 * math.pi))
        return np.log(integral * min_scale) + log_peak
