"""The decomposer: a U-Net that predicts the albedo and shading of a tile or a small photo."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipd.errors import InputError
from ipd.network_settings import Network
from ipd.pixel_shuffle import shuffle_pixels, unshuffle_pixels
from ipd.usercode.importer import SourceBundle
from ipd.usercode.plugins import Plugins, bind_arguments, load_entry_point

LOG_OFFSET = 0.02
"""The offset added to gamma-encoded values before a logarithm, so that black stays finite."""
INPUT_CHANNELS = 4
"""The network's input channels: RGB, and log brightness minus its mean."""
UNET_SHAPES = {
    # pixel shuffle factor, channels per level, residual blocks per level below the first
    "tiny": (4, (16, 24, 32, 48), 1),
    "small": (2, (16, 32, 64, 96, 128), 1),
    "medium": (2, (32, 48, 64, 112, 160), 2),
    "large": (2, (48, 80, 128, 176, 224), 2),
}


class Layers(NamedTuple):
    """Gamma-encoded layers of shape (..., channels, H, W), whose product is the image.

    Compiled code must call the constructor, because torch 2.11 cannot trace `_replace`.
    """

    albedo: Tensor
    """The surface colour, with 3 channels."""
    shading: Tensor
    """The light's intensity, with 1 channel."""
    colour: Tensor
    """The light's colour, with 3 channels. H and W are 1 if it is uniform."""
    bars: Tensor | None = None
    """The attenuation by thin grooves, with 1 channel, if the network separates them."""

    def light(self) -> Tensor:
        """Return the product of every layer except albedo."""
        return self.colour * (self.shading if self.bars is None else self.shading * self.bars)

    def product(self) -> Tensor:
        """Return the image that the layers reconstruct."""
        return self.albedo * self.light()

    def split(self, tile_count: int) -> list["Layers"]:
        """Split the batch into the first `tile_count` tiles and the remaining tiles."""
        sizes = [tile_count, len(self.albedo) - tile_count]
        chunks = (layer.split(sizes) for layer in self if layer is not None)
        return [Layers(*chunk) for chunk in zip(*chunks, strict=True)]


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1.0
) -> nn.Conv2d:
    """Create a padded convolution whose He initialisation is scaled by `gain`."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2)
    nn.init.normal_(conv.weight, std=gain * (2 / (in_channels * kernel_size**2)) ** 0.5)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return conv


class Float32GroupNorm(nn.GroupNorm):
    """Group normalisation of each level's output, which permits a high learning rate."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels // 8, channels)

    def forward(self, x: Tensor) -> Tensor:
        # On a CPU, the bf16 kernel takes four times as long as fp32 with both casts. On a GPU, the
        # casts are fused.
        return super().forward(x.float()).to(x.dtype)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _create_conv(channels, channels)
        self.second = _create_conv(channels, channels, gain=0.2)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x)


def _create_coordinates(length: int, device: torch.device | None) -> Tensor:
    if torch.compiler.is_exporting():  # `linspace` would make the size a constant
        indices = torch.arange(length, dtype=torch.float32, device=device)
        return 2 * indices / indices.amax(0) - 1
    return torch.linspace(-1, 1, length, device=device)


def _create_location_code(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """Return y, x and max(|y|, |x|) as (1, 3, H, W), with coordinates from −1 to 1."""
    y, x = torch.meshgrid(
        _create_coordinates(height, device), _create_coordinates(width, device), indexing="ij"
    )
    return torch.stack([y, x, y.abs().maximum(x.abs())])[None]


class UNet(nn.Module):
    """A U-Net between a pixel unshuffle and a pixel shuffle.

    Full-resolution layers with few channels would be limited by memory bandwidth.
    """

    location: Tensor

    def __init__(self, in_channels: int, out_channels: int, size: str, tile_px: int) -> None:
        super().__init__()
        self.shuffle_factor, widths, block_count = UNET_SHAPES[size]
        self.stem = _create_conv(in_channels * self.shuffle_factor**2, widths[0])
        self.locate = _create_conv(3, widths[0], 1, gain=0.1)
        width_pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(
            nn.Sequential(
                _create_conv(outer, inner, stride=2),
                nn.ReLU(True),
                *(ResidualBlock(inner) for _ in range(block_count)),
                Float32GroupNorm(inner),
            )
            for outer, inner in width_pairs
        )
        self.context = _create_conv(widths[-1], widths[-1], 1, gain=0.2)
        self.narrow = nn.ModuleList(
            _create_conv(inner, outer, 1, gain=0.5) for outer, inner in reversed(width_pairs)
        )
        self.up = nn.ModuleList(
            _create_conv(outer, outer, gain=0.7) for outer, _ in reversed(width_pairs)
        )
        self.head = _create_conv(widths[0], out_channels * self.shuffle_factor**2, 1, gain=0.02)
        stem_px = tile_px // self.shuffle_factor
        self.register_buffer("location", _create_location_code(stem_px, stem_px), persistent=False)

    def forward(self, tiles: Tensor, extra_features: Mapping[int, Tensor] | None = None) -> Tensor:
        """Each of `extra_features` is added to the output of the `down` level with its index."""
        x = self.stem(unshuffle_pixels(tiles, self.shuffle_factor, self.stem.weight))
        # This equals concatenating the location code to every tile, but is computed once per batch.
        is_tile = not torch.compiler.is_exporting() and x.shape[2:] == self.location.shape[2:]
        height, width = x.shape[2:]
        location = self.location if is_tile else _create_location_code(height, width, x.device)
        x = x.add_(self.locate(location)).relu_()
        skips = []
        for index, down in enumerate(self.down):
            skips.append(x)
            x = down(x)
            if extra_features and index in extra_features:
                x = x + extra_features[index]
        x = x + self.context(x.mean((2, 3), keepdim=True))
        for narrow, up in zip(self.narrow, self.up, strict=True):
            x = up(_upsample_2x(narrow(x)).add_(skips.pop())).relu_()
        return shuffle_pixels(self.head(x), self.shuffle_factor)


def _upsample_2x(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # The compiled gradient of `interpolate` is a scatter of atomic adds, which torch 2.13
        # miscompiles here.
        return x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2).flatten(4).flatten(2, 3)
    # On a GPU, autocast would run the upsampling and every later operation in fp32.
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x, scale_factor=2.0)


def _compute_bounded_exp(x: Tensor) -> Tensor:
    return F.hardtanh(x, -6, 3).exp_()  # like `clamp`, but its gradient takes one pass, not four


class Decomposer(nn.Module):
    """A U-Net or custom network, with the transforms from an image to it and from it to layers."""

    def __init__(
        self, settings: Network, *, bars: bool = False, code: SourceBundle | None = None
    ) -> None:
        """Create the network with random weights.

        Args:
            settings: The architecture.
            bars: Also predict the `bars` layer.
            code: The source of `settings.custom`. By default it is looked up from the working
                directory.

        Raises:
            InputError: `settings.custom` cannot be imported, or is not a `torch.nn.Module` class.
        """
        super().__init__()
        self.settings, self.bars = settings, bars
        # shading offset and detail gain; two chroma axes; albedo; bars
        self.output_channels = (2, 2, 3 * (settings.albedo == "direct"), int(bars))
        channels = (INPUT_CHANNELS, sum(self.output_channels))
        self.code = (code or Plugins().get_bundle(settings.custom)) if settings.custom else None
        self.body: nn.Module
        if self.code is None:
            self.body = UNet(*channels, settings.size, settings.tile_px)
            return
        # A model file names this class, and must not be able to call an arbitrary function.
        network_class = load_entry_point(self.code)
        if not (isinstance(network_class, type) and issubclass(network_class, nn.Module)):
            raise InputError(f"{settings.custom} must be a subclass of torch.nn.Module")
        self.body = bind_arguments(self.code, settings.arguments)(*channels)

    def get_custom_code(self) -> dict[str, SourceBundle]:
        """Return the custom network's source, if any, in the format of `Plugins.bundles`."""
        return {str(self.settings.custom): self.code} if self.code else {}

    def forward(self, tiles: Tensor, bf16: bool = False) -> Layers:
        """Decompose (B, 3, H, W) gamma-encoded `tiles`, with values from 0 to about 1."""
        log_brightness = (tiles.mean(1, keepdim=True) + LOG_OFFSET).log()
        mean_log_brightness = log_brightness.mean((2, 3), keepdim=True)
        detail = log_brightness - mean_log_brightness
        features = torch.cat([(3 * tiles).sub_(1.3), 1.5 * detail], dim=1)
        with torch.autocast(tiles.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            output = self.body(features.bfloat16() if bf16 else features)
        light, chroma, albedo, bar_logits = (
            chunk.float() for chunk in output.split(self.output_channels, dim=1)
        )
        offset, detail_gain = light.unbind(1)
        # Log shading is locally linear in the image's log brightness, so that a shading edge is as
        # sharp as the image's edge.
        shading = _compute_bounded_exp(
            torch.addcmul(
                offset[:, None] + 0.5 * mean_log_brightness, 0.5 + detail_gain[:, None], detail
            )
        )
        if self.settings.colour == "global":
            chroma = chroma.mean((2, 3), keepdim=True)
        warm, green = (0.3 * chroma).clamp(-2, 2).unbind(1)
        colour = torch.stack([warm - 0.5 * green, green, -warm - 0.5 * green], dim=1).exp()
        bars = (bar_logits + 3).sigmoid().clamp(min=0.01) if self.bars else None
        if self.settings.albedo == "quotient":
            albedo = tiles / Layers(tiles, shading, colour, bars).light()
        else:
            albedo = _compute_bounded_exp(albedo + 0.5) * (tiles + LOG_OFFSET)
        return Layers(albedo, shading, colour, bars)
