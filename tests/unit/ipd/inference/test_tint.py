import pytest
import torch

from ipd.decomposer import Layers
from ipd.inference.averaging import resize_tensor
from ipd.inference.tint import remove_shadow_tint

SIZE_PX = 140
SKY_TINT = torch.tensor([0.9, 1.0, 1.12])[:, None, None]
SHADOW = (slice(None), slice(20, 70), slice(30, 110))


def resize_square(x, long_edge_px):
    return resize_tensor(x, (long_edge_px, long_edge_px))


def create_scene():
    """Return the true albedo of a textured ground with a red sign, and its shading."""
    torch.manual_seed(0)
    albedo = (0.5 + 0.1 * torch.rand(1, SIZE_PX, SIZE_PX)).repeat(3, 1, 1)
    albedo[1:, 50:120, 60:90] *= 0.3
    shading = torch.ones(1, SIZE_PX, SIZE_PX)
    shading[SHADOW] = 0.4
    return albedo, shading


def compute_colour_error(albedo, true_albedo):
    error = (albedo / true_albedo).log()
    return (error - error.mean(0)).abs()[SHADOW].mean()


@pytest.mark.parametrize(("fraction", "min_ratio", "max_ratio"), [(1, 0, 0.15), (0.5, 0.45, 0.6)])
def test_tint_moves_to_the_light_and_lightness_is_preserved(fraction, min_ratio, max_ratio):
    true_albedo, shading = create_scene()
    albedo = true_albedo.clone()
    albedo[SHADOW] *= SKY_TINT
    layers = Layers(albedo, shading, torch.ones_like(albedo))
    corrected = remove_shadow_tint(layers, fraction, resize_square)
    before, after = (compute_colour_error(x.albedo, true_albedo) for x in (layers, corrected))
    assert min_ratio * before <= after < max_ratio * before
    assert torch.allclose(corrected.product(), layers.product(), atol=1e-5)
    assert torch.allclose(corrected.albedo.prod(0), albedo.prod(0), rtol=1e-4)


@pytest.mark.parametrize("has_shadow", [True, False])
def test_correct_albedo_is_unchanged(has_shadow):
    albedo, shading = create_scene()
    layers = Layers(albedo, shading if has_shadow else shading**0, torch.ones_like(albedo))
    assert torch.allclose(remove_shadow_tint(layers, 1, resize_square).albedo, albedo, rtol=0.01)
