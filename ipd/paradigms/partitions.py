"""Random partitions of a tile (kd trees and mondrians), sampled for a batch at a time."""

import cv2
import numpy as np

from ipd.network_settings import TILE_PX

MONDRIAN_CELLS_PER_SIDE = 7
"""The size of a rotated mondrian's grid. A tile covers about half of the grid's area."""


def sample_kd_leaves(
    rng: np.random.Generator, count: int, depth: int, min_pixels: int, tile_px: int = TILE_PX
) -> np.ndarray:
    """Return the leaves of `count` random kd trees, each at least `min_pixels` in area.

    Each row is (tree index, top, left, bottom, right). The rows are sorted by tree index.
    """
    cells = np.zeros((count, 5), np.int64)
    cells[:, 0], cells[:, 3:] = np.arange(count), tile_px
    leaves = []
    for _ in range(depth):
        rows, axis = np.arange(len(cells)), rng.integers(2, size=len(cells))
        size_px = cells[:, 3:] - cells[:, 1:3]
        length_px, margin_px = size_px[rows, axis], -(-min_pixels // size_px[rows, 1 - axis])
        can_split = length_px >= 2 * margin_px
        leaves.append(cells[~can_split])
        cells, axis = cells[can_split], axis[can_split]
        length_px, margin_px = length_px[can_split], margin_px[can_split]
        rows = np.arange(len(cells))
        split_px = cells[rows, 1 + axis] + rng.integers(margin_px, length_px - margin_px + 1)
        lower_cells, upper_cells = cells.copy(), cells
        lower_cells[rows, 3 + axis] = upper_cells[rows, 1 + axis] = split_px
        cells = np.concatenate([lower_cells, upper_cells])
    cells = np.concatenate([*leaves, cells])
    return cells[np.argsort(cells[:, 0], kind="stable")]


def sample_grid_edges(
    rng: np.random.Generator, count: int, cells_per_side: int, size_px: int
) -> np.ndarray:
    """Return (count, 2, cells_per_side + 1) sorted row and column edges, from 0 to `size_px`."""
    edges = rng.integers(1, size_px, (count, 2, cells_per_side + 1))
    edges[..., 0], edges[..., -1] = 0, size_px
    return np.sort(edges)


def sample_rotated_mondrians(
    rng: np.random.Generator, count: int, tile_px: int = TILE_PX
) -> np.ndarray:
    """Return (count, tile_px, tile_px) uint8 cell indices of randomly rotated random grids."""
    grid_px = int(tile_px * 1.5)
    cell_count = MONDRIAN_CELLS_PER_SIDE**2
    cell_indices = np.arange(cell_count, dtype=np.uint8).reshape(MONDRIAN_CELLS_PER_SIDE, -1)
    mondrians = np.empty((count, tile_px, tile_px), np.uint8)
    cell_sizes_px = np.diff(sample_grid_edges(rng, count, MONDRIAN_CELLS_PER_SIDE, grid_px))
    angles_deg, centre = rng.uniform(0, 360, count), (grid_px / 2, grid_px / 2)
    for mondrian, (heights_px, widths_px), angle_deg in zip(
        mondrians, cell_sizes_px, angles_deg, strict=True
    ):
        transform = np.asarray(cv2.getRotationMatrix2D(centre, angle_deg, 1), float)
        transform[:, 2] -= (grid_px - tile_px) / 2
        grid = cell_indices.repeat(widths_px, 1).repeat(heights_px, 0)
        mondrian[:] = cv2.warpAffine(grid, transform, (tile_px, tile_px), flags=cv2.INTER_NEAREST)
    return mondrians
