"""Corrections for an albedo with too little contrast.

Each moves a factor between the albedo and the light, and so preserves their product.
"""

from torch import Tensor
from torch.nn import functional as F

from ipd.decomposer import LOG_OFFSET, Layers
from ipd.inference.averaging import resize_tensor

LOW_FREQUENCY_CELLS = 6
"""The resolution of low-frequency shading, in cells along the long edge."""


def rescale_light(layers: Layers, factor: Tensor) -> Layers:
    """Multiply the light by the per-pixel `factor`, and divide the albedo by it."""
    grey = factor.mean(0, keepdim=True)
    return Layers(
        layers.albedo / factor, layers.shading * grey, layers.colour * factor / grey, layers.bars
    )


def transfer_low_frequency_light(layers: Layers, overview: Layers) -> Layers:
    """Replace the low-frequency light of `layers` with that of a small `overview` of the photo.

    At a large size, the network's receptive field covers only a part of the photo, so it mistakes
    the albedo of large surfaces for shading.
    """
    height, width = layers.shading.shape[1:]
    grid_size = tuple(
        max(1, round(LOW_FREQUENCY_CELLS * length / max(height, width)))
        for length in (height, width)
    )
    current, target = (resize_tensor(x.light().log(), grid_size) for x in (layers, overview))
    log_factor = F.interpolate((target - current)[None], (height, width), mode="bicubic")[0]
    return rescale_light(layers, log_factor.exp())


def adjust_albedo_contrast(layers: Layers, contrast: float) -> Layers:
    """Raise the albedo's lightness to the power `contrast`, keeping hues and the geometric mean."""
    log_lightness = (layers.albedo.mean(0, keepdim=True) + LOG_OFFSET).log()
    return rescale_light(layers, ((1 - contrast) * (log_lightness - log_lightness.mean())).exp())
