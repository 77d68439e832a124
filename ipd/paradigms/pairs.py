"""Training tiles from stacks. A pair is the same crop of two frames of one scene."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ipd.images import GAMMA, read_image, resize_image
from ipd.paradigms.photos import read_cached_photo
from ipd.stacks.dataset import Scene

PAIRS_PER_READ = 8
"""The number of consecutive pairs that come from one scene, so that few files are read."""
CANDIDATE_CROP_COUNT = 3
"""Of this many random crops, the one whose lighting differs most between the frames is used."""


def _encode_frame(frame: np.ndarray) -> np.ndarray:
    """Encode a linear frame to [0, 1], at about the exposure that inference uses.

    Clipped values remain 1.
    """
    white_level = max(float(np.percentile(frame[::3, ::3].mean(axis=2), 98)), 1e-3)
    encoded = (0.85 * (frame / white_level) ** (1 / GAMMA)).clip(0, 0.985)
    return np.where(frame >= 0.98, 1, encoded)


def _sample_crop(
    rng: np.random.Generator, height: int, width: int, tile_px: int
) -> tuple[slice, slice]:
    """Return a random square with the field of view that a tile has during inference.

    For a tile of 128 px, that is about 1/3 to 2/3 of the photo's long edge.
    """
    fraction = 2 ** rng.uniform(-1.5, -0.5) * tile_px / 128
    crop_px = min(height, width, round(max(height, width) * fraction))
    top, left = rng.integers([height - crop_px + 1, width - crop_px + 1])
    return np.s_[top : top + crop_px, left : left + crop_px]


def _sample_pair(
    rng: np.random.Generator, frames: list[np.ndarray], mask: np.ndarray, tile_px: int
) -> np.ndarray:
    frame_a, frame_b = (frames[index] for index in rng.permutation(len(frames))[:2])

    def measure_lighting_change(crop: tuple[slice, slice]) -> float:
        crop_a, crop_b, weights = (layer[crop][::4, ::4] for layer in (frame_a, frame_b, mask))
        log_ratio = np.log((crop_a + 0.05) / (crop_b + 0.05))[..., 1]
        return float((log_ratio * weights).std() * weights.mean())

    height, width = mask.shape
    candidates = [_sample_crop(rng, height, width, tile_px) for _ in range(CANDIDATE_CROP_COUNT)]
    crop = max(candidates, key=measure_lighting_change)
    tiles = [
        resize_image(frame[crop], tile_px, tile_px) * 255 + 0.5 for frame in (frame_a, frame_b)
    ]
    return np.dstack([*tiles, resize_image(mask[crop], tile_px, tile_px) > 0.9]).transpose(2, 0, 1)


def generate_pair_tiles(
    rng: np.random.Generator, count: int, scenes: Sequence[Scene], tile_px: int
) -> np.ndarray:
    """Return (count, 7, tile_px, tile_px) uint8 tiles: two encoded RGB frames and a binary mask.

    Each group of scenes is sampled with equal probability.
    """
    scenes_by_group = defaultdict(list)
    for scene in scenes:
        scenes_by_group[scene.group].append(scene)
    groups = list(scenes_by_group.values())
    tiles = np.empty((count, 7, tile_px, tile_px), np.uint8)
    for offset in range(0, count, PAIRS_PER_READ):
        group = groups[rng.integers(len(groups))]
        scene = group[rng.integers(len(group))]
        frames = [_encode_frame(read_cached_photo(path)) for path in scene.frames]
        height, width = frames[0].shape[:2]
        mask = np.ones((height, width), np.float32)
        if scene.mask:
            mask = resize_image(read_image(scene.mask).max(axis=2), height, width)
            mask = mask.astype(bool).astype(np.float32)
        for tile in tiles[offset : offset + PAIRS_PER_READ]:
            tile[:] = _sample_pair(rng, frames, mask, tile_px)
    return tiles
