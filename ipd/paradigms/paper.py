"""The paradigms of Forsyth and Rock: mutually independent albedo, shading and thin bars."""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from ipd.network_settings import TILE_PX
from ipd.paradigms.noise import sample_smooth_noise
from ipd.paradigms.partitions import sample_grid_edges, sample_kd_leaves, sample_rotated_mondrians
from ipd.paradigms.settings import AlbedoParadigm, BarsParadigm, ShadingParadigm

POOL_SIZE = 32
"""The number of rotated mondrians, and of noise fields per scale, that a batch of tiles shares."""
Mask = tuple[tuple[slice, slice], np.ndarray | bool]
"""A bounding box, and which of its pixels are inside the mask."""


def generate_albedo_tiles(
    rng: np.random.Generator,
    count: int,
    settings: AlbedoParadigm,
    photo_colours: np.ndarray,
    tile_px: int = TILE_PX,
) -> np.ndarray:
    """Return (count, 3, tile_px, tile_px) uint8 tiles of encoded, piecewise-constant albedo.

    The palette is derived from `photo_colours`: (N, 3) encoded RGB values in [0, 1].
    """
    intensity = photo_colours.mean(axis=1, keepdims=True).clip(0.02)
    reflectances = (photo_colours / intensity**settings.palette_power).clip(0.02, 1)
    palette = (reflectances * 255).round().astype(np.uint8)
    tiles = np.empty((count, 3, tile_px, tile_px), np.uint8)
    is_kd_tree = rng.random(count) < settings.kd_share

    leaves = sample_kd_leaves(
        rng, int(is_kd_tree.sum()), settings.kd_depth, settings.kd_min_pixels, tile_px
    )
    leaves[:, 0] = np.flatnonzero(is_kd_tree)[leaves[:, 0]]
    colours = rng.choice(palette, len(leaves))[..., None, None]
    for (index, top, left, bottom, right), colour in zip(leaves.tolist(), colours, strict=True):
        tiles[index, :, top:bottom, left:right] = colour

    lookup_tables = rng.choice(palette, (POOL_SIZE, 256)).transpose(0, 2, 1).copy()
    mondrians = sample_rotated_mondrians(rng, POOL_SIZE, tile_px)
    pool = np.array(
        [
            [cv2.LUT(mondrian, table) for table in channel_tables]
            for mondrian, channel_tables in zip(mondrians, lookup_tables, strict=True)
        ]
    )
    blocks = _sample_grid_blocks(rng, np.flatnonzero(~is_kd_tree), settings.mondrian_cells, tile_px)
    sizes_px = blocks[:, 3:] - blocks[:, 1:3]
    pool_indices = rng.integers(POOL_SIZE, size=len(blocks))
    copies = np.c_[blocks, pool_indices, rng.integers(tile_px - sizes_px + 1), sizes_px]
    for index, top, left, bottom, right, pool_index, y, x, height, width in copies.tolist():
        block = pool[pool_index, :, y : y + height, x : x + width]
        tiles[index, :, top:bottom, left:right] = block
    return tiles


def _sample_grid_blocks(
    rng: np.random.Generator, tile_indices: np.ndarray, max_cells_per_side: int, tile_px: int
) -> np.ndarray:
    """Return rows of (tile index, top, left, bottom, right) that cover each tile with a grid."""
    grid_sizes = rng.integers(1, max_cells_per_side + 1, len(tile_indices))
    blocks = []
    for grid_size in range(1, max_cells_per_side + 1):
        indices = tile_indices[grid_sizes == grid_size]
        y, x = sample_grid_edges(rng, len(indices), grid_size, tile_px).transpose(1, 2, 0)
        for row, column in itertools.product(range(grid_size), repeat=2):
            blocks.append(np.stack([indices, y[row], x[column], y[row + 1], x[column + 1]], axis=1))
    return np.concatenate(blocks)


def generate_shading_tiles(
    rng: np.random.Generator, count: int, settings: ShadingParadigm, tile_px: int = TILE_PX
) -> np.ndarray:
    """Return (count, 1, tile_px, tile_px) uint8 tiles of encoded shading.

    A tile is multi-scale noise. Each mask is filled with an independent sample of that noise.
    """
    pools = [
        weight * sample_smooth_noise(rng, POOL_SIZE, sigma_px, tile_px)
        for sigma_px, weight in zip(settings.sigmas_px, settings.weights, strict=True)
    ]
    mask_counts = rng.integers(settings.masks + 1, size=count)
    masks = _sample_masks(rng, int(mask_counts.sum()), settings, tile_px)
    pool_indices = iter(
        rng.integers(POOL_SIZE, size=(count + mask_counts.sum(), len(pools))).tolist()
    )

    def sum_scales(box: tuple[slice, ...] = ()) -> np.ndarray:
        first_field, *remaining_fields = (
            pool[index][box] for pool, index in zip(pools, next(pool_indices), strict=True)
        )
        total = first_field.copy()
        for field in remaining_fields:
            total += field
        return total

    tiles = np.empty((count, 1, tile_px, tile_px), np.uint8)
    min_output, max_output = 255 * settings.darkest, 255 * settings.brightest
    for tile, mask_count in zip(tiles, mask_counts.tolist(), strict=True):
        field = sum_scales()
        for box, is_inside in itertools.islice(masks, mask_count):
            np.copyto(field[box], sum_scales(box), where=is_inside)
        min_value, max_value = float(field.min()), float(field.max())
        gain = (max_output - min_output) / (max_value - min_value)
        cv2.convertScaleAbs(field, tile[0], gain, min_output - gain * min_value)
    return tiles


def _sample_masks(
    rng: np.random.Generator, count: int, settings: ShadingParadigm, tile_px: int
) -> Iterator[Mask]:
    leaves = sample_kd_leaves(rng, count, settings.kd_depth, settings.kd_min_pixels, tile_px)
    tree_offsets = np.searchsorted(leaves[:, 0], np.arange(count + 1))
    leaf_boxes = leaves[rng.integers(tree_offsets[:-1], tree_offsets[1:]), 1:].tolist()
    mondrians = sample_rotated_mondrians(rng, POOL_SIZE, tile_px)
    pool_indices = rng.integers(POOL_SIZE, size=count)
    # The cell that contains a random pixel is never empty, and is chosen in proportion to its area.
    cell_indices = mondrians[pool_indices, *rng.integers(tile_px, size=(2, count))].tolist()
    kd_flags = (rng.random(count) < settings.kd_share).tolist()

    def build_mask(is_kd_leaf: bool, leaf_box: list[int], pool_index: int, cell_index: int) -> Mask:
        if is_kd_leaf:
            top, left, bottom, right = leaf_box
            return np.s_[top:bottom, left:right], True
        is_inside = mondrians[pool_index] == cell_index
        left, top, width, height = cv2.boundingRect(is_inside.view(np.uint8))
        box = np.s_[top : top + height, left : left + width]
        return box, is_inside[box]

    # Masks are built lazily, because together they would need more memory than the tiles.
    return map(build_mask, kd_flags, leaf_boxes, pool_indices.tolist(), cell_indices)


def generate_bar_tiles(
    rng: np.random.Generator, count: int, settings: BarsParadigm, tile_px: int = TILE_PX
) -> np.ndarray:
    """Return (count, 1, tile_px, tile_px) uint8 white tiles that are crossed by thin dark bars.

    The bars of a tile are approximately parallel or perpendicular to each other.
    """
    tiles = np.full((count, 1, tile_px, tile_px), 255, np.uint8)
    for tile in tiles:
        base_angle_rad = rng.uniform(0, np.pi)
        for _ in range(rng.integers(settings.count + 1)):
            angle_rad = base_angle_rad + np.pi / 2 * rng.integers(2) + rng.normal(0, 0.05)
            centre = rng.uniform(0, tile_px, 2)
            direction = np.array([np.cos(angle_rad), np.sin(angle_rad)])
            half_extent = rng.uniform(0.2, 1) * tile_px * direction
            start, end = np.array([centre - half_extent, centre + half_extent], int).tolist()
            value = 255 * rng.uniform(settings.darkest, 0.9)
            width_px = rng.integers(settings.width_px) + 1
            cv2.line(tile[0], start, end, value, int(width_px), cv2.LINE_AA)
    return tiles
