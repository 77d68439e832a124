"""The patch discriminator. Each of its scores depends on one patch of albedo and shading."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipd.decomposer import Layers
from ipd.pixel_shuffle import unshuffle_pixels
from ipd.training.settings import DiscriminatorSettings

INPUT_CHANNELS = 4
"""Three channels of albedo and one of shading."""


def _choose_kernel_sizes(patch_px: int) -> list[int]:
    """Return kernel sizes whose receptive field is exactly `patch_px`.

    Every layer except the last has a stride of 2.
    """
    kernel_sizes = []
    while patch_px > 4:
        kernel_sizes.append(4 - patch_px % 2)
        patch_px = (patch_px - kernel_sizes[-1]) // 2 + 1
    return [*kernel_sizes, patch_px]


class SpectralConv(nn.Conv2d):
    """An unpadded convolution with spectral normalisation."""

    direction: Tensor
    """The estimated outer product of the weight's leading singular vectors."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride)
        self.register_buffer("direction", torch.randn_like(self.weight))
        for _ in range(8):
            self.run_power_iteration()

    @torch.no_grad()
    def run_power_iteration(self) -> None:
        """Improve the estimate in `direction` by one iteration."""
        weight = self.weight.flatten(1)
        left = F.normalize((weight * self.direction.flatten(1)[:1]).sum(1), dim=0, eps=1e-30)
        right = F.normalize(left @ weight, dim=0)
        self.direction.copy_(
            torch.outer(F.normalize(weight @ right, dim=0), right).view(self.weight.shape)
        )

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight / (self.weight * self.direction).sum()
        if self.in_channels > INPUT_CHANNELS:
            return F.conv2d(x, weight, self.bias, self.stride)
        # This is the same convolution on 2×2 blocks. Their 16 channels fill a SIMD register or a
        # tensor core, and 4 channels do not.
        padding = 4 - weight.shape[2]
        block_weight = F.pixel_unshuffle(F.pad(weight, (0, padding, 0, padding)), 2)
        return F.conv2d(unshuffle_pixels(x, 2, self.weight), block_weight, self.bias)


class Discriminator(nn.Module):
    def __init__(self, settings: DiscriminatorSettings) -> None:
        super().__init__()
        *kernel_sizes, last_kernel_size = _choose_kernel_sizes(settings.patch_px)
        widths = [INPUT_CHANNELS]
        widths += [settings.width * min(2**level, 8) for level in range(len(kernel_sizes))]
        self.convs = nn.ModuleList(
            SpectralConv(widths[level], widths[level + 1], kernel_size, 2)
            for level, kernel_size in enumerate(kernel_sizes)
        )
        self.convs.append(SpectralConv(widths[-1], 1, last_kernel_size, 1))

    def run_power_iteration(self) -> None:
        for conv in self.convs:
            assert isinstance(conv, SpectralConv)
            conv.run_power_iteration()

    def forward(self, inputs: Tensor, bf16: bool = False) -> Tensor:
        """Score each patch of `inputs`, which come from `to_discriminator_input`.

        The (B, 1, k, k) scores are high for predicted layers, and low for a paradigm's layers.
        """
        x = inputs.bfloat16() if bf16 else inputs
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            *hidden_convs, output_conv = self.convs
            for conv in hidden_convs:
                x = F.leaky_relu(conv(x), 0.2, inplace=True)
            return output_conv(x).float()


def to_discriminator_input(layers: Layers) -> Tensor:
    """Concatenate albedo and shading, and map the range 0 to 1 onto −2 to 2."""
    return torch.cat([layers.albedo, layers.shading], dim=1).mul_(4).sub_(2)
