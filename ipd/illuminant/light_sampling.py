"""Sampling of illuminant colours from a fitted prior, for the decomposer's colour paradigm."""

from pathlib import Path

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.colorimetry import uv_to_srgb
from ipd.illuminant.estimator import Estimator

_MAX_BATCHES = 100
_MIN_BATCH_SIZE = 64


def sample_linear_rgb(prior_path: Path, count: int, seed: int) -> np.ndarray:
    """Sample `count` illuminants from a prior, rejecting those outside the sRGB gamut.

    Returns:
        Positive float32 linear sRGB of unit luminance, shape (count, 3).

    Raises:
        InputError: If the file is not a valid prior, or almost every sample is rejected.
    """
    prior, rng = Estimator.load(prior_path).prior, np.random.default_rng(seed)
    accepted = np.empty((0, 3), np.float32)
    for _ in range(_MAX_BATCHES):
        uv = prior.sample(max(count, _MIN_BATCH_SIZE), rng)
        colours = uv_to_srgb(uv[uv[:, 1] > 0]).astype(np.float32)
        accepted = np.concatenate([accepted, colours[(colours > 0).all(axis=1)]])
        if len(accepted) >= count:
            return accepted[:count]
    raise InputError(f"{prior_path}: almost all lights of this prior are outside the sRGB gamut.")
