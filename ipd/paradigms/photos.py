"""Tiles and colours that are sampled from the user's photos and renders."""

import functools
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ipd.errors import InputError
from ipd.images import (
    GAMMA,
    SUPPORTED_FORMATS,
    list_images,
    read_image,
    rescale_image,
    resize_image,
)
from ipd.inference.settings import Inference
from ipd.paradigms.materials import TilePair, encode_tile_pair
from ipd.paradigms.settings import RelitParadigm
from ipd.paradigms.shapes import get_canvas_px
from ipd.paradigms.sun import sample_sun_shading

if TYPE_CHECKING:
    from ipd.inference.model import Model

PHOTO_PX = 512
"""The maximum long edge of a training photo. It is close to the size that inference uses."""
MAX_PHOTO_COUNT = 100_000
TILES_PER_READ = 4
_DEFAULT_PHOTO_NAMES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "camera.png",
    "clock_motion.png",
)


def find_photos(directory: Path | None) -> list[Path]:
    """Return the paths of the training photos.

    Args:
        directory: It is searched recursively. None selects six public-domain and CC0 photos that
            scikit-image ships.

    Raises:
        InputError: There is no photo, or there are more than MAX_PHOTO_COUNT.
    """
    if directory is None:
        package = importlib.util.find_spec("skimage")
        if package is None or package.origin is None:
            raise InputError(
                "--photos is not set, and scikit-image, which provides the default photos, "
                "is not installed"
            )
        return [Path(package.origin).parent / "data" / name for name in _DEFAULT_PHOTO_NAMES]
    photos = list_images(directory, recursive=True)
    if not photos:
        raise InputError(f"{directory}: the directory contains no photos ({SUPPORTED_FORMATS})")
    if len(photos) > MAX_PHOTO_COUNT:
        raise InputError(
            f"{directory}: {len(photos):,} photos exceed the limit of {MAX_PHOTO_COUNT:,}"
        )
    return photos


def read_training_photo(path: Path) -> np.ndarray:
    """Read a photo as (H, W, 3) linear sRGB in [0, 1], with a long edge of at most PHOTO_PX."""
    photo = read_image(path)
    photo = rescale_image(photo, min(1, PHOTO_PX / max(photo.shape)))
    return (photo / max(1, np.percentile(photo[::4, ::4], 99))).clip(0, 1)


read_cached_photo = functools.lru_cache(maxsize=64)(read_training_photo)


@functools.lru_cache(maxsize=2)
def sample_photo_colours(photos: tuple[Path, ...]) -> np.ndarray:
    """Return the (N, 3) encoded colours, in [0, 1], of random pixels from at most 128 `photos`."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(len(photos))[:128]
    pixels = [
        rng.choice(read_cached_photo(photos[index]).reshape(-1, 3), 16384 // len(indices))
        for index in indices
    ]
    return np.concatenate(pixels) ** (1 / GAMMA)


def _sample_crops(
    rng: np.random.Generator, count: int, file_count: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a file index and the parameters for `_crop_square`, `count` times.

    The crops of a file are consecutive, so that few files are read.
    """
    indices = np.resize(rng.permutation(file_count)[: -(-count // TILES_PER_READ)], count)
    return zip(np.sort(indices).tolist(), rng.random((count, 3)), strict=True)


def _crop_square(image: np.ndarray, crop: np.ndarray, tile_px: int) -> np.ndarray:
    """Crop a square of 1 to 2 times `tile_px`. `crop` holds its size, top and left, in [0, 1)."""
    height, width = image.shape[:2]
    crop_px = min(height, width, round(tile_px * 2 ** crop[0]))
    top, left = int(crop[1] * (height - crop_px + 1)), int(crop[2] * (width - crop_px + 1))
    return image[top : top + crop_px, left : left + crop_px]


def _read_photo_tile(path: Path, crop: np.ndarray, tile_px: int) -> np.ndarray:
    """Return a linear (tile_px, tile_px, 3) crop of a training photo."""
    return resize_image(_crop_square(read_cached_photo(path), crop, tile_px), tile_px, tile_px)


def generate_real_tiles(
    rng: np.random.Generator, count: int, photos: Sequence[Path], tile_px: int
) -> np.ndarray:
    """Return (count, 3, tile_px, tile_px) encoded uint8 crops of `photos`."""
    tiles = np.empty((count, 3, tile_px, tile_px), np.uint8)
    for tile, (index, crop) in zip(tiles, _sample_crops(rng, count, len(photos)), strict=True):
        linear = _read_photo_tile(photos[index], crop, tile_px)
        tile[:] = linear.transpose(2, 0, 1) ** (1 / GAMMA) * 255 + 0.5
    return tiles


def generate_relit_tiles(
    rng: np.random.Generator,
    count: int,
    photos: Sequence[Path],
    teacher: "Model",
    settings: RelitParadigm,
    tile_px: int,
) -> Iterator[TilePair]:
    """Yield crops of `photos` with synthetic shadows.

    The albedo is what `teacher` predicts before the shadows are added.
    """
    tile_model = replace(teacher, inference=Inference(working_px=tile_px, scales=1))
    photo_model = replace(
        teacher, inference=replace(teacher.inference, tiles=3, scales=1, flips="none", balance=0)
    )

    @functools.lru_cache(maxsize=1)
    def decompose_photo(index: int) -> tuple[np.ndarray, np.ndarray]:
        return photo_model(read_cached_photo(photos[index]))[:2]

    for index, crop in _sample_crops(rng, count, len(photos)):
        if settings.context == "tile":
            albedo, shading = tile_model(_read_photo_tile(photos[index], crop, tile_px))[:2]
        else:
            albedo, shading = (
                _crop_square(layer, crop, tile_px) for layer in decompose_photo(index)
            )
        shadows = sample_sun_shading(rng, settings.shadows, get_canvas_px(tile_px))
        yield encode_tile_pair(albedo, shading * resize_image(shadows, *shading.shape[:2]), tile_px)


def generate_render_tiles(
    rng: np.random.Generator, count: int, renders: Sequence[tuple[Path, Path]], tile_px: int
) -> Iterator[TilePair]:
    """Yield crops of (image, ground-truth albedo) files. The shading is image / albedo."""
    for index, crop in _sample_crops(rng, count, len(renders)):
        image_path, albedo_path = renders[index]
        image, albedo = read_cached_photo(image_path), read_cached_photo(albedo_path)
        if image.shape != albedo.shape:
            raise InputError(f"{albedo_path}: its size differs from that of {image_path.name}")
        albedo = _crop_square(albedo, crop, tile_px).clip(0.002)
        yield encode_tile_pair(albedo, _crop_square(image, crop, tile_px) / albedo, tile_px)
