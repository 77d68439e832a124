"""Writing image files, with colour space metadata where the format supports it."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from ipd.errors import InputError
from ipd.images.exposure import (
    PNG_GAIN_CHUNK,
    PNG_SCALE_KEY,
    choose_white_level,
    compress_highlights,
)
from ipd.images.exr import LINEAR_SRGB_INTEROP_ID
from ipd.images.pixels import to_srgb8
from ipd.images.profiles import SRGB_CHROMATICITIES


def _write_exr(path: Path, linear: np.ndarray) -> None:
    import OpenImageIO as oiio

    image = oiio.ImageBuf(np.ascontiguousarray(linear, np.float32))
    spec = image.specmod()
    # For float data, the default compression (zip) takes 8 times as long and saves less than 10%.
    spec.attribute("compression", "none")
    spec.attribute("chromaticities", "float[8]", SRGB_CHROMATICITIES)
    spec.attribute("colorInteropID", LINEAR_SRGB_INTEROP_ID)
    if not image.write(str(path)):
        raise OSError(image.geterror())


def _write_png(path: Path, linear: np.ndarray, *, brighten: bool) -> None:
    white_level = choose_white_level(linear, brighten=brighten)
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sRGB", b"\0")  # the byte selects the perceptual rendering intent
    chunks.add_text(PNG_SCALE_KEY, repr(white_level))
    if float(linear.max()) > white_level:
        linear, gain_chunk = compress_highlights(linear, white_level)
        chunks.add(PNG_GAIN_CHUNK, gain_chunk)
    image = Image.fromarray(to_srgb8(linear, white_level))
    image.save(path, "PNG", pnginfo=chunks, compress_type=zlib.Z_RLE)


def write_image(path: Path, linear: np.ndarray, *, brighten: bool = False) -> None:
    """Write an image in the format that the suffix of `path` selects.

    EXR and NPY store linear floats. PNG stores 8-bit sRGB of the image divided by a scale: its
    maximum if that is from 1 to 4, and above 4 a value that keeps its median visible. The PNG
    records the scale and the highlights that exceed it, and `read_image` restores both.

    Args:
        path: The output file, with the suffix .png, .exr or .npy.
        linear: An (H, W, 3) image in linear sRGB.
        brighten: Also scale a PNG by its median if it would be almost black. This suits shading.

    Raises:
        InputError: The suffix is not supported.
        OSError: The file cannot be written.
    """
    match path.suffix.lower():
        case ".npy":
            with path.open("wb") as file:
                np.save(file, linear)
        case ".exr":
            _write_exr(path, linear)
        case ".png":
            _write_png(path, linear, brighten=brighten)
        case _:
            raise InputError(f"{path}: the suffix must be .png, .exr or .npy")
