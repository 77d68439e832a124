"""Moving the colour that shadows leave in the albedo to the light.

A shadow is lit by the sky or by reflections, so within one photo the light's colour changes with
its intensity. The network underestimates that change. The remainder is found by regressing the
albedo's colour on the log shading, across the shading's edges.
"""

from collections.abc import Callable

from torch import Tensor

from ipd.decomposer import LOG_OFFSET, Layers
from ipd.images import GAMMA
from ipd.inference.contrast import rescale_light

FINE_CELLS, COARSE_CELLS = 70, 20
"""Edges are the difference between these two resolutions, in cells along the long edge."""
ITERATION_COUNT = 6
MIN_RESIDUAL = 0.01
"""Smaller residuals of log colour are fitted by least squares, and larger ones by their median."""
MAX_SLOPE = 0.3


def _compute_channel_means(x: Tensor) -> Tensor:
    return x.mean(1, keepdim=True).mean(2, keepdim=True)


def _fit_median_slopes(x: Tensor, y: Tensor) -> Tensor:
    """Fit y = slope · x for each channel of `y`, by iteratively reweighted least squares.

    Samples have the weight |x|. The absolute loss ignores the edges where the material changes too.
    """
    slopes = 0 * _compute_channel_means(y)
    for _ in range(ITERATION_COUNT):
        weighted_x = x * x.abs() / ((y - slopes * x).abs() + MIN_RESIDUAL)
        variance = _compute_channel_means(weighted_x * x) + 1e-4  # flat shading gives a slope of 0
        slopes = _compute_channel_means(weighted_x * y) / variance
    return slopes.clamp(-MAX_SLOPE, MAX_SLOPE)


def remove_shadow_tint(
    layers: Layers, fraction: float, resize: Callable[[Tensor, int], Tensor]
) -> Layers:
    """Move `fraction` of the albedo's colour that is linear in log shading to the light.

    This preserves the product, the geometric mean of the albedo's channels, and the colour of
    well-lit surfaces. `resize(x, long_edge_px)` must give (C, H, W) at the photo's aspect ratio.
    """

    def extract_edges(x: Tensor) -> Tensor:
        fine = resize(x, FINE_CELLS)
        return fine - resize(resize(fine, COARSE_CELLS), FINE_CELLS)

    log_albedo = (layers.albedo.clamp(min=0) + LOG_OFFSET).log()
    log_colour = log_albedo - log_albedo.mean(0, keepdim=True)
    shading = layers.light().mean(0, keepdim=True) + LOG_OFFSET
    log_shading, linear_shading = shading.log(), shading**GAMMA
    slopes = _fit_median_slopes(extract_edges(log_shading), extract_edges(log_colour))
    lit_level = _compute_channel_means(linear_shading * log_shading)
    lit_level = lit_level / _compute_channel_means(linear_shading)
    return rescale_light(layers, (fraction * slopes * (log_shading - lit_level)).exp())
