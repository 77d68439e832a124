"""The layouts, compressions and colour spaces of TIFF."""

import colour
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from ipd.errors import InputError
from ipd.images import read_image, srgb_to_linear
from tests.helpers.image_files import (
    CHROMATICITIES,
    IMAGE,
    assert_matches_test_image,
    compute_rgb_to_d50,
    convert_primaries,
    encode_pixels,
)

PIXELS_8, PIXELS_16 = (encode_pixels("sRGB", IMAGE, dtype) for dtype in (np.uint8, np.uint16))
LAB = colour.XYZ_to_Lab(IMAGE @ compute_rgb_to_d50("sRGB").T, (0.3457, 0.3585))
RATIONALS = (np.ravel(CHROMATICITIES["Adobe RGB"]) * 10_000).round().astype(int)
ADOBE_RGB_TAGS = [
    (319, "2I", 6, [part for value in RATIONALS[:6] for part in (value, 10_000)]),
    (318, "2I", 2, [part for value in RATIONALS[6:] for part in (value, 10_000)]),
    (301, "H", 65536, (np.linspace(0, 1, 65536) ** 2 * 65535).round().astype(np.uint16).tobytes()),
]


def to_integers(values, dtype):
    return values.round().astype(int).astype(dtype)


def premultiply(pixels, max_value):
    return np.dstack([pixels * 0.4, np.full(pixels.shape[:2], 0.4 * max_value)]).astype(
        pixels.dtype
    )


LAYOUTS = {
    "zstd": (PIXELS_16, {"compression": "zstd", "predictor": True}),
    "webp": (PIXELS_8, {"compression": "webp"}),
    "jpeg": (PIXELS_8, {"compression": "jpeg"}),
    "jpeg xl": (PIXELS_16, {"compression": "jpegxl"}),
    "tiled BigTIFF": (PIXELS_16, {"tile": (48, 48), "bigtiff": True, "byteorder": ">"}),
    "planar 10 bits": (
        (PIXELS_16 >> 6).transpose(2, 0, 1),
        {"planarconfig": "separate", "bitspersample": 10},
    ),
    "half floats": (IMAGE.astype(np.float16), {}),
    "premultiplied": (premultiply(PIXELS_16, 65535), {"extrasamples": ["assocalpha"]}),
    "premultiplied floats": (premultiply(IMAGE, 1), {"extrasamples": ["assocalpha"]}),
    "extra channels": (
        np.dstack([PIXELS_8, PIXELS_8]),
        {"extrasamples": ["unspecified"] * 3, "planarconfig": "contig"},
    ),
    "CIELAB 8": (to_integers(LAB * [2.55, 1, 1], np.uint8), {"photometric": "cielab"}),
    "CIELAB 16": (to_integers(LAB * [655.35, 256, 256], np.uint16), {"photometric": "cielab"}),
    "ICCLAB": (
        to_integers((LAB + np.array([0, 128, 128])) * [652.8, 256, 256], np.uint16),
        {"photometric": "icclab"},
    ),
    "colorimetry tags": (
        to_integers(convert_primaries("Adobe RGB", IMAGE) ** 0.5 * 65535, np.uint16),
        {"extratags": ADOBE_RGB_TAGS},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_decodes_to_the_test_image(tmp_path, name):
    samples, options = LAYOUTS[name]
    tifffile.imwrite(path := tmp_path / "a.tif", samples, **{"photometric": "rgb"} | options)
    assert_matches_test_image(read_image(path), 0.015 if samples.itemsize == 1 else 0.002)


@pytest.mark.parametrize(("dtype", "bit_depth"), [(bool, 1), ("u1", 4), ("u1", 8), ("u2", 16)])
def test_white_is_zero_is_inverted(tmp_path, dtype, bit_depth):
    samples = np.array([[0, 2**bit_depth - 1] * 4]).astype(dtype)
    tifffile.imwrite(
        path := tmp_path / "a.tif", samples, photometric="miniswhite", bitspersample=bit_depth
    )
    assert read_image(path)[0, :2].tolist() == [[1, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("options", [{}, {"subfiletype": 1}, {"subfiletype": 1, "subifds": 1}])
def test_thumbnail_before_the_image_is_skipped(tmp_path, options):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(PIXELS_8[::8, ::8], **options)
        file.write(PIXELS_8)
    assert_matches_test_image(read_image(path))


@pytest.mark.parametrize("mode", ["RGB", "YCbCr"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow(tmp_path, mode, orientation):
    image = Image.fromarray(PIXELS_8[::16, ::16])
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.convert(mode).save(path := tmp_path / "a.tif", tiffinfo={274: orientation})
    expected = srgb_to_linear(np.asarray(ImageOps.exif_transpose(image)) / 255)
    assert np.allclose(read_image(path), expected, atol=0.025)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (PIXELS_8.transpose(2, 0, 1), {"photometric": "minisblack"}, "3 pages of the same size"),
        (PIXELS_8, {"photometric": "minisblack", "planarconfig": "contig"}, "3 samples per pixel"),
        (PIXELS_16[..., 0], {"photometric": "cfa"}, "interpretation CFA"),
        (PIXELS_8, {"photometric": "itulab"}, "interpretation ITULAB"),
        (PIXELS_16.astype(np.int16), {"photometric": "rgb"}, "not int16"),
        (
            PIXELS_8[..., [0, 1, 2, 2]],
            {"photometric": "separated", "extratags": [(332, "H", 1, 2)]},
            "inks other than CMYK",
        ),
    ],
)
def test_unsupported_layout_is_rejected_by_name(tmp_path, samples, options, message):
    tifffile.imwrite(path := tmp_path / "a.tif", samples, **options)
    with pytest.raises(InputError, match=message):
        read_image(path)


def test_planar_10_bit_sample_matches_its_8_bit_version(shared_data):
    actual, expected = (
        read_image(shared_data / f"image-samples/shapes_{name}.tif")
        for name in ("lzw_planar_10bps", "zstd")
    )
    assert np.abs(actual - expected).mean() < 0.005
