"""Training batches, sampled on the device as a pure function of the seed and the step."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ipd.decomposer import Layers
from ipd.images import GAMMA
from ipd.paradigms.settings import CameraEffects, ColourParadigm, Mixture
from ipd.training.augmentation import JpegSimulator, blur, compute_tone_gain
from ipd.training.dictionaries import Dictionaries
from ipd.training.hashing import compute_cumulative_bounds, hash_to_uniform, sample_rows
from ipd.training.losses import FramePairs
from ipd.training.settings import Recipe
from ipd.training.views.sampler import ViewSampler

UNIFORMS_PER_TILE = 16
INDEPENDENT_FAMILIES = ("paper", "sun")
"""The paradigm families in which any albedo tile can be combined with any shading tile."""


def sample_light_colours(settings: ColourParadigm, seed: int, count: int = 4096) -> np.ndarray:
    """Return (count, 3) gamma-encoded light colours.

    Each has a geometric mean of 1, because the light's intensity belongs to the shading.

    Raises:
        InputError: `settings.prior` is not a valid prior file.
    """
    if settings.prior:
        # Imported late, so that training without a prior does not load the illuminant model.
        from ipd.illuminant.light_sampling import sample_linear_rgb

        colours = sample_linear_rgb(Path(settings.prior), count, seed) ** (1 / GAMMA)
    else:
        normal = np.random.default_rng(seed).standard_normal((count, 3))
        colours = (1 - settings.spread + settings.spread * normal).clip(0.1, 1.5)
    return colours / np.exp(np.log(colours).mean(axis=1, keepdims=True))


def _flip_and_transpose(tiles: Tensor) -> Tensor:
    """Leave a quarter of the batch unchanged, mirror one, transpose one, and do both to the last.

    The batch is in random order, so this is a random augmentation.
    """
    first, second, third, fourth = tiles.tensor_split(4)
    return torch.cat([first, second.flip(3), third.mT, fourth.flip(3).mT])


def compose_images(
    albedo: Tensor,
    light: Tensor,
    bars: Tensor | None,
    cast: Tensor,
    noise: Tensor,
    strengths: Tensor,
    jpeg: JpegSimulator | None,
    effects_in_albedo: bool = False,
) -> tuple[Tensor, Layers]:
    """Multiply paradigm tiles into images, and apply camera effects.

    Args:
        albedo: The albedo tiles, with 255 for white.
        light: The coloured shading tiles, with 255 for white.
        bars: The bar tiles, as uint8.
        cast: Each tile's light colour.
        noise: Standard normal noise.
        strengths: Each tile's blur, noise, tone curve, log exposure and JPEG step, and 1 if the
            exposure is normalised or 0 if not. The shape is (6, B, 1, 1, 1).
        jpeg: The JPEG simulator. None disables every camera effect.
        effects_in_albedo: Include the camera's artefacts in the true albedo.

    Returns:
        The images and their true layers.
    """
    albedo, light = albedo / 255, light.clamp(min=1) / 255
    bars = None if bars is None else bars / 255
    blur_strength, noise_sigma, tone_strength, log_exposure, jpeg_step, auto_exposure = strengths
    if jpeg is not None:
        albedo, light = blur(albedo, blur_strength), blur(light, blur_strength)
    shading = light.mean(1, keepdim=True)
    colour = light / shading * cast
    true = Layers(albedo, shading, colour, bars)
    image = true.product()
    if jpeg is None:
        return image, true
    brightness = image.mean(1, keepdim=True)
    bright_level = brightness[..., ::4, ::4].pow(4).mean((2, 3), keepdim=True).pow(0.25)
    exposure_gain = (0.55 * log_exposure.exp() / (bright_level + 0.01)).clamp(max=3)
    exposure_gain = exposure_gain**auto_exposure
    total_gain = exposure_gain * compute_tone_gain(brightness * exposure_gain, tone_strength)
    image = torch.addcmul(noise * noise_sigma, image, total_gain)
    image[::2] = jpeg(image[::2], jpeg_step[::2])  # half of the tiles stay uncompressed
    if not effects_in_albedo:
        return image.clamp_(0, 1), Layers(albedo, shading * total_gain, colour, bars)
    # The shading gets the tone curve that it would have on a uniform surface. Every other camera
    # effect is assigned to the albedo.
    exposed_shading = shading * exposure_gain
    uniform_brightness = exposed_shading * albedo.mean((1, 2, 3), keepdim=True)
    shading = exposed_shading * compute_tone_gain(uniform_brightness, tone_strength)
    albedo = image / Layers(albedo, shading, colour, bars).light()
    return image.clamp(0, 1), Layers(albedo.clamp(0, 1.5), shading, colour, bars)


def _count_views(mixture: Mixture, sample_count: int) -> int:
    """Return how many samples are views. Views and tiles each get one if they have a weight."""
    view_weight = sum(mixture.get_view_weights().values())
    tile_weight = sum(mixture.get_tile_weights().values())
    count = round(sample_count * view_weight / (view_weight + tile_weight))
    return min(max(count, int(view_weight > 0)), sample_count - (tile_weight > 0))


class BatchSampler:
    """Draws each step's batch from the dictionaries."""

    def __init__(self, recipe: Recipe, dictionaries: Dictionaries) -> None:
        self.recipe, self.tiles = recipe, dictionaries.tiles
        self.compose: Callable = compose_images
        """The trainer may replace this with its compiled version."""
        paradigm, device = recipe.paradigm, dictionaries.device
        weights_by_family = paradigm.mixture.get_tile_weights()
        self.is_independent = torch.tensor(
            [family in INDEPENDENT_FAMILIES for family in weights_by_family], device=device
        )
        self.pair_count = recipe.stack_pair_count if "pairs" in self.tiles else 0
        self._paradigm_count = recipe.batch - recipe.real_tile_count - 2 * self.pair_count
        self._view_count = _count_views(paradigm.mixture, self._paradigm_count)
        self.family_bounds = compute_cumulative_bounds(weights_by_family.values(), device)
        self.views = ViewSampler(recipe, self.tiles) if "geometry" in self.tiles else None
        colours = sample_light_colours(paradigm.colour, recipe.seed)
        self.colours = torch.tensor(colours, dtype=torch.float32, device=device)[..., None, None]
        tile_px = recipe.network.tile_px
        generator = torch.Generator().manual_seed(recipe.seed)
        self.noise = torch.randn((64, 1, tile_px, tile_px), generator=generator).to(device)
        self.jpeg = None if paradigm.camera == CameraEffects() else JpegSimulator(device, tile_px)

    def draw(self, step: Tensor) -> tuple[Tensor, Layers]:
        """Return the paradigm tiles followed by the real tiles, and the former's true layers."""
        recipe = self.recipe
        uniforms = hash_to_uniform(recipe.seed, step, UNIFORMS_PER_TILE * recipe.batch)
        uniforms = uniforms.view(UNIFORMS_PER_TILE, -1)
        tiles, true = self._draw_paradigm_samples(step, uniforms[1:, : self._paradigm_count])
        if recipe.real_tile_count:
            real_tiles = sample_rows(self.tiles["real"], uniforms[0, -recipe.real_tile_count :])
            tiles = torch.cat([tiles, _flip_and_transpose(real_tiles) / 255])
        return tiles, true

    def draw_pairs(self, step: Tensor) -> FramePairs | None:
        """Return the batch's frame pairs from stacks, or None if it has none."""
        if not self.pair_count:
            return None
        uniforms = hash_to_uniform(self.recipe.seed + 1, step, self.pair_count)
        pairs = _flip_and_transpose(sample_rows(self.tiles["pairs"], uniforms))
        return FramePairs(pairs[:, :6].unflatten(1, (2, 3)) / 255, pairs[:, None, 6:] > 0)

    def _draw_stored_tiles(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return uint8 albedo and shading tiles."""
        size = self.recipe.paradigm.dictionary_size
        family = (uniforms[0, :, None] >= self.family_bounds).sum(1)
        albedo_index, shading_index = family * size + (uniforms[1:3] * size).long()
        shading_index = torch.where(self.is_independent[family], shading_index, albedo_index)
        return (
            _flip_and_transpose(self.tiles["albedo"].index_select(0, albedo_index)),
            _flip_and_transpose(self.tiles["shading"].index_select(0, shading_index)),
        )

    def _draw_paradigm_samples(self, step: Tensor, uniforms: Tensor) -> tuple[Tensor, Layers]:
        paradigm = self.recipe.paradigm
        sample_count, view_count = self._paradigm_count, self._view_count
        tile_count = sample_count - view_count
        layer_pairs = [self._draw_stored_tiles(uniforms[:, :tile_count])] if tile_count else []
        if self.views and view_count:
            layer_pairs.append(self.views.draw(step, view_count))
        albedo, shading = map(torch.cat, zip(*layer_pairs, strict=True))
        camera, camera_uniforms = paradigm.camera, uniforms[6:].float()
        is_tile = torch.arange(sample_count, device=step.device) < tile_count
        strengths = [
            camera.blur * camera_uniforms[0] ** 2,
            camera.noise * camera_uniforms[1] ** 2,
            camera.tone * camera_uniforms[2],
            camera.exposure * (2 * camera_uniforms[3] - 1),
            camera.jpeg * camera_uniforms[4] ** 2,
            is_tile.float() * (camera.exposure > 0),  # a view has its exposure already
        ]
        bars = None
        if paradigm.bars.count:
            bars = _flip_and_transpose(sample_rows(self.tiles["bars"], uniforms[3]))
        return self.compose(
            albedo,
            shading,
            bars,
            sample_rows(self.colours, uniforms[4]),
            sample_rows(self.noise, uniforms[5]),
            torch.stack(strengths)[..., None, None, None],
            self.jpeg,
            camera.in_albedo,
        )
