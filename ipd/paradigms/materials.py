"""Surface colours and patterns, procedural or photographed, for all paradigms except the paper's.

Colours are linear sRGB reflectances in [0, 1].
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ipd.images import GAMMA, read_image, resize_image
from ipd.paradigms.noise import sample_smooth_noise
from ipd.paradigms.settings import Surfaces

PATTERN_COUNT = 160
PATTERN_PX = 128
MIN_ALBEDO, MAX_ALBEDO = 0.004, 0.97
TilePair = tuple[np.ndarray, np.ndarray]
"""Albedo and shading, each an encoded (3, tile_px, tile_px) uint8 tile."""
_ROWS, _COLUMNS = np.mgrid[:PATTERN_PX, :PATTERN_PX].astype(np.float32)


def sample_surface_colours(rng: np.random.Generator, count: int, settings: Surfaces) -> np.ndarray:
    """Return (count, 3) reflectances: mostly near neutral, more warm than cool, a few saturated."""
    lightness = settings.darkest + (0.97 - settings.darkest) * rng.beta(1.6, 0.95, (count, 1))
    hue_rad = np.where(
        rng.random(count) < 0.45, rng.normal(0.55, 0.25, count), rng.uniform(0, 2 * np.pi, count)
    )
    direction = np.cos(hue_rad[:, None] - np.array([0, 2, 4]) * np.pi / 3)
    tint = np.exp(rng.gamma(0.7, settings.saturation, (count, 1)).clip(max=1.2) * direction)
    return ((lightness * tint / tint.max(axis=1, keepdims=True)) ** GAMMA).astype(np.float32)


def _sample_regions(rng: np.random.Generator) -> np.ndarray:
    """Return the (PATTERN_PX, PATTERN_PX) region indices, each below 16, of a random design."""
    height_px, width_px = rng.choice([8, 16, 32, 64], 2)
    row, column = (_ROWS // height_px).astype(int), (_COLUMNS // width_px).astype(int)
    match rng.integers(7):
        case 0:  # stripes
            return column % rng.integers(2, 5)
        case 1:  # checkerboard
            return (row + column) % 2
        case 2:  # planks and bricks
            staggered_column = (_COLUMNS + row * width_px / 2) // width_px
            return rng.integers(16, size=(17, 32))[row, staggered_column.astype(int) % 32]
        case 3:  # grid lines
            is_line = (_ROWS % height_px < rng.integers(1, 4)) | (_COLUMNS % width_px < 2)
            return is_line.astype(int)
        case 4:  # thresholded noise
            field = sample_smooth_noise(rng, 1, float(rng.choice([1.5, 3, 6, 12])))[0]
            return np.digitize(field, np.sort(rng.normal(size=rng.integers(1, 5))))
        case 5:  # text
            canvas = np.zeros((PATTERN_PX, PATTERN_PX), np.uint8)
            for y in range(14, PATTERN_PX, int(rng.integers(16, 48))):
                text = "".join(map(chr, rng.integers(48, 123, 10)))
                font, font_scale = int(rng.integers(4)), rng.uniform(0.5, 1.2)
                cv2.putText(canvas, text, (0, y), font, font_scale, 255, 2)
            return (canvas > 127).astype(int)
    canvas = np.zeros((PATTERN_PX, PATTERN_PX), np.uint8)  # scattered ellipses
    for _ in range(rng.integers(3, 40)):
        centre, radii = rng.integers(PATTERN_PX, size=2).tolist(), rng.integers(2, 24, 2).tolist()
        cv2.ellipse(canvas, centre, radii, rng.uniform(0, 180), 0, 360, int(rng.integers(1, 6)), -1)
    return canvas


def sample_log_pattern(rng: np.random.Generator) -> np.ndarray:
    """Return (PATTERN_PX, PATTERN_PX, 3) zero-mean log albedo: a design, fine grain, or both."""
    pattern = np.zeros((PATTERN_PX, PATTERN_PX, 3), np.float32)
    has_design = rng.random() < 0.65
    if has_design:
        contrast, chroma = rng.uniform(0.15, 1.2), rng.choice([0.03, 0.2, 0.6])
        palette = contrast * (rng.normal(size=(16, 1)) + chroma * rng.normal(size=(16, 3)))
        pattern += palette[_sample_regions(rng)]
    if not has_design or rng.random() < 0.3:
        grain = sample_smooth_noise(rng, 1, float(rng.choice([0.5, 0.8, 1.5])))[0]
        if rng.random() < 0.5:  # anisotropic, like wood
            grain = cv2.resize(grain[:, : rng.integers(4, 24)], (PATTERN_PX, PATTERN_PX))
        pattern += rng.uniform(0.04, 0.35) * grain[..., None] * rng.normal(1, 0.15, 3)
    return pattern - pattern.mean(axis=(0, 1))


class MaterialLibrary:
    """A set of random patterns, with which surfaces are painted."""

    def __init__(
        self, rng: np.random.Generator, settings: Surfaces, textures: Sequence[Path] = ()
    ) -> None:
        """Sample the patterns. `textures` are albedo maps, which retain their mean colours."""
        self.rng, self.settings = rng, settings
        texture_count = round(settings.photographed * PATTERN_COUNT)
        patterns = [np.ones((PATTERN_PX, PATTERN_PX, 3), np.float32)]  # pattern 0 is uniform
        patterns += [np.exp(sample_log_pattern(rng)) for _ in range(PATTERN_COUNT - texture_count)]
        self.texture_colours = np.full((PATTERN_COUNT + 1, 3), np.nan, np.float32)
        for _ in range(texture_count):
            image = read_image(textures[int(rng.integers(len(textures)))])
            texture = resize_image(image, PATTERN_PX, PATTERN_PX).clip(MIN_ALBEDO, 1)
            self.texture_colours[len(patterns)] = mean_colour = texture.mean(axis=(0, 1))
            patterns.append(texture / mean_colour)
        self.texels = np.stack(patterns).reshape(-1, 3)

    def paint_surfaces(
        self,
        surface_ids: np.ndarray,
        u_px: np.ndarray,
        v_px: np.ndarray,
        fixed_colours: np.ndarray | None = None,
    ) -> np.ndarray:
        """Assign a random material to each surface.

        Args:
            surface_ids: The (H, W) index of the surface at each pixel.
            u_px: Each pixel's first texture coordinate. One unit is about one pixel.
            v_px: Each pixel's second texture coordinate.
            fixed_colours: The mean colour of each surface, or NaN for a random colour.

        Returns:
            (H, W, 3) linear albedo in [MIN_ALBEDO, MAX_ALBEDO].
        """
        rng, count = self.rng, int(surface_ids.max()) + 1
        is_repeated = rng.random(count) < self.settings.repeated
        material_ids = np.where(
            is_repeated, rng.integers(min(count, 3), size=count), np.arange(count)
        )
        colours = sample_surface_colours(rng, count, self.settings)[material_ids]
        is_textured = rng.random(count) < self.settings.textured
        pattern_ids = (is_textured * rng.integers(1, PATTERN_COUNT + 1, count))[material_ids]
        overrides = [self.texture_colours[pattern_ids]]
        if fixed_colours is not None:
            overrides.append(fixed_colours[:count])
        for override in overrides:
            colours = np.where(np.isnan(override), colours, override)
        angles_rad = np.where(
            rng.random(count) < 0.7, np.pi / 2 * rng.integers(2, size=count), rng.normal(size=count)
        )
        # Multiplying by a complex number scales and rotates the texture coordinates.
        transforms = np.exp(rng.uniform(-1.1, 0.3, count) + 1j * angles_rad).astype(np.complex64)
        coordinates = transforms[material_ids][surface_ids] * (u_px + 1j * v_px)
        row, column = (
            np.floor(axis).astype(np.int32) % PATTERN_PX
            for axis in (coordinates.real, coordinates.imag)
        )
        texel_offsets = pattern_ids * PATTERN_PX**2
        factors = self.texels.take(texel_offsets[surface_ids] + row * PATTERN_PX + column, axis=0)
        return (colours.take(surface_ids, axis=0) * factors).clip(MIN_ALBEDO, MAX_ALBEDO)


def encode_tile_pair(albedo: np.ndarray, shading: np.ndarray, tile_px: int) -> TilePair:
    """Resize and encode linear (H, W, 3) layers, so that their product is the resized image.

    The shading is normalised so that its 99.5th percentile is 1.
    """
    image, albedo = (
        cv2.resize(layer, (tile_px, tile_px), interpolation=cv2.INTER_AREA)
        for layer in (albedo * shading, albedo)
    )
    albedo = albedo.clip(0.002, 1)
    shading = image / albedo
    shading /= max(float(np.percentile(shading[::2, ::2], 99.5)), 1e-6)
    albedo_tile, shading_tile = (
        (layer.clip(0, 1) ** (1 / GAMMA) * 255 + 0.5).clip(1).astype(np.uint8).transpose(2, 0, 1)
        for layer in (albedo, shading)
    )
    return albedo_tile, shading_tile
