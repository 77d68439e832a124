"""The `objects` paradigm: path-traced objects under one lamp, on a table or a black background."""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from ipd.paradigms.distant_light import (
    LIGHT_COUNT,
    RelightableRender,
    render_relightable,
)
from ipd.paradigms.geometry import (
    make_ground_plane,
    normalise_vectors,
    sample_displaced_sphere,
    sample_object,
)
from ipd.paradigms.materials import MaterialLibrary, TilePair, encode_tile_pair
from ipd.paradigms.noise import sample_log_uniform
from ipd.paradigms.settings import ObjectsParadigm
from ipd.paradigms.sun import WARM_TO_COOL
from ipd.paradigms.tracing import PinholeCamera, get_render_px


def _render_objects(
    rng: np.random.Generator, settings: ObjectsParadigm, tile_px: int
) -> RelightableRender:
    has_table = rng.random() < 0.55
    meshes = [make_ground_plane(30)] if has_table else []
    # The first object is the largest, and is near the centre.
    for index in range(rng.integers(settings.count) + 1):
        half_size = (rng.uniform(0.2, 0.6) if index else 0.7) * np.exp(rng.normal(0, 0.25, 3))
        sample_mesh = sample_displaced_sphere if rng.random() < 0.55 else sample_object
        mesh = sample_mesh(rng, half_size)
        vertices = Rotation.random(rng=rng).apply(mesh.vertices)
        position = rng.normal([0, 0, 0.6], 0.6 if index else 0.1)
        if has_table:
            position[2] = -0.9 * vertices[:, 2].min()
        meshes.append(mesh._replace(vertices=vertices + position))
    camera_position = 6 * normalise_vectors(np.array([0, -1, rng.uniform(0.3, 3)]))
    camera = PinholeCamera.look_at(
        camera_position,
        np.array([0, 0, 0.5]),
        rng.normal(0, 0.1),
        rng.uniform(20, 38),
        get_render_px(tile_px),
    )
    light_directions = normalise_vectors(camera_position) + rng.normal(0, 0.55, (LIGHT_COUNT, 3))
    light_directions[:, 2] = np.abs(light_directions[:, 2]) + 0.1
    return render_relightable(rng, meshes, camera, light_directions, settings)


def _sample_shading(
    rng: np.random.Generator, view: RelightableRender, albedo: np.ndarray, settings: ObjectsParadigm
) -> np.ndarray:
    """Return (H, W, 3) linear shading. It includes specular highlights, and so can exceed 1."""
    light_index = int(rng.integers(LIGHT_COUNT))
    normals = view.sample_bump_normals(rng, settings.relief)
    penumbra_px = sample_log_uniform(rng, 0.4, 3)
    direct = view.compute_direct_shading(light_index, normals, penumbra_px)[..., None]
    # The light in a shadow was reflected by the objects, and has some of their colour.
    bounce_tint = (albedo / albedo.mean(axis=2, keepdims=True)) ** rng.uniform(0, 0.25)
    fill_light = sample_log_uniform(rng, 0.02, 0.5) * np.exp(rng.normal(0, 0.12) * WARM_TO_COOL)
    diffuse = direct + view.ambient[..., None] * fill_light * bounce_tint

    surface_ids = view.gbuffer.surface_ids
    surface_count = int(surface_ids.max()) + 1
    is_glossy = rng.random(surface_count) < settings.gloss
    specular_weights = (is_glossy * rng.uniform(0.02, 0.4, surface_count))[surface_ids]
    half_vectors = normalise_vectors(view.light_directions[light_index] - view.view_directions)
    cosines = (normals * half_vectors).sum(axis=2).clip(0)
    specular = (specular_weights * cosines ** sample_log_uniform(rng, 15, 300))[..., None] * direct
    return ((diffuse + specular / albedo) * view.gbuffer.is_surface[..., None]).astype(np.float32)


def generate_object_tiles(
    rng: np.random.Generator,
    count: int,
    settings: ObjectsParadigm,
    materials: MaterialLibrary,
    tile_px: int,
) -> Iterator[TilePair]:
    for index in range(count):
        if index % settings.tiles_per_scene == 0:
            render = _render_objects(rng, settings, tile_px)
        view = render.sample_crop(rng)
        albedo = materials.paint_surfaces(view.gbuffer.surface_ids, *cv2.split(view.gbuffer.uv_px))
        yield encode_tile_pair(albedo, _sample_shading(rng, view, albedo, settings), tile_px)
