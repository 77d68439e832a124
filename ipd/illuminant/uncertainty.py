"""Bootstrap confidence intervals for a fitted prior's parameters and for its error."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ipd.illuminant.estimator import Estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.prior import Prior
from ipd.illuminant.prior_search import fit_empirical_prior
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import SD_RANGE_UV, FitSettings

CONFIDENCE_LEVEL = 0.9
_INTERVAL_QUANTILES = ((1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2)
MAX_DETERMINED_SD_RATIO = 2.0
MAX_DETERMINED_ANGLE_RANGE_DEG = 60.0
_MIN_REFIT_EVALUATIONS = 40


@dataclass(frozen=True)
class AxisInterval:
    """The fitted value and confidence interval of one field of `PrincipalAxes`."""

    name: str
    value: float
    low: float
    high: float
    is_determined: bool


def refit_resamples(
    problem: FitProblem, estimator: Estimator, candidate: FitSettings, seeds: Iterable[int]
) -> list[Prior]:
    """Refit the prior of `estimator` to one bootstrap resample of the scenes per seed.

    The likelihood and the prior's shape are held fixed.
    """
    scenes, prior_settings = problem.scenes, candidate.prior
    groups, resamples = scenes.group_rows_by_scene(), []
    for seed in seeds:
        group_indices = np.random.default_rng(seed).integers(0, len(groups), len(groups))
        resamples.append(np.concatenate([groups[index] for index in group_indices]))
    if prior_settings.as_measured:
        assert scenes.lights is not None
        return [fit_empirical_prior(scenes.lights[rows], prior_settings) for rows in resamples]
    _, tables = problem.create_initial_estimator(candidate, np.arange(len(scenes)))
    max_evaluations = max(candidate.polish_steps, _MIN_REFIT_EVALUATIONS)
    return [
        problem.run_local_search([estimator], tables, prior_settings, rows, max_evaluations)[
            0
        ].prior
        for rows in resamples
    ]


def compute_axis_intervals(prior: Prior, refits: list[Prior]) -> list[AxisInterval]:
    """Compute percentile intervals for the two standard deviations and the angle of `prior`.

    A standard deviation is undetermined if its interval spans more than a factor of 2 or reaches a
    bound of the search. The angle is undetermined if its interval spans more than 60°.
    """
    axes, samples = prior.axes, np.array([refit.axes for refit in refits])
    # Angles are periodic, so each is unwrapped to within 90° of the fitted angle.
    samples[:, 2] = axes.angle_deg + (samples[:, 2] - axes.angle_deg + 90) % 180 - 90
    lows, highs = np.quantile(samples, _INTERVAL_QUANTILES, axis=0).tolist()
    intervals = []
    for name, value, low, high in zip(axes._fields, axes, lows, highs, strict=True):
        if name == "angle_deg":
            is_determined = high - low <= MAX_DETERMINED_ANGLE_RANGE_DEG
        else:
            is_within_bounds = low > 1.05 * SD_RANGE_UV[0] and high < 0.95 * SD_RANGE_UV[1]
            is_determined = is_within_bounds and high <= MAX_DETERMINED_SD_RATIO * low
        intervals.append(AxisInterval(name, value, low, high, is_determined))
    return intervals


def bootstrap_error_interval(
    scenes: IlluminantScenes, errors: np.ndarray, reference_errors: np.ndarray | None = None
) -> tuple[float, float]:
    """Compute a 90% bootstrap interval, over scenes, for the metric of the per-scene `errors`.

    With `reference_errors`, the interval is for the paired difference of the two metrics.
    """
    from ipd.statistics import bootstrap_mean  # Slow to import, and unused by trials.

    if scenes.achromatic_settings is None:
        values = errors if reference_errors is None else errors - reference_errors
        scene_means = np.array([values[rows].mean() for rows in scenes.group_rows_by_scene()])
        return bootstrap_mean(scene_means, level=CONFIDENCE_LEVEL)[1:]
    if reference_errors is None:
        mean_square_bounds = bootstrap_mean(errors**2, level=CONFIDENCE_LEVEL)[1:]
        low, high = np.sqrt(np.maximum(0, mean_square_bounds)).tolist()
        return low, high
    # A difference of two RMS values equals the difference of their squares divided by their sum.
    rms_sum = scenes.aggregate_errors(errors) + scenes.aggregate_errors(reference_errors)
    divisor = float(rms_sum) or 1.0
    return bootstrap_mean(errors**2 / divisor, reference_errors**2 / divisor, CONFIDENCE_LEVEL)[1:]
