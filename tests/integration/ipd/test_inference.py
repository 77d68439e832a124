"""Inference with a complete model, and the model file's format."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from ipd import InputError, Model, decompose
from ipd.inference.model import SHIPPED_MODEL_PATH
from ipd.inference.settings import Inference


@pytest.fixture(scope="module")
def shipped_model():
    return Model.load(device="cpu")


@pytest.fixture(scope="module")
def fast_model(shipped_model):
    return replace(shipped_model, inference=Inference(working_px=160, tiles=2, scales=1))


@given(
    st.sampled_from([1, 2, 7, 129, 700]),
    st.sampled_from([1, 3, 128, 901]),
    st.sampled_from(["noise", "black", "white", "clipped", "faint", "sun"]),
    st.sampled_from(["albedo", "shading"]),
)
def test_layers_are_finite_and_reconstruct_any_photo(fast_model, height, width, kind, remainder):
    noise = np.random.default_rng(0).random((height, width, 3), np.float32)
    photo = {
        "black": 0 * noise,
        "white": 0 * noise + 1,
        "clipped": noise.round(),
        "faint": noise * 1e-7,
    }.get(kind, noise)
    photo[0, 0] *= 5e4 if kind == "sun" else 1
    model = replace(fast_model, inference=replace(fast_model.inference, remainder=remainder))
    albedo, shading = model(photo)[:2]
    assert albedo.shape == shading.shape == photo.shape
    assert np.isfinite(shading).all() and 0 <= albedo.min() <= albedo.max() <= 1
    assert np.allclose(albedo * shading, photo, rtol=1e-5, atol=1e-12)


def test_shipped_model_removes_a_shadow_and_keeps_fine_texture_at_full_size(shipped_model):
    y, x = np.mgrid[:1200, :1600]
    stripes = np.where(x % 2, 0.8, 0.4)
    colours = np.where((y > 600)[..., None], [0.2, 0.5, 0.9], [0.9, 0.5, 0.3])
    albedo = (colours * stripes[..., None]).astype("f4")
    shadow = (1 - 0.7 * np.exp(-((x - 800) ** 2 + (y - 600) ** 2) / 2e5)).astype("f4")
    lightness = shipped_model(albedo * shadow[..., None]).albedo.mean(2)
    assert np.median(lightness[:, 1::2] / lightness[:, ::2]) == pytest.approx(2, rel=0.1)
    # In the photo, this ratio of shadowed to lit pixels is 0.36.
    assert lightness[450:550, 700:900].mean() / lightness[50:150, 100:300].mean() > 0.7


def test_albedo_is_deterministic_and_independent_of_exposure(fast_model):
    cells = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    photo = cells.repeat(20, 0).repeat(20, 1)
    first, second = (decompose(photo, fast_model) for _ in range(2))
    assert np.array_equal(first.albedo, second.albedo)
    underexposed = fast_model(first.albedo * first.shading / 64)
    assert np.abs(underexposed.albedo - first.albedo).mean() < 0.005


@pytest.mark.parametrize(
    "override",
    [
        {"working_px": 200},
        {"tiles": 3},
        {"scales": 2},
        {"tile_px": 256},
        {"overview_px": 128},
        {"contrast": 1.2},
        {"shadow_tint": 1},
        {"flips": "tile"},
        {"post_iterations": 0},
        {"dither_seed": 1},
    ],
)
def test_each_inference_setting_changes_the_albedo(make_trainer, override):
    settings = Inference(working_px=256, tiles=4, scales=1)
    model = make_trainer().create_model("last", inference=settings)
    modified_model = replace(model, inference=replace(settings, **override))
    photo = np.random.default_rng(0).random((40, 60, 3), np.float32)
    assert not np.array_equal(model(photo).albedo, modified_model(photo).albedo)


def test_post_processing_each_scale_changes_the_albedo(make_trainer):
    photo, trainer = np.random.default_rng(0).random((40, 60, 3), np.float32), make_trainer()
    models = (
        trainer.create_model("last", inference=Inference(200, 2, 2, post_per_scale=is_enabled))
        for is_enabled in (False, True)
    )
    assert not np.array_equal(*(model(photo).albedo for model in models))


def read_header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["ipd"])


def test_model_of_format_1_is_read_and_then_written_in_format_2(shipped_model, tmp_path):
    old_path, new_path = tmp_path / "old", tmp_path / "new"
    old_path.write_bytes(shipped_model.to_identity_bytes())
    new_path.write_bytes(Model.load(old_path, "cpu").to_bytes())
    assert read_header(old_path) == read_header(SHIPPED_MODEL_PATH) | {"version": 1}
    assert read_header(new_path) == read_header(old_path) | {"version": 2}


def test_model_of_a_newer_format_is_rejected(shipped_model):
    with pytest.raises(InputError, match="format 9"):
        Model.from_bytes(shipped_model.to_bytes().replace(b'version\\": 2', b'version\\": 9'))
