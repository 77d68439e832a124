"""The decoder for camera raw files. LibRaw runs with no tone curve and no automatic brightening."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipd.errors import InputError
from ipd.images.dng import prepare_dng
from ipd.images.formats import DecodedImage
from ipd.images.pixels import SRGB_TO_XYZ, check_image_size, to_linear
from ipd.images.profiles import create_rejecting_converter

RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc"),
    *(".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2"),
    *(".srf", ".srw"),
)
_MIN_SATURATION_FRACTION = 0.75
"""A camera's own saturation level is trusted from this fraction of LibRaw's white level."""
_NO_MATRIX_MESSAGE = "no RGB colour matrix is known for this camera"


def is_raw_file(path: Path) -> bool:
    return path.suffix.lower() in RAW_SUFFIXES


@contextlib.contextmanager
def _open_raw_file(path: Path) -> Iterator[Any]:
    import rawpy

    data = path.read_bytes()
    if path.suffix.lower() == ".dng":
        data = prepare_dng(data)
    try:
        with rawpy.RawPy() as raw:
            raw.open_buffer(io.BytesIO(data))
            check_image_size(raw.sizes.height, raw.sizes.width)
            yield raw
    except rawpy.LibRawError as error:
        raise OSError(f"LibRaw raised {type(error).__name__}") from error


def _get_saturation_level(raw: Any) -> int | None:
    """Return the level above black at which the camera reports that it clips, if it reports one.

    Many sensors clip below LibRaw's white level, which would turn their highlights magenta.
    """
    level = min(raw.camera_white_level_per_channel or [0])
    if not _MIN_SATURATION_FRACTION * raw.white_level <= level < raw.white_level:
        return None
    return int(level - max(raw.black_level_per_channel))


def _demosaic(raw: Any, **options: Any) -> np.ndarray:
    """Return (H, W, 3) linear values in [0, 1]. `options` are for rawpy's `postprocess`."""
    pixels = raw.postprocess(
        gamma=(1, 1),
        no_auto_bright=True,
        adjust_maximum_thr=0,  # the default stretches the brightest pixel to 1
        user_sat=_get_saturation_level(raw),
        output_bps=16,
        **options,
    )
    return to_linear(pixels, srgb=False)


def _has_colour_matrix(raw: Any) -> bool:
    return bool(raw.rgb_xyz_matrix.any() or raw.color_matrix.any())


def decode_raw(path: Path) -> DecodedImage:
    """Decode to linear sRGB, with the camera's colour matrix and the as-shot white balance."""
    with _open_raw_file(path) as raw:
        is_calibrated = raw.num_colors == 1 or _has_colour_matrix(raw)
        converter = to_linear if is_calibrated else create_rejecting_converter(_NO_MATRIX_MESSAGE)
        return DecodedImage(_demosaic(raw, use_camera_wb=True), converter)


def decode_sensor_image(path: Path) -> np.ndarray:
    """Decode to linear camera RGB, without white balance."""
    import rawpy

    with _open_raw_file(path) as raw:
        return _demosaic(raw, user_wb=[1, 1, 1, 1], output_color=rawpy.ColorSpace.raw)


def decode_sensor_matrix(path: Path) -> np.ndarray:
    """Return the (3, 3) matrix from linear camera RGB to CIE XYZ."""
    with _open_raw_file(path) as raw:
        xyz_to_camera = raw.rgb_xyz_matrix[:3].astype(float)
        # For DNG, LibRaw stores only a matrix from white-balanced RGB to sRGB, and that balance.
        camera_to_srgb = raw.color_matrix[:, :3] * raw.daylight_whitebalance[:3]
        if raw.num_colors != 3 or not _has_colour_matrix(raw):
            raise InputError(_NO_MATRIX_MESSAGE)
    return SRGB_TO_XYZ @ camera_to_srgb if camera_to_srgb.any() else np.linalg.inv(xyz_to_camera)
