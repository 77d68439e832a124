"""Decoders for JPEG, PNG, WebP, AVIF, HEIC, Radiance HDR, NPY and Pillow images.

A decoder returns the stored values, upright and without alpha, and their colour space. Libraries
other than OpenCV and Pillow are imported on first use, because a GPU image may not have them.
"""

import functools
import io
import re
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from ipd.errors import InputError
from ipd.images.exposure import read_png_scale
from ipd.images.metadata import ExifSummary, read_exif, read_png_chunks, select_converter
from ipd.images.pixels import (
    apply_exif_orientation,
    check_image_size,
    expand_bit_depth,
    to_linear,
    unpremultiply_alpha,
)
from ipd.images.profiles import ColourConverter, convert_from_primaries

SUPPORTED_FORMATS = "JPEG, PNG, WebP, HEIC, AVIF, TIFF, EXR, Radiance HDR, NPY and camera raw"
_OPENCV_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP", "GIF", "PPM")
_AVIF_CROP_BOX_HEADER = b"\0\0\0\x28clap"
_MAX_AVIF_PADDING_PX = 8
_BMP_V5_HEADER_BYTES = 124
_BMP_ICC_TYPES = (b"DEBM", b"KNIL")  # an embedded or a linked profile


class DecodedImage(NamedTuple):
    pixels: np.ndarray
    """(H, W) or (H, W, C) values in the file's data type."""
    convert: ColourConverter = to_linear
    """Converts `pixels` to linear sRGB. By default, integers are sRGB and floats are linear."""
    scale: float | np.ndarray = 1.0
    """The factor, or (H, W, 1) factors, to multiply the linear values by."""

    def to_linear(self, *, srgb: bool = True) -> np.ndarray:
        """Return the image in linear sRGB. If `srgb` is False, `pixels` are treated as linear."""
        image = self.convert(self.pixels) if srgb else to_linear(self.pixels, srgb=False)
        if isinstance(self.scale, np.ndarray) or self.scale != 1:
            image *= self.scale
        return image


def _open_header(data: bytes) -> Image.Image:
    """Parse the header of an image file with Pillow, and validate the image's size."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise OSError(f"it is corrupt, or its format is none of {SUPPORTED_FORMATS}") from None
    check_image_size(image.height, image.width)
    return image


def _apply_metadata(pixels: np.ndarray, info: dict[Any, Any], data: bytes) -> DecodedImage:
    """Combine `pixels` with Pillow's `info` and, for a PNG, the chunks in the file's `data`."""
    png_chunks = read_png_chunks(data)
    exif = read_exif(info, png_chunks)
    pixels = apply_exif_orientation(pixels, exif.orientation)
    scale = read_png_scale(info, png_chunks, pixels.shape[:2])
    return DecodedImage(pixels, select_converter(info, exif, png_chunks), scale)


def _check_opencv_support(image: Any, data: bytes) -> None:
    """Raise InputError if OpenCV would ignore the colour space or value range of the file."""
    if image.format not in _OPENCV_FORMATS:
        raise InputError(f"the format {image.format} is not supported, only {SUPPORTED_FORMATS}")
    if "icc_profile" in image.info and not image.info["icc_profile"]:
        raise InputError("the ICC profile is corrupt")
    if image.format == "BMP" and data[14] == _BMP_V5_HEADER_BYTES and data[70:74] in _BMP_ICC_TYPES:
        raise InputError("a BMP file with an ICC profile is not supported")
    if image.format == "PPM" and image.tile[0].codec_name != "raw":
        max_value = image.tile[0].args[-1]
        if isinstance(max_value, int) and max_value not in (255, 65535):
            raise InputError(f"a PPM file with the maximum value {max_value} is not supported")


def decode_with_opencv(path: Path) -> DecodedImage:
    """Decode JPEG, PNG or WebP. Pillow reads only the header, as it truncates 16-bit colour."""
    image = _open_header(data := path.read_bytes())
    _check_opencv_support(image, data)
    if image.mode == "CMYK" and "icc_profile" in image.info:  # OpenCV would return RGB
        return _apply_metadata(np.asarray(image), image.info, data)
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise InputError("the file is truncated or corrupt")
    return _apply_metadata(pixels[..., 2::-1] if pixels.ndim == 3 else pixels, image.info, data)


def _drop_alpha(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 else pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def _read_avif_info(data: bytes) -> dict[str, Any]:
    """Return the bit depth and the code points of an AVIF file, under pillow-heif's keys."""
    from imagecodecs import avif_info

    info = avif_info(data)
    nclx = {"color_primaries": info["primaries"], "transfer_characteristics": info["transfer"]}
    return {"bit_depth": info["bitspersample"], "nclx_profile": nclx}


def _check_avif_crop(data: bytes, size: tuple[int, ...]) -> None:
    """Raise InputError if the file crops more than codec padding, since libavif does not crop."""
    if (offset := data.find(_AVIF_CROP_BOX_HEADER)) < 0:
        return
    width, width_divisor, height, height_divisor = struct.unpack_from(">4I", data, offset + 8)
    crop_size = np.divide((height, width), np.maximum((height_divisor, width_divisor), 1))
    if (size - crop_size >= _MAX_AVIF_PADDING_PX).any():
        raise InputError("an AVIF file with a crop (`clap`) is not supported")


def decode_avif(path: Path) -> DecodedImage:
    """Decode AVIF with imagecodecs. Pillow presents the container's rotation as an EXIF tag."""
    from imagecodecs import avif_decode

    info = _open_header(data := path.read_bytes()).info | _read_avif_info(data)
    pixels = expand_bit_depth(_drop_alpha(avif_decode(data, 0)), info["bit_depth"])
    _check_avif_crop(data, pixels.shape[:2])
    return _apply_metadata(pixels, info, data)


def decode_heic(path: Path) -> DecodedImage:
    """Decode HEIC with libheif, which applies the container's rotation and crop."""
    try:
        import pillow_heif
    except ModuleNotFoundError:
        raise InputError(
            "reading HEIC requires the `heic` extra, which bundles a GPL library. "
            "Install it with `pip install pillow-heif`."
        ) from None
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    check_image_size(*file.size[::-1])
    pixels = np.asarray(file)
    if file.premultiplied_alpha:
        pixels = unpremultiply_alpha(pixels[..., :-1], pixels[..., -1])
    exif = ExifSummary(is_adobe_rgb=read_exif(file.info, {}).is_adobe_rgb)
    return DecodedImage(_drop_alpha(pixels), select_converter(file.info, exif, {}))


def decode_radiance(path: Path) -> DecodedImage:
    """Decode a Radiance HDR file. Without `PRIMARIES` it is linear sRGB, as its writers assume."""
    header, _, body = (data := path.read_bytes()).partition(b"\n\n")
    if b"FORMAT=32-bit_rle_xyze" in header:
        raise InputError("a Radiance file in XYZ (32-bit_rle_xyze) is not supported, only RGB")
    if not (size := re.match(rb"-Y (\d+) \+X (\d+)\n", body)):
        raise InputError("a Radiance file is supported only in the standard orientation, -Y +X")
    check_image_size(*map(int, size.groups()))
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise InputError("the file is truncated or corrupt")
    if not (primaries := re.search(rb"^PRIMARIES=(.*)", header, re.MULTILINE)):
        return DecodedImage(pixels[..., ::-1])
    chromaticities = tuple(map(float, primaries[1].split()))
    converter = functools.partial(convert_from_primaries, chromaticities=chromaticities, curve=1)
    return DecodedImage(pixels[..., ::-1], converter)


def decode_npy(path: Path) -> DecodedImage:
    return DecodedImage(np.load(path, mmap_mode="r"))


def decode_pillow_image(image: Image.Image) -> DecodedImage:
    """Return the pixels of a Pillow image, with the orientation and colour space in its `info`.

    Pillow discards CICP code points, so they are read from the file that `image` was opened from.
    """
    check_image_size(image.height, image.width)
    image.load()
    info: dict[Any, Any] = dict(image.info)
    data = b""
    path = Path(getattr(image, "filename", ""))
    if image.format in ("PNG", "AVIF") and path.is_file():
        data = path.read_bytes()
        info |= _read_avif_info(data) if image.format == "AVIF" else {}
    profile_space = (info.get("icc_profile") or b"")[16:20]
    if profile_space in (b"CMYK", b"Lab ") and image.mode != "CMYK":
        del info["icc_profile"]  # it no longer applies after a conversion to RGB
    if image.mode == "CMYK" and profile_space == b"CMYK":
        return _apply_metadata(np.asarray(image), info, data)
    if image.mode in ("1", "La"):
        image = image.convert("LA")
    elif image.mode in ("P", "PA", "RGBa"):
        image = image.convert("RGBA")
    elif image.mode in ("CMYK", "YCbCr", "HSV", "LAB"):
        image = image.convert("RGB")
    pixels = _drop_alpha(np.asarray(image))
    return _apply_metadata(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), info, data)
