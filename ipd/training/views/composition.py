"""Painting and lighting stored views. Images are (B, C, H, W), and linear unless stated."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ipd.images import GAMMA
from ipd.inference.pipeline import EXPOSURE
from ipd.paradigms.materials import MAX_ALBEDO
from ipd.paradigms.outdoors import SKY_ALBEDO
from ipd.paradigms.views import encoding
from ipd.paradigms.views.encoding import PATTERN_CHANNELS, PATTERN_PX
from ipd.training.views.development import develop_layers
from ipd.training.views.lighting import MIXTURE_CHANNELS
from ipd.training.views.materials import MATERIAL_CHANNELS

BLEEDING_CELL_COUNT = 6
"""The resolution of the reflected light's colour, in cells along each edge."""
_PATTERN_TEXELS = PATTERN_PX**2
_AIR_ALBEDO = float(SKY_ALBEDO.mean())


class ViewBatch(NamedTuple):
    """Stored views, and the random choices that turn them into samples."""

    geometry: Tensor
    """(B, GEOMETRY_CHANNELS, H, W) uint8."""
    lights: Tensor
    """(B, 2, LIGHT_CHANNELS, H, W) uint8: the lights that `mixtures` selects."""
    materials: Tensor
    """(B, MATERIAL_CHANNELS, SURFACE_COUNT)."""
    mixtures: Tensor
    """(B, MIXTURE_CHANNELS)."""
    texture_offsets_px: Tensor
    """(B, 2, 1, 1)."""
    grain: Tensor
    """(B, 1, H, W) noise of unit variance."""
    crop_grid: Tensor
    """(B, tile_px, tile_px, 2) coordinates for `grid_sample`."""
    exposure: Tensor
    """(B, 1, 1, 1) factors of the gamma-encoded image."""
    development: Tensor
    """(B, DEVELOPMENT_RANGES, 1, 1, 1) strengths."""


def _split_channels(tensor: Tensor, channels: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(channels, tensor.split(list(channels.values()), dim=1), strict=True))


def _decode_slopes(encoded: Tensor) -> Tensor:
    return encoded * (2 * encoding.MAX_SLOPE / 255) - encoding.MAX_SLOPE


def _decode_irradiance(encoded: Tensor) -> Tensor:
    return encoded.float().pow(3) * (encoding.MAX_IRRADIANCE / 255**3)


def _look_up_texels(
    patterns: Tensor, pattern_indices: Tensor, uv: Tensor, first_channel: int, channel_count: int
) -> Tensor:
    """Return the nearest texels of `channel_count` consecutive channels, as uint8."""
    rows, columns = (uv.floor().long() & (PATTERN_PX - 1)).split(1, dim=1)
    planes = pattern_indices.long() * sum(PATTERN_CHANNELS.values()) + first_channel
    indices = planes * _PATTERN_TEXELS + rows * PATTERN_PX + columns
    texels = patterns.flatten()
    channels = [
        texels[channel * _PATTERN_TEXELS :].gather(0, indices.flatten()).view_as(indices)
        for channel in range(channel_count)
    ]
    return torch.cat(channels, dim=1)


def _paint_surfaces(
    material: dict[str, Tensor], uv_px: Tensor, sharpness: Tensor, grain: Tensor, patterns: Tensor
) -> Tensor:
    """Return the albedo."""
    (u, v), (cosine, sine) = uv_px.split(1, dim=1), material["texture_transform"].split(1, dim=1)
    texture_uv = torch.cat([cosine * u - sine * v, sine * u + cosine * v], dim=1)
    texels = _look_up_texels(patterns, material["texture"], texture_uv, 0, 3)
    log_texture = encoding.MIN_LOG_ALBEDO * (1 - texels / 255)
    log_albedo = torch.addcmul(material["log_colour"], material["texture_contrast"], log_texture)
    paint = _look_up_texels(patterns, material["paint"], uv_px * material["paint_scale"], 3, 1)
    opacity = paint / 255 * material["paint_opacity"] * sharpness
    log_albedo = log_albedo.lerp(material["paint_log_colour"], opacity)
    return (log_albedo + material["grain"] * sharpness * grain).exp().clamp(max=MAX_ALBEDO)


def _estimate_reflected_colour(albedo: Tensor, indirect: Tensor) -> Tensor:
    """Return the factor by which nearby materials change the light that grey surfaces reflected."""
    weights = indirect[..., ::4, ::4].mean(1, keepdim=True) + 1e-6
    weighted = torch.cat([albedo[..., ::4, ::4] * weights, weights], dim=1)
    cells = F.adaptive_avg_pool2d(weighted, BLEEDING_CELL_COUNT)
    cells = cells + cells.mean((2, 3), keepdim=True)
    log_factors = 0.7 * (cells[:, :3] / cells[:, 3:] / encoding.TRACED_REFLECTANCE).log()
    log_cast = log_factors.mean((2, 3), keepdim=True) - log_factors.mean((1, 2, 3), keepdim=True)
    factors = (log_factors - 0.65 * log_cast).exp()  # a camera's white balance removes this part
    return F.interpolate(factors, albedo.shape[2:], mode="bilinear")


def _compute_radiance(
    views: ViewBatch, material: dict[str, Tensor], albedo: Tensor, relief: Tensor, depth: Tensor
) -> Tensor:
    """Light the surfaces, whose `relief` texels are scaled by `depth`."""
    mixture = _split_channels(views.mixtures[..., None, None], MIXTURE_CHANNELS)
    slopes, cavity = _decode_slopes(relief[:, :2]) * depth, relief[:, 2:] / 255 * depth
    normal_z = (1 + slopes.square().sum(1, keepdim=True)).rsqrt()
    direct, indirect, specular = [], [], []
    for encoded, gains in zip(views.lights.unbind(1), mixture["gains"].split(3, 1), strict=True):
        light = _split_channels(encoded, encoding.LIGHT_CHANNELS)
        tilt = (slopes * _decode_slopes(light["direction"])).sum(1, keepdim=True)
        direct.append(_decode_irradiance(light["direct"]) * gains * (1 - tilt).clamp(0.05, 3))
        indirect.append(_decode_irradiance(light["indirect"]) * gains)
        deviation = (_decode_slopes(light["half_vector"]) + slopes).square().sum(1, keepdim=True)
        lobe = (1 + material["gloss_sharpness"] * deviation).pow(-2)
        specular.append(direct[-1] * lobe)
    reflected = (indirect[0] + indirect[1]) * mixture["indirect_gain"]
    reflected = reflected * _estimate_reflected_colour(albedo, reflected)
    irradiance = torch.addcmul(reflected, direct[0] + direct[1], normal_z) * (1 - 0.45 * cavity)
    return torch.addcmul(albedo * irradiance, material["gloss"], specular[0] + specular[1])


def _add_haze(
    views: ViewBatch, encoded_depth: Tensor, albedo: Tensor, radiance: Tensor
) -> tuple[Tensor, Tensor]:
    """Blend distant surfaces with air, which the fill light illuminates."""
    mixture = _split_channels(views.mixtures[..., None, None], MIXTURE_CHANNELS)
    depth = (encoded_depth / 255).square() * encoding.MAX_RELATIVE_DEPTH
    opacity = 1 - (-mixture["haze"] * depth).exp()
    airlight = 1.5 * _AIR_ALBEDO * mixture["gains"][:, 3:]
    return albedo + (_AIR_ALBEDO - albedo) * opacity, radiance.lerp(airlight, opacity)


def _compute_bright_level(image: Tensor) -> Tensor:
    """Return the 98th percentile of brightness, by which inference sets a photo's exposure.

    It is lower if a window is much brighter than the rest, since a camera would clip that.
    """
    brightness = image[..., ::3, ::3].mean(1).flatten(1)
    percentile = brightness.topk(brightness.shape[1] // 50 + 1).values[:, -1]
    weighted_mean = brightness.square().sum(1) / brightness.sum(1)
    return percentile.minimum(1.6 * weighted_mean)[:, None, None, None]


def compose_views(views: ViewBatch, patterns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gamma-encoded albedo and coloured shading of `views`, with 255 for white."""
    geometry = _split_channels(views.geometry, encoding.GEOMETRY_CHANNELS)
    surfaces = geometry["surface"].flatten(2).long().expand(-1, views.materials.shape[1], -1)
    pixel_materials = views.materials.gather(2, surfaces).unflatten(2, views.geometry.shape[2:])
    material = _split_channels(pixel_materials, MATERIAL_CHANNELS)
    uv_steps = 256.0 * geometry["uv_high"] + geometry["uv_low"]
    uv_px = uv_steps / encoding.UV_STEPS_PER_PX + views.texture_offsets_px
    sharpness = geometry["sharpness"] / 255

    albedo = _paint_surfaces(material, uv_px, sharpness, views.grain, patterns)
    relief = _look_up_texels(patterns, material["relief"], uv_px * material["relief_scale"], 4, 3)
    relief_depth = material["relief_depth"] * sharpness
    radiance = _compute_radiance(views, material, albedo, relief, relief_depth)
    layers = torch.cat(_add_haze(views, geometry["depth"], albedo, radiance), dim=1)

    cropped = F.grid_sample(layers, views.crop_grid, padding_mode="border", align_corners=False)
    encoded = (cropped.clamp(min=1e-7).log() / GAMMA).exp()  # on a CPU, `pow` takes twice as long
    albedo, image = encoded.split(3, dim=1)
    gain = EXPOSURE * views.exposure / _compute_bright_level(image).clamp(min=0.02)
    albedo, image = develop_layers(albedo, gain * image, views.development)
    return 255 * albedo, 255 * image / albedo
