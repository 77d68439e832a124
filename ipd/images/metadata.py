"""EXIF tags and PNG chunks, which declare an image's orientation and colour space."""

import functools
import struct
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from ipd.images.pixels import to_linear
from ipd.images.profiles import (
    CICP_UNSPECIFIED,
    SRGB_CHROMATICITIES,
    ColourConverter,
    convert_from_cicp,
    convert_from_icc,
    convert_from_primaries,
    create_rejecting_converter,
)

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ADOBE_RGB_CHROMATICITIES = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, 0.3127, 0.3290)
_ADOBE_RGB_GAMMA = 563 / 256


class ExifSummary(NamedTuple):
    orientation: int = 1
    is_adobe_rgb: bool = False
    """A camera that is set to Adobe RGB embeds no profile, and records that only in EXIF."""


def parse_exif(block: bytes) -> ExifSummary:
    """Parse an EXIF block or a TIFF file. Tags that are missing or corrupt take their defaults."""
    exif, orientation = Image.Exif(), 1
    try:
        with warnings.catch_warnings(action="ignore"):
            exif.load(block)
            orientation = exif.get(ExifTags.Base.Orientation, 1)
            tags = exif.get_ifd(ExifTags.IFD.Exif)
            interop = exif.get_ifd(ExifTags.IFD.Interop) if ExifTags.IFD.Interop in tags else {}
    except (OSError, ValueError, TypeError, SyntaxError, struct.error):
        return ExifSummary(orientation)
    is_adobe_rgb = (
        interop.get(ExifTags.Interop.InteropIndex) == "R03"
        or tags.get(ExifTags.Base.ColorSpace) == 2
    )
    return ExifSummary(orientation, is_adobe_rgb)


def read_png_chunks(data: bytes) -> dict[bytes, memoryview]:
    """Return the chunks of a PNG file by type, or none for another format.

    Pillow ignores `cICP`, and reads an `eXIf` that follows the pixels only by decoding them.
    """
    chunks, offset = {}, len(PNG_SIGNATURE)
    while data.startswith(PNG_SIGNATURE) and offset + 12 <= len(data) and b"IEND" not in chunks:
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        chunks[chunk_type] = memoryview(data)[offset + 8 : offset + 8 + length]
        offset += length + 12
    return chunks


def read_exif(info: Mapping[Any, Any], png_chunks: Mapping[bytes, memoryview]) -> ExifSummary:
    """Find and parse an image's EXIF block. `info` is that attribute of a Pillow image."""
    return parse_exif(bytes(info.get("exif") or png_chunks.get(b"eXIf", b"")))


def create_cicp_converter(primaries_code: int, transfer_code: int) -> ColourConverter:
    return functools.partial(
        convert_from_cicp, primaries_code=int(primaries_code), transfer_code=int(transfer_code)
    )


def _create_png_cicp_converter(chunk: memoryview) -> ColourConverter | None:
    primaries_code, transfer_code, matrix_code, is_full_range = chunk
    if matrix_code or not is_full_range:
        return create_rejecting_converter(
            "the cICP chunk declares narrow-range or YCbCr values, which are not supported"
        )
    if primaries_code == transfer_code == CICP_UNSPECIFIED:
        return None
    return create_cicp_converter(primaries_code, transfer_code)


def _create_png_gamma_converter(info: Mapping[Any, Any]) -> ColourConverter:
    chrm = info.get("chromaticity")  # the white point comes first
    gamma = 1 / info["gamma"] if info.get("gamma") else 2.2
    return functools.partial(
        convert_from_primaries,
        chromaticities=(*chrm[2:], *chrm[:2]) if chrm else SRGB_CHROMATICITIES,
        curve="srgb" if abs(gamma - 2.2) < 0.01 else gamma,  # encoders write 2.2 for sRGB
    )


def select_converter(
    info: Mapping[Any, Any], exif: ExifSummary, png_chunks: Mapping[bytes, memoryview]
) -> ColourConverter:
    """Return the converter for the colour space declaration that has the highest precedence.

    Args:
        info: That attribute of a Pillow or pillow-heif image.
        exif: The image's EXIF tags.
        png_chunks: The result of `read_png_chunks`.
    """
    if b"cICP" in png_chunks and (converter := _create_png_cicp_converter(png_chunks[b"cICP"])):
        return converter
    if profile := info.get("icc_profile"):
        return functools.partial(convert_from_icc, profile=profile)
    if nclx := info.get("nclx_profile"):
        codes = (nclx["color_primaries"], nclx["transfer_characteristics"])
        if codes != (CICP_UNSPECIFIED, CICP_UNSPECIFIED):
            return create_cicp_converter(*codes)
    if "srgb" in info:
        return to_linear
    if "gamma" in info or "chromaticity" in info:
        return _create_png_gamma_converter(info)
    if exif.is_adobe_rgb:
        return functools.partial(
            convert_from_primaries, chromaticities=_ADOBE_RGB_CHROMATICITIES, curve=_ADOBE_RGB_GAMMA
        )
    return to_linear
