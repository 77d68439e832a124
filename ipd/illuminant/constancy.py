"""Analysis of colour constancy from achromatic settings and true lights, without images."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ipd.illuminant.achromatic import (
    compute_epsilon_a,
    infer_achromatic_surface,
    predict_achromatic_settings,
)
from ipd.illuminant.surfaces import SurfaceModel

MIN_CONTEXTS = 3
_MIN_BOOTSTRAP_OBSERVERS = 3


@dataclass(frozen=True, eq=False)
class AchromaticObservations:
    """Achromatic settings without images. Every array has one row per setting."""

    contexts: np.ndarray
    """A label for the viewing condition. Settings with the same label are averaged."""
    observers: np.ndarray | None
    lights: np.ndarray
    """The true illuminants in u′v′, shape (n, 2)."""
    achromatic_settings: np.ndarray
    """In u′v′, shape (n, 2)."""


@dataclass(frozen=True, eq=False)
class ConstancyAnalysis:
    """The result of `analyse_constancy`. Chromaticities are u′v′ with shape (contexts, 2)."""

    contexts: list[str]
    lights: np.ndarray
    measured: np.ndarray
    """The mean achromatic settings."""
    predicted: np.ndarray
    """The settings of an observer with perfect constancy."""
    surface_weights: np.ndarray
    """The basis weights of the inferred achromatic surface."""
    metrics: dict[str, float]


def average_by_context(
    values: np.ndarray, contexts: np.ndarray, observers: np.ndarray | None
) -> pd.DataFrame:
    """Average `values` by context, in order of first appearance, weighting observers equally."""
    frame = pd.DataFrame(values)
    if observers is None:
        return frame.groupby(contexts, sort=False).mean()
    observer_means = frame.groupby([contexts, observers], sort=False).mean()
    return observer_means.groupby(level=0, sort=False).mean()


def _fit_perfect_constancy(
    lights: np.ndarray, measured: np.ndarray, surfaces: SurfaceModel
) -> tuple[np.ndarray, float, float]:
    """Return the achromatic surface's weights, ε_a and the constancy index.

    The index is the regression slope of the measured shifts on those of perfect constancy.
    """
    weights = infer_achromatic_surface(lights, measured, surfaces)
    predicted = predict_achromatic_settings(lights, weights, surfaces)
    predicted_shifts = predicted - predicted.mean(axis=0)
    measured_shifts = measured - measured.mean(axis=0)
    epsilon_a = compute_epsilon_a(np.linalg.norm(predicted - measured, axis=1))
    slope = (predicted_shifts * measured_shifts).sum() / (predicted_shifts**2).sum()
    return weights, float(epsilon_a), float(slope)


def _compute_leave_one_out_error(
    lights: np.ndarray, measured: np.ndarray, surfaces: SurfaceModel
) -> float:
    distances_uv = []
    for row in range(len(lights)):
        is_training = np.arange(len(lights)) != row
        weights = infer_achromatic_surface(lights[is_training], measured[is_training], surfaces)
        predicted = predict_achromatic_settings(lights[row], weights, surfaces)
        distances_uv.append(np.linalg.norm(predicted - measured[row]))
    return float(compute_epsilon_a(np.array(distances_uv)))


def _bootstrap_observers(
    data: AchromaticObservations, contexts: pd.Index, surfaces: SurfaceModel, resample_count: int
) -> dict[str, float]:
    """Return the 90% interval bounds of ε_a and the constancy index, if they can be estimated."""
    if data.observers is None:
        return {}
    observers = np.unique(data.observers)
    if len(observers) < _MIN_BOOTSTRAP_OBSERVERS:
        return {}
    frame = pd.DataFrame(np.c_[data.lights, data.achromatic_settings])
    observer_means = (
        frame.groupby([data.observers, data.contexts])
        .mean()
        .reindex(pd.MultiIndex.from_product([observers, contexts]))
        .to_numpy()
        .reshape(len(observers), -1, 4)
    )
    statistics = []
    rng = np.random.default_rng(0)
    for indices in rng.integers(0, len(observers), (resample_count, len(observers))):
        has_every_context = np.isfinite(observer_means[indices]).any(axis=0).all()
        if has_every_context:
            means = np.nanmean(observer_means[indices], axis=0)
            statistics.append(_fit_perfect_constancy(means[:, :2], means[:, 2:], surfaces)[1:])
    if len(statistics) < resample_count / 2:
        return {}
    bounds = {}
    names = ("epsilon_a", "constancy_index")
    for name, samples in zip(names, np.transpose(statistics), strict=True):
        bounds[f"{name}_low"], bounds[f"{name}_high"] = np.quantile(samples, [0.05, 0.95]).tolist()
    return bounds


def analyse_constancy(
    data: AchromaticObservations, surfaces: SurfaceModel, resample_count: int = 500
) -> ConstancyAnalysis:
    """Run the paper's constancy analysis.

    The metrics include 90% bootstrap intervals over observers if there are at least three.
    """
    values = np.c_[data.lights, data.achromatic_settings]
    means = average_by_context(values, data.contexts, data.observers)
    lights, measured = np.hsplit(means.to_numpy(), 2)
    weights, epsilon_a, constancy_index = _fit_perfect_constancy(lights, measured, surfaces)
    distances_from_mean = np.linalg.norm(measured - measured.mean(axis=0), axis=1)
    metrics = {
        "epsilon_a": epsilon_a,
        "epsilon_a_cv": _compute_leave_one_out_error(lights, measured, surfaces),
        "epsilon_a_no_constancy": float(compute_epsilon_a(distances_from_mean)),
        "constancy_index": constancy_index,
        **_bootstrap_observers(data, means.index, surfaces, resample_count),
    }
    predicted = predict_achromatic_settings(lights, weights, surfaces)
    return ConstancyAnalysis(list(means.index), lights, measured, predicted, weights, metrics)
