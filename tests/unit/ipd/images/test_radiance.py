"""Tests of reading Radiance HDR files, which are assembled byte by byte."""

import pytest

from ipd.errors import InputError
from ipd.images import read_image

# The mantissas (128, 64, 32) with the exponent 131 - 136 are (4, 2, 1).
PIXEL = bytes([128, 64, 32, 131])
P3_PRIMARIES = b"PRIMARIES=0.68 0.32 0.265 0.69 0.15 0.06 0.3127 0.329\n"


def write_radiance(path, header=b"FORMAT=32-bit_rle_rgbe\n", size=b"-Y 2 +X 3", pixel_count=6):
    path.write_bytes(b"#?RADIANCE\n" + header + b"\n" + size + b"\n" + PIXEL * pixel_count)
    return path


def test_values_are_linear_and_may_exceed_one(tmp_path):
    image = read_image(write_radiance(tmp_path / "a.hdr"))
    assert image.shape == (2, 3, 3) and image[1, 2] == pytest.approx([4, 2, 1], rel=0.02)


def test_declared_primaries_are_converted(tmp_path):
    path = write_radiance(tmp_path / "a.hdr", P3_PRIMARIES + b"FORMAT=32-bit_rle_rgbe\n")
    assert read_image(path)[0, 0] == pytest.approx([4.45, 1.916, 0.862], rel=0.02)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"header": b"FORMAT=32-bit_rle_xyze\n"}, "XYZ"),
        ({"size": b"+Y 2 +X 3"}, "orientation"),
        ({"size": b"-Y 20000 +X 30000"}, "megapixels"),
        ({"pixel_count": 2}, "truncated"),
    ],
)
def test_unsupported_file_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_image(write_radiance(tmp_path / "a.hdr", **options))
