"""Colour management. A file's colour space becomes an ICC profile, which Little CMS applies.

imagecodecs and Pillow both bundle Little CMS. Pillow's copy converts 8-bit pixels, so that ordinary
JPEG and PNG files can be read on a GPU image that lacks imagecodecs.
"""

import io
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageCms

from ipd.errors import InputError
from ipd.images.pixels import to_linear, to_rgb, to_unit_range

ColourConverter = Callable[[np.ndarray], np.ndarray]
"""Maps stored pixel values to an (H, W, 3) float32 image in linear sRGB."""
TransferCurve = float | Literal["srgb", "rec709"]
"""The exponent that decodes stored values, or the name of a standard curve."""

_D65 = (0.3127, 0.3290)
_ILLUMINANT_C = (0.310, 0.316)
SRGB_CHROMATICITIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, *_D65)
"""The CIE x and y of the red, green and blue primaries and of the white point."""
_CHROMATICITY_TOLERANCE = 2e-3
"""Encoders round the chromaticities of one colour space differently, by less than this."""

# The keys of these tables are coding-independent code points (CICP), from ITU-T H.273.
CICP_UNSPECIFIED = 2
_CHROMATICITIES_BY_CODE = {
    **dict.fromkeys((1, CICP_UNSPECIFIED), SRGB_CHROMATICITIES),
    4: (0.67, 0.33, 0.21, 0.71, 0.14, 0.08, *_ILLUMINANT_C),  # NTSC
    5: (0.64, 0.33, 0.29, 0.60, 0.15, 0.06, *_D65),  # PAL
    **dict.fromkeys((6, 7), (0.63, 0.34, 0.31, 0.595, 0.155, 0.07, *_D65)),  # SMPTE 170M
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65),  # BT.2020
    11: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.314, 0.351),  # DCI-P3
    12: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, *_D65),  # Display P3
}
_CURVES_BY_CODE: dict[int, TransferCurve] = {
    **dict.fromkeys((1, 6, 14, 15), "rec709"),
    **dict.fromkeys((13, CICP_UNSPECIFIED), "srgb"),
    4: 2.2,
    5: 2.8,
    8: 1.0,
}
_HDR_WHITE_NITS = 203
"""The luminance of diffuse white, from ITU-R BT.2408. It is an HLG signal of 0.75."""


def is_srgb(chromaticities: Sequence[float]) -> bool:
    return np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=_CHROMATICITY_TOLERANCE)


def _transform_8_bit(pixels: np.ndarray, profile: bytes) -> np.ndarray:
    image = Image.fromarray(pixels, "CMYK" if pixels.shape[2:] == (4,) else None)
    source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
    intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
    transform = ImageCms.buildTransform(source, target, image.mode, "RGB", intent)
    return to_linear(np.asarray(transform.apply(image)))


def _transform_to_float(pixels: np.ndarray, profile: bytes, space: str | None = None) -> np.ndarray:
    from imagecodecs import CMS, cms_profile, cms_transform

    return cms_transform(
        np.ascontiguousarray(pixels, np.float32 if pixels.dtype.kind == "f" else None),
        profile,
        cms_profile("linearrgb"),
        colorspace=space,
        planar=False,
        outcolorspace="rgb",
        outdtype=np.float32,
        intent=CMS.INTENT.RELATIVE_COLORIMETRIC,
    )


def _match_profile_channels(pixels: np.ndarray, profile: bytes) -> np.ndarray:
    """Return grey, RGB or CMYK `pixels` with the number of channels that `profile` describes."""
    if profile[36:40] != b"acsp":
        raise InputError("the ICC profile is corrupt")
    profile_space = profile[16:20].decode("ascii", "replace").strip()
    pixel_space = "CMYK" if pixels.shape[2:] == (4,) else "RGB"
    if profile_space == pixel_space:
        return pixels if pixel_space == "CMYK" else to_rgb(pixels)
    if (profile_space, pixel_space) == ("GRAY", "RGB"):
        rgb = to_rgb(pixels)
        if (rgb == rgb[..., :1]).all():
            return rgb[..., 0]
    raise InputError(
        f"the ICC profile is for {profile_space} pixels, but the image is {pixel_space}. "
        "Remove the profile, or assign the correct one."
    )


def convert_from_icc(pixels: np.ndarray, profile: bytes) -> np.ndarray:
    """Convert grey, RGB or CMYK `pixels`, without alpha, from the colour space of `profile`.

    Colours outside the sRGB gamut are clipped. The result can exceed 1 only for float `pixels`.
    """
    pixels = _match_profile_channels(pixels, profile)
    try:
        if pixels.dtype == np.uint8:
            return _transform_8_bit(pixels, profile)
        linear = _transform_to_float(pixels, profile)
    except (OSError, RuntimeError, ImageCms.PyCMSError):
        raise InputError("the ICC profile is corrupt") from None
    return to_linear(linear if pixels.dtype.kind == "f" else linear.clip(0, 1, out=linear))


def convert_from_lab(lab: np.ndarray) -> np.ndarray:
    """Convert float CIELAB values, with L* from 0 to 100. Their reference white becomes sRGB's."""
    from imagecodecs import cms_profile

    return to_linear(_transform_to_float(lab, cms_profile("lab4"), "lab").clip(0, 1))


def convert_from_primaries(
    pixels: np.ndarray, chromaticities: Sequence[float], curve: TransferCurve
) -> np.ndarray:
    """Convert grey or RGB `pixels`. The white point of `chromaticities` becomes sRGB's."""
    if is_srgb(chromaticities) and curve == ("srgb" if pixels.dtype.kind == "u" else 1):
        return to_linear(pixels)
    from imagecodecs import cms_profile

    profile = cms_profile(
        "rgb",
        primaries=chromaticities[:6],
        whitepoint=chromaticities[6:],
        gamma=None if isinstance(curve, str) else curve,
        transferfunction=curve if isinstance(curve, str) else None,
    )
    return convert_from_icc(pixels, profile)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Apply the PQ EOTF of ITU-R BT.2100, table 4. Diffuse white becomes 1."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return ratio ** (1 / 0.1593017578125) * (10_000 / _HDR_WHITE_NITS)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Apply the inverse HLG OETF of ITU-R BT.2100, table 5. Diffuse white becomes 1."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, highlights) / 0.26496256


_HDR_DECODERS_BY_CODE = {16: _decode_pq, 18: _decode_hlg}


def convert_from_cicp(pixels: np.ndarray, primaries_code: int, transfer_code: int) -> np.ndarray:
    """Convert integer `pixels` whose colour space is declared by ITU-T H.273 code points.

    Raises:
        InputError: A code point is not supported.
    """
    if primaries_code not in _CHROMATICITIES_BY_CODE:
        raise InputError(f"the colour primaries with CICP code {primaries_code} are not supported")
    chromaticities = _CHROMATICITIES_BY_CODE[primaries_code]
    if decode_hdr := _HDR_DECODERS_BY_CODE.get(transfer_code):
        levels = to_unit_range(np.arange(np.iinfo(pixels.dtype).max + 1, dtype=pixels.dtype))
        table = decode_hdr(levels.astype(float)).astype(np.float32)
        return convert_from_primaries(table[pixels], chromaticities, 1.0)
    if transfer_code not in _CURVES_BY_CODE:
        raise InputError(f"the transfer function with CICP code {transfer_code} is not supported")
    return convert_from_primaries(pixels, chromaticities, _CURVES_BY_CODE[transfer_code])


def create_rejecting_converter(message: str) -> ColourConverter:
    """Return a converter that raises InputError. The stored values can still be read as linear."""

    def reject_pixels(pixels: np.ndarray) -> np.ndarray:
        raise InputError(message)

    return reject_pixels
