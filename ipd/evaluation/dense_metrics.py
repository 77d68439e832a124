"""Metrics against per-pixel ground truth. Images are linear (H, W, 3) arrays."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ipd.illuminant.colorimetry import compute_angle_deg

LMSE_WINDOW_PX = 20
_COLOUR_ERROR_PX = 256
"""The colour error subsamples images to about this long edge."""


def _compute_local_error(true: np.ndarray, estimate: np.ndarray, mask: np.ndarray) -> float:
    """Return the squared error in half-overlapping windows, relative to that of predicting zero.

    The estimate is rescaled optimally in each window.
    """

    def sum_windows(field: np.ndarray) -> np.ndarray:
        windows = sliding_window_view(field * mask, (LMSE_WINDOW_PX, LMSE_WINDOW_PX))
        return windows[:: LMSE_WINDOW_PX // 2, :: LMSE_WINDOW_PX // 2].sum(axis=(2, 3))

    true_energy = sum_windows(true * true)
    correlation = sum_windows(true * estimate)
    energy = sum_windows(estimate * estimate)
    explained_energy = np.divide(
        correlation**2, energy, out=np.zeros_like(energy), where=energy > 1e-12 * energy.max()
    )
    return float(1 - explained_energy.sum() / true_energy.sum())


def compute_lmse(
    albedo: np.ndarray,
    shading: np.ndarray,
    true_albedo: np.ndarray,
    true_shading: np.ndarray,
    mask: np.ndarray,
) -> float:
    """Compute the LMSE of Grosse et al.: the mean local error of grey albedo and grey shading."""

    def to_grey(layer: np.ndarray) -> np.ndarray:
        return layer.mean(axis=2, dtype=np.float64)

    albedo_error = _compute_local_error(to_grey(true_albedo), to_grey(albedo), mask)
    shading_error = _compute_local_error(to_grey(true_shading), to_grey(shading), mask)
    return (albedo_error + shading_error) / 2


def compute_albedo_error(albedo: np.ndarray, true_albedo: np.ndarray) -> float:
    """Compute the squared RGB error at the optimal global scale, relative to predicting zero.

    Pixels whose true albedo is black are ignored.
    """
    is_known = true_albedo.any(axis=2)
    estimate = albedo[is_known].astype(np.float64).ravel()
    true = true_albedo[is_known].astype(np.float64).ravel()
    energy = (estimate @ estimate) * (true @ true)
    return float(1 - (estimate @ true) ** 2 / energy) if energy else 1.0


def compute_colour_error(albedo: np.ndarray, true_albedo: np.ndarray) -> float:
    """Compute the mean angle in degrees between the two RGB albedos, which ignores lightness.

    Pixels are weighted by their true lightness, because a nearly black pixel has no defined hue.
    """
    stride = max(1, max(albedo.shape) // _COLOUR_ERROR_PX)
    estimate, true = (image[::stride, ::stride].astype(float) for image in (albedo, true_albedo))
    weights = true.sum(axis=2)
    angles = compute_angle_deg(estimate + 1e-9, true)  # black counts as grey, not as an exact match
    return float((angles * weights).sum() / weights.sum()) if weights.any() else 0.0
