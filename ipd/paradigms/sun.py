"""The `sun` paradigm: hard shadows, cast on flat ground by occluders outside the view."""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from ipd.paradigms.materials import (
    MAX_ALBEDO,
    MIN_ALBEDO,
    MaterialLibrary,
    TilePair,
    encode_tile_pair,
)
from ipd.paradigms.noise import sample_log_uniform, sample_value_noise
from ipd.paradigms.settings import Shadows, SunParadigm
from ipd.paradigms.shapes import CANVAS_PX, get_canvas_px, get_pixel_coordinates, sample_shape_mask

WARM_TO_COOL = np.array([-1, 0, 1.2], np.float32)
"""The direction from sunlight to skylight, in log linear sRGB."""


def _sample_ramp(rng: np.random.Generator, canvas_px: int) -> np.ndarray:
    """Return each pixel's signed distance from the centre along a random direction, in pixels."""
    angle_rad = rng.uniform(0, 2 * np.pi)
    x, y = get_pixel_coordinates(canvas_px) - canvas_px / 2
    return x * np.float32(np.cos(angle_rad)) + y * np.float32(np.sin(angle_rad))


def _sample_branch_mask(rng: np.random.Generator, canvas_px: int) -> np.ndarray:
    """Return a mask of thick lines that fork and taper, like branches, posts or a person."""
    mask = np.zeros((canvas_px, canvas_px), np.uint8)
    root = complex(*rng.uniform(0, canvas_px, 2))
    nodes = [(root, rng.uniform(0, 7), sample_log_uniform(rng, 4, 110))]
    for index in range(rng.integers(1, 9)):
        position, angle_rad, width_px = nodes[rng.integers(len(nodes))]
        step = rng.uniform(15, 80) * np.exp(1j * angle_rad)
        start, end = position - (0 if index else 9 * step), position + step
        start_px, end_px = ((int(point.real), int(point.imag)) for point in (start, end))
        cv2.line(mask, start_px, end_px, 1, int(width_px) + 1)
        nodes.append((end, angle_rad + rng.normal(0, 0.6), width_px * rng.uniform(0.25, 0.9)))
    return mask


def _sample_occluder_mask(rng: np.random.Generator, canvas_px: int) -> np.ndarray:
    """Return the binary mask of the pixels at which the sun is occluded."""
    kinds = ["blob", "branches", "edge", "bars", "foliage"]
    match rng.choice(kinds, p=[0.27, 0.3, 0.18, 0.1, 0.15]):
        case "blob":
            return np.maximum(sample_shape_mask(rng, canvas_px), sample_shape_mask(rng, canvas_px))
        case "branches":
            return _sample_branch_mask(rng, canvas_px)
        case "edge":
            amplitude_px = rng.uniform(0, 3) ** 2
            noise = sample_value_noise(rng, canvas_px, sample_log_uniform(rng, 10, 80))
            return _sample_ramp(rng, canvas_px) + amplitude_px * noise > rng.uniform(-60, 60)
        case "bars":
            period_px = sample_log_uniform(rng, 10, 90)
            is_bar = _sample_ramp(rng, canvas_px) % period_px < period_px * rng.uniform(0.15, 0.7)
            return is_bar & (_sample_ramp(rng, canvas_px) < rng.uniform(0, 150))
    leaves = sample_value_noise(rng, canvas_px, sample_log_uniform(rng, 5, 30), rng.uniform(1, 2))
    clusters = rng.uniform(0, 1.5) * sample_value_noise(rng, canvas_px, 70)
    return leaves + clusters > rng.uniform(-0.7, 0.7)


def sample_sun_shading(
    rng: np.random.Generator, settings: Shadows, canvas_px: int = CANVAS_PX
) -> np.ndarray:
    """Return (canvas_px, canvas_px, 3) linear sRGB shading with a random cast shadow.

    It is about (1, 1, 1) in sunlight. In shadow it is darker and usually bluer.
    """
    masks = (_sample_occluder_mask(rng, canvas_px) for _ in itertools.count())
    occlusion = next(mask for mask in masks if 0.08 < mask.mean() < 0.9).astype(np.float32)
    penumbra_px = sample_log_uniform(rng, settings.sharpest_px, settings.softest_px)
    # The penumbra widens with the distance from the occluder.
    near, far = (
        cv2.GaussianBlur(occlusion, (0, 0), penumbra_px * factor)
        for factor in (1, rng.uniform(1, 2.5))
    )
    occlusion = near + (far - near) * (_sample_ramp(rng, canvas_px) / canvas_px + 0.5).clip(0, 1)
    # Rough ground makes the shadow's edge irregular.
    roughness = rng.uniform(0, 0.5) * sample_value_noise(rng, canvas_px, 2.5)
    occlusion = (occlusion + occlusion * (1 - occlusion) * roughness).clip(0, 1)[..., None]
    has_shadow = rng.random() < 0.9
    occlusion = occlusion * np.float32(has_shadow)

    is_clear_sky = rng.random() < 0.65
    blueness = settings.blueness * (rng.uniform(0.2, 1.8) if is_clear_sky else rng.normal(0, 0.35))
    tint = np.exp(blueness * WARM_TO_COOL + rng.normal(0, 0.03, 3)).astype(np.float32)
    shadow_level = sample_log_uniform(rng, settings.darkest, settings.lightest)
    shadow_gain = np.exp(rng.uniform(0, 0.2) * sample_value_noise(rng, canvas_px, 90))[..., None]
    overall_gain = np.exp(rng.uniform(0, 0.15) * sample_value_noise(rng, canvas_px, 130))[..., None]
    return overall_gain * (1 - occlusion + occlusion * shadow_level * tint * shadow_gain)


def _sample_ground_albedo(
    rng: np.random.Generator, settings: SunParadigm, materials: MaterialLibrary, canvas_px: int
) -> np.ndarray:
    """Return (canvas_px, canvas_px, 3) linear albedo with patches, fine grain and stains."""
    surface_ids = np.zeros((canvas_px, canvas_px), np.intp)
    patch_count = rng.integers(settings.marks + 1) if rng.random() < 0.6 else 0
    for surface_id in range(1, patch_count + 1):
        surface_ids[sample_shape_mask(rng, canvas_px) > 0] = surface_id
    albedo = materials.paint_surfaces(surface_ids, *get_pixel_coordinates(canvas_px))
    contrasts = settings.grain * rng.random(patch_count + 1, np.float32) ** 1.5
    grain = sample_value_noise(rng, canvas_px, sample_log_uniform(rng, 1.2, 4))
    stain_weight = rng.uniform(0, 0.4)
    stains = stain_weight * sample_value_noise(rng, canvas_px, sample_log_uniform(rng, 5, 14))
    channel_exponents = rng.normal(1, 0.08, 3).astype(np.float32)
    log_factors = (contrasts[surface_ids] * (grain + stains))[..., None] * channel_exponents
    return (albedo * np.exp(log_factors)).clip(MIN_ALBEDO, MAX_ALBEDO)


def generate_sun_tiles(
    rng: np.random.Generator,
    count: int,
    settings: SunParadigm,
    materials: MaterialLibrary,
    tile_px: int,
) -> Iterator[TilePair]:
    canvas_px = get_canvas_px(tile_px)
    for _ in range(count):
        albedo = _sample_ground_albedo(rng, settings, materials, canvas_px)
        shading = sample_sun_shading(rng, settings.shadows, canvas_px)
        yield encode_tile_pair(albedo, shading, tile_px)
