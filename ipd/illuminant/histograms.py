"""Log-chroma histograms of an image. A change of illuminant only translates them.

They follow Barron's Convolutional Color Constancy (2015), and are periodic in both axes.
"""

from typing import Any

import numpy as np

from ipd.illuminant.colorimetry import D65_UV, LMS_TO_XYZ, uv_to_xyz
from ipd.illuminant.sampling import SceneView

BIN_COUNT = 64
BIN_WIDTH = 0.05
"""The bin width along ln(red / green) and ln(blue / green)."""
HISTOGRAM_CHANNELS = ("pixels", "bright pixels", "edges", "lighter spots", "darker spots")
NOISE_FLOOR = 1e-3
"""A colour is down-weighted if its lowest channel is below this fraction of the mean luminance."""
LOG_EPSILON = 1e-6
HALF_WEIGHT_DIVERSITY = 6.0
"""A single material has a diversity of about 4, and a typical scene 10 to 20."""
_XYZ_TO_UNBALANCED_SENSOR = np.array(
    [[0.55, 0.12, -0.13], [-0.80, 1.56, 0.25], [-0.24, 0.28, 0.79]]
)
XYZ_TO_SENSOR = (
    _XYZ_TO_UNBALANCED_SENSOR / (_XYZ_TO_UNBALANCED_SENSOR @ uv_to_xyz(np.array(D65_UV)))[:, None]
)
"""The matrix to "sensor RGB": a typical camera's linear RGB, in which D65 is (1, 1, 1). Every image
is converted to it, so one filter serves all cameras. An illuminant change is closer to a
per-channel gain in this space than in LMS or sRGB."""
NEIGHBOUR_OFFSETS = [
    (row, column) for row in range(3) for column in range(3) if (row, column) != (1, 1)
]
"""The offsets of a pixel's eight neighbours in an image that is padded by one pixel."""


def compute_bilinear_bins(sensor_rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat bin indices and bilinear weights, both (4, n), of `sensor_rgb` (n, 3)."""
    log_red, log_green, log_blue = np.log(np.maximum(sensor_rgb, LOG_EPSILON)).T
    rows = _compute_linear_bins((log_red - log_green) / BIN_WIDTH)
    columns = _compute_linear_bins((log_blue - log_green) / BIN_WIDTH)
    indices = [row * BIN_COUNT + column for row, _ in rows for column, _ in columns]
    weights = [row_weight * column_weight for _, row_weight in rows for _, column_weight in columns]
    return np.array(indices), np.array(weights)


def _compute_linear_bins(position: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (index, weight) pairs of the bins below and above each fractional `position`."""
    floor = np.floor(position)
    index, fraction = floor.astype(int), position - floor
    return [(index % BIN_COUNT, 1 - fraction), ((index + 1) % BIN_COUNT, fraction)]


def _compute_histogram(sensor_rgb: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    min_channel = np.maximum(0, sensor_rgb.min(axis=1))
    bin_indices, bin_weights = compute_bilinear_bins(sensor_rgb)
    bin_weights *= weights * min_channel / (min_channel + NOISE_FLOOR)
    counts = np.bincount(bin_indices.ravel(), bin_weights.ravel(), BIN_COUNT**2)
    return counts / (counts.sum() + 1)


def compute_diversity_weight(diversity: Any) -> Any:
    """Map colour `diversity`, the sum of the pixel histogram's square roots, to a weight in [0, 1).

    A beige wall under white light and a white wall under warm light give the same image, so for a
    single surface the estimate should come from the prior.
    """
    return diversity**4 / (diversity**4 + HALF_WEIGHT_DIVERSITY**4)


def compute_histograms(view: SceneView) -> np.ndarray:
    """Compute the square roots of the normalised histograms, scaled by the diversity weight.

    Returns:
        A float32 array in [0, 1] of shape (channels, BIN_COUNT, BIN_COUNT).
    """
    valid_mask = view.valid_mask
    sensor_rgb = view.lms @ (XYZ_TO_SENSOR @ LMS_TO_XYZ).T
    height, width = valid_mask.shape
    padded_rgb, padded_mask = np.pad(sensor_rgb, ((1, 1), (1, 1), (0, 0))), np.pad(valid_mask, 1)
    edges, laplacian = np.zeros_like(sensor_rgb), np.zeros_like(sensor_rgb)
    for row, column in NEIGHBOUR_OFFSETS:
        window = np.s_[row : row + height, column : column + width]
        difference = (sensor_rgb - padded_rgb[window]) * padded_mask[window][..., None]
        edges += np.abs(difference)
        laplacian += difference
    pixels, edges, laplacian = sensor_rgb[valid_mask], edges[valid_mask], laplacian[valid_mask]
    brightness = np.cbrt(np.maximum(pixels, LOG_EPSILON).prod(axis=1))
    histograms = [
        _compute_histogram(pixels),
        _compute_histogram(pixels, brightness**2),
        _compute_histogram(edges),
        _compute_histogram(laplacian),
        _compute_histogram(-laplacian),
    ]
    roots = np.sqrt(histograms, dtype=np.float32)
    return (roots * compute_diversity_weight(roots[0].sum())).reshape(-1, BIN_COUNT, BIN_COUNT)
