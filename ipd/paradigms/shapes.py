"""The `shapes` paradigm: occluding 2-D shapes whose albedo and shading edges sometimes coincide."""

import functools
from collections.abc import Iterator

import cv2
import numpy as np

from ipd.network_settings import TILE_PX
from ipd.paradigms.materials import MaterialLibrary, TilePair, encode_tile_pair
from ipd.paradigms.noise import sample_smooth_noise
from ipd.paradigms.settings import ShapesParadigm


def get_canvas_px(tile_px: int) -> int:
    """Return the supersampled size at which a tile is drawn, to antialias its edges."""
    return tile_px * 3 // 2


CANVAS_PX = get_canvas_px(TILE_PX)


@functools.cache
def get_pixel_coordinates(canvas_px: int) -> np.ndarray:
    """Return the (2, canvas_px, canvas_px) float32 column and row of each pixel."""
    return np.mgrid[:canvas_px, :canvas_px].astype(np.float32)[::-1]


def sample_shape_mask(rng: np.random.Generator, canvas_px: int = CANVAS_PX) -> np.ndarray:
    """Return the binary uint8 mask of a random quadrilateral, polygon or rounded blob."""
    vertex_count = int(rng.choice([4, 4, 3, 6, 48, 48]))
    angles_rad = 2 * np.pi * (np.arange(vertex_count) + 0.5) / vertex_count
    log_radii = sum(
        rng.normal(0, 0.25 / harmonic) * np.cos(harmonic * angles_rad + rng.uniform(0, 7))
        for harmonic in (2, 3, 5)
    )
    half_width_px, half_height_px = np.exp(rng.uniform(np.log(4), np.log(canvas_px * 0.7), 2))
    ellipse = half_width_px * np.cos(angles_rad) + 1j * half_height_px * np.sin(angles_rad)
    vertices = np.exp(log_radii * rng.random()) * ellipse
    rotation = np.exp(1j * rng.normal(0, rng.choice([0.1, 2])))
    vertices = vertices * rotation + complex(*rng.uniform(0, canvas_px, 2))
    mask = np.zeros((canvas_px, canvas_px), np.uint8)
    return cv2.fillPoly(mask, [np.c_[vertices.real, vertices.imag].astype(np.int32)], 1)


def _blur_mask(mask: np.ndarray, width_px: float) -> np.ndarray:
    kernel_size = (2 * int(width_px / 2) + 1,) * 2
    return cv2.blur(cv2.blur(mask.astype(np.float32), kernel_size), kernel_size)


def _sample_log_shading(rng: np.random.Generator, noise_pools: np.ndarray) -> np.ndarray:
    """Return a surface's log shading: a constant, coarse noise and sometimes fine noise."""
    coarse_noise, fine_noise = (pool[rng.integers(len(pool))] for pool in noise_pools)
    return (
        rng.normal(0, 0.5)
        + rng.uniform(0, 0.5) * coarse_noise
        + (rng.random() < 0.25) * rng.uniform(0, 0.4) * fine_noise
    )


def generate_shape_tiles(
    rng: np.random.Generator,
    count: int,
    settings: ShapesParadigm,
    materials: MaterialLibrary,
    tile_px: int,
) -> Iterator[TilePair]:
    canvas_px = get_canvas_px(tile_px)
    noise_pools = np.array(
        [
            [
                cv2.resize(field, (canvas_px, canvas_px))
                for field in sample_smooth_noise(rng, 32, sigma_px, tile_px)
            ]
            for sigma_px in (32.0, 5.0)
        ]
    )
    for _ in range(count):
        surface_ids = np.zeros((canvas_px, canvas_px), np.intp)
        log_shading = _sample_log_shading(rng, noise_pools)
        shadow_offset_px = rng.normal(0, 8, 2)
        for surface_id in range(1, rng.integers(settings.count) + 2):
            mask = sample_shape_mask(rng, canvas_px)
            if rng.random() < settings.linked:
                translation = np.c_[np.eye(2), shadow_offset_px * rng.random()]
                shifted_mask = cv2.warpAffine(mask, translation, mask.shape)
                cast_shadow = _blur_mask(shifted_mask, rng.uniform(1, 20))
                contact_shadow = _blur_mask(mask, rng.uniform(3, 12))
                for shadow in (cast_shadow, contact_shadow):
                    log_shading += np.log1p(-settings.shadow * rng.random() * shadow)
                shape_shading = _sample_log_shading(rng, noise_pools)
                if rng.random() < 0.5:  # a curved shape, which darkens towards its boundary
                    shape_shading += rng.uniform(0, 2) * (_blur_mask(mask, rng.uniform(4, 30)) - 1)
                np.copyto(log_shading, shape_shading, where=mask > 0)
            surface_ids[mask > 0] = surface_id
        for _ in range(rng.integers(3)):  # shadows of occluders outside the view
            opacity = settings.shadow * rng.random()
            shadow = _blur_mask(sample_shape_mask(rng, canvas_px), rng.uniform(1, 30))
            log_shading += np.log1p(-opacity * shadow)
        # Shadowed and lit regions differ slightly in colour.
        channel_exponents = rng.normal(1, 0.04, 3).astype(np.float32)
        albedo = materials.paint_surfaces(surface_ids, *get_pixel_coordinates(canvas_px))
        yield encode_tile_pair(albedo, np.exp(log_shading[..., None] * channel_exponents), tile_px)
