"""Tests that an exported ONNX model matches the original model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ipd.decomposer import Decomposer
from ipd.errors import InputError
from ipd.images import read_image, resize_image, to_srgb8
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.network_settings import Network
from ipd.onnx_export.model import (
    TOLERANCE,
    build_onnx_model,
    compute_max_error,
    create_onnx_session,
    export_network,
    export_onnx,
)
from tests.helpers.harness import ROOT

ROOM_PHOTO = read_image(ROOT / "ipd/data/rooms/002.jpg")


@pytest.mark.long
def test_shipped_model_is_within_tolerance_at_every_photo_size():
    model = Model.load(device="cpu")
    session = create_onnx_session(build_onnx_model(model, export_network(model.decomposer)))
    for size in [(341, 512), (1203, 901), (256, 256), (40, 700), (300, 9), (1, 1)]:
        assert (
            compute_max_error(model, session, to_srgb8(resize_image(ROOM_PHOTO, *size))) < TOLERANCE
        ), size
    black_layers = session.run(None, {"photo": np.zeros((50, 60, 3), np.uint8)})
    assert all(np.isfinite(layer).all() for layer in black_layers)


class DilatedConv(torch.nn.Conv2d):
    """A network whose zero padding makes its output depend on the tile boundaries."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 5, padding=12, dilation=6)


class SizeDependentConv(DilatedConv):
    def forward(self, x):
        return super().forward(x) * (1 if x.shape[2] > 160 else 2)


def create_model(class_name):
    torch.manual_seed(0)
    network = Network(custom=f"{__file__}:{class_name}", tile_px=96)
    return Model(Decomposer(network, bars=True).eval().requires_grad_(False))


@pytest.fixture(scope="module")
def model_and_network():
    model = create_model("DilatedConv")
    return model, export_network(model.decomposer)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"flips": "image", "scales": 2, "tiles": 2, "dither_seed": 5, "post_per_scale": True},
        {"flips": "tile", "scales": 1, "tile_px": 200, "remainder": "shading"},
        {"working_px": 200, "overview_px": 160, "contrast": 1.3, "post_iterations": 0},
        {"balance": 0.8, "scales": 1, "shadow_tint": 0.9},
    ],
)
def test_export_applies_each_inference_setting(model_and_network, settings):
    model, network = model_and_network
    model = replace(model, inference=Inference(**settings))
    session = create_onnx_session(build_onnx_model(model, network, linear=True))
    assert [output.name for output in session.get_outputs()] == ["albedo", "shading", "bars"]
    for size in [(211, 333), (700, 420)]:
        assert (
            compute_max_error(
                model, session, np.float32([4, 3, 2]) * resize_image(ROOM_PHOTO, *size)
            )
            < TOLERANCE
        )


def test_export_clips_the_light_sources_of_an_hdr_photo(model_and_network):
    model, network = model_and_network
    model = replace(model, inference=Inference(working_px=96, scales=1))
    session = create_onnx_session(build_onnx_model(model, network, linear=True))
    photo = resize_image(ROOM_PHOTO, 100, 150)
    photo[:5, :5] = 5000
    assert compute_max_error(model, session, photo) < TOLERANCE


def test_network_that_branches_on_input_size_is_rejected():
    with pytest.raises(InputError, match=r"differs from the model|cannot export"):
        export_onnx(create_model("SizeDependentConv"))
