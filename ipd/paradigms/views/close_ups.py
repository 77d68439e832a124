"""Close views: objects on a table or a black background, and shadows on the ground."""

import numpy as np
from scipy.spatial.transform import Rotation

from ipd.paradigms.geometry import make_box, make_ground_plane, normalise_vectors
from ipd.paradigms.noise import sample_log_uniform
from ipd.paradigms.tracing import PinholeCamera
from ipd.paradigms.views import lights
from ipd.paradigms.views.assets import AssetSampler, SceneObject, ViewScene
from ipd.paradigms.views.encoding import SurfaceClass
from ipd.paradigms.views.furniture import FurnitureItem

CAMERA_DISTANCE_M = 4.0


def _is_compact(item: FurnitureItem) -> bool:
    """Return True for figures and small items, which are more often curved than furniture is."""
    is_solid = min(item.size_m) > 0.2 * max(item.size_m)
    return item.category == "Characters" or (is_solid and max(item.size_m) < 0.9)


def _has_intricate_outline(item: FurnitureItem) -> bool:
    return item.category in ("Characters", "Exterior", "Living room", "Miscellaneous")


def _sample_rotation(rng: np.random.Generator, upright_fraction: float) -> Rotation:
    if rng.random() < upright_fraction:
        return Rotation.from_euler("z", rng.normal(0, 1))
    return Rotation.random(rng=rng)


def sample_still_life(rng: np.random.Generator, assets: AssetSampler, view_px: int) -> ViewScene:
    """Return one or two objects on a black background, or up to 24 on a table."""
    has_table = rng.random() < 0.5
    object_count = round(sample_log_uniform(rng, 1, 24)) if has_table else 1 + (rng.random() < 0.2)
    objects = []
    for index in range(object_count):
        size_m = rng.uniform(0.3, 0.9) if index else rng.uniform(0.8 if has_table else 1.1, 1.6)
        if rng.random() < 0.3:  # libraries have few sculpted shapes
            shape = assets.generate_object(size_m, organic_fraction=1)
        else:
            shape = assets.sample_object(_is_compact, size_m, organic_fraction=0.5)
        position = np.r_[rng.normal(0, 0.65 if index else 0.08, 2), 0]
        objects.append(shape.fit(size_m, _sample_rotation(rng, 0.6)).transform(position))
    target = objects[0].compute_bounds().mean(axis=0)
    if has_table:
        objects.append(SceneObject([make_ground_plane(30)], SurfaceClass.GROUND))
        if rng.random() < 0.4:
            backdrop = make_box(np.array([9, 0.1, 9])).transform(np.array([0, 1.6, 0]))
            objects.append(SceneObject([backdrop], SurfaceClass.WALL))
    slope = sample_log_uniform(rng, 0.4, 4) if has_table else rng.uniform(0, 0.8)
    to_camera = normalise_vectors(np.array([0, -1, slope]))
    camera = PinholeCamera.look_at(
        target + CAMERA_DISTANCE_M * to_camera, target, rng.normal(0, 0.05), 28, view_px
    )
    view_lights = [lights.create_sky_light(assets.sample_sky(), has_ground=has_table)]
    for spread in (0.35, 0.7):
        direction = to_camera + rng.normal(0, spread, 3)
        if has_table:
            direction[1:] = min(direction[1], 0.2), abs(direction[2]) + 0.1
        radius_rad = sample_log_uniform(rng, 0.005, 0.25)
        view_lights.append(lights.create_distant_light(direction, radius_rad))
    return ViewScene(objects, camera, view_lights)


def _sample_ground_patch(rng: np.random.Generator) -> SceneObject:
    """Return a sign, a road marking, a paving slab or a kerb."""
    half_height_m = rng.uniform(0.01, 0.08) if rng.random() < 0.25 else rng.uniform(5e-4, 2e-3)
    half_size = np.array([sample_log_uniform(rng, 0.04, 1), rng.uniform(0.4, 3), half_height_m])
    mesh = make_box(half_size).transform(np.r_[rng.normal(0, 0.6, 2), 0], rng.uniform(0, 7))
    return SceneObject([mesh], SurfaceClass.PRINT if rng.random() < 0.5 else SurfaceClass.GROUND)


def sample_shadowed_ground(
    rng: np.random.Generator, assets: AssetSampler, view_px: int
) -> ViewScene:
    """Return about 2 m of ground, with the shadows of objects that are outside the view."""
    surface_class = SurfaceClass.PRINT if rng.random() < 0.2 else SurfaceClass.GROUND
    objects = [SceneObject([make_ground_plane(60)], surface_class)]
    objects += [_sample_ground_patch(rng) for _ in range(rng.choice([0, 0, 1, 2, 4]))]
    for _ in range(rng.choice([0, 0, 0, 2, 8])):
        size_m = sample_log_uniform(rng, 0.05, 0.5)
        litter = assets.sample_object(_is_compact, size_m, organic_fraction=0.8)
        position = np.r_[rng.normal(0, 0.7, 2), 0]
        objects.append(litter.fit(size_m, _sample_rotation(rng, 0.3)).transform(position))
    to_camera = normalise_vectors(np.array([0, -1, sample_log_uniform(rng, 0.8, 6)]))
    camera = PinholeCamera.look_at(2.4 * to_camera, np.zeros(3), rng.normal(0, 0.1), 45, view_px)

    view_lights = [lights.create_sky_light(assets.sample_sky(), has_ground=True)]
    for side in (-1, 1):
        direction = normalise_vectors(np.r_[side * rng.uniform(0.5, 1.5), rng.normal(0, 0.7), 1])
        radius_rad = sample_log_uniform(rng, 0.0006, 0.018)
        view_lights.append(lights.create_distant_light(direction, radius_rad))
        for _ in range(rng.integers(1, 3)):
            size_m = sample_log_uniform(rng, 1, 4)
            shape = assets.sample_object(_has_intricate_outline, size_m)
            shape = shape.fit(size_m, _sample_rotation(rng, 0.4))
            offset = rng.normal(0, 0.2 + 0.15 * size_m, 3) - shape.compute_bounds().mean(axis=0)
            objects.append(shape.transform((3.5 + size_m) * direction + offset))
    return ViewScene(objects, camera, view_lights)
