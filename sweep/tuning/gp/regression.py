"""Gaussian process regression of one target, for which lower values are better."""

import copy
import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import scipy.optimize
from scipy.linalg import lapack
from scipy.special import ndtri
from threadpoolctl import ThreadpoolController

from sweep.tuning.gp.kernel import CurveKernel, Observations, get_hyperprior

MAX_TUNING_OBSERVATIONS = 200
"""The kernel's hyperparameters are fitted to this many of the latest observations."""
MAX_TUNING_EVALUATIONS = 10
MAX_HYPERPRIOR_STDS = 3
"""A hyperparameter stays within this many standard deviations of its prior mean."""


@functools.cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def use_single_thread() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, so that rounding does not depend on the core count.

    The matrices are too small to benefit from more threads.
    """
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


class OutputWarp:
    """A monotonic transform of target values, standardised to mean 0 and variance 1.

    It is the sum of two terms. The first compresses values above the median logarithmically, so
    that outliers do not dominate. The second is the normal score of the rank, which separates the
    best values.
    """

    def __init__(self, values: np.ndarray, is_final: np.ndarray) -> None:
        """The few values that `is_final` marks together weigh as much in the ranks as the rest.

        Otherwise, where curves converge, the differences that decide the search would look small.
        """
        self._median = float(np.median(values))
        gaps = self._median - values
        self._scale = gaps.max() or -gaps.mean() or abs(self._median) or 1.0
        self._compressed_std = self._compress(values).std() or 1.0
        final_weight = max(1, (~is_final).sum() / max(1, is_final.sum()))
        self._unique_values, indices = np.unique(values, return_inverse=True)
        weights = np.bincount(indices, np.where(is_final, final_weight, 1))
        self._rank_scores = ndtri((weights.cumsum() - weights / 2) / weights.sum())
        transformed = self._transform(values)
        self._mean, self._std = transformed.mean(), transformed.std() or 1.0

    def _compress(self, values: Any) -> Any:
        excess = (values - self._median) / max(self._scale, 1e-100)
        return np.where(excess > 0, np.log1p(np.abs(excess)), excess)

    def _transform(self, values: Any) -> Any:
        rank_scores = np.interp(values, self._unique_values, self._rank_scores)
        return self._compress(values) / self._compressed_std + rank_scores

    def __call__(self, values: Any) -> Any:
        return (self._transform(values) - self._mean) / self._std


def _invert_cholesky_factor(covariance: np.ndarray) -> np.ndarray:
    """Return the lower triangular `inverse` for which `inverse.T @ inverse` inverts the matrix."""
    return lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]


class CurveRegressor:
    """A Gaussian process with a `CurveKernel`, fitted to warped values."""

    def __init__(self, is_ordered: np.ndarray, prior_mean: float) -> None:
        """`prior_mean` is the warped value that is predicted far from every observation."""
        self._prior_mean = prior_mean
        self.kernel = CurveKernel(is_ordered, get_hyperprior(len(is_ordered))[0])

    def _condition(self, observations: Observations, targets: np.ndarray) -> None:
        self._observations, self._targets = observations, targets
        covariance = self.kernel.compute_noisy_covariance(observations)
        self._inverse_factor = _invert_cholesky_factor(covariance)
        self._whitened_targets = self._inverse_factor @ targets

    def fit(self, observations: Observations, values: np.ndarray, *, should_tune: bool) -> None:
        """Fit to `values`, and if `should_tune` is set, also improve the hyperparameters.

        An infinite value marks a failed trial, and is replaced by the worst finite value.
        """
        is_finite = np.isfinite(values)
        self.warp = OutputWarp(values[is_finite], observations.times[is_finite] == 1)
        targets = self.warp(values)
        targets[~is_finite] = max(1, targets[is_finite].max())
        targets -= self._prior_mean
        if should_tune:
            latest = slice(-MAX_TUNING_OBSERVATIONS, None)
            self._tune_kernel(observations.select(latest), targets[latest])
        self._condition(observations, targets)

    def _tune_kernel(self, observations: Observations, targets: np.ndarray) -> None:
        """Take a few optimiser steps toward the MAP hyperparameters."""
        is_ordered = self.kernel.is_ordered
        means, stds = get_hyperprior(len(is_ordered))

        def compute_negative_log_posterior(log_values: np.ndarray) -> tuple[float, np.ndarray]:
            kernel, z_scores = CurveKernel(is_ordered, log_values), (log_values - means) / stds
            inverse_factor = _invert_cholesky_factor(kernel.compute_noisy_covariance(observations))
            precision = inverse_factor.T @ inverse_factor
            weights = precision @ targets
            log_determinant = -2 * np.log(inverse_factor.diagonal()).sum()
            gradient = kernel.compute_gradient(observations, precision - np.outer(weights, weights))
            value = (targets @ weights + log_determinant + z_scores @ z_scores) / 2
            return value, gradient / 2 + z_scores / stds

        max_offsets = MAX_HYPERPRIOR_STDS * stds
        optimum = scipy.optimize.minimize(
            compute_negative_log_posterior,
            self.kernel.log_hyperparameters,
            jac=True,
            method="L-BFGS-B",
            bounds=np.transpose([means - max_offsets, means + max_offsets]),
            options={"maxfun": MAX_TUNING_EVALUATIONS, "ftol": 1e-3},
        )
        self.kernel = CurveKernel(is_ordered, optimum.x)

    def predict(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior means and standard deviations, on the warped scale."""
        covariance = self.kernel.compute_covariance(observations, self._observations)
        whitened = covariance @ self._inverse_factor.T
        variances = self.kernel.prior_variance - np.einsum("ij,ij->i", whitened, whitened)
        means = whitened @ self._whitened_targets + self._prior_mean
        return means, np.sqrt(variances.clip(min=1e-6))

    def condition_on_pending(self, pending: Observations) -> CurveRegressor:
        """Return a copy that has observed `pending` at their predicted values.

        This is the kriging believer heuristic, which keeps concurrent trials apart.
        """
        regressor, (means, _) = copy.copy(self), self.predict(pending)
        targets = np.concatenate([self._targets, means - self._prior_mean])
        regressor._condition(self._observations.concatenate(pending), targets)
        return regressor
