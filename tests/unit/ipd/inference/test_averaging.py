import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ipd.decomposer import Layers
from ipd.inference.averaging import (
    absorb_residual,
    average_layers,
    resize_tensor,
    sample_tile_offsets,
)
from ipd.inference.settings import Inference


@given(st.integers(128, 3000), st.integers(1, 32), st.integers(0, 99))
def test_tiles_cover_every_pixel_with_overlap(length, tile_count, seed):
    offsets = sample_tile_offsets(length, tile_count, np.random.default_rng(seed))
    assert offsets[0] == 0 and offsets[-1] == length - 128
    assert np.diff(offsets).max(initial=0) <= 113


@pytest.mark.parametrize("flips", ["none", "mirror", "image", "tile"])
@pytest.mark.parametrize("tile_px", [128, 200, 512])
def test_averaging_preserves_the_output_of_a_pointwise_network(flips, tile_px):
    image = torch.rand(3, 150, 333)
    settings = Inference(tiles=3, scales=1, flips=flips, tile_px=tile_px)
    actual = average_layers(torch.sqrt, lambda _: image, (150, 333), settings)
    assert torch.allclose(actual, image.sqrt(), atol=1e-5)


@pytest.mark.parametrize("flips", ["mirror", "image", "tile"])
def test_flips_cancel_a_horizontal_bias_of_the_network(flips):
    def compute_max_bias(flips):
        stacked = average_layers(
            lambda tiles: tiles + torch.linspace(-1, 1, 128),
            lambda size: resize_tensor(torch.zeros(3, 9, 9), size),
            (150, 150),
            Inference(tiles=2, scales=3, flips=flips),
        )
        return stacked.abs().max()

    assert compute_max_bias(flips) < 1e-5
    assert compute_max_bias("none") > 0.5


def test_absorbing_the_residual_is_the_least_norm_step_and_converges():
    torch.manual_seed(0)
    layers = Layers(*(0.4 + 0.5 * torch.rand(channels, 1, 1) for channels in (3, 1, 3)))
    image = layers.product() + 0.02 * torch.randn(3, 1, 1)
    albedo, shading, colour = (layer.flatten() for layer in layers[:3])
    jacobian = torch.cat([torch.diag(shading * colour), (albedo * colour)[:, None]], dim=1)
    step = torch.linalg.pinv(jacobian) @ (image - layers.product()).flatten()
    updated = absorb_residual(layers, image)
    actual = torch.cat([updated.albedo, updated.shading]).flatten()
    assert torch.allclose(actual, torch.cat([albedo, shading]) + step, atol=1e-6)
    converged = absorb_residual(absorb_residual(updated, image), image)
    assert torch.allclose(converged.product(), image, atol=1e-6)
