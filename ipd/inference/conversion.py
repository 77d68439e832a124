"""Conversion between the types that `ipd.decompose` accepts and linear (H, W, 3) arrays."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ipd.errors import InputError
from ipd.images import read_image, read_pillow_image, srgb_to_linear, to_linear
from ipd.inference.full_size import Decomposition

ArrayPhoto = str | os.PathLike[str] | np.ndarray | Image.Image
"""The types of photo whose layers are returned as arrays."""
Encoding = Literal["auto", "srgb", "linear"]
_MAX_SRGB_OVERSHOOT = 0.25
"""Bicubic resizing overshoots [0, 1] by less than this, and normalisation by more."""


class TensorDecomposition(NamedTuple):
    """A `Decomposition` as float32 tensors, channels first, on the device of the input.

    For a batch, every tensor has a leading dimension of size B. None of them has a gradient.
    """

    albedo: Tensor
    """Linear RGB of shape (3, H, W), from 0 to 1."""
    shading: Tensor
    """Linear RGB of shape (3, H, W)."""
    bars: Tensor | None
    """Of shape (3, H, W), if the model separates thin grooves."""
    residual: Tensor
    """A scalar."""
    cast: Tensor | None
    """Of shape (3,), if the `balance` setting is above 0."""


def _decode_array(pixels: np.ndarray, encoding: Encoding) -> np.ndarray:
    image = to_linear(pixels, srgb=encoding != "linear")
    if encoding != "srgb" or pixels.dtype.kind != "f":
        return image
    min_value, max_value = float(pixels.min()), float(pixels.max())
    if min_value < -_MAX_SRGB_OVERSHOOT or max_value > 1 + _MAX_SRGB_OVERSHOOT:
        raise InputError(
            f"expected sRGB floats from 0 to 1, got {min_value:.3g} to {max_value:.3g}. "
            'Undo any normalisation, or pass encoding="linear" for linear values.'
        )
    return srgb_to_linear(image.clip(0, 1))


def _decode_tensor(photo: Tensor, encoding: Encoding) -> np.ndarray:
    if photo.ndim != 3 or len(photo) not in (1, 3, 4):
        raise InputError(
            f"expected a tensor of shape (3, H, W) or (B, 3, H, W), got {tuple(photo.shape)}"
        )
    pixels = photo.detach().cpu().permute(1, 2, 0)
    pixels = pixels.float() if pixels.is_floating_point() else pixels
    return _decode_array(pixels.numpy(), "srgb" if encoding == "auto" else encoding)


def to_linear_photo(photo: ArrayPhoto | Tensor, encoding: Encoding) -> np.ndarray:
    """Convert one photo to a linear (H, W, 3) float32 array, as `ipd.decompose` documents.

    Raises:
        InputError: The type, shape or values of `photo` are invalid, or its file is unreadable.
    """
    if isinstance(photo, np.ndarray):
        return _decode_array(photo, encoding)
    if isinstance(photo, Tensor):
        return _decode_tensor(photo, encoding)
    if not isinstance(photo, str | os.PathLike | Image.Image):
        raise InputError(
            f"expected a path, a PIL image, an array or a tensor, got {type(photo).__name__}"
        )
    if encoding == "srgb":
        raise InputError(
            'encoding="srgb" is for arrays and tensors. A file or PIL image declares its colour '
            "space, and is sRGB by default."
        )
    if isinstance(photo, Image.Image):
        return read_pillow_image(photo, srgb=encoding == "auto")
    return read_image(Path(photo), srgb=encoding == "auto")


def _stack_field(
    values: Sequence[np.ndarray | float | None], device: torch.device
) -> Tensor | None:
    if values[0] is None:
        return None
    tensors = [torch.as_tensor(value, dtype=torch.float32) for value in values]
    batch = torch.stack(tensors).to(device)
    return batch.permute(0, 3, 1, 2).contiguous() if batch.ndim == 4 else batch


def to_tensor_layers(layers: Sequence[Decomposition], like: Tensor) -> TensorDecomposition:
    """Return the `layers` of the photo or batch `like`, with its layout and on its device."""
    fields = [_stack_field(values, like.device) for values in zip(*layers, strict=True)]
    if like.ndim == 3:
        fields = [None if field is None else field[0] for field in fields]
    return TensorDecomposition._make(fields)
