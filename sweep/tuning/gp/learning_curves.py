"""Reduction of a learning curve to a few segments, since Gaussian process fitting is cubic."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sweep.results.objective_spec import clip_value

SLOPE_SHRINKAGE = 10
"""A higher value shrinks the slope of noisy reports further toward 0."""
SLOPE_FACTOR = 0.5
"""Multiplies the slope of a learning curve when it is extrapolated to the end of the trial."""


class CurveSegment(NamedTuple):
    """The mean and the trend of consecutive reports."""

    log_index: float
    """The mean logarithm of the reports' indices, or infinity for the result of a trial."""
    value: float
    slope: float = 0
    """The derivative of `value` by `log_index`, shrunk toward 0 for noisy reports."""


def extrapolate_values(values: np.ndarray, linear_changes: np.ndarray) -> np.ndarray:
    """Extrapolate the segments of all trials to their ends, each as a power law.

    The asymptote is as far below the lowest value as the median is above it. A trial that is
    recovering steeply from a very high loss therefore cannot overtake every other trial.

    Args:
        values: The value of each segment. Infinite values are returned unchanged.
        linear_changes: Each segment's slope, times the `log_index` that remains of its trial.
    """
    is_finite = np.isfinite(values)
    asymptote = 2 * values[is_finite].min() - np.median(values[is_finite])
    heights = np.where(is_finite, values - asymptote, 0)
    changes = np.minimum(SLOPE_FACTOR * linear_changes, heights)
    with np.errstate(over="ignore"):
        return values + heights * np.expm1(changes / np.where(heights > 0, heights, math.inf))


def fit_segment(curve: Sequence[float], report_count: int) -> CurveSegment | None:
    """Summarise the last two thirds of the first `report_count` values, unless all are NaN."""
    start = report_count // 3
    points = [
        (index, value)
        for index, value in enumerate(curve[start:report_count], start + 1)
        if not math.isnan(value)
    ]
    if not points:
        return None
    log_indices = [math.log(index) for index, _ in points]
    values = [clip_value(value) for _, value in points]
    mean, slope = statistics.fmean(values), _estimate_slope(log_indices, values)
    return CurveSegment(statistics.fmean(log_indices), mean, slope)


def _estimate_slope(log_indices: list[float], values: list[float]) -> float:
    """Return the least-squares slope, shrunk by the variance that the line leaves unexplained."""
    if len(values) < 2 or min(values) == max(values):
        return 0
    slope = statistics.linear_regression(log_indices, values).slope
    if len(values) == 2:
        return slope / 2
    scale = max(map(abs, values))  # Without scaling, the squares of tiny values would underflow.
    scaled_values = [value / scale for value in values]
    r_squared = min(1, statistics.correlation(log_indices, scaled_values) ** 2)
    residual_variance = (1 - r_squared) / (len(values) - 2)
    return slope * r_squared / (r_squared + SLOPE_SHRINKAGE * residual_variance)
