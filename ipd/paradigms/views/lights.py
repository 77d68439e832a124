"""Light sources. Each is a set of point lights, so one integrator serves lamps, windows and skies.

Colours are linear sRGB. The brightness is arbitrary, since each light is normalised once traced.
"""

from typing import NamedTuple

import numpy as np

from ipd.paradigms.geometry import normalise_vectors
from ipd.paradigms.views.skies import SKY_DIRECTIONS, look_up_sky

POINT_COUNT = 256
INFINITE_DISTANCE_M = 1e5


class LightSource(NamedTuple):
    positions: np.ndarray
    """(POINT_COUNT, 3). Neighbours in the array are close in space, so strata are compact."""
    colours: np.ndarray
    """(POINT_COUNT, 3) intensities."""


def create_sky_light(sky: np.ndarray, *, has_ground: bool) -> LightSource:
    """Return distant points whose density is proportional to the brightness of `sky`."""
    directions, radiance = (x.transpose(1, 0, 2).reshape(-1, 3) for x in (SKY_DIRECTIONS, sky))
    weights = radiance.mean(axis=1) * np.hypot(*directions.T[:2])
    if has_ground:
        weights *= directions[:, 2] > 0
    quantiles = (np.arange(POINT_COUNT) + 0.5) / POINT_COUNT
    indices = np.searchsorted(weights.cumsum(), quantiles * weights.sum())
    colours = radiance[indices] / radiance[indices].mean(axis=1, keepdims=True)
    return LightSource(INFINITE_DISTANCE_M * directions[indices], colours / colours.mean(axis=0))


def create_disc_light(centre: np.ndarray, normal: np.ndarray, radius_m: float) -> LightSource:
    """Return a white disc that emits equally in all directions."""
    axis_u = normalise_vectors(np.cross(normal, [0.36, 0.48, 0.8]))
    axis_v = np.cross(normalise_vectors(normal), axis_u)
    indices = np.arange(POINT_COUNT)[:, None]
    angles_rad, radii_m = 2 * np.pi * indices / POINT_COUNT, radius_m * (indices * 0.618 % 1) ** 0.5
    positions = centre + radii_m * (np.cos(angles_rad) * axis_u + np.sin(angles_rad) * axis_v)
    return LightSource(positions, np.ones((POINT_COUNT, 3)))


def create_distant_light(direction: np.ndarray, radius_rad: float) -> LightSource:
    """Return a sun or a distant lamp. `direction` points to it."""
    centre = INFINITE_DISTANCE_M * normalise_vectors(direction).astype(float)
    return create_disc_light(centre, direction, INFINITE_DISTANCE_M * radius_rad)


def create_window_light(centre: np.ndarray, radius_m: float, sky: np.ndarray) -> LightSource:
    """Return a vertical disc outside a window, with the colours of `sky` as seen from the room."""
    positions = create_disc_light(centre, centre * [1, 1, 0], radius_m).positions
    directions = normalise_vectors(positions - [0, 0, 1] - 0.5 * centre * [1, 1, 0])
    colours = look_up_sky(sky, directions[None])[0] ** 0.5
    return LightSource(positions, colours / colours.mean(axis=0))
