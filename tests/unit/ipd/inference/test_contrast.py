import torch

from ipd.decomposer import Layers
from ipd.inference.averaging import resize_tensor
from ipd.inference.contrast import adjust_albedo_contrast, transfer_low_frequency_light


def test_overview_transfers_only_low_frequency_light_and_preserves_the_product():
    torch.manual_seed(0)
    ramp = torch.linspace(0.4, 1, 240).expand(1, 160, -1)
    detail = 1 + 0.1 * torch.randn(1, 160, 240)
    layers = Layers(torch.rand(3, 160, 240), detail, torch.ones(3, 160, 240))
    overview_shading = resize_tensor(ramp * detail.flip(2), (80, 120))
    overview = Layers(torch.ones(3, 80, 120), overview_shading, torch.ones(3, 80, 120))
    corrected = transfer_low_frequency_light(layers, overview)
    assert (corrected.shading / (ramp * detail)).log().std() < 0.03 < ramp.log().std() / 5
    assert torch.allclose(corrected.product(), layers.product(), atol=1e-5)


def test_contrast_exponentiates_lightness_ratios_and_preserves_hues_and_the_product():
    # The two pixels' lightness differs by a factor of 2.
    albedo = torch.tensor([[0.58, 0.18], [0.38, 0.28], [0.18, 0.08]])[..., None]
    adjusted = adjust_albedo_contrast(Layers(albedo, torch.ones(1, 2, 1), torch.ones(3, 2, 1)), 2.0)
    gains = (adjusted.albedo / albedo)[..., 0]
    assert torch.allclose(gains, torch.tensor([2**0.5, 2**-0.5]))
    assert torch.allclose(adjusted.product(), albedo)
