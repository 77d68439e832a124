"""The uint8 arrays in which views and patterns are stored."""

import enum

import numpy as np

SUPERSAMPLING = 1.5
"""The ratio of a stored view's size to `network.tile_px`."""
LIGHT_COUNT = 3
"""Light 0 is the ambient light. The others are key lights."""
SURFACE_COUNT = 256
TRACED_REFLECTANCE = 0.5
"""The linear reflectance of all surfaces during path tracing."""

GEOMETRY_CHANNELS = {"surface": 1, "uv_high": 2, "uv_low": 2, "sharpness": 1, "depth": 1}
"""The surface index; both bytes of the texture coordinates; the fraction of a texture's contrast
that minification leaves; and the depth."""
UV_STEPS_PER_PX = 8
MAX_RELATIVE_DEPTH = 16
"""Depths are relative to the view's median depth."""

LIGHT_CHANNELS = {"direct": 3, "indirect": 1, "direction": 2, "half_vector": 2}
"""Two irradiances, then two vectors as slopes along the texture axes."""
MAX_IRRADIANCE = 4
"""Irradiances are relative to a bright part of the view, and are stored as cube roots."""
MAX_SLOPE = 3

PATTERN_PX = 256
PATTERN_CHANNELS = {"log_albedo": 3, "paint": 1, "slope": 2, "cavity": 1}
"""Three unrelated images: an albedo map, a paint mask, and a relief with its ambient occlusion."""
MIN_LOG_ALBEDO = -6


class SurfaceClass(enum.IntEnum):
    """Selects the distribution from which a surface's material is drawn."""

    VOID = 0
    """A black background."""
    SKY = 1
    GROUND = 2
    WALL = 3
    PRINT = 4
    """A sign, picture or rug, which always has a pattern."""
    OBJECT = 5
    FACADE = 6
    WINDOW = 7
    ROOF = 8
    FOLIAGE = 9


def get_view_px(tile_px: int) -> int:
    return round(SUPERSAMPLING * tile_px)


def get_layer_shapes(tile_px: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of one sample of each layer.

    `surfaces` has each surface's class, and the index of the first surface of the same object.
    """
    size = (get_view_px(tile_px),) * 2
    return {
        "geometry": (sum(GEOMETRY_CHANNELS.values()), *size),
        "lights": (LIGHT_COUNT, sum(LIGHT_CHANNELS.values()), *size),
        "surfaces": (2, SURFACE_COUNT),
        "patterns": (sum(PATTERN_CHANNELS.values()), PATTERN_PX, PATTERN_PX),
    }


def quantise(fractions: np.ndarray, dither: np.ndarray | float = 0.5) -> np.ndarray:
    """Convert values from 0 to 1 to uint8. `dither`, from 0 to 1, is added before truncation."""
    return (255 * fractions + dither).clip(0, 255).astype(np.uint8)


def encode_slopes(slopes: np.ndarray) -> np.ndarray:
    return quantise(0.5 + slopes / (2 * MAX_SLOPE))
