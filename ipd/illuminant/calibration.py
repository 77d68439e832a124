"""Calibration of an estimate's credible radius, so that it has 90% empirical coverage."""

import math
from dataclasses import replace

import numpy as np

from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.estimator import NOMINAL_COVERAGE, Estimator
from ipd.illuminant.scenes import IlluminantScenes

CAST_THRESHOLD_UV = 0.008
"""A rendered photo has a cast if its light is further than this from D65, which is about 4°."""
_MIN_CALIBRATION_SCENES = 30
_CREDIBLE_MASS_RANGE = (0.5, 0.9999)


def _compute_node_distances(estimator: Estimator, uv: np.ndarray) -> np.ndarray:
    grid = estimator.grid
    return np.linalg.norm(grid.uv[: grid.feasible_count] - uv, axis=1)


def compute_credible_radius(estimator: Estimator, posterior: np.ndarray, uv: np.ndarray) -> float:
    """Compute the u′v′ radius around `uv` that contains `estimator.credible_mass` of `posterior`.

    The radius is at least one grid step.
    """
    distances = _compute_node_distances(estimator, uv)
    radius = np.quantile(
        distances, estimator.credible_mass, weights=posterior, method="inverted_cdf"
    )
    return max(estimator.grid.step, float(radius))


def compute_required_masses(
    estimator: Estimator, tables: np.ndarray, lights: np.ndarray
) -> np.ndarray:
    """Compute, per scene, the `credible_mass` above which the radius covers the true light."""
    required_masses = np.zeros(len(lights))
    for row, uv in enumerate(estimator.estimate_uv(tables)):
        error_uv = np.linalg.norm(uv - lights[row])
        if error_uv > estimator.grid.step:
            is_closer = _compute_node_distances(estimator, uv) < error_uv
            required_masses[row] = estimator.compute_posterior(tables[row])[is_closer].sum()
    return required_masses


def group_by_cast(scenes: IlluminantScenes) -> dict[str, np.ndarray]:
    """Return the rows of the `balanced` and `cast` photos, which are evaluated separately.

    An empty group is omitted. Raw scenes have no groups.
    """
    if not scenes.rendered:
        return {}
    assert scenes.lights is not None
    has_cast = np.linalg.norm(scenes.lights - D65_UV, axis=1) > CAST_THRESHOLD_UV
    groups = {"balanced": np.flatnonzero(~has_cast), "cast": np.flatnonzero(has_cast)}
    return {name: rows for name, rows in groups.items() if len(rows)}


def _compute_conformal_quantile(masses: np.ndarray) -> float:
    rank = min(len(masses), math.ceil(NOMINAL_COVERAGE * (len(masses) + 1)))
    return float(np.sort(masses)[rank - 1])


def calibrate_credible_mass(
    estimator: Estimator, scenes: IlluminantScenes, tables: np.ndarray
) -> Estimator:
    """Return `estimator` with the `credible_mass` that covers 90% of the lights in `scenes`.

    This is conformal prediction. The estimator is returned unchanged for fewer than 30 scenes, and
    for achromatic settings, because an observer's estimate is not the true light.
    """
    if (
        scenes.lights is None
        or scenes.achromatic_settings is not None
        or len(scenes) < _MIN_CALIBRATION_SCENES
    ):
        return estimator
    required_masses = compute_required_masses(estimator, tables, scenes.lights)
    groups = [required_masses[rows] for rows in group_by_cast(scenes).values()] or [required_masses]
    mass = max(map(_compute_conformal_quantile, groups))
    return replace(estimator, credible_mass=float(np.clip(mass, *_CREDIBLE_MASS_RANGE)))
