"""Operations on image arrays: sRGB conversion, validation and resizing."""

import functools
import logging
from pathlib import Path

import cv2
import numpy as np

from ipd.errors import InputError

logger = logging.getLogger(__name__)

MAX_MEGAPIXELS = 80
GAMMA = 2.2
"""The networks operate on linear ** (1 / GAMMA). A pure power law preserves albedo × shading."""
SRGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
"""The matrix from linear sRGB to CIE XYZ, from IEC 61966-2-1."""
MAX_NON_FINITE_FRACTION = 0.01
"""Renderers leave isolated NaN and infinite pixels. A larger fraction indicates a broken file."""
_VALUES_PER_STRIP = 2**16


def srgb_to_linear(encoded: np.ndarray) -> np.ndarray:
    """Decode sRGB values in [0, 1] to linear values."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def linear_to_srgb(linear: np.ndarray) -> np.ndarray:
    """Encode linear values with the sRGB transfer function. The result is not clipped to [0, 1]."""
    return np.where(
        linear <= 0.0031308, linear * 12.92, 1.055 * linear.clip(0) ** (1 / 2.4) - 0.055
    )


@functools.cache
def _build_decoding_table(level_count: int, srgb: bool) -> np.ndarray:
    values = np.linspace(0, 1, level_count)
    return (srgb_to_linear(values) if srgb else values).astype(np.float32)


def check_image_size(height: int, width: int) -> None:
    """Raise InputError if an image of this size exceeds MAX_MEGAPIXELS."""
    if height * width > MAX_MEGAPIXELS * 10**6:
        raise InputError(
            f"{width}×{height} exceeds the limit of {MAX_MEGAPIXELS} megapixels. "
            "Downscale the image."
        )


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Convert grey or RGB pixels, with or without alpha, to (H, W, 3). Values are unchanged."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or pixels.size == 0:
        raise InputError(f"an image must have the shape H×W or H×W×3, not {pixels.shape}")
    check_image_size(*pixels.shape[:2])
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)


def to_linear(pixels: np.ndarray, *, srgb: bool = True) -> np.ndarray:
    """Convert an array of pixels to an (H, W, 3) float32 linear image.

    Args:
        pixels: Grey, RGB or RGBA values. uint8 and uint16 are mapped to [0, 1]. Floats are already
            linear, and negative ones are set to 0.
        srgb: Whether integers are sRGB-encoded. Otherwise they are linear.

    Raises:
        InputError: The shape, size or data type is unsupported, or a value is not finite.
    """
    pixels = to_rgb(pixels)
    if pixels.dtype in (np.uint8, np.uint16):
        return _build_decoding_table(np.iinfo(pixels.dtype).max + 1, srgb)[pixels]
    if pixels.dtype.kind != "f":
        raise InputError(f"pixels must be uint8, uint16 or float, not {pixels.dtype}")
    if not np.isfinite(pixels).all():
        raise InputError("some pixels are NaN or infinite")
    return np.maximum(np.asarray(pixels), 0, dtype=np.float32, order="C")


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """Map unsigned integers to float32 in [0, 1]. Floats are returned unchanged."""
    return pixels if pixels.dtype.kind == "f" else pixels / np.float32(np.iinfo(pixels.dtype).max)


def expand_bit_depth(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return integers of `bit_depth` bits as uint8 or uint16 that span the data type's range."""
    if bit_depth in (8, 16):
        return pixels
    return (pixels * np.float32(65535 / (2**bit_depth - 1)) + 0.5).astype(np.uint16)


def unpremultiply_alpha(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Divide (H, W, C) `pixels` by (H, W) `alpha`, except where it is 0."""
    opacity = to_unit_range(alpha)[..., None].astype(np.float32)
    colours = pixels / np.where(opacity > 0, opacity, 1)
    if pixels.dtype.kind == "f":
        return colours
    return (colours + 0.5).clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return `pixels` upright. An `orientation` outside 2 to 8 leaves them unchanged."""
    if orientation not in range(2, 9):
        return pixels
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    row_step, column_step = ((1, 1), (1, -1), (-1, -1), (-1, 1))[(int(orientation) - 1) % 4]
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def compute_max_channel(image: np.ndarray) -> np.ndarray:
    """Return the (H, W) maximum of the three channels, several times faster than `max(axis=2)`."""
    # mypy takes minutes to resolve NumPy's overloads if the slices are nested in the calls.
    red, green, blue = np.moveaxis(image, -1, 0)
    return np.maximum(np.maximum(red, green), blue)


def fill_non_finite(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Replace NaN and infinite (H, W, C) `pixels` by the mean of their neighbours, with a warning.

    Raises:
        InputError: More than MAX_NON_FINITE_FRACTION of the pixels of the file `path` are affected.
    """
    if pixels.dtype.kind != "f" or np.isfinite(pixels).all():
        return pixels
    is_missing = ~np.isfinite(pixels).all(axis=2)
    summary = f"{is_missing.sum():,} of {is_missing.size:,} pixels are NaN or infinite"
    if is_missing.mean() > MAX_NON_FINITE_FRACTION:
        raise InputError(f"{summary}, and at most {MAX_NON_FINITE_FRACTION:.0%} can be filled in")
    logger.warning("%s: %s, and were filled in from their neighbours.", path, summary)
    pixels = np.where(is_missing[..., None], 0, pixels).astype(np.float32)
    rows, columns = np.nonzero(is_missing)
    row_offsets, column_offsets = np.mgrid[-1:2, -1:2].reshape(2, -1, 1)
    while rows.size:  # each pass fills the border of every remaining hole
        neighbours = (
            (rows + row_offsets).clip(0, pixels.shape[0] - 1),
            (columns + column_offsets).clip(0, pixels.shape[1] - 1),
        )
        valid_counts = (~is_missing[neighbours]).sum(axis=0)
        pixels[rows, columns] = pixels[neighbours].sum(axis=0) / valid_counts.clip(1)[:, None]
        is_missing[rows, columns] = is_unfilled = valid_counts == 0
        rows, columns = rows[is_unfilled], columns[is_unfilled]
    return pixels


def split_into_strips(image: np.ndarray) -> list[slice]:
    """Return slices of rows that each fit in the CPU cache, to avoid large temporary arrays."""
    row_count = max(1, _VALUES_PER_STRIP // image[0].size)
    return [slice(top, top + row_count) for top in range(0, len(image), row_count)]


def to_srgb8(linear: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """Clip `linear / scale` to [0, 1], and encode it as uint8 sRGB."""
    encoded = np.empty(linear.shape, np.uint8)
    for rows in split_into_strips(linear):
        encoded[rows] = linear_to_srgb((linear[rows] / np.float32(scale)).clip(0, 1)) * 255 + 0.5
    return encoded


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize by area averaging if the pixel count decreases, and bilinearly otherwise."""
    is_downscaling = height * width < image.shape[0] * image.shape[1]
    interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)


def rescale_image(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize both sides by `factor`, to at least 1 px each."""
    height, width = (max(1, round(length * factor)) for length in image.shape[:2])
    return resize_image(image, height, width)
