"""Exposure of a linear image for 8-bit output, and the PNG chunks that make it reversible."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ipd.images.pixels import compute_max_channel

PNG_SCALE_KEY = "ipd-scale"
"""The PNG text chunk that holds the linear value of white."""
PNG_GAIN_CHUNK = b"ipDG"
"""The private PNG chunk that holds the factor by which each pixel exceeds white. Its content is
H×W big-endian uint16 values of log2(factor) × _GAIN_STEPS_PER_STOP, compressed with zlib."""
_GAIN_STEPS_PER_STOP = 1024
MAX_SDR_VALUE = 4.0
"""A higher maximum indicates a high dynamic range. The shading of 8-bit photos stays below it."""
_MIN_VISIBLE_FRACTION = 1 / 128
_WHITE_TO_MEDIAN_RATIO = 8
_MEDIAN_SAMPLE_COUNT = 2**18


def choose_white_level(linear: np.ndarray, *, brighten: bool = False) -> float:
    """Return the linear value to display as white.

    It is the maximum, or 1 if that is higher. In an image with a high dynamic range, that would
    leave everything but the light sources black, so the level is set from the median instead.

    Args:
        linear: An (H, W, 3) image.
        brighten: Also set the level from the median if the median would be almost black.
    """
    max_value = float(linear.max())
    white_level = max(1.0, max_value)
    stride = max(1, round((linear[..., 0].size / _MEDIAN_SAMPLE_COUNT) ** 0.5))
    samples = compute_max_channel(linear[::stride, ::stride])
    if not (samples > 0).any():
        return white_level
    median = float(np.median(samples[samples > 0]))
    is_too_dark = brighten and median < _MIN_VISIBLE_FRACTION * white_level
    if max_value > MAX_SDR_VALUE or is_too_dark:
        return min(max_value, _WHITE_TO_MEDIAN_RATIO * median)
    return white_level


def compress_highlights(linear: np.ndarray, white_level: float) -> tuple[np.ndarray, bytes]:
    """Darken the pixels above `white_level` to it. Return the image and its PNG_GAIN_CHUNK."""
    gains = (compute_max_channel(linear) / np.float32(white_level)).clip(1, 2.0**63)
    steps = np.ceil(np.log2(gains) * _GAIN_STEPS_PER_STOP).astype(">u2")
    return linear / _to_gains(steps), zlib.compress(steps.tobytes(), 1)


def _to_gains(steps: np.ndarray) -> np.ndarray:
    return np.exp2(steps / np.float32(_GAIN_STEPS_PER_STOP))[..., None]


def read_png_scale(
    info: Mapping[Any, Any], png_chunks: Mapping[bytes, memoryview], size: tuple[int, ...]
) -> float | np.ndarray:
    """Return the factor, or (H, W, 1) factors, that restore a PNG of `size` (H, W)."""
    white_level = float(info.get(PNG_SCALE_KEY, 1))
    if PNG_GAIN_CHUNK not in png_chunks:
        return white_level
    data = zlib.decompressobj().decompress(png_chunks[PNG_GAIN_CHUNK], 2 * size[0] * size[1])
    return np.float32(white_level) * _to_gains(np.frombuffer(data, ">u2").reshape(size))
