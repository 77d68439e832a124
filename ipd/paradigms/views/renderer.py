"""Rendering a scene to the arrays of a stored view."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ipd.paradigms import tracing
from ipd.paradigms.geometry import merge_meshes, normalise_vectors
from ipd.paradigms.views import encoding
from ipd.paradigms.views.assets import AssetSampler, ViewScene
from ipd.paradigms.views.close_ups import sample_shadowed_ground, sample_still_life
from ipd.paradigms.views.encoding import SURFACE_COUNT, SurfaceClass, encode_slopes, quantise
from ipd.paradigms.views.lights import LightSource
from ipd.paradigms.views.rooms import sample_room
from ipd.paradigms.views.streets import sample_street

SCENE_SAMPLERS: dict[str, Callable[[np.random.Generator, AssetSampler, int], ViewScene]] = {
    "room_views": sample_room,
    "object_views": sample_still_life,
    "street_views": sample_street,
    "ground_views": sample_shadowed_ground,
}
MIN_COVERAGE = 0.08
"""The minimum fraction of a view's pixels that show a surface."""
MIN_DEPTH_M = 1.0
"""A view is obstructed if a fifth of its surface pixels are closer than this."""
VOID_IRRADIANCE = 0.5
_DITHER_STEPS = np.array([[0.7549, 0.5698], [0.5437, 0.2956], [0.3803, 0.8192]])
"""Irrational increments per row and column, which give low-discrepancy dither patterns."""


class _Hits(NamedTuple):
    """The (H, W, ...) intersections of the camera's rays. Normals face the camera."""

    depth: np.ndarray
    """0 where a ray hits nothing."""
    part_indices: np.ndarray
    """Indices into the parts of all objects, from 1. 0 is the background."""
    positions: np.ndarray
    face_normals: np.ndarray
    normals: np.ndarray

    @property
    def is_surface(self) -> np.ndarray:
        return self.depth > 0

    @property
    def median_depth(self) -> float:
        return float(np.median(self.depth[self.is_surface]))


def _trace_camera_rays(mi: Any, scene: ViewScene) -> tuple[Any, _Hits]:
    """Return the Mitsuba scene of one merged mesh, and what the camera sees of it."""
    import drjit

    parts = [part for scene_object in scene.objects for part in scene_object.parts]
    shape = tracing.create_shape(mi, merge_meshes(parts), {"type": "diffuse"}, is_smooth=True)
    mitsuba_scene = tracing.load_plugin(mi, {"type": "scene", "solids": shape})
    hits = mitsuba_scene.ray_intersect(scene.camera.create_rays(mi))
    is_valid = hits.is_valid()
    buffers = [drjit.select(is_valid, x, 0) for x in (hits.t, hits.p, hits.n, hits.sh_frame.n)]
    drjit.eval(buffers, hits.prim_index)
    size = (scene.camera.size_px,) * 2
    depth, positions, face_normals, normals = (
        np.nan_to_num(np.array(buffer)).T.reshape(*size, -1) for buffer in buffers
    )
    face_offsets = np.cumsum([0] + [len(part.faces) for part in parts])
    part_indices = np.searchsorted(face_offsets, np.array(hits.prim_index), "right").reshape(size)
    face_normals *= -np.sign(
        _compute_dot_products(face_normals, scene.camera.get_direction_image())
    )
    # A model whose faces have inconsistent winding has meaningless vertex normals.
    agreement = _compute_dot_products(normals, face_normals)
    normals = np.where(np.abs(agreement) > 0.75, normals * np.sign(agreement), face_normals)
    part_indices *= depth[..., 0] > 0
    return mitsuba_scene, _Hits(depth[..., 0], part_indices, positions, face_normals, normals)


def _compute_dot_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b)[..., None]


def _index_surfaces(scene: ViewScene, part_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's surface index, and the `surfaces` layer.

    If more than SURFACE_COUNT parts are visible, the smallest share the indices of others.
    """
    background = SurfaceClass.VOID if scene.sky_radiance is None else SurfaceClass.SKY
    classes, owners = np.transpose(
        [(background, -1)]
        + [
            (scene_object.surface_class, index)
            for index, scene_object in enumerate(scene.objects)
            for _ in scene_object.parts
        ]
    )
    pixel_counts = np.bincount(part_indices.ravel(), minlength=len(classes))
    largest_parts = np.argsort(-pixel_counts, kind="stable")
    ranks = np.argsort(largest_parts)
    indices = np.where(ranks < SURFACE_COUNT, ranks, SURFACE_COUNT - 1 - ranks % 64)
    stored_parts = np.resize(largest_parts, SURFACE_COUNT)
    first_surfaces = (owners[stored_parts, None] == owners[stored_parts]).argmax(axis=1)
    return indices[part_indices], np.array([classes[stored_parts], first_surfaces], np.uint8)


def _compute_texture_axes(normals: np.ndarray) -> np.ndarray:
    """Return the (H, W, 2, 3) world axes onto which textures are projected at each pixel."""
    axis_pairs = np.eye(3, dtype=np.float32)[[[1, 2], [0, 2], [0, 1]]]
    return axis_pairs[np.abs(normals * [0.97, 1.03, 1]).argmax(axis=2)]


def _encode_geometry(
    scene: ViewScene, hits: _Hits, axes: np.ndarray, surface_indices: np.ndarray
) -> np.ndarray:
    relative_depth = hits.depth / hits.median_depth
    pixel_m = hits.median_depth * scene.camera.pixel_angle_rad
    uv_px = np.einsum("hwai,hwi->ahw", axes, hits.positions) / pixel_m
    uv_steps = (uv_px * encoding.UV_STEPS_PER_PX).astype(np.int64) + 2**15
    cosines = -_compute_dot_products(hits.normals, scene.camera.get_direction_image())[..., 0]
    footprint_px = relative_depth / np.sqrt(cosines.clip(0.01))
    channels = [
        surface_indices[None],
        uv_steps >> 8 & 255,
        uv_steps & 255,
        quantise(1.7 / footprint_px.clip(1e-3))[None],
        quantise(np.sqrt(relative_depth / encoding.MAX_RELATIVE_DEPTH))[None],
    ]
    return np.concatenate([channel.astype(np.uint8) for channel in channels])


def _encode_directions(
    scene: ViewScene, hits: _Hits, axes: np.ndarray, light: LightSource
) -> np.ndarray:
    """Return the `direction` and `half_vector` channels, which approximate `light` by one ray."""
    centre = np.median(hits.positions[hits.is_surface], axis=0)
    # This is 1 for a point, and 0 for a uniform sky, under which relief and gloss are invisible.
    concentration = np.linalg.norm(normalise_vectors(light.positions - centre).mean(axis=0))
    to_light = normalise_vectors(light.positions.mean(axis=0).astype(np.float32) - hits.positions)
    half_vectors = normalise_vectors(to_light - scene.camera.get_direction_image())
    slopes = []
    for vectors, min_cosine in ((to_light, 1.15 - concentration), (half_vectors, 0.05)):
        cosines = _compute_dot_products(vectors, hits.normals)
        tangential = (vectors - cosines * hits.normals) / (cosines.clip(0) + min_cosine)
        slopes.append(concentration * np.einsum("hwai,hwi->ahw", axes, tangential))
    return encode_slopes(np.concatenate(slopes))


def _trace_irradiance(
    mi: Any, mitsuba_scene: Any, scene: ViewScene, hits: _Hits, dither: np.ndarray, samples: int
) -> Iterator[np.ndarray]:
    """Yield each light's normalised (H, W, 4) irradiance: direct RGB, and indirect."""
    from ipd.paradigms.views import integrator as tracer  # imports Dr.Jit

    is_surface, offset_m = hits.is_surface, 0.3 * hits.median_depth * scene.camera.pixel_angle_rad
    fields = (hits.positions + offset_m * hits.face_normals, hits.normals, dither)
    points = tracer.SurfacePoints(*(field[is_surface] for field in fields))
    integrator = tracer.Integrator(mi, mitsuba_scene, points, offset_m)

    def to_image(values: np.ndarray) -> np.ndarray:
        image = np.zeros((*is_surface.shape, values[0].size), np.float32)
        image[is_surface] = values.reshape(len(values), -1)
        return image

    def denoise(values: np.ndarray, edge_sensitivity: float) -> np.ndarray:
        image = to_image(values)
        return tracing.denoise_shading(image, hits.normals, hits.part_indices, edge_sensitivity)

    indirect = integrator.trace_indirect(scene.lights, samples)
    means = indirect.mean(axis=0) + 1e-30
    indirect = denoise((indirect / means).clip(max=12), 0.5) * means
    for index, light in enumerate(scene.lights):
        visibility = integrator.trace_visibility(light, samples * (1 if index else 2))
        unshadowed = tracer.compute_unshadowed_irradiance(light, points)
        direct = to_image(unshadowed) * denoise(visibility, 1)
        irradiance = np.dstack([direct, indirect[..., index]])
        level = max(
            np.percentile(irradiance[is_surface][:, 1::2].sum(axis=1), 90),
            np.percentile(unshadowed[:, 1], 90) / 3,
            1e-30,
        )
        yield irradiance / np.float32(level)


def render_view(scene: ViewScene, samples_per_pixel: int) -> dict[str, np.ndarray] | None:
    """Return the layers of `scene`, or None if its view is almost empty or is obstructed."""
    mi = tracing.load_mitsuba(thread_count=1)
    mitsuba_scene, hits = _trace_camera_rays(mi, scene)
    is_surface = hits.is_surface
    if is_surface.mean() < MIN_COVERAGE or np.percentile(hits.depth[is_surface], 20) < MIN_DEPTH_M:
        return None
    axes = _compute_texture_axes(hits.normals)
    dither = np.moveaxis(np.indices(is_surface.shape), 0, 2) @ _DITHER_STEPS.T % 1
    irradiances = _trace_irradiance(mi, mitsuba_scene, scene, hits, dither, samples_per_pixel)
    light_layers = []
    for index, (light, irradiance) in enumerate(zip(scene.lights, irradiances, strict=True)):
        if scene.sky_radiance is None:
            irradiance[~is_surface, :3] = VOID_IRRADIANCE
        elif index == 0:
            irradiance[~is_surface, :3] = scene.sky_radiance[~is_surface]
        encoded = quantise(np.cbrt(irradiance / encoding.MAX_IRRADIANCE), dither[..., :1])
        directions = _encode_directions(scene, hits, axes, light)
        light_layers.append(np.concatenate([encoded.transpose(2, 0, 1), directions]))
    surface_indices, surfaces = _index_surfaces(scene, hits.part_indices)
    geometry = _encode_geometry(scene, hits, axes, surface_indices)
    return {"geometry": geometry, "lights": np.array(light_layers), "surfaces": surfaces}


def generate_views(
    rng: np.random.Generator,
    count: int,
    family: str,
    assets: AssetSampler,
    samples_per_pixel: int,
    tile_px: int,
) -> dict[str, np.ndarray]:
    """Return the layers of `count` random views of `family`."""
    view_px = encoding.get_view_px(tile_px)
    scenes = (SCENE_SAMPLERS[family](rng, assets, view_px) for _ in itertools.count())
    renders = filter(None, (render_view(scene, samples_per_pixel) for scene in scenes))
    views = list(itertools.islice(renders, count))
    return {layer: np.array([view[layer] for view in views], order="C") for layer in views[0]}
