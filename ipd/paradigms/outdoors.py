"""The `outdoors` paradigm: path-traced towns under sun, sky and haze.

Each tile of a render gets new materials and new weather. Colours are linear sRGB.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from ipd.paradigms.distant_light import LIGHT_COUNT, RelightableRender, render_relightable
from ipd.paradigms.materials import MaterialLibrary, TilePair, encode_tile_pair
from ipd.paradigms.noise import sample_log_uniform, sample_value_noise
from ipd.paradigms.settings import OutdoorsParadigm
from ipd.paradigms.sun import WARM_TO_COOL
from ipd.paradigms.towns import SurfaceType, sample_town
from ipd.paradigms.tracing import PinholeCamera, get_render_px

SKY_ALBEDO = np.array([0.5, 0.55, 0.62], np.float32)
"""The sky has no reflectance. It gets a constant albedo, so that clouds and weather are shading."""
TYPICAL_COLOURS = {
    SurfaceType.GROUND: [(0.12, 0.12, 0.12), (0.25, 0.23, 0.2), (0.1, 0.15, 0.05)],
    SurfaceType.WALL: [(0.65, 0.63, 0.58), (0.55, 0.45, 0.32), (0.3, 0.28, 0.27)],
    SurfaceType.WINDOWS: [(0.04, 0.045, 0.055), (0.1, 0.11, 0.13)],
    SurfaceType.ROOF: [(0.22, 0.09, 0.055), (0.08, 0.075, 0.075), (0.25, 0.24, 0.23)],
    SurfaceType.FOLIAGE: [(0.06, 0.1, 0.035), (0.12, 0.11, 0.05)],
}


def sample_town_camera(
    rng: np.random.Generator, plaza_radius_m: float, size_px: int
) -> PinholeCamera:
    height_m = sample_log_uniform(rng, 4, 55)
    position = np.array([rng.uniform(-0.4, 0.4) * plaza_radius_m, -0.7 * plaza_radius_m, height_m])
    heading_rad, slope = rng.uniform(-0.6, 0.6), rng.uniform(-0.12 - height_m / 110, 0.05)
    target = position + np.array([np.sin(heading_rad), np.cos(heading_rad), slope])
    return PinholeCamera.look_at(
        position, target, rng.normal(0, 0.02), rng.uniform(28, 70), size_px
    )


def sample_sun_directions(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return (count, 3) vectors that point to the sun. They are not normalised."""
    azimuth_rad, elevation_rad = rng.uniform([0, 0.12], [2 * np.pi, 1.1], (count, 2)).T
    return np.c_[np.cos(azimuth_rad), np.sin(azimuth_rad), np.tan(elevation_rad)]


def _render_town(
    rng: np.random.Generator, settings: OutdoorsParadigm, tile_px: int
) -> tuple[RelightableRender, np.ndarray]:
    """Return a render of a random town, and the `SurfaceType` of each surface id."""
    plaza_radius_m = rng.uniform(12, 55)
    surface_types, meshes = zip(*sample_town(rng, plaza_radius_m), strict=True)
    camera = sample_town_camera(rng, plaza_radius_m, get_render_px(tile_px))
    sun_directions = sample_sun_directions(rng, LIGHT_COUNT)
    render = render_relightable(rng, list(meshes), camera, sun_directions, settings)
    return render, np.array(surface_types)


def _sample_typical_colours(rng: np.random.Generator, surface_types: np.ndarray) -> np.ndarray:
    """Return (N, 3) reflectances near `TYPICAL_COLOURS`. A few are NaN, which allows any colour."""
    colours = np.full((len(surface_types), 3), np.nan, np.float32)
    for surface_type, palette in TYPICAL_COLOURS.items():
        probability = 0.7 if surface_type == SurfaceType.WALL else 0.92
        is_typical = (surface_types == surface_type) & (rng.random(len(colours)) < probability)
        count = int(is_typical.sum())
        base_colours = rng.choice(palette, count, p=rng.dirichlet(np.ones(len(palette))))
        log_jitter = rng.normal(0, 0.3, (count, 1)) + rng.normal(0, 0.06, (count, 3))
        colours[is_typical] = base_colours * np.exp(log_jitter)
    return colours


def sample_sky_radiance(
    rng: np.random.Generator, view_directions: np.ndarray, cloud_cover: float
) -> np.ndarray:
    """Return (H, W, 3) sky radiance, relative to the ambient light.

    It consists of clouds, and of a blue that desaturates towards the horizon.
    """
    size_px, sin_elevation = len(view_directions), view_directions[..., 2:].clip(0)
    blueness = (0.15 + 2 * sin_elevation).clip(max=0.7) * rng.uniform(0.4, 1.3)
    clear_sky = np.exp(blueness * WARM_TO_COOL - sin_elevation)
    cell_px = sample_log_uniform(rng, 20, 70)
    octaves = [sample_value_noise(rng, size_px, cell_px / k, 3) / k for k in (1, 2, 4, 8)]
    noise = np.sum(octaves, axis=0)
    opacity = ((noise + 5 * (cloud_cover - 0.5)) * rng.uniform(0.4, 2)).clip(0, 1)[..., None]
    clouds = rng.uniform(1, 2.5) * np.exp(rng.uniform(0.02, 0.3) * np.flip(noise))[..., None]
    return (clear_sky * (1 - opacity) + opacity * clouds) * rng.uniform(0.7, 1.6)


def _apply_weather(
    rng: np.random.Generator,
    view: RelightableRender,
    albedo: np.ndarray,
    settings: OutdoorsParadigm,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (H, W, 3) linear albedo and shading of `view` under random sun, sky and haze."""
    gbuffer, is_sunny = view.gbuffer, rng.random() >= settings.overcast
    blueness = rng.uniform(0, 0.35) if is_sunny else rng.normal(0.03, 0.06)
    shading = view.ambient[..., None] * np.exp(blueness * WARM_TO_COOL)
    if is_sunny:
        light_index = int(rng.integers(LIGHT_COUNT))
        normals = view.sample_bump_normals(rng, settings.relief / 2)
        penumbra_px = sample_log_uniform(rng, 0.3, 1.2)
        direct = view.compute_direct_shading(light_index, normals, penumbra_px)
        if rng.random() < 0.25:  # cloud shadows
            direct *= (2 * sample_value_noise(rng, len(direct), 45, 3) + 1).clip(0, 1)
        warmth = rng.uniform(0, 0.35) * (1.2 - view.light_directions[light_index, 2])
        sunlight = sample_log_uniform(rng, 1.5, 12) * np.exp(-warmth * WARM_TO_COOL)
        indirect = rng.uniform(0, 0.08) * view.ambient**0.5 * (1 - gbuffer.normals[..., 2].clip(0))
        shading = shading + (direct + indirect)[..., None] * sunlight

    depth, is_surface = gbuffer.depth, gbuffer.is_surface
    relative_depth = depth / np.median(depth[is_surface]) if is_surface.any() else depth
    optical_depth = settings.haze * rng.random() ** 3 * relative_depth**0.8
    # The sky is infinitely distant, so its transmittance is 0.
    transmittance = (np.exp(-optical_depth) * is_surface)[..., None]
    cloud_cover = rng.uniform(0, 0.7) if is_sunny else rng.uniform(0.7, 1.3)
    sky = sample_sky_radiance(rng, view.view_directions, cloud_cover)
    airlight = np.where(is_surface[..., None], sky.mean(axis=(0, 1)), sky)
    image = albedo * shading * transmittance + airlight * (1 - transmittance)
    albedo = albedo * transmittance + SKY_ALBEDO * (1 - transmittance)
    return albedo.astype(np.float32), (image / albedo).astype(np.float32)


def generate_outdoor_tiles(
    rng: np.random.Generator,
    count: int,
    settings: OutdoorsParadigm,
    materials: MaterialLibrary,
    tile_px: int,
) -> Iterator[TilePair]:
    for index in range(count):
        if index % settings.tiles_per_scene == 0:
            render, surface_types = _render_town(rng, settings, tile_px)
        view = render.sample_crop(rng)
        u_px, v_px = cv2.split(view.gbuffer.uv_px)
        colours = _sample_typical_colours(rng, surface_types)
        albedo = materials.paint_surfaces(view.gbuffer.surface_ids, u_px, v_px, colours)
        yield encode_tile_pair(*_apply_weather(rng, view, albedo, settings), tile_px)
