"""Estimation of a rendered photo's colour cast, as linear sRGB gains for the decomposer."""

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.cameras import BUILT_IN_CAMERAS
from ipd.illuminant.colorimetry import uv_to_srgb
from ipd.illuminant.estimator import load_shipped_estimator
from ipd.illuminant.sampling import compute_highlight_weight, create_view

MIN_CAST_GAIN = 0.05


def estimate_cast(photo: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the colour cast of `photo` with the shipped prior for rendered photos.

    A clipped highlight is white under any light, so its gains are 1. The photo's maximum is treated
    as the clipping level, which makes the result independent of exposure.

    Args:
        photo: Non-negative linear sRGB at any scale, shape (H, W, 3).
        strength: The exponent of the light's colour: 0 gives no cast and 1 the full cast.

    Returns:
        The cast in linear sRGB, shape (3,), and the per-pixel gains, shape (H, W, 3). Both are 1 if
        the photo has too few valid pixels.
    """
    estimator = load_shipped_estimator("rendered")
    photo = photo / max(float(photo.max()), 1e-12)
    try:
        view = create_view(photo, BUILT_IN_CAMERAS["srgb"], estimator.resolution.working_px)
    except InputError:
        return np.ones(3, np.float32), np.ones_like(photo)
    uv = estimator.estimate_uv(estimator.compute_log_likelihoods([view]))[0]
    cast = (uv_to_srgb(uv).clip(MIN_CAST_GAIN) ** strength).astype(np.float32)
    return cast, cast + (1 - cast) * compute_highlight_weight(photo.min(axis=2, keepdims=True))
