"""The TIFF decoder. tifffile parses the container, and imagecodecs decompresses the pixels."""

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipd.errors import InputError
from ipd.images.formats import DecodedImage
from ipd.images.metadata import ExifSummary, parse_exif, select_converter
from ipd.images.pixels import (
    apply_exif_orientation,
    check_image_size,
    expand_bit_depth,
    fill_non_finite,
    to_unit_range,
    unpremultiply_alpha,
)
from ipd.images.profiles import (
    SRGB_CHROMATICITIES,
    ColourConverter,
    convert_from_lab,
    convert_from_primaries,
)

_CHANNEL_COUNTS = {
    **dict.fromkeys(("MINISBLACK", "MINISWHITE", "PALETTE"), 1),
    **dict.fromkeys(("RGB", "YCBCR", "CIELAB", "ICCLAB"), 3),
    "SEPARATED": 4,
}
"""The number of colour channels for each supported photometric interpretation."""
_CMYK_INK_SET = 1
_JPEG_COMPRESSION = 7


@contextlib.contextmanager
def open_tiff(data: bytes) -> Iterator[list[Any]]:
    """Yield the pages of a TIFF file, each followed by its sub-IFDs."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            yield [page for parent in file.pages for page in (parent, *(parent.pages or ()))]
    except (TypeError, KeyError, ZeroDivisionError, OverflowError) as error:
        raise OSError(f"a tag is corrupt: {error}") from error


def read_tag_numbers(page: Any, tag_code: int | str, default: Any = ()) -> np.ndarray:
    """Return the values of a numeric tag as a 1D float array, or `default` if it is missing."""
    if (tag := page.tags.get(tag_code)) is None:
        return np.ravel(default).astype(float)
    values = np.frombuffer(tag.astuple()[3], page.parent.byteorder + tag.dataformat[-1])
    is_rational = tag.dataformat[0] == "2"
    return values[::2] / values[1::2] if is_rational else values.astype(float)


def read_page_samples(page: Any) -> np.ndarray:
    """Return the stored samples of `page` as (H, W, C)."""
    check_image_size(page.imagelength, page.imagewidth)
    if page.imagedepth > 1:
        raise InputError(f"a volume of {page.imagedepth} slices is not supported")
    segment_ends = np.add(page.dataoffsets, page.databytecounts)
    if segment_ends.max(initial=0) > page.parent.filehandle.size:
        raise InputError("the file is truncated or corrupt")
    planes = page.asarray(squeeze=False)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


def _select_main_page(pages: list[Any]) -> Any:
    """Return the largest page, ignoring thumbnails, pyramid levels and masks."""
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    if not pages:
        raise InputError("the file is truncated or corrupt")
    pixel_counts = [page.imagelength * page.imagewidth for page in pages]
    if (page_count := pixel_counts.count(max(pixel_counts))) > 1:
        raise InputError(
            f"a TIFF with {page_count} pages of the same size is not supported. Save one page."
        )
    return pages[pixel_counts.index(max(pixel_counts))]


def _get_photometric_name(page: Any) -> str:
    """Return a key of `_CHANNEL_COUNTS`, or raise InputError if the layout is not supported."""
    name = getattr(page.photometric, "name", str(page.photometric))
    if name not in _CHANNEL_COUNTS:
        raise InputError(f"the TIFF photometric interpretation {name} is not supported")
    channel_count, sample_count = _CHANNEL_COUNTS[name], page.samplesperpixel
    if sample_count < channel_count or (channel_count == 1 and sample_count > 2):
        raise InputError(f"a {name} TIFF with {sample_count} samples per pixel is not supported")
    if name == "SEPARATED" and page.tags.valueof("InkSet", _CMYK_INK_SET) != _CMYK_INK_SET:
        raise InputError("a TIFF with inks other than CMYK is not supported")
    data_type = page.dtype
    is_float = data_type is not None and data_type.kind == "f"
    if is_float and name not in ("RGB", "MINISBLACK"):
        raise InputError(f"a {name} TIFF with floating-point samples is not supported")
    if not is_float and data_type not in (bool, np.uint8, np.uint16):
        raise InputError(f"pixels must be uint8, uint16 or float, not {data_type}")
    return name


def _read_ycbcr_as_rgb(page: Any, data: bytes, orientation: int) -> np.ndarray:
    """Decode with libtiff, since tifffile converts YCbCr only in JPEG-compressed files."""
    from imagecodecs import tiff_decode

    if page.is_subifd:
        raise InputError("a YCbCr image in a TIFF sub-IFD is not supported")
    check_image_size(page.imagelength, page.imagewidth)
    flipped = tiff_decode(data, page.index, asrgb=True)[..., :3]
    # libtiff has applied the flips of `orientation`, but not its transposition.
    return apply_exif_orientation(flipped, (orientation - 1) % 4 + 1)


def _read_colour_channels(page: Any, photometric: str) -> np.ndarray:
    """Return (H, W, C) grey, RGB, CMYK or Lab values that span their data type's range."""
    from tifffile import EXTRASAMPLE

    samples = read_page_samples(page)
    if photometric == "PALETTE":
        palette = read_tag_numbers(page, "ColorMap").reshape(3, -1).T
        # Some writers store 8-bit values in the 16-bit palette, which libtiff also accepts.
        palette = palette.astype(np.uint8 if palette.max() < 256 else np.uint16)
        return palette.take(samples[..., 0], axis=0)
    if samples.dtype.kind != "f":
        samples = expand_bit_depth(samples, page.bitspersample)
    pixels = samples[..., : _CHANNEL_COUNTS[photometric]]
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        pixels = unpremultiply_alpha(pixels, samples[..., pixels.shape[2]])
    return ~pixels if photometric == "MINISWHITE" else pixels


def _convert_lab(pixels: np.ndarray, *, is_signed: bool) -> np.ndarray:
    """Convert 8- or 16-bit Lab. CIELAB stores a* and b* as signed, and ICCLAB with an offset."""
    step = 256 ** (pixels.itemsize - 1)
    chroma = pixels[..., 1:] ^ (128 * step) if is_signed else pixels[..., 1:]
    max_lightness = np.iinfo(pixels.dtype).max if is_signed else 255 * step
    lightness = pixels[..., :1] * np.float32(100 / max_lightness)
    return convert_from_lab(np.dstack([lightness, chroma / np.float32(step) - 128]))


def _convert_by_colorimetry_tags(
    pixels: np.ndarray, chromaticities: list[float], transfer_tables: np.ndarray
) -> np.ndarray:
    """Convert RGB or grey `pixels`. `transfer_tables` has the shape (0, 1 or 3, level count)."""
    if not len(transfer_tables) or pixels.dtype.kind == "f":
        curve = 1.0 if pixels.dtype.kind == "f" else "srgb"
        return convert_from_primaries(pixels, chromaticities, curve)  # type: ignore[arg-type]
    levels = np.linspace(0, 1, transfer_tables.shape[1])
    channels = [
        np.interp(channel, levels, transfer_tables[index % len(transfer_tables)] / 65535)
        for index, channel in enumerate(np.moveaxis(to_unit_range(pixels), -1, 0))
    ]
    return convert_from_primaries(np.dstack(channels).astype(np.float32), chromaticities, 1.0)


def _select_tiff_converter(page: Any, photometric: str, data: bytes) -> ColourConverter:
    if photometric in ("CIELAB", "ICCLAB"):
        return functools.partial(_convert_lab, is_signed=photometric == "CIELAB")
    colorimetry_tags = ("PrimaryChromaticities", "WhitePoint", "TransferFunction")
    if not page.iccprofile and any(name in page.tags for name in colorimetry_tags):
        primaries = read_tag_numbers(page, "PrimaryChromaticities", SRGB_CHROMATICITIES[:6])
        white_point = read_tag_numbers(page, "WhitePoint", SRGB_CHROMATICITIES[6:])
        tables = read_tag_numbers(page, "TransferFunction").reshape(-1, 2**page.bitspersample)
        return functools.partial(
            _convert_by_colorimetry_tags,
            chromaticities=[*primaries, *white_point],
            transfer_tables=tables,
        )
    exif = parse_exif(data) if "ExifTag" in page.tags else ExifSummary()
    return select_converter({"icc_profile": page.iccprofile}, exif, {})


def decode_tiff(path: Path) -> DecodedImage:
    """Decode the main page of a TIFF file."""
    with open_tiff(data := path.read_bytes()) as pages:
        page = _select_main_page(pages)
        photometric = _get_photometric_name(page)
        orientation = int(page.tags.valueof("Orientation", 1))
        if photometric == "YCBCR" and page.compression != _JPEG_COMPRESSION:
            pixels = _read_ycbcr_as_rgb(page, data, orientation)
        else:
            pixels = _read_colour_channels(page, photometric)
        if photometric == "SEPARATED" and not page.iccprofile:
            pixels = (~pixels[..., :3] * to_unit_range(~pixels[..., 3:])).astype(pixels.dtype)
        converter = _select_tiff_converter(page, photometric, data)
    return DecodedImage(
        apply_exif_orientation(fill_non_finite(pixels, path), orientation), converter
    )
