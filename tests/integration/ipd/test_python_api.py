"""The input types and keywords of `ipd.decompose`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from ipd import InputError, Model, decompose
from ipd.images import read_image, read_pillow_image, to_linear, write_image
from ipd.inference.model import SHIPPED_MODEL_PATH
from tests.helpers.image_files import encode_pixels, make_cmyk_profile, make_icc_profile

FAST = {"working_px": 64, "scales": 1, "flips": "none", "overview_px": 0, "precision": "fp32"}
PHOTOS = [
    Image.open(SHIPPED_MODEL_PATH.parent / f"rooms/00{index}.jpg").resize((90, 60))
    for index in (1, 2, 3)
]
PHOTO = PHOTOS[0]
LINEAR = to_linear(np.asarray(PHOTO))


@pytest.fixture(scope="module")
def expected():
    model = Model.load()
    return replace(model, inference=replace(model.inference, **FAST))(LINEAR)


@pytest.mark.parametrize(
    ("photo", "encoding"),
    [(PHOTO, "auto"), (PHOTO.convert("RGBA"), "auto"), (np.asarray(PHOTO) / 255, "srgb")],
    ids=["PIL", "PIL with alpha", "sRGB floats"],
)
def test_pil_image_and_array_give_arrays(expected, photo, encoding):
    actual = decompose(photo, encoding=encoding, **FAST)
    assert np.allclose(actual.albedo, expected.albedo, atol=1e-3)


@pytest.mark.parametrize(
    ("photo", "encoding"),
    [
        (pil_to_tensor(PHOTO), "auto"),
        (to_tensor(PHOTO).requires_grad_(), "auto"),
        (to_tensor(PHOTO).half(), "auto"),
        (torch.from_numpy(LINEAR).permute(2, 0, 1), "linear"),
    ],
    ids=["uint8", "float32", "float16", "linear"],
)
def test_tensor_gives_tensors_of_its_shape(expected, photo, encoding):
    albedo, shading, _, residual, cast = decompose(photo, encoding=encoding, device="cpu", **FAST)
    assert albedo.dtype == shading.dtype == torch.float32 and not albedo.is_inference()
    assert (shading.shape, residual.shape, cast.shape) == (photo.shape, (), (3,))
    assert np.allclose(albedo.permute(1, 2, 0), expected.albedo, atol=5e-3)
    assert np.allclose((albedo * shading).permute(1, 2, 0), LINEAR, atol=2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"overview_px": 64, "flips": "mirror"},
        {"working_px": 160, "tile_px": 128, "tiles": 2, "post_per_scale": True},
    ],
    ids=["whole image", "tiles"],
)
def test_batch_equals_a_loop_with_fewer_network_calls(settings):
    model, calls = Model.load(), []
    model.decomposer.register_forward_hook(lambda *_: calls.append(1))
    batch = torch.stack([to_tensor(photo) for photo in PHOTOS])
    actual = decompose(batch, model, **FAST | settings)
    batch_call_count = len(calls)
    for index, photo in enumerate(batch):
        single = decompose(photo, model, **FAST | settings)
        for name in ("albedo", "shading", "residual", "cast"):
            assert torch.allclose(getattr(actual, name)[index], getattr(single, name), atol=1e-4)
    assert batch_call_count < len(calls) - batch_call_count


def test_list_keeps_the_order_type_and_size_of_each_photo(tmp_path):
    PHOTOS[2].save(path := tmp_path / "a.png")
    photos = [PHOTO, pil_to_tensor(PHOTOS[1].resize((40, 70))), path, LINEAR[::2, ::2]]
    for actual, photo in zip(decompose(photos, **FAST), photos, strict=True):
        single = decompose(photo, **FAST)
        assert type(actual) is type(single)
        assert np.allclose(actual.albedo, single.albedo, atol=1e-4)
    assert decompose([]) == []


def test_pil_image_is_read_like_its_file(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(np.rot90(encode_pixels("Display P3", LINEAR)))
    image.save(path := tmp_path / "a.png", exif=exif, icc_profile=make_icc_profile("Display P3"))
    for photo in (path, Image.open(path), Image.open(path).convert("RGB")):
        albedo, shading = decompose(photo, **FAST)[:2]
        assert np.allclose(albedo * shading, LINEAR, atol=0.02)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "CMYK", "YCbCr", "HSV", "LAB", "RGBX"])
def test_pil_mode_is_read_like_its_rgb_conversion(mode):
    image = PHOTO.convert(mode)
    assert np.array_equal(read_pillow_image(image), to_linear(np.asarray(image.convert("RGB"))))


def test_cmyk_profile_is_ignored_after_a_conversion_to_rgb(tmp_path):
    PHOTO.convert("CMYK").save(path := tmp_path / "a.jpg", icc_profile=make_cmyk_profile())
    assert np.array_equal(read_pillow_image(Image.open(path)), read_image(path))
    assert np.abs(read_pillow_image(Image.open(path).convert("RGB")) - LINEAR).mean() < 0.03


@pytest.mark.parametrize(
    ("photo", "options", "message"),
    [
        (torch.rand(60, 90, 3), {}, r"shape \(3, H, W\) .* got \(60, 90, 3\)"),
        (torch.rand(2, 60, 90, 3), {}, r"got \(2, 60, 90, 3\)"),
        (torch.rand(0, 3, 9, 9), {}, "at least 1 photo"),
        (to_tensor(PHOTO) * 255, {}, "expected sRGB floats from 0 to 1"),
        ((to_tensor(PHOTO) - 0.45) / 0.22, {}, "Undo any normalisation"),
        (torch.full((3, 9, 9), torch.nan), {}, "NaN"),
        (pil_to_tensor(PHOTO).long(), {}, "not int64"),
        ([PHOTO, None], {}, r"photo\[1\]: expected a path, .* got NoneType"),
        (PHOTO, {"workin_px": 512}, "Did you mean working_px"),
        (PHOTO, {"scales": 0}, "scales: expected a value from 1 to 9"),
        (PHOTO, {"encoding": "gamma"}, "encoding: expected"),
        (PHOTO, {"device": "tpu"}, "device: expected"),
        (PHOTO, {"device": torch.device("cuda:99")}, "the device is cuda"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(photo, options, message):
    with pytest.raises(InputError, match=message):
        decompose(photo, **options)


def test_sun_in_an_hdr_photo_goes_to_the_shading_and_leaves_the_albedo(expected):
    photo = LINEAR.copy()
    photo[:3, :3] = 20_000
    albedo, shading = decompose(photo, **FAST)[:2]
    assert np.abs(albedo - expected.albedo).mean() < 0.05 and shading[0, 0].min() >= 20_000


def test_png_layers_of_an_hdr_photo_are_visible_and_reconstruct_it(ipd, tmp_path):
    photo = LINEAR.copy()
    photo[5:8, 5:8] = 20_000
    write_image(tmp_path / "a.exr", photo)
    ipd("decompose", "a.exr", "--out", ".", "--set", "scales=1")
    paths = [tmp_path / f"a_{name}.png" for name in ("albedo", "shading")]
    assert all(np.median(Image.open(path)) > 50 for path in paths)
    product = read_image(paths[0]) * read_image(paths[1])
    assert np.allclose(product, photo, rtol=0.05, atol=0.005)
