"""Equirectangular environment maps, as (rows, columns, 3) linear sRGB radiance."""

import functools
from pathlib import Path

import cv2
import numpy as np

from ipd.errors import InputError
from ipd.images import list_images, read_image
from ipd.paradigms.geometry import normalise_vectors
from ipd.paradigms.sun import WARM_TO_COOL

SKY_SHAPE = (64, 128)


@functools.lru_cache(maxsize=1024)
def read_sky(path: Path) -> np.ndarray:
    """Return the map at SKY_SHAPE and with a mean of 1, or raise InputError if it is invalid."""
    panorama = read_image(path)
    height, width = panorama.shape[:2]
    if width != 2 * height:
        raise InputError(
            f"{path}: expected an equirectangular map, which is twice as wide as it is high; "
            f"got {width}×{height} px"
        )
    sky = cv2.resize(panorama, SKY_SHAPE[::-1], interpolation=cv2.INTER_AREA).clip(1e-6)
    return sky / sky.mean(axis=(0, 1))


def find_skies(directory: Path) -> list[Path]:
    """Return the images under `directory`, or raise InputError unless all are panoramas."""
    paths = list_images(directory, recursive=True) if directory.is_dir() else []
    if not paths:
        raise InputError(f"{directory}: expected a directory of environment maps (.hdr or .exr)")
    for path in paths:
        read_sky(path)
    return paths


def _compute_sky_directions() -> np.ndarray:
    row_count, column_count = SKY_SHAPE
    polar_rad, azimuth_rad = np.meshgrid(
        (np.arange(row_count) + 0.5) * np.pi / row_count,
        (np.arange(column_count) + 0.5) * 2 * np.pi / column_count,
        indexing="ij",
    )
    radius = np.sin(polar_rad)
    return np.dstack(
        [radius * np.cos(azimuth_rad), radius * np.sin(azimuth_rad), np.cos(polar_rad)]
    )


SKY_DIRECTIONS = _compute_sky_directions()


def sample_procedural_sky(rng: np.random.Generator) -> np.ndarray:
    """Return an equirectangular SKY_SHAPE environment that is brighter and warmer on one side."""
    alignment = (SKY_DIRECTIONS @ normalise_vectors(rng.normal([0, 0, 0.7], 1)))[..., None]
    return np.exp(alignment * (rng.uniform(0, 2) - rng.uniform(0, 0.2) * WARM_TO_COOL))


def look_up_sky(sky: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the (H, W, 3) radiance of `sky` in the (H, W, 3) unit `directions`."""
    x, y, z = np.moveaxis(directions.astype(np.float32), -1, 0)
    columns = np.arctan2(y, x) % (2 * np.pi) * (SKY_SHAPE[1] / (2 * np.pi)) - 0.5
    rows = np.arccos(z.clip(-1, 1)) * (SKY_SHAPE[0] / np.pi) - 0.5
    return cv2.remap(
        sky.astype(np.float32), columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
