"""The bundled `pools` stacks: rendered floors of sunlit swimming pools, with moving caustics.

No paradigm generates caustics, so the shipped model was not trained on them, and a short sweep can
improve on it.
"""

import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ipd.images import to_srgb8
from ipd.paradigms.materials import MaterialLibrary
from ipd.paradigms.noise import sample_value_noise
from ipd.paradigms.settings import Surfaces
from ipd.paradigms.shapes import CANVAS_PX, get_pixel_coordinates, sample_shape_mask

DATASET_VERSION = 1
SCENE_COUNT, FRAMES_PER_SCENE = 60, 2
WIDTH_PX, HEIGHT_PX = 256, 160
"""The size of a frame. It is cropped from a square render of size WIDTH_PX."""
SUNLIGHT_RGB, SKYLIGHT_RGB = np.array([[1.0, 0.95, 0.75], [0.08, 0.25, 0.35]], np.float32)
"""Linear sRGB colours."""


def _sample_floor_albedo(rng: np.random.Generator, materials: MaterialLibrary) -> np.ndarray:
    """Return (WIDTH_PX, WIDTH_PX, 3) linear albedo in [0, 1]."""
    canvas = np.zeros((CANVAS_PX, CANVAS_PX), np.uint8)
    for surface_id in range(1, 9):
        canvas[sample_shape_mask(rng) > 0] = surface_id
    surface_ids = cv2.resize(canvas, (WIDTH_PX, WIDTH_PX), interpolation=cv2.INTER_NEAREST)
    albedo = materials.paint_surfaces(surface_ids.astype(np.intp), *get_pixel_coordinates(WIDTH_PX))
    return cv2.GaussianBlur(albedo, (0, 0), 0.6)


def _sample_caustics(rng: np.random.Generator, ripple_px: float) -> np.ndarray:
    """Return (WIDTH_PX, WIDTH_PX, 3) linear shading of the floor.

    A regular grid of rays, four per pixel, is refracted by the slope of the water. The sunlight at
    a pixel is proportional to the number of rays that hit it.
    """
    margin_px = 32
    rays_per_side = 2 * (WIDTH_PX + 2 * margin_px)
    noise = sample_value_noise(rng, rays_per_side // 4, ripple_px / 2)
    water_height = cv2.GaussianBlur(noise, (0, 0), ripple_px / 8)
    slopes = [
        cv2.resize(slope, (rays_per_side, rays_per_side), interpolation=cv2.INTER_CUBIC)
        for slope in np.gradient(water_height)
    ]
    origins_px = np.mgrid[:rays_per_side, :rays_per_side] / 2 - margin_px
    row, column = np.floor(origins_px + 0.1 * ripple_px**2 * np.array(slopes)).astype(np.intp)
    is_inside = (row >= 0) & (row < WIDTH_PX) & (column >= 0) & (column < WIDTH_PX)
    ray_counts = np.bincount((row * WIDTH_PX + column)[is_inside], minlength=WIDTH_PX**2)
    irradiance = ray_counts.reshape(WIDTH_PX, WIDTH_PX).astype(np.float32) / 4
    return cv2.GaussianBlur(irradiance, (0, 0), 1.0)[..., None] * SUNLIGHT_RGB + SKYLIGHT_RGB


def ensure_pools_dataset(cache_directory: Path) -> Path:
    """Return the dataset's directory under `cache_directory`, and render it first if necessary."""
    dataset_directory = cache_directory / f"pools-{DATASET_VERSION}"
    if dataset_directory.exists():
        return dataset_directory
    cache_directory.mkdir(parents=True, exist_ok=True)
    temp_directory = Path(tempfile.mkdtemp(dir=cache_directory))
    try:
        rng = np.random.default_rng(0)
        settings = Surfaces(darkest=0.4, textured=1.0, repeated=0.0, saturation=0.3)
        materials = MaterialLibrary(rng, settings)
        for scene_index in range(SCENE_COUNT):
            scene_directory = temp_directory / "pools" / f"{scene_index:02}"
            scene_directory.mkdir(parents=True)
            albedo, ripple_px = _sample_floor_albedo(rng, materials), rng.uniform(14, 24)
            for frame_index in range(FRAMES_PER_SCENE):
                frame = (albedo * _sample_caustics(rng, ripple_px))[:HEIGHT_PX]
                image = Image.fromarray(to_srgb8(frame, float(np.percentile(frame, 99.5))))
                image.save(scene_directory / f"{frame_index}.png", compress_level=1)
        if not dataset_directory.exists():
            temp_directory.rename(dataset_directory)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
    return dataset_directory
