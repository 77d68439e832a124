"""Furnished rooms, lit by a window, lamps and the sun."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ipd.paradigms.geometry import Mesh, make_box, make_grid_mesh, make_room_walls, merge_meshes
from ipd.paradigms.noise import sample_log_uniform
from ipd.paradigms.tracing import PinholeCamera
from ipd.paradigms.views import lights
from ipd.paradigms.views.assets import AssetSampler, SceneObject, ViewScene
from ipd.paradigms.views.encoding import SurfaceClass
from ipd.paradigms.views.furniture import FurnitureItem, load_parts
from ipd.paradigms.views.skies import look_up_sky

INDOOR_CATEGORIES = ("Living room", "Kitchen", "Bedroom", "Office", "Bathroom", "Lights")
CAMERA_CLEARANCE_M = 0.7
WALL_THICKNESS_M = 0.2


class _Wall(NamedTuple):
    """A wall's frame: x runs along it from its centre, and −y points into the room."""

    half_length_m: float
    distance_m: float
    yaw_rad: float

    def to_room(self, scene_object: SceneObject) -> SceneObject:
        shifted = scene_object.transform(np.array([0, self.distance_m, 0]))
        return shifted.transform(np.zeros(3), self.yaw_rad)

    def to_room_point(self, x: float, y: float, z: float) -> np.ndarray:
        point = complex(x, y + self.distance_m) * np.exp(1j * self.yaw_rad)
        return np.array([point.real, point.imag, z])


class _Opening(NamedTuple):
    left_m: float
    right_m: float
    bottom_m: float
    top_m: float


def _make_slab(x: tuple[float, float], y: tuple[float, float], z: tuple[float, float]) -> Mesh:
    """Return the box between the minimum and maximum of each coordinate."""
    low, high = np.transpose([x, y, z])
    return make_box((high - low) / 2).transform((low + high) / 2)


def _make_wall_mesh(wall: _Wall, height_m: float, opening: _Opening | None) -> Mesh:
    end_m, depth = wall.half_length_m + WALL_THICKNESS_M, (0, WALL_THICKNESS_M)
    if opening is None:
        return _make_slab((-end_m, end_m), depth, (0, height_m))
    span = (opening.left_m, opening.right_m)
    return merge_meshes(
        [
            _make_slab((-end_m, opening.left_m), depth, (0, height_m)),
            _make_slab((opening.right_m, end_m), depth, (0, height_m)),
            _make_slab(span, depth, (0, opening.bottom_m)),
            _make_slab(span, depth, (opening.top_m, height_m)),
        ]
    )


def _make_shell(
    half_size: np.ndarray, walls: list[_Wall], openings: dict[_Wall, _Opening]
) -> list[SceneObject]:
    """Return the walls, the ceiling, the skirting boards and the floor."""
    floor, _, _, _, ceiling, _ = make_room_walls(half_size)
    wall_meshes, boards = [], []
    for wall in walls:
        mesh = _make_wall_mesh(wall, 2 * half_size[2], openings.get(wall))
        board = _make_slab((-wall.half_length_m, wall.half_length_m), (-0.02, 0), (0, 0.1))
        mesh, board = wall.to_room(SceneObject([mesh, board])).parts
        wall_meshes.append(mesh)
        boards.append(board)
    return [
        SceneObject(wall_meshes, SurfaceClass.WALL),
        SceneObject([ceiling], SurfaceClass.WALL),
        SceneObject([merge_meshes(boards)], SurfaceClass.WALL),
        SceneObject([floor], SurfaceClass.GROUND),
    ]


def _sample_window_fittings(rng: np.random.Generator, opening: _Opening) -> Iterator[SceneObject]:
    """Yield the frame, and sometimes blinds and curtains."""
    left, right, bottom, top = opening
    bars = [
        _make_slab((x - 0.03, x + 0.03), (0.05, 0.11), (bottom, top))
        for x in np.linspace(left, right, rng.integers(2, 6))
    ]
    has_blinds = rng.random() < 0.2
    half_height = 0.008 if has_blinds else 0.03
    bars += [
        _make_slab((left, right), (0.06, 0.1), (z - half_height, z + half_height))
        for z in np.linspace(bottom, top, 18 if has_blinds else rng.integers(2, 5))
    ]
    yield SceneObject([merge_meshes(bars)])
    if rng.random() < 0.6:
        x, z = np.meshgrid(np.linspace(-1, 1, 90), np.linspace(0.05, top + 0.15, 8))
        phase = rng.uniform(9, 22) * x + np.sin(rng.uniform(2, 7) * x + rng.uniform(0, 0.8) * z)
        folds = rng.uniform(0.02, 0.06) * np.sin(phase) - 0.1
        curtain = make_grid_mesh(np.dstack([rng.uniform(0.25, 0.5) * x, folds, z]))
        yield SceneObject([curtain.transform(np.array([x, 0, 0])) for x in (left, right)])


def _sample_wall_fittings(
    rng: np.random.Generator, wall: _Wall, assets: AssetSampler
) -> Iterator[SceneObject]:
    """Yield pictures, shelves, panelled doors and furniture that hangs on a wall."""
    slot_count = int(2 * wall.half_length_m / 1.1)
    for x in (np.arange(slot_count) - (slot_count - 1) / 2) * 1.1:
        kind = rng.choice(["none", "picture", "shelf", "door", "item"], p=[0.4, 0.2, 0.1, 0.1, 0.2])
        half_width, half_height, z = *rng.uniform(0.18, 0.48, 2), rng.uniform(1.3, 1.8)
        span = (x - half_width, x + half_width)
        if kind == "picture":
            frame = _make_slab(span, (-0.03, 0), (z - half_height, z + half_height))
            canvas = make_box(np.array([half_width - 0.03, 0.02, half_height - 0.03]))
            yield SceneObject([frame])
            yield SceneObject([canvas.transform(np.array([x, -0.015, z]))], SurfaceClass.PRINT)
        elif kind == "shelf":
            yield SceneObject([_make_slab(span, (-0.28, 0), (z - 0.04, z))])
            for item_x in rng.uniform(*span, 3):
                item = assets.sample_object(_is_small, rng.uniform(0.12, 0.3))
                yield item.transform(np.array([item_x, -0.15, z]))
        elif kind == "door":
            panels = [
                _make_slab((x - 0.28, x + 0.28), (-0.06, 0), (bottom, bottom + 0.75))
                for bottom in (0.2, 1.1)
            ]
            yield SceneObject(
                [merge_meshes([_make_slab((x - 0.42, x + 0.42), (-0.04, 0), (0, 2.05)), *panels])]
            )
        elif kind == "item" and (hanging := assets.sample_item(_is_wall_mounted)):
            position = np.array([x, -hanging.size_m[1] / 2, hanging.elevation_m])
            yield SceneObject(load_parts(hanging)).transform(position)


def _is_small(item: FurnitureItem) -> bool:
    return 0.1 < max(item.size_m) < 0.55


def _is_wall_mounted(item: FurnitureItem) -> bool:
    is_large = 0.35 < max(item.size_m) < 1.6
    return item.category in INDOOR_CATEGORIES and item.elevation_m > 0.3 and is_large


def _is_freestanding(item: FurnitureItem) -> bool:
    is_large = 0.55 <= max(item.size_m) < 3
    return item.category in INDOOR_CATEGORIES and item.elevation_m == 0 and is_large


def _sample_furniture(
    rng: np.random.Generator, walls: list[_Wall], camera_position: np.ndarray, assets: AssetSampler
) -> Iterator[SceneObject]:
    """Yield furniture whose footprints do not overlap, and small items on top of it."""
    footprints = [camera_position[:2] + np.array([[-1], [1]]) * CAMERA_CLEARANCE_M]
    for _ in range(rng.integers(14, 50)):
        item = assets.sample_item(_is_freestanding)
        piece = (
            SceneObject(load_parts(item)) if item else assets.generate_object(rng.uniform(0.5, 1.8))
        )
        half_width, half_depth, height = piece.compute_bounds()[1]
        wall = walls[rng.choice(4, p=[0.4, 0.27, 0.06, 0.27])]
        x = rng.uniform(-1, 1) * max(0, wall.half_length_m - half_width)
        is_at_wall = rng.random() < 0.45 or height > 1.4
        y = -half_depth - (0.03 if is_at_wall else rng.uniform(0.5, 2.5))
        yaw_rad = 0 if is_at_wall else rng.choice([0, np.pi / 2, rng.uniform(0, 7)])
        piece = wall.to_room(piece.transform(np.array([x, y, 0]), yaw_rad))
        low, high = footprint = piece.compute_bounds()[:, :2]
        if any((low < other[1]).all() and (high > other[0]).all() for other in footprints):
            continue
        footprints.append(footprint)
        yield piece
        if top_m := item.top_m if item else height:
            for _ in range(rng.integers(5)):
                position = np.r_[low + (high - low) * rng.uniform(0.2, 0.8, 2), top_m]
                small_item = assets.sample_object(_is_small, rng.uniform(0.12, 0.35))
                yield small_item.transform(position, rng.uniform(0, 7))


def _sample_lamp(rng: np.random.Generator, half_size: np.ndarray) -> lights.LightSource:
    """Return a light below the ceiling, or one in the half of the room that has the camera."""
    position = rng.uniform(-0.7, 0.7, 3) * half_size
    if rng.random() < 0.65:
        position[2], normal = 2 * half_size[2] - rng.uniform(0.15, 0.6), np.array([0, 0, 1])
    else:
        position[1:] = -0.85 * half_size[1], rng.uniform(1.3, 1.7)
        normal = np.array([0, 1, 0])
    return lights.create_disc_light(position, normal, sample_log_uniform(rng, 0.05, 0.7))


def sample_room(rng: np.random.Generator, assets: AssetSampler, view_px: int) -> ViewScene:
    """Return a room in which the camera looks roughly along +y."""
    half_size = rng.uniform([1.6, 1.9, 1.2], [3.2, 3.6, 1.6])
    height_m = 2 * half_size[2]
    walls = [_Wall(half_size[i % 2], half_size[1 - i % 2], i * np.pi / 2) for i in range(4)]
    position = np.r_[rng.uniform([-0.75, -0.85], [0.75, -0.3]) * half_size[:2], rng.uniform(1, 1.8)]
    target = np.r_[rng.uniform([-1, 0.4], [1, 1]) * half_size[:2], rng.uniform(0, 1.2)]
    camera = PinholeCamera.look_at(
        position, target, rng.normal(0, 0.02), rng.uniform(45, 85), view_px
    )

    window_wall = walls[rng.choice(4, p=[0.2, 0.33, 0.14, 0.33])]
    half_width = rng.uniform(0.3, 0.7) * window_wall.half_length_m
    centre = rng.uniform(-0.25, 0.25) * window_wall.half_length_m
    opening = _Opening(
        centre - half_width, centre + half_width, rng.uniform(0.2, 1), height_m - 0.3
    )
    objects: list[SceneObject] = []
    for wall in walls:
        fittings = (
            _sample_window_fittings(rng, opening)
            if wall is window_wall
            else _sample_wall_fittings(rng, wall, assets)
        )
        objects += map(wall.to_room, fittings)
    objects += _make_shell(half_size, walls, {window_wall: opening})
    objects += _sample_furniture(rng, walls, position, assets)
    if rng.random() < 0.5:
        rug = make_box(np.r_[rng.uniform(0.25, 0.6, 2) * half_size[:2], 0.012])
        rug_position = np.r_[rng.uniform(-0.2, 0.4, 2) * half_size[:2], 0]
        objects.append(SceneObject([rug.transform(rug_position)], SurfaceClass.PRINT))

    sky = assets.sample_sky()
    window_centre = window_wall.to_room_point(centre, 1.0, (opening.bottom_m + height_m) / 2 + 0.2)
    key_lights = [_sample_lamp(rng, half_size) for _ in range(2)]
    if rng.random() < 0.3:
        outward = window_wall.to_room_point(rng.normal(0, 0.6), 1 - window_wall.distance_m, 0)
        sun_direction = outward + np.array([0, 0, rng.uniform(0.3, 1.2)])
        key_lights[1] = lights.create_distant_light(sun_direction, 0.008)
    window_light = lights.create_window_light(window_centre, 0.5 + 0.6 * half_width, sky)
    sky_radiance = 3 * look_up_sky(sky, camera.get_direction_image()) ** 0.5
    return ViewScene(objects, camera, [window_light, *key_lights], sky_radiance)
