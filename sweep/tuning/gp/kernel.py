"""The covariance function over learning curves."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

JITTER = 1e-4


class Observations(NamedTuple):
    """Points on learning curves. Each array has one entry per point."""

    rows: np.ndarray
    """The encoded params."""
    trial_ids: np.ndarray
    times: np.ndarray
    """The progress of the trial, from 0 to 1, on a logarithmic scale."""

    def select(self, indices: slice | np.ndarray) -> Observations:
        return Observations(*(array[indices] for array in self))

    def concatenate(self, observations: Observations) -> Observations:
        return Observations(*map(np.concatenate, zip(self, observations, strict=True)))


def get_hyperprior(param_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and standard deviations of the normal prior on the log hyperparameters.

    The length scales grow with the dimension, following Hvarfner, Hellsten and Nardi (2024).
    """
    means, stds = np.transpose(
        [
            *[(0.5 * np.log(param_count / 7), 0.6)] * param_count,  # length scales of the params
            (-2, 2),  # final gap
            (0, 0.7),  # length scale of time
            (0, 1),  # params variance
            (-0.5, 1),  # shared variance
            (-2, 2),  # trial variance
            (-4.5, 2),  # noise variance
        ]
    )
    return means, stds


def _compute_matern(squared_distance: np.ndarray) -> np.ndarray:
    """Return the Matérn 3/2 kernel."""
    distance = np.sqrt(3 * squared_distance)
    return (1 + distance) * np.exp(-distance)


def _compute_matern_slope(squared_distance: np.ndarray) -> np.ndarray:
    """Return -2 times the derivative of the Matérn 3/2 kernel by `squared_distance`."""
    return 3 * np.exp(-np.sqrt(3 * squared_distance))


class CurveKernel:
    """The kernel (params term + shared term + trial term) × time kernel + noise.

    The shared term is constant, and models the shape that all learning curves have in common. The
    trial term is non-zero only within a trial, and models what the params do not explain, such as
    the random seed. Final results lie a fitted gap beyond the end of the time axis, since a curve's
    order can change abruptly there, as it does when the learning rate decays.
    """

    def __init__(self, is_ordered: np.ndarray, log_hyperparameters: np.ndarray) -> None:
        """`log_hyperparameters` are in the order that `get_hyperprior` lists."""
        self.is_ordered, self.log_hyperparameters = is_ordered, log_hyperparameters
        hyperparameters = np.exp(log_hyperparameters)
        self._length_scales = hyperparameters[:-6]
        self._final_gap, self._time_scale = hyperparameters[-6:-4]
        self._params_variance, self._shared_variance, self._trial_variance = hyperparameters[-4:-1]
        self._noise_variance = hyperparameters[-1]
        self.prior_variance = float(hyperparameters[-4:-1].sum())
        """The variance of a point, without noise."""

    def _compute_squared_distance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the pairwise distances between params. Distinct categories are 1 apart."""
        weights = self.is_ordered / self._length_scales
        squared_distance = cdist(left * weights, right * weights, "sqeuclidean")
        for column in np.flatnonzero(~self.is_ordered):
            is_different = left[:, column, None] != right[:, column]
            squared_distance += is_different / self._length_scales[column] ** 2
        return squared_distance

    def _compute_time_differences(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the pairwise differences between times, in units of their length scale."""
        left, right = (times + self._final_gap * (times == 1) for times in (left, right))
        return (left[:, None] - right) / self._time_scale

    def compute_time_correlation(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the pairwise correlations between the times of one curve."""
        return _compute_matern(np.square(self._compute_time_differences(left, right)))

    def compute_covariance(self, left: Observations, right: Observations) -> np.ndarray:
        """Return the pairwise covariances, without noise."""
        covariance = _compute_matern(self._compute_squared_distance(left.rows, right.rows))
        covariance *= self._params_variance
        covariance += self._shared_variance
        covariance[left.trial_ids[:, None] == right.trial_ids] += self._trial_variance
        # There are few distinct times, so the time kernel is computed once for each.
        times, time_indices = np.unique(left.times, return_inverse=True)
        covariance *= self.compute_time_correlation(times, right.times)[time_indices]
        return covariance

    def compute_noisy_covariance(self, observations: Observations) -> np.ndarray:
        covariance = self.compute_covariance(observations, observations)
        covariance.flat[:: len(covariance) + 1] += self._noise_variance + JITTER
        return covariance

    def compute_gradient(self, observations: Observations, weights: np.ndarray) -> np.ndarray:
        """Return the gradient of sum(`weights` × noisy covariance) by the log hyperparameters."""
        rows, trial_ids, times = observations
        distance = self._compute_squared_distance(rows, rows)
        time_differences = self._compute_time_differences(times, times)
        time_distance = np.square(time_differences)
        params_term = self._params_variance * _compute_matern(distance)
        trial_term = self._trial_variance * (trial_ids[:, None] == trial_ids)
        time_weights = weights * _compute_matern(time_distance)
        slopes = self._params_variance * time_weights * _compute_matern_slope(distance)
        gradient = []
        for column, is_ordered, scale in zip(
            rows.T, self.is_ordered, self._length_scales, strict=True
        ):
            differences = column[:, None] - column
            column_distance = np.square(differences) if is_ordered else differences != 0
            gradient.append(np.vdot(slopes, column_distance) / scale**2)
        time_slopes = weights * _compute_matern_slope(time_distance)
        time_slopes *= params_term + self._shared_variance + trial_term
        gaps = self._final_gap / self._time_scale * (times == 1)
        gradient += [
            -np.vdot(time_slopes, time_differences * (gaps[:, None] - gaps)),
            np.vdot(time_slopes, time_distance),
            np.vdot(time_weights, params_term),
            self._shared_variance * time_weights.sum(),
            np.vdot(time_weights, trial_term),
            self._noise_variance * weights.trace(),
        ]
        return np.array(gradient)
