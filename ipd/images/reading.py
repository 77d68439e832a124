"""Reading image files of any supported format."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ipd.errors import InputError
from ipd.images.exr import decode_exr
from ipd.images.formats import (
    DecodedImage,
    decode_avif,
    decode_heic,
    decode_npy,
    decode_pillow_image,
    decode_radiance,
    decode_with_opencv,
)
from ipd.images.pixels import MAX_MEGAPIXELS
from ipd.images.raw import (
    RAW_SUFFIXES,
    decode_raw,
    decode_sensor_image,
    decode_sensor_matrix,
    is_raw_file,
)
from ipd.images.tiff import decode_tiff

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".exr", ".hdr", ".npy", *RAW_SUFFIXES),
)
_DECODERS_BY_SIGNATURE = {
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): decode_tiff,
    (b"v/1\1",): decode_exr,
    (b"#?RADIANCE", b"#?RGBE"): decode_radiance,
    (b"\x93NUMPY",): decode_npy,
}
_HEADER_BYTES = 64
_DECODING_ERRORS = (
    *(OSError, ValueError, RuntimeError, EOFError, IndexError, SyntaxError),
    *(cv2.error, struct.error, zlib.error),
)


def _select_decoder(path: Path) -> Callable[[Path], DecodedImage]:
    """Select by the file's signature, since downloads and exports often have the wrong suffix.

    Raw files are selected by suffix, because most of them have the signature of TIFF.
    """
    if is_raw_file(path):
        return decode_raw
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header[4:8] == b"ftyp":
        brands = header[8 : int.from_bytes(header[:4])]
        return decode_avif if b"avif" in brands or b"avis" in brands else decode_heic
    for signatures, decoder in _DECODERS_BY_SIGNATURE.items():
        if header.startswith(signatures):
            return decoder
    return decode_with_opencv


@contextlib.contextmanager
def _translate_errors(path: Path | str) -> Iterator[None]:
    """Convert the errors of a decoder to an InputError that starts with `path`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(
            f"{path}: the image exceeds the limit of {MAX_MEGAPIXELS} megapixels."
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ModuleNotFoundError as error:  # a GPU image may lack the codec libraries
        raise InputError(f"{path}: reading this format requires the package {error.name}") from None
    except _DECODING_ERRORS as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from error


def read_image(path: Path, *, srgb: bool = True) -> np.ndarray:
    """Read an image file, apply its orientation tag and colour profile, and discard its alpha.

    Args:
        path: The file. Its content selects the decoder, except that a raw file needs its suffix.
        srgb: If False, treat the stored values as linear, whatever colour space the file declares.

    Returns:
        An (H, W, 3) float32 image in linear sRGB. Its values are in [0, 1], except that float, PQ
        and HLG files and PNGs from `write_image` can exceed 1.

    Raises:
        InputError: The file is missing, corrupt, unsupported or larger than 80 megapixels.
    """
    with _translate_errors(path):
        return _select_decoder(path)(path).to_linear(srgb=srgb)


def read_pillow_image(image: Image.Image, *, srgb: bool = True) -> np.ndarray:
    """Convert a Pillow image as `read_image` converts a file, by the metadata in `image.info`."""
    with _translate_errors(getattr(image, "filename", "") or "PIL image"):
        return decode_pillow_image(image).to_linear(srgb=srgb)


def read_sensor_image(path: Path) -> np.ndarray:
    """Read a raw file as (H, W, 3) linear camera RGB in [0, 1], oriented but not white-balanced.

    Raises:
        InputError: The file is not a readable raw file.
    """
    with _translate_errors(path):
        return decode_sensor_image(path)


def read_sensor_matrix(path: Path) -> np.ndarray:
    """Return the (3, 3) matrix from the RGB of `read_sensor_image` to CIE XYZ.

    Raises:
        InputError: The file is not a readable raw file, or its camera has no known matrix.
    """
    with _translate_errors(path):
        return decode_sensor_matrix(path)
