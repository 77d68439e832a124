"""A colour space, orientation or layout that a file declares is applied, or rejected by name."""

import colour
import cv2
import imagecodecs
import numpy as np
import OpenEXR
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from ipd.errors import InputError
from ipd.images import read_image, read_pillow_image, srgb_to_linear
from tests.helpers.image_files import (
    IMAGE,
    assert_matches_test_image,
    encode_pixels,
    insert_png_chunk,
    make_icc_profile,
    split_channels,
    write_heif,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:colour.*")
PIXELS = encode_pixels("sRGB", IMAGE)
NOISE = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
SPACES_BY_CODE = {1: "sRGB", 5: "Pal/Secam", 9: "ITU-R BT.2020", 11: "DCI-P3", 12: "Display P3"}
HLG_WHITE = colour.models.oetf_inverse_BT2100_HLG(0.75)
ENCODERS_BY_CODE = {
    1: colour.models.oetf_BT709,
    4: lambda linear: linear ** (1 / 2.2),
    8: lambda linear: linear,
    13: colour.models.eotf_inverse_sRGB,
    16: lambda linear: colour.models.eotf_inverse_ST2084(203 * linear),
    18: lambda linear: colour.models.oetf_BT2100_HLG(HLG_WHITE * linear),
}


def convert_test_image(space):
    return colour.RGB_to_RGB(IMAGE, "sRGB", space, "Bradford").astype(np.float32)


def encode_test_image(primaries_code, transfer_code, max_value):
    signal = ENCODERS_BY_CODE[transfer_code](convert_test_image(SPACES_BY_CODE[primaries_code]))
    return (signal * max_value).round().astype(np.uint8 if max_value == 255 else np.uint16)


@pytest.mark.parametrize("codes", [(12, 13), (1, 8), (1, 1), (5, 4), (11, 13), (9, 16), (9, 18)])
@pytest.mark.parametrize(("max_value", "tolerance"), [(255, 0.025), (65535, 0.001)])
def test_png_cicp_takes_precedence_and_is_applied(tmp_path, codes, max_value, tolerance):
    cv2.imwrite(path := tmp_path / "a.png", encode_test_image(*codes, max_value)[..., ::-1])
    insert_png_chunk(path, b"sRGB", b"\0")
    insert_png_chunk(path, b"cICP", bytes([*codes, 0, 1]))
    assert_matches_test_image(read_image(path), tolerance)
    assert_matches_test_image(read_pillow_image(Image.open(path)), 0.025)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ((10, 13, 0, 1), "primaries with CICP code 10"),
        ((1, 9, 0, 1), "transfer function with CICP code 9"),
        ((1, 13, 0, 0), "narrow-range"),
    ],
)
def test_unsupported_cicp_is_rejected_unless_read_as_linear(tmp_path, chunk, message):
    Image.fromarray(NOISE).save(path := tmp_path / "a.png")
    insert_png_chunk(path, b"cICP", bytes(chunk))
    with pytest.raises(InputError, match=message):
        read_image(path)
    assert np.allclose(read_image(path, srgb=False), NOISE / 255)


@pytest.mark.parametrize("declaration", ["none", "cICP", "gAMA", "iCCP"])
def test_srgb_png_decodes_exactly_by_the_srgb_formula(tmp_path, declaration):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    path = tmp_path / "a.png"
    Image.fromarray(NOISE).save(path, icc_profile=profile if declaration == "iCCP" else None)
    if body := {"cICP": bytes([1, 13, 0, 1]), "gAMA": (45455).to_bytes(4)}.get(declaration):
        insert_png_chunk(path, declaration.encode(), body)
    assert np.array_equal(read_image(path), srgb_to_linear(NOISE / 255).astype(np.float32))


@pytest.mark.parametrize("transfer_code", [13, 16, 18])
def test_avif_keeps_12_bits_and_its_transfer_function(tmp_path, transfer_code):
    pixels = encode_test_image(9, transfer_code, 4095)
    data = imagecodecs.avif_encode(
        pixels, speed=10, bitspersample=12, primaries=9, transfer=transfer_code
    )
    (path := tmp_path / "a.avif").write_bytes(data)
    assert_matches_test_image(read_image(path), 0.002)
    assert_matches_test_image(read_pillow_image(Image.open(path)), 0.025)


def test_crop_is_applied_in_heic_and_rejected_in_avif(tmp_path):
    for name in ("a.heic", "a.avif"):
        write_heif(tmp_path / name, PIXELS, crop_size=(64, 96))
    assert read_image(tmp_path / "a.heic").shape == (64, 96, 3)
    with pytest.raises(InputError, match="crop"):
        read_image(tmp_path / "a.avif")


def test_pq_heic_is_linear(tmp_path):
    pixels = encode_test_image(9, 16, 255)
    write_heif(path := tmp_path / "a.heic", pixels, primaries=9, transfer=16, bits=10)
    assert_matches_test_image(read_image(path), 0.04)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS[::4, ::4]).save(path := tmp_path / f"a.{suffix}", exif=exif)
    expected = srgb_to_linear(np.asarray(ImageOps.exif_transpose(Image.open(path))) / 255)
    assert np.abs(read_image(path) - expected).mean() < 0.01
    assert np.allclose(read_pillow_image(Image.open(path)), expected, atol=1e-6)


@pytest.mark.parametrize("after_pixels", [False, True])
def test_png_exif_block_may_have_a_jpeg_prefix(tmp_path, after_pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path := tmp_path / "a.png")
    insert_png_chunk(path, b"eXIf", exif.tobytes(), after_pixels=after_pixels)
    assert_matches_test_image(read_image(path))


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "AVIF"])
def test_content_selects_the_decoder_when_the_suffix_is_wrong(tmp_path, image_format):
    image = Image.fromarray(encode_pixels("Adobe RGB", IMAGE))
    profile = make_icc_profile("Adobe RGB")
    image.save(path := tmp_path / "a.jpg", image_format, icc_profile=profile, quality=99)
    assert_matches_test_image(read_image(path))


def test_colour_image_with_a_grey_profile_is_rejected(tmp_path):
    profile = imagecodecs.cms_profile("gray", gamma=2.2)
    Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg", icc_profile=profile)
    with pytest.raises(InputError, match="profile is for GRAY pixels, but the image is RGB"):
        read_image(path)


def test_unsupported_format_and_value_range_are_rejected_by_name(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.jp2")
    (tmp_path / "a.pgm").write_bytes(b"P5 1 1 1023 \3\377")
    for name, message in {"a.jp2": "format JPEG2000", "a.pgm": "maximum value 1023"}.items():
        with pytest.raises(InputError, match=message):
            read_image(tmp_path / name)


def write_exr(path, image, **header):
    OpenEXR.File(header, split_channels("", image)).write(str(path))


@pytest.mark.parametrize(
    ("interop_id", "space"),
    [
        ("lin_ap1_scene", "ACEScg"),
        ("lin_ap0_scene", "ACES2065-1"),
        ("lin_rec2020_scene", "ITU-R BT.2020"),
        ("lin_p3d65_scene", "Display P3"),
        ("lin_ciexyzd65_scene", "XYZ"),
    ],
)
def test_exr_interop_id_is_applied(tmp_path, monkeypatch, interop_id, space):
    monkeypatch.setenv("OCIO", str(tmp_path / "missing.ocio"))
    stored = colour.RGB_to_XYZ(IMAGE, "sRGB") if space == "XYZ" else convert_test_image(space)
    write_exr(path := tmp_path / "a.exr", 8 * stored.astype("f4"), colorInteropID=interop_id)
    assert_matches_test_image(read_image(path) / 8, 0.001)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"colorInteropID": "studio:log3"}, "'studio:log3'"),
        ({"colorInteropID": "data"}, "'data'"),
        ({"colorInteropID": "unknown"}, "'unknown'"),
        ({"envmap": OpenEXR.ENVMAP_CUBE}, "cube map"),
    ],
)
def test_unsupported_exr_is_rejected_by_name(tmp_path, header, message):
    write_exr(path := tmp_path / "a.exr", IMAGE[:96, :16], **header)
    with pytest.raises(InputError, match=message):
        read_image(path)


def test_integer_exr_is_rejected(tmp_path):
    write_exr(path := tmp_path / "a.exr", PIXELS.astype(np.uint32))
    with pytest.raises(InputError, match="type uint"):
        read_image(path)


def test_isolated_non_finite_exr_pixels_are_filled_with_a_warning(tmp_path, caplog):
    image = IMAGE.copy()
    image[10:15, 10:15], image[0, 0, 1], image[90, 90] = np.nan, np.inf, -np.inf
    write_exr(path := tmp_path / "a.exr", image)
    assert np.allclose(read_image(path), IMAGE)
    assert "a.exr: 27 of 24,576 pixels are NaN or infinite" in caplog.text
    image[:2] = np.nan
    write_exr(path, image)
    with pytest.raises(InputError, match="at most 1% can be filled in"):
        read_image(path)


def test_xyz_exr_matches_its_rec709_version(shared_data):
    xyz, rgb = (read_image(shared_data / f"image-samples/{name}.exr") for name in ("XYZ", "Rec709"))
    assert np.abs(xyz - rgb).mean() < 0.002 * rgb.mean()


@pytest.mark.parametrize(
    "name", ["hopper_orientation_6.webp", "lab.tif", "shapes_zstd.tif", "tiff_16bit_RGBa.tiff"]
)
def test_sample_file_agrees_with_pillow(shared_data, name):
    path = shared_data / "image-samples" / name
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB")) / 255
    assert np.abs(read_image(path) - srgb_to_linear(expected)).mean() < 0.01
