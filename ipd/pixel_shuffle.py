"""Faster equivalents of torch's `pixel_unshuffle` and `pixel_shuffle` for channels-last networks.

Convolutions are fastest on channels-last tensors, and all other operations on planar ones. On a
CPU, torch converts the layout and shuffles in two element-wise passes, which takes a tenth of a
training step. This module does both in one pass. The elements in one row of a pixel block are
adjacent in both layouts, so they are copied as a single element of a wider dtype.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_DTYPES_BY_SIZE = {4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _to_channels(planes: Tensor, factor: int) -> Tensor:
    rows = planes.contiguous().view(_DTYPES_BY_SIZE[factor * planes.itemsize])
    columns = [plane[:, row::factor] for plane in rows.unbind(1) for row in range(factor)]
    return torch.stack(columns, dim=3).view(planes.dtype).permute(0, 3, 1, 2)


def _to_planes(blocks: Tensor, factor: int) -> Tensor:
    batch_size, _, height, width = blocks.shape
    rows = blocks.permute(0, 2, 3, 1).contiguous().view(_DTYPES_BY_SIZE[factor * blocks.itemsize])
    rows = rows.view(batch_size, height, width, -1, factor).permute(0, 3, 1, 4, 2)
    return rows.contiguous().flatten(2, 3).view(blocks.dtype)


class _Permutation(torch.autograd.Function):
    """A permutation of elements, whose gradient is the inverse permutation."""

    @staticmethod
    def forward(context: Any, x: Tensor, factor: int, permute: Any, invert: Any) -> Tensor:
        context.factor, context.invert = factor, invert
        return permute(x, factor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.invert(gradient, context.factor), None, None, None


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def unshuffle_pixels(planes: Tensor, factor: int, weight: Tensor) -> Tensor:
    """Rearrange (B, C, H, W) to (B, C·factor², H / factor, W / factor).

    The result has the memory format of `weight`, the kernel of the convolution that follows.
    """
    if weight.is_contiguous():
        return F.pixel_unshuffle(planes, factor)
    if _is_eager_cpu(planes):
        return _Permutation.apply(planes, factor, _to_channels, _to_planes)
    return F.pixel_unshuffle(planes, factor).contiguous(memory_format=torch.channels_last)


def shuffle_pixels(blocks: Tensor, factor: int) -> Tensor:
    """Invert `unshuffle_pixels`. The result is contiguous."""
    if _is_eager_cpu(blocks) and not blocks.is_contiguous():
        return _Permutation.apply(blocks, factor, _to_planes, _to_channels)
    return F.pixel_shuffle(blocks.contiguous(), factor)
