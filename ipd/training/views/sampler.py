"""The random choices that turn stored views into the samples of a batch."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ipd.paradigms.noise import sample_log_uniform, sample_value_noise
from ipd.paradigms.views.encoding import MIN_LOG_ALBEDO, SURFACE_COUNT, SurfaceClass
from ipd.training.hashing import compute_cumulative_bounds, hash_to_uniform, sample_rows
from ipd.training.settings import Recipe
from ipd.training.views.composition import ViewBatch, compose_views
from ipd.training.views.development import DEVELOPMENT_RANGES
from ipd.training.views.lighting import MIXTURES_PER_FAMILY, sample_mixture_table
from ipd.training.views.materials import CLASS_PRIORS, MATERIALS_PER_CLASS, sample_material_table

MIN_CROP_FRACTION = 0.72
TRANSPOSED_FRACTION = 0.15
"""Most samples stay upright, so that the network can learn that light comes from above."""
REPEATED_FRACTION = 0.3
"""The fraction of objects that use one of a sample's few recurring materials."""
GRAIN_IMAGE_COUNT = 32
_UNIFORMS_PER_VIEW = 12 + len(DEVELOPMENT_RANGES)


class ViewSampler:
    """Draws views, materials and lights, as a pure function of the seed and the step."""

    def __init__(self, recipe: Recipe, layers: Mapping[str, Tensor]) -> None:
        self._recipe, self._layers = recipe, layers
        self.compose: Callable = compose_views
        """The trainer may replace this with its compiled version."""
        device, view_px = layers["geometry"].device, layers["geometry"].shape[-1]

        def to_tensor(array: np.ndarray | list) -> Tensor:
            return torch.tensor(np.array(array), dtype=torch.float32, device=device)

        rng = np.random.default_rng(recipe.seed)
        weights = recipe.paradigm.mixture.get_view_weights()
        self._family_bounds = compute_cumulative_bounds(weights.values(), device)
        self._mixtures = to_tensor(sample_mixture_table(rng, list(weights)))
        mean_texels = layers["patterns"][:, :3, ::5, ::5].cpu().numpy().mean(axis=(2, 3))
        mean_log_albedos = MIN_LOG_ALBEDO * (1 - mean_texels / 255)
        settings = recipe.paradigm.views.materials
        self._materials = to_tensor(sample_material_table(rng, settings, mean_log_albedos))
        self._shared_fractions = to_tensor([CLASS_PRIORS[c].shared for c in SurfaceClass])
        ranges = to_tensor(list(DEVELOPMENT_RANGES.values())).T
        self._development_ranges = (ranges * recipe.paradigm.views.development).unbind()
        cell_sizes_px = [sample_log_uniform(rng, 1, 3.5) for _ in range(GRAIN_IMAGE_COUNT)]
        self._grain = to_tensor([[sample_value_noise(rng, view_px, px)] for px in cell_sizes_px])

    def _draw_materials(self, surfaces: Tensor, uniforms: Tensor) -> Tensor:
        """Return (B, MATERIAL_CHANNELS, SURFACE_COUNT) from (3, B, SURFACE_COUNT) `uniforms`."""
        classes, first_surfaces = surfaces.long().unbind(1)
        choices, repetition, sharing = uniforms
        recurring = choices.gather(1, (repetition * (3 / REPEATED_FRACTION)).long())
        choices = torch.where(repetition < REPEATED_FRACTION, recurring, choices)
        is_shared = sharing.gather(1, first_surfaces) < self._shared_fractions[classes]
        choices = torch.where(is_shared, choices.gather(1, first_surfaces), choices)
        rows = classes * MATERIALS_PER_CLASS + (choices * MATERIALS_PER_CLASS).long()
        return self._materials[rows].mT.contiguous()

    def _draw_crop_grid(self, uniforms: Tensor) -> Tensor:
        """Return the grid of a random square, which may be mirrored and transposed."""
        size, x, y, mirroring, transposition = uniforms.float()[..., None, None]
        size = MIN_CROP_FRACTION + (1 - MIN_CROP_FRACTION) * size
        tile_px = self._recipe.network.tile_px
        centres = (2 * torch.arange(tile_px, device=size.device) + 1) / tile_px - 1
        columns = size * (1 - 2 * (mirroring < 0.5)) * centres + (1 - size) * (2 * x - 1)
        rows = size * centres[:, None] + (1 - size) * (2 * y - 1)
        grid = torch.stack(torch.broadcast_tensors(columns, rows), dim=3)
        return torch.where(transposition[..., None] < TRANSPOSED_FRACTION, grid.flip(3), grid)

    def draw(self, step: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the encoded albedo and shading of `count` samples, with 255 for white."""
        recipe, layers = self._recipe, self._layers
        uniforms = hash_to_uniform(recipe.seed + 2, step, _UNIFORMS_PER_VIEW * count).view(
            -1, count
        )
        surface_uniforms = hash_to_uniform(recipe.seed + 3, step, 3 * count * SURFACE_COUNT)
        # Stratification gives every batch nearly the same number of views of each family.
        quantiles = (torch.arange(count, device=step.device) + uniforms[0, 0]) / count
        families = (quantiles[:, None] >= self._family_bounds).sum(1)
        views_per_family = recipe.paradigm.views.count
        indices = families * views_per_family + (uniforms[1] * views_per_family).long()
        mixture_rows = families * MIXTURES_PER_FAMILY + (uniforms[2] * MIXTURES_PER_FAMILY).long()
        mixtures = self._mixtures[mixture_rows]
        light_rows = indices[:, None] * layers["lights"].shape[1] + mixtures[:, :2].long()
        lights = layers["lights"].flatten(0, 1).index_select(0, light_rows.flatten())
        log_exposure = recipe.paradigm.camera.exposure * (uniforms[3].float() - 0.5)
        min_strengths, max_strengths = self._development_ranges
        views = ViewBatch(
            layers["geometry"].index_select(0, indices),
            lights.unflatten(0, (count, 2)),
            self._draw_materials(layers["surfaces"][indices], surface_uniforms.view(3, count, -1)),
            mixtures,
            1000 * uniforms[4:6].T.float()[..., None, None],
            sample_rows(self._grain, uniforms[6]),
            self._draw_crop_grid(uniforms[7:12]),
            log_exposure.exp()[:, None, None, None],
            min_strengths.lerp(max_strengths, uniforms[12:].T.float())[..., None, None, None],
        )
        if not step.is_cpu:
            return self.compose(views, layers["patterns"])
        # A CPU is faster with one view at a time, whose intermediate images fit in its caches.
        chunks = zip(*(field.split(1) for field in views), strict=True)
        samples = [self.compose(ViewBatch(*chunk), layers["patterns"]) for chunk in chunks]
        albedo, shading = map(torch.cat, zip(*samples, strict=True))
        return albedo, shading
