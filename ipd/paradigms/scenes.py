"""The `scenes` paradigm: small path-traced rooms.

Light is traced once per scene. Each tile that is cropped from the render gets new materials.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from ipd.paradigms import tracing
from ipd.paradigms.geometry import Mesh, make_room_walls, sample_room_objects
from ipd.paradigms.materials import (
    MaterialLibrary,
    TilePair,
    encode_tile_pair,
    sample_surface_colours,
)
from ipd.paradigms.settings import ScenesParadigm

LIGHT_COUNT = 3
_GLOSSY_BSDF = {
    "type": "blendbsdf",
    "weight": 0.07,
    "a": tracing.DIFFUSE_BSDF,
    "b": {"type": "roughconductor", "alpha": 0.15},
}


class RoomRender(NamedTuple):
    shading: np.ndarray
    """(H, W, 3) linear shading: radiance divided by reflectance."""
    surface_ids: np.ndarray
    """(H, W) surface indices."""
    uv_px: np.ndarray
    """(H, W, 2) texture coordinates. One unit is about one pixel."""


def _sample_area_light(
    mi: Any, rng: np.random.Generator, room_half_size: np.ndarray, power: float
) -> Any:
    """Return a square emitter on the ceiling, a side wall or the wall behind the camera.

    Its size ranges from that of a bulb to that of a window.
    """
    half_width, half_depth, half_height = room_half_size
    position = 0.9 * rng.uniform(
        [-half_width, -half_depth, 0.8], [half_width, 0.6 * half_depth, 2 * half_height]
    )
    axis = rng.choice(3, p=[0.35, 0.25, 0.4])
    position[axis] = (np.sign(position[0]) * half_width, -half_depth, 2 * half_height)[axis] * 0.97
    half_size = np.exp(rng.uniform(np.log(0.04), np.log(0.9)))
    half_edge_u, half_edge_v = np.roll(np.eye(3), -axis, axis=0)[1:] * half_size
    half_edges = [half_edge_u, -np.sign(position[axis]) * half_edge_v]  # it faces into the room
    corners = position + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) @ half_edges
    colour = np.exp(rng.normal(0, 0.13) * np.array([1, 0, -1.3]) + rng.normal(0, 0.02, 3))
    emitter = {"type": "area", "radiance": {"type": "rgb", "value": power * colour / half_size**2}}
    mesh = Mesh(corners, np.array([[0, 1, 2], [0, 2, 3]]), corners[:, :2])
    return tracing.create_shape(mi, mesh, emitter)


def _sample_camera(
    rng: np.random.Generator, room_half_size: np.ndarray, tile_px: int
) -> tracing.PinholeCamera:
    half_width, half_depth = room_half_size[:2]
    position = rng.uniform(
        [-0.8 * half_width, -0.9 * half_depth, 0.5], [0.8 * half_width, -1.8, 2.2]
    )
    target = rng.uniform([-0.7 * half_width, 1, 0], [0.7 * half_width, half_depth, 1.6])
    roll, fov_deg = rng.normal(0, 0.1), rng.uniform(35, 80)
    return tracing.PinholeCamera.look_at(
        position, target, roll, fov_deg, tracing.get_render_px(tile_px)
    )


def _render_room(
    rng: np.random.Generator, settings: ScenesParadigm, tile_px: int
) -> RoomRender | None:
    """Render a random room. Return None if the view is mostly empty, obstructed or unlit."""
    mi = tracing.load_mitsuba()
    room_half_size = rng.uniform([1.8, 2.5, 1.25], [3.5, 3.8, 2.0])
    walls = make_room_walls(room_half_size)[: rng.choice([6, 4, 1], p=[0.78, 0.11, 0.11])]
    object_count = int(rng.integers(max(2, settings.objects // 4), settings.objects + 1))
    surfaces = list(enumerate(walls + sample_room_objects(rng, object_count, room_half_size)))
    is_glossy = rng.random(len(surfaces)) < settings.gloss
    is_glossy[0], is_glossy[-1] = False, True  # neither merged shape may be empty
    colours = sample_surface_colours(rng, len(surfaces), settings.surfaces).clip(0.1, 0.85)
    colours[: len(walls)] **= 0.5
    # Glossy surfaces are traced in grey, so that a highlight retains the light's colour when the
    # material is replaced.
    colours[is_glossy] = rng.uniform(0.25, 0.6, (is_glossy.sum(), 1))
    light_powers = np.exp(np.r_[0, rng.uniform(-3, 0, LIGHT_COUNT - 1)])

    def merge_surfaces(is_selected: np.ndarray, bsdf: dict) -> Any:
        selected = list(itertools.compress(surfaces, is_selected))
        return tracing.create_merged_shape(mi, selected, colours, bsdf)

    definition = {
        "type": "scene",
        "matte": merge_surfaces(~is_glossy, tracing.DIFFUSE_BSDF),
        "glossy": merge_surfaces(is_glossy, _GLOSSY_BSDF),
    }
    for index, power in enumerate(light_powers):
        definition[f"light{index}"] = _sample_area_light(mi, rng, room_half_size, power)
    scene = tracing.load_plugin(mi, definition)
    camera = _sample_camera(rng, room_half_size, tile_px)
    _, gbuffer = tracing.trace_primary_rays(mi, scene, camera)
    is_surface = gbuffer.is_surface
    if is_surface.mean() < 0.3 or np.percentile(gbuffer.depth[is_surface], 25) < 1.2:
        return None

    seed = int(rng.integers(2**31))
    radiance = tracing.render_radiance(mi, scene, camera, settings.samples, settings.bounces, seed)
    shading = radiance / colours[gbuffer.surface_ids]
    if np.median(shading[is_surface]) < 1e-4:
        return None
    # Without clipping, a visible emitter would determine the exposure.
    shading = shading.clip(0, 1.5 * np.percentile(shading[is_surface], 97))
    shading = tracing.denoise_shading(shading, gbuffer.normals, gbuffer.surface_ids)
    return RoomRender(shading, gbuffer.surface_ids, gbuffer.uv_px)


def generate_scene_tiles(
    rng: np.random.Generator,
    count: int,
    settings: ScenesParadigm,
    materials: MaterialLibrary,
    tile_px: int,
) -> Iterator[TilePair]:
    renders = filter(None, (_render_room(rng, settings, tile_px) for _ in itertools.count()))
    for index in range(count):
        if index % settings.tiles_per_scene == 0:
            render = next(renders)
        crop = tracing.sample_crop(rng, len(render.surface_ids))
        shading, surface_ids, uv_px = (buffer[crop] for buffer in render)
        albedo = materials.paint_surfaces(surface_ids, *cv2.split(uv_px))
        yield encode_tile_pair(albedo, shading, tile_px)
