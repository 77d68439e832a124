"""Tests of colour profiles, HEIC and AVIF, camera raw, multi-layer EXR and directory listing."""

import struct
import sys

import numpy as np
import OpenEXR
import pytest
import tifffile
from imagecodecs import cms_profile
from PIL import ExifTags, Image, PngImagePlugin

from ipd.errors import InputError
from ipd.images import (
    SRGB_TO_XYZ,
    expand_image_paths,
    list_images,
    read_image,
    read_sensor_image,
    read_sensor_matrix,
    write_image,
)
from tests.helpers.image_files import (
    CHROMATICITIES,
    IMAGE,
    XYZ_TO_CAMERA,
    assert_matches_test_image,
    convert_primaries,
    encode_pixels,
    make_cmyk_profile,
    make_icc_profile,
    split_channels,
    write_dng,
    write_heif,
)

WIDE_GAMUT_SPACES = ["Display P3", "Adobe RGB", "ProPhoto"]


@pytest.mark.parametrize("space", ["sRGB", *WIDE_GAMUT_SPACES])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_embedded_profile_is_applied(tmp_path, space, suffix):
    image = Image.fromarray(encode_pixels(space, IMAGE))
    image.save(path := tmp_path / f"a.{suffix}", icc_profile=make_icc_profile(space), quality=99)
    assert_matches_test_image(read_image(path))


@pytest.mark.parametrize("space", WIDE_GAMUT_SPACES)
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_profile_conversion_preserves_high_bit_depth(tmp_path, space, dtype):
    pixels = encode_pixels(space, IMAGE, np.uint16)
    pixels = pixels if dtype is np.uint16 else (pixels / 65535).astype(dtype)
    tifffile.imwrite(
        path := tmp_path / "a.tif", pixels, photometric="rgb", iccprofile=make_icc_profile(space)
    )
    assert_matches_test_image(read_image(path), 3e-4)


def test_grey_profile_is_applied(tmp_path):
    Image.new("L", (3, 2), 128).save(
        path := tmp_path / "a.jpg", icc_profile=cms_profile("gray", gamma=1.5)
    )
    assert read_image(path) == pytest.approx(np.full((2, 3, 3), (128 / 255) ** 1.5), abs=2e-3)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_profile_is_applied(tmp_path, suffix):
    image = Image.new("CMYK", (8, 8), (200, 0, 0, 102))
    image.save(path := tmp_path / f"a.{suffix}", icc_profile=make_cmyk_profile())
    assert read_image(path) == pytest.approx(np.full((8, 8, 3), (76 / 116) ** 3), abs=0.01)


def test_colour_outside_srgb_gamut_is_clipped(tmp_path):
    red = Image.new("RGB", (2, 2), (255, 0, 0))
    red.save(path := tmp_path / "a.png", icc_profile=make_icc_profile("Display P3"))
    assert read_image(path)[0, 0] == pytest.approx([1, 0, 0], abs=1e-3)


def test_corrupt_profile_is_rejected(tmp_path):
    Image.new("RGB", (2, 2)).save(path := tmp_path / "a.jpg", icc_profile=bytes(200))
    with pytest.raises(InputError, match=r"a\.jpg: the ICC profile is corrupt"):
        read_image(path)


def test_adobe_rgb_is_detected_from_exif_without_a_profile(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    image = Image.fromarray(encode_pixels("Adobe RGB", IMAGE))
    image.save(path := tmp_path / "_DSC1.JPG", exif=exif, quality=99)
    assert_matches_test_image(read_image(path))


@pytest.mark.parametrize(("gamma", "space"), [(1, "sRGB"), (1.8, "sRGB"), (1.8, "Adobe RGB")])
def test_png_gamma_and_primaries_are_applied(tmp_path, gamma, space):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", round(100_000 / gamma)))
    if space != "sRGB":
        chromaticities = np.roll(CHROMATICITIES[space], 1, axis=0) * 100_000
        chunks.add(b"cHRM", chromaticities.round().astype(">u4").tobytes())
    pixels = (convert_primaries(space, IMAGE) ** (1 / gamma) * 255).round().astype(np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png", pnginfo=chunks)
    assert_matches_test_image(read_image(path))


def test_written_files_declare_their_colour_space(tmp_path):
    for name in ("a.png", "a.exr"):
        write_image(tmp_path / name, IMAGE)
    with Image.open(tmp_path / "a.png") as image:
        assert "srgb" in image.info
    chromaticities = OpenEXR.File(str(tmp_path / "a.exr")).header()["chromaticities"]
    assert chromaticities == pytest.approx(np.ravel(CHROMATICITIES["sRGB"]))


@pytest.mark.parametrize("suffix", ["HEIC", "avif"])
@pytest.mark.parametrize(
    ("space", "options"),
    [
        ("sRGB", {"rotation_deg": 90}),
        (
            "Display P3",
            {"rotation_deg": 270, "profile": make_icc_profile("Display P3"), "primaries": 2},
        ),
        ("Display P3", {"rotation_deg": 180, "primaries": 12, "bits": 10}),
    ],
    ids=["srgb", "icc", "nclx"],
)
def test_heif_rotation_and_colour_space_are_applied(tmp_path, suffix, space, options):
    stored = np.rot90(encode_pixels(space, IMAGE), -options["rotation_deg"] // 90).copy()
    write_heif(path := tmp_path / f"a.{suffix}", stored, **options)
    assert_matches_test_image(read_image(path), 0.025)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match="cannot be read as an image"):
        read_image(path)


def test_heic_needs_its_extra_and_avif_does_not(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for name in ("a.heic", "a.avif"):
        write_heif(tmp_path / name, encode_pixels("sRGB", IMAGE))
    assert_matches_test_image(read_image(tmp_path / "a.avif"), 0.025)
    with pytest.raises(InputError, match=r"a\.heic: .*`pip install pillow-heif`"):
        read_image(tmp_path / "a.heic")


SRGB_TO_CAMERA = XYZ_TO_CAMERA @ SRGB_TO_XYZ


def test_raw_file_is_linear_rotated_and_white_balanced_as_shot(tmp_path):
    neutral = np.array([0.7, 1, 0.4])  # the camera's response to a warm light
    sensor = IMAGE @ SRGB_TO_CAMERA.T / SRGB_TO_CAMERA.sum(axis=1) * neutral
    write_dng(path := tmp_path / "a.DNG", np.rot90(sensor), neutral, orientation=6)
    assert_matches_test_image(read_image(path), 0.002)
    actual_sensor, to_xyz = read_sensor_image(path), read_sensor_matrix(path)
    assert np.abs(actual_sensor - sensor)[32::64, 32::64].max() < 1e-3
    assert np.linalg.inv(to_xyz) == pytest.approx(XYZ_TO_CAMERA, abs=1e-3)


def test_raw_file_errors_state_the_cause(tmp_path):
    write_dng(path := tmp_path / "a.dng", IMAGE, [1, 1, 1], xyz_to_camera=None)
    for read_file in (read_sensor_matrix, read_image):
        with pytest.raises(InputError, match=r"a\.dng: no RGB colour matrix"):
            read_file(path)
    for size_bytes in (0, 30_000):
        (truncated := tmp_path / "truncated.dng").write_bytes(path.read_bytes()[:size_bytes])
        with pytest.raises(InputError, match=r"truncated\.dng: cannot be read"):
            read_image(truncated)


DEPTH, INVERTED = np.full(IMAGE.shape[:2], 9, np.float32), 1 - IMAGE


@pytest.mark.parametrize(
    "parts",
    [
        {
            "": split_channels("", IMAGE)
            | split_channels("Albedo.", INVERTED)
            | {"A": DEPTH, "Z": DEPTH}
        },
        {
            "": split_channels("View.AO.", INVERTED)
            | split_channels("View.Combined.", IMAGE)
            | {"View.Depth.Z": DEPTH}
        },
        {"": split_channels("shot.", IMAGE.astype(np.float16)) | {"depth.Z": DEPTH}},
        {
            "depth": {"Z": DEPTH},
            "albedo": split_channels("", INVERTED),
            "beauty": split_channels("", IMAGE),
        },
    ],
    ids=["unnamed layer", "Blender names", "single RGB layer", "last part"],
)
def test_main_layer_of_exr_is_selected(tmp_path, parts):
    file = OpenEXR.File([OpenEXR.Part({}, channels, name) for name, channels in parts.items()])
    file.write(str(path := tmp_path / "a.exr"))
    assert_matches_test_image(read_image(path), 1e-3)


def test_error_for_ambiguous_exr_lists_its_layers(tmp_path):
    OpenEXR.File({}, split_channels("sun.", INVERTED) | split_channels("sky.", INVERTED)).write(
        str(tmp_path / "a.exr")
    )
    with pytest.raises(InputError, match="RGB layers sky, sun"):
        read_image(tmp_path / "a.exr")


def test_exr_display_window_and_primaries_are_applied(tmp_path):
    header = {
        "dataWindow": ((-10, 25), (181, 152)),
        "displayWindow": ((0, 5), (199, 132)),
        "chromaticities": tuple(np.ravel(CHROMATICITIES["ProPhoto"]).tolist()),
    }
    stored = convert_primaries("ProPhoto", 8 * IMAGE).astype(np.float32)
    OpenEXR.File(header, split_channels("", stored)).write(str(tmp_path / "a.exr"))
    expected = np.zeros((128, 200, 3))
    expected[20:, :182] = 8 * IMAGE[:108, 10:]
    assert read_image(tmp_path / "a.exr") == pytest.approx(expected, abs=3e-3)


def test_skipped_images_cause_one_warning(tmp_path, caplog):
    image = Image.new("RGB", (4, 4))
    for name in ("a.jpg", "old.bmp", "animated.GIF"):
        image.save(tmp_path / name)
    image.save(tmp_path / "no suffix", "JPEG")
    for name in ("a.NEF", "b.cr3", "layers.psd", "new.jxl", "notes.txt", "a.xmp", "README"):
        (tmp_path / name).write_text("some bytes")
    assert [path.name for path in list_images(tmp_path)] == ["a.jpg", "b.cr3"]
    assert [path.name for path in expand_image_paths([tmp_path])] == ["a.NEF", "a.jpg", "b.cr3"]
    unsupported, duplicates = caplog.messages
    assert "skipped animated.GIF, layers.psd, new.jxl, no suffix, old.bmp. Only JPEG" in unsupported
    assert "skipped a.NEF. The processed image" in duplicates
