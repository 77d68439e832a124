"""Random towns as triangle meshes: houses, towers, trees, cars and hills.

Lengths are in metres, and the z axis points up.
"""

import enum
import itertools
import operator
from collections.abc import Iterator

import numpy as np

from ipd.paradigms.geometry import (
    Mesh,
    make_box,
    make_grid_mesh,
    make_ground_plane,
    make_quads,
    merge_meshes,
    sample_waves,
)

TOWN_HALF_WIDTH_M = 130.0
UP = np.array([0.0, 0.0, 1.0])


class SurfaceType(enum.IntEnum):
    GROUND = 0
    WALL = 1
    WINDOWS = 2
    ROOF = 3
    FOLIAGE = 4
    CLUTTER = 5


TownSurface = tuple[SurfaceType, Mesh]


def _make_block(half_size_m: np.ndarray) -> Mesh:
    """Return a box whose base is at z = 0."""
    return make_box(half_size_m).transform(half_size_m * UP)


def _sample_windows(rng: np.random.Generator, half_size_m: np.ndarray) -> Mesh:
    """Return a grid of windows on each of a building's four walls."""
    bay_m, storey_m = rng.uniform(1.8, 4), rng.uniform(2.7, 3.6)
    half_width_m = bay_m * rng.uniform(0.14, 0.45)
    half_height_m = storey_m * rng.uniform(0.15, 0.35)
    heights_m = np.arange(storey_m / 2, 2 * half_size_m[2] - half_height_m, storey_m)
    facades = []
    for axis, sign in itertools.product((0, 1), (-1, 1)):
        bay_count = max(1, int(2 * half_size_m[1 - axis] / bay_m))
        offsets_m = (np.arange(bay_count) - (bay_count - 1) / 2) * bay_m
        origin, tangent = np.eye(3)[axis] * sign * (half_size_m[axis] + 0.03), np.eye(3)[1 - axis]
        centres = origin + offsets_m[:, None, None] * tangent + heights_m[:, None] * UP
        facades.append(
            make_quads(centres.reshape(-1, 3), half_width_m * tangent, half_height_m * UP)
        )
    return merge_meshes(facades)


def _sample_building(
    rng: np.random.Generator, plot_m: float, height_m: float, has_pitched_roof: bool
) -> Iterator[TownSurface]:
    half_size_m = np.r_[plot_m * rng.uniform(0.28, 0.5, 2), height_m / 2]
    yield SurfaceType.WALL, _make_block(half_size_m)
    yield SurfaceType.WINDOWS, _sample_windows(rng, half_size_m)
    roof_half_length_m, roof_half_width_m = half_size_m[:2] + rng.uniform(0.1, 0.9)
    rise_m = roof_half_width_m * rng.uniform(0.4, 1.2) if has_pitched_roof else 0.0
    roof_ends_m, eaves_height_m = (-roof_half_length_m, roof_half_length_m), height_m + 0.05
    for sign in (-1, 1):
        eaves = [[x, sign * roof_half_width_m, eaves_height_m] for x in roof_ends_m]
        ridge = [[x, 0, eaves_height_m + rise_m] for x in roof_ends_m]
        yield SurfaceType.ROOF, make_grid_mesh(np.array([eaves, ridge]))
        if has_pitched_roof:
            gable_base = [[sign * half_size_m[0], y * half_size_m[1], height_m] for y in (-1, 1)]
            gable_apex = [sign * half_size_m[0], 0, height_m + 0.9 * rise_m]
            yield SurfaceType.WALL, make_grid_mesh(np.array([gable_base, [gable_apex] * 2]))
    for _ in range(rng.integers(3)):  # chimneys and machine rooms
        position = np.r_[half_size_m[:2] * rng.uniform(-0.7, 0.7, 2), height_m]
        block = _make_block(np.r_[rng.uniform(0.3, 1.4, 2), rise_m / 2 + 0.6])
        yield SurfaceType.WALL, block.transform(position)


def _sample_tree(rng: np.random.Generator, radius_m: float, leaf_count: int) -> Mesh:
    crown_radii_m = radius_m * np.array([1, 1, rng.uniform(0.9, 1.8)])
    centres = rng.normal(0, 0.42, (leaf_count, 3)) * crown_radii_m + 1.2 * crown_radii_m * UP
    half_edges = rng.normal(0, 1.5 * radius_m / leaf_count**0.5, (2, leaf_count, 3))
    return make_quads(centres, *half_edges)


def _sample_hills(rng: np.random.Generator) -> Mesh:
    """Return a ring of terrain that rises around the town."""
    inner_radius_m = 1.5 * TOWN_HALF_WIDTH_M
    radius_m, angle_rad = np.meshgrid(
        np.geomspace(inner_radius_m, 1500, 40), np.linspace(0, 2 * np.pi, 200)
    )
    points = np.dstack([radius_m * np.cos(angle_rad), radius_m * np.sin(angle_rad), 0 * angle_rad])
    relief = (
        0.7
        + sample_waves(rng, points, 0.004)
        + 0.3 * sample_waves(rng, points, 0.02)
        + 0.1 * sample_waves(rng, points, 0.08)
    )
    points[..., 2] = rng.uniform(0, 0.25) * (radius_m - inner_radius_m) * relief
    return make_grid_mesh(points)


def _sample_clutter(rng: np.random.Generator, extent_m: float) -> Iterator[TownSurface]:
    """Yield cars, posts, people and road markings within ±`extent_m` of the origin."""
    half_sizes_m = np.array([[2.1, 0.9, 0.7], [0.1, 0.1, 3], [0.25, 0.25, 0.85]])
    for _ in range(rng.integers(10, 70)):
        block = _make_block(half_sizes_m[rng.choice(3, p=[0.6, 0.2, 0.2])])
        position = np.r_[rng.uniform(-extent_m, extent_m, 2), 0]
        yaw_rad = rng.choice([0, np.pi / 2, rng.uniform(0, 7)])
        yield SurfaceType.CLUTTER, block.transform(position, yaw_rad)
    for _ in range(rng.integers(12)):
        centres = np.arange(rng.integers(1, 9))[:, None] * [rng.uniform(1, 3), 0, 0]
        stripes = make_quads(
            centres, np.array([rng.uniform(0.08, 0.4), 0, 0]), np.array([0, rng.uniform(1, 6), 0])
        )
        position = np.r_[rng.uniform(-extent_m, extent_m, 2), 0.06]
        yield SurfaceType.CLUTTER, stripes.transform(position, rng.uniform(0, 7))


def sample_town(rng: np.random.Generator, plaza_radius_m: float) -> list[TownSurface]:
    """Return a town that has no building or tree within `plaza_radius_m` of the origin."""
    surfaces = [
        (SurfaceType.GROUND, make_ground_plane(2000)),
        (SurfaceType.FOLIAGE, _sample_hills(rng)),
        *_sample_clutter(rng, plaza_radius_m + 10),
    ]
    plot_m, tree_fraction = rng.uniform(14, 24), rng.uniform(0.05, 0.6)
    is_historic = rng.random() < 0.65
    grid_m = np.arange(-TOWN_HALF_WIDTH_M, TOWN_HALF_WIDTH_M, plot_m)
    # The camera looks along +y, so plots that are far behind it are omitted.
    for x, y in itertools.product(grid_m, grid_m[grid_m > -plaza_radius_m - 2 * plot_m]):
        position = np.array([x, y, 0]) + np.r_[rng.normal(0, 1.5, 2), 0]
        if np.hypot(x, y) < plaza_radius_m + plot_m / 2:
            if rng.random() < 0.3:  # a lawn or a pavement
                half_edges = np.diag([*plot_m * rng.uniform(0.2, 0.5, 2), 0])[:2]
                centre = position[None] + rng.uniform(0.01, 0.05) * UP
                surfaces.append((SurfaceType.GROUND, make_quads(centre, *half_edges)))
        elif rng.random() < tree_fraction:
            for _ in range(rng.integers(1, 4)):
                tree_position = position + np.r_[rng.uniform(-0.4, 0.4, 2) * plot_m, 0]
                tree = _sample_tree(rng, rng.uniform(2.5, 6), leaf_count=150)
                surfaces.append((SurfaceType.FOLIAGE, tree.transform(tree_position)))
        else:
            height_m = 4 + (rng.gamma(3, 2.2) if is_historic else rng.gamma(1.3, 10))
            yaw_rad = rng.integers(2) * np.pi / 2 + rng.normal(0, 0.15 if is_historic else 0.01)
            has_pitched_roof = rng.random() < (0.9 if is_historic else 0.2)
            get_type = operator.itemgetter(0)
            parts = sorted(_sample_building(rng, plot_m, height_m, has_pitched_roof), key=get_type)
            for surface_type, group in itertools.groupby(parts, get_type):
                merged_mesh = merge_meshes([mesh for _, mesh in group])
                surfaces.append((surface_type, merged_mesh.transform(position, yaw_rad)))
    return surfaces
