"""The ONNX equivalent of `ipd.illuminant.casts` and of the estimator that it uses.

Images are (C, H, W) and linear.
"""

import numpy as np

from ipd.illuminant.casts import MIN_CAST_GAIN
from ipd.illuminant.chroma_filter import ChromaFilter, compute_light_bins
from ipd.illuminant.colorimetry import D65_UV, UV1_TO_XYZ
from ipd.illuminant.estimator import Estimator, load_shipped_estimator
from ipd.illuminant.grid import MEDIAN_ITERATIONS, MEDIAN_SMOOTHING_CELLS
from ipd.illuminant.histograms import (
    BIN_COUNT,
    BIN_WIDTH,
    LOG_EPSILON,
    NEIGHBOUR_OFFSETS,
    NOISE_FLOOR,
    XYZ_TO_SENSOR,
    compute_diversity_weight,
)
from ipd.illuminant.sampling import CLIPPING_THRESHOLD, MIN_VALID_PIXELS, compute_highlight_weight
from ipd.images import SRGB_TO_XYZ
from ipd.onnx_export.graph import SymbolicTensor, concatenate
from ipd.onnx_export.resizing import get_image_size, resize_like_opencv, scale_to_long_edge


def _compute_channel_min(image: SymbolicTensor) -> SymbolicTensor:
    return -(-image).amax(0, keepdim=True)


def _apply_colour_matrix(matrix: np.ndarray, image: SymbolicTensor) -> SymbolicTensor:
    return image.graph.add_node("Einsum", image.new_tensor(matrix), image, equation="oc,chw->ohw")


def _create_view(photo: SymbolicTensor, working_px: int) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Downsample a linear sRGB `photo` in [0, 1].

    Returns:
        Sensor RGB with a mean luminance of 1, and a (1, H, W) mask that is 1 at valid pixels.
    """
    is_nonzero = _compute_channel_min(photo) > 0
    is_unclipped = photo.amax(0, keepdim=True) < CLIPPING_THRESHOLD
    mask = is_nonzero.to(np.float32) * is_unclipped.to(np.float32)
    photo_size = get_image_size(photo)
    height, width = scale_to_long_edge(photo_size, working_px)
    size = height.minimum(photo_size[0]), width.minimum(photo_size[1])
    valid_fraction = resize_like_opencv(mask, size)
    image = resize_like_opencv(photo * mask, size) / valid_fraction.maximum(0.5)
    mask = (valid_fraction > 0.5).to(np.float32)
    luminance = (_apply_colour_matrix(SRGB_TO_XYZ[1:2], image) * mask).sum() / mask.sum().maximum(1)
    sensor_image = _apply_colour_matrix(XYZ_TO_SENSOR @ SRGB_TO_XYZ, image * mask)
    return sensor_image / luminance.maximum(1e-20), mask


def _compute_histogram(colours: SymbolicTensor, weights: SymbolicTensor) -> SymbolicTensor:
    """Return the square root of a normalised log-chroma histogram.

    It is computed as the product of the pixels' bilinear weights for the rows and for the columns.
    """
    channel_min = _compute_channel_min(colours).maximum(0)
    weights = (weights * channel_min / (channel_min + NOISE_FLOOR)).reshape(1, -1)
    log_colours = colours.maximum(LOG_EPSILON).log().reshape(3, 1, -1)

    def compute_bin_weights(channel: int) -> SymbolicTensor:
        position = (log_colours.take(channel) - log_colours.take(1)) / BIN_WIDTH
        offset = position - np.arange(BIN_COUNT)[:, None]
        return (1 - (offset - BIN_COUNT * (offset / BIN_COUNT).round()).abs()).maximum(0)

    counts = (compute_bin_weights(0) * weights) @ compute_bin_weights(2).permute(1, 0)
    return (counts / (counts.sum() + 1)).sqrt()


def _compute_histograms(image: SymbolicTensor, mask: SymbolicTensor) -> SymbolicTensor:
    height, width = get_image_size(image)
    padded = concatenate([image, mask]).pad([1, 1], [1, 1], "constant")
    neighbour_differences = []
    for y, x in NEIGHBOUR_OFFSETS:
        shifted = padded.slice(1, y, height + y).slice(2, x, width + x)
        difference = (image - shifted.slice(0, 0, 3)) * shifted.slice(0, 3)
        neighbour_differences.append(difference.unsqueeze(0))
    differences = concatenate(neighbour_differences)
    edges, laplacian = differences.abs().sum(0), differences.sum(0)
    brightness = image.maximum(LOG_EPSILON).log().mean(0, keepdim=True).exp()
    histograms = [
        _compute_histogram(image, mask),
        _compute_histogram(image, mask * brightness.square()),
        *(_compute_histogram(colours, mask) for colours in (edges, laplacian, -laplacian)),
    ]
    stacked = concatenate([histogram.unsqueeze(0) for histogram in histograms])
    return stacked * compute_diversity_weight(histograms[0].sum())


def _apply_filter(histograms: SymbolicTensor, chroma_filter: ChromaFilter) -> SymbolicTensor:
    """Compute a circular convolution with ONNX's Conv, which is a non-circular correlation."""
    padded = histograms.pad([BIN_COUNT - 1] * 2, [0, 0], "wrap")
    kernel = padded.new_tensor(chroma_filter.weights[None, :, ::-1, ::-1].copy())
    return histograms.graph.add_node("Conv", padded.unsqueeze(0), kernel).reshape(-1)


def _estimate_uv(responses: SymbolicTensor, estimator: Estimator) -> SymbolicTensor:
    """Return the geometric median of the posterior over u′v′, by Weiszfeld's algorithm."""
    grid = estimator.grid
    grid_uv = grid.uv[: grid.feasible_count]
    bin_indices, bin_weights = compute_light_bins(grid_uv)
    scores = (responses.take(bin_indices) * bin_weights).sum(0) * estimator.likelihood_exponent
    scores = scores + estimator.prior.compute_log_density(grid_uv)
    posterior = (scores - scores.amax()).exp()
    offsets = posterior.new_tensor(grid_uv - D65_UV)
    median = posterior @ offsets / posterior.sum()
    smoothing = (MEDIAN_SMOOTHING_CELLS * grid.step) ** 2
    for _ in range(MEDIAN_ITERATIONS):
        weights = posterior / ((offsets - median).square().sum(1) + smoothing).sqrt()
        median = weights @ offsets / weights.sum()
    return median + D65_UV


def estimate_cast_gains(photo: SymbolicTensor, strength: float) -> SymbolicTensor:
    """Return (3, H, W) gains on linear sRGB: the light's colour to the power `strength`."""
    estimator, photo = load_shipped_estimator("rendered"), photo / photo.amax().maximum(1e-12)
    assert estimator.chroma_filter and estimator.loss == "median"
    image, mask = _create_view(photo, estimator.resolution.working_px)
    responses = _apply_filter(_compute_histograms(image, mask), estimator.chroma_filter)
    xyz = _estimate_uv(responses, estimator) @ UV1_TO_XYZ[:, :2].T + UV1_TO_XYZ[:, 2]
    colour = (xyz / xyz.take(1)) @ np.linalg.inv(SRGB_TO_XYZ).T
    has_enough_pixels = mask.sum() > MIN_VALID_PIXELS - 0.5
    cast = (colour.maximum(MIN_CAST_GAIN) ** strength).where(has_enough_pixels, 1).reshape(3, 1, 1)
    return cast + (1 - cast) * compute_highlight_weight(_compute_channel_min(photo))
