"""ONNX equivalents of OpenCV's and torch's resizing of (C, H, W) images.

A resize is a multiplication by one weight matrix per axis.
"""

from collections.abc import Callable

import numpy as np

from ipd.onnx_export.graph import SymbolicTensor, arange

ImageSize = tuple[SymbolicTensor, SymbolicTensor]
"""A height and a width, in pixels."""
_WeightFunction = Callable[..., SymbolicTensor]
"""Maps (column of output indices, row of input indices, output length, input length) to weights."""


def get_image_size(image: SymbolicTensor) -> ImageSize:
    return image.size(-2), image.size(-1)


def scale_to_long_edge(size: ImageSize, long_edge_px: int) -> ImageSize:
    """Return the size that has the aspect ratio of `size` and a long edge of `long_edge_px`."""
    max_length = size[0].maximum(size[1]).to(np.float64)
    height, width = ((length * long_edge_px).to(np.float64) / max_length for length in size)
    return height.round().maximum(1).to(np.int64), width.round().maximum(1).to(np.int64)


def _resize_separably(
    image: SymbolicTensor, size: ImageSize, compute_weights: _WeightFunction
) -> SymbolicTensor:
    matrices = []
    for lengths in zip(size, get_image_size(image), strict=True):
        output_px, input_px = (length.to(np.float64) for length in lengths)
        indices = arange(output_px).unsqueeze(1), arange(input_px).unsqueeze(0)
        weights = compute_weights(*indices, output_px, input_px).clamp(min=0)
        matrices.append((weights / weights.sum(1, keepdim=True)).to(np.float32))
    return matrices[0] @ image @ matrices[1].permute(1, 0)


def resize_antialiased(image: SymbolicTensor, size: ImageSize) -> SymbolicTensor:
    """Resize with a triangle filter, as `ipd.inference.averaging.resize_tensor` does."""

    def compute_weights(
        i: SymbolicTensor, j: SymbolicTensor, output_px: SymbolicTensor, input_px: SymbolicTensor
    ) -> SymbolicTensor:
        stride = input_px / output_px
        return 1 - (j + 0.5 - (i + 0.5) * stride).abs() / stride.maximum(1)

    return _resize_separably(image, size, compute_weights)


def resize_like_opencv(image: SymbolicTensor, size: ImageSize) -> SymbolicTensor:
    """Resize as `ipd.images.resize_image` does."""
    height, width = get_image_size(image)
    is_downscaling = size[0] * size[1] < height * width
    is_any_axis_longer = (size[0] - height).maximum(size[1] - width) > 0

    def compute_weights(
        i: SymbolicTensor, j: SymbolicTensor, output_px: SymbolicTensor, input_px: SymbolicTensor
    ) -> SymbolicTensor:
        scale = output_px / input_px
        stride = 1 / scale
        area_weights = (j + 1).minimum((i + 1) * stride) - j.maximum(i * stride)
        # If either axis gets longer, INTER_AREA interpolates between two neighbours on both axes.
        lower_index = (i * stride).floor()
        fraction = (i + 1 - (lower_index + 1) * scale).clamp(min=0)
        area_centre = lower_index + fraction - fraction.floor()
        centre = area_centre.where(is_downscaling, (i + 0.5) * stride - 0.5)
        linear_weights = 1 - (j - centre.clamp(0, input_px - 1)).abs()
        return linear_weights.where(
            is_any_axis_longer, area_weights.where(is_downscaling, linear_weights)
        )

    return _resize_separably(image, size, compute_weights)
