"""Tests of reading and writing common image formats."""

import struct
import zlib

import cv2
import numpy as np
import OpenImageIO as oiio
import pytest
import tifffile
from PIL import ExifTags, Image

from ipd.errors import InputError
from ipd.images import read_image, write_image

COLOURS = np.array(
    [[[200, 40, 40], [40, 200, 40], [40, 40, 200]], [[255, 255, 255], [128, 128, 128], [0, 0, 0]]]
)
PIXELS = COLOURS.repeat(32, 0).repeat(32, 1).astype(np.uint8)
LINEAR = np.where(
    PIXELS <= 10, PIXELS / 255 / 12.92, ((PIXELS / 255 + 0.055) / 1.055) ** 2.4
).astype(np.float32)
IMAGE = Image.fromarray(PIXELS)


def write_rotated(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    IMAGE.rotate(90, expand=True).save(path, exif=exif, quality=98)


def write_with_alpha(path):
    image = IMAGE.copy()
    image.putalpha(100)
    image.save(path, quality=98)


WRITERS = {
    "plain.jpg": lambda path: IMAGE.save(path, quality=98),
    "Été à l'hôtel.JPEG": lambda path: IMAGE.save(path, quality=98, progressive=True),
    "cmyk.jpg": lambda path: IMAGE.convert("CMYK").save(path, quality=98),
    "cmyk.tif": lambda path: IMAGE.convert("CMYK").save(path),
    **{f"rotated.{suffix}": write_rotated for suffix in ("jpg", "png", "webp", "tif")},
    **{f"alpha.{suffix}": write_with_alpha for suffix in ("png", "webp", "tiff")},
    "palette.png": lambda path: IMAGE.quantize(8).save(path),
    "palette.tif": lambda path: IMAGE.quantize(8).save(path),
    "16-bit.PNG": lambda path: cv2.imwrite(str(path), PIXELS[..., ::-1].astype(np.uint16) * 257),
    "16-bit.tif": lambda path: tifffile.imwrite(
        path, PIXELS.astype(np.uint16) * 257, compression="zlib"
    ),
    "planar.tif": lambda path: tifffile.imwrite(
        path,
        PIXELS.transpose(2, 0, 1).astype(np.uint16) * 257,
        photometric="rgb",
        planarconfig="separate",
    ),
    "float.tif": lambda path: tifffile.imwrite(path, LINEAR, photometric="rgb"),
    "half.EXR": lambda path: oiio.ImageBuf(np.dstack([LINEAR, LINEAR[..., 0]])).write(
        str(path), "half"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_decodes_to_the_same_linear_image(tmp_path, name):
    WRITERS[name](tmp_path / name)
    image = read_image(tmp_path / name)
    assert image.shape == (64, 96, 3) and image.dtype == np.float32
    assert np.abs(image - LINEAR)[16::32, 16::32].max() < 0.025


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_grey_reads_as_three_equal_channels(tmp_path, mode):
    Image.new(mode, (3, 2), {"L": 128, "LA": (128, 9), "I;16": 128 * 257}[mode]).save(
        tmp_path / "grey.png"
    )
    assert read_image(tmp_path / "grey.png") == pytest.approx(np.full((2, 3, 3), 0.21586), abs=1e-4)


def test_16_bit_values_are_not_truncated_to_8_bits(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((1, 1, 3), 100, np.uint16))
    assert read_image(tmp_path / "a.png", srgb=False)[0, 0, 0] == pytest.approx(100 / 65535)


@pytest.mark.parametrize(("suffix", "tolerance"), [("png", 0.02), ("exr", 0), ("npy", 0)])
def test_values_above_one_round_trip(tmp_path, suffix, tolerance):
    write_image(tmp_path / f"a.{suffix}", 3 * LINEAR)
    assert np.abs(read_image(tmp_path / f"a.{suffix}") - 3 * LINEAR).max() <= tolerance


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "exr", "npy"])
@pytest.mark.parametrize("retained_fraction", [0, 0.7])
def test_error_for_empty_or_truncated_file_includes_its_path(tmp_path, suffix, retained_fraction):
    path = tmp_path / f"truncated.{suffix}"
    noise = np.random.default_rng(0).random((99, 99, 3), np.float32)
    if suffix in ("exr", "npy"):
        write_image(path, noise)
    else:
        Image.fromarray((noise * 255).astype(np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"truncated.{suffix}"):
        read_image(path)


@pytest.mark.parametrize("size_px", [9500, 60000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, size_px):
    IMAGE.save(path := tmp_path / "huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", size_px, size_px)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="exceeds the limit of 80 megapixels"):
        read_image(path)
