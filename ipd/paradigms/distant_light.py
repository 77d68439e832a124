"""Relightable renders of scenes under a directional light, such as the sun or a distant lamp.

The ambient light is path-traced once. Visibility is stored separately for a few light directions,
so that each tile can combine them into different lighting.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ipd.paradigms import tracing
from ipd.paradigms.geometry import Mesh, normalise_vectors
from ipd.paradigms.noise import sample_log_uniform, sample_value_noise
from ipd.paradigms.settings import DistantLight

LIGHT_COUNT = 6
TRACED_REFLECTANCE = 0.3
"""The linear reflectance of all surfaces during path tracing."""


class RelightableRender(NamedTuple):
    gbuffer: tracing.GBuffer
    """Its normals face the camera."""
    view_directions: np.ndarray
    """(H, W, 3) unit directions of the camera's rays."""
    ambient: np.ndarray
    """(H, W) linear shading under a uniform sky of radiance 1."""
    visibility: np.ndarray
    """(H, W, LIGHT_COUNT) booleans: True where the light is not occluded."""
    light_directions: np.ndarray
    """(LIGHT_COUNT, 3) unit vectors that point to the lights."""

    def sample_crop(self, rng: np.random.Generator) -> "RelightableRender":
        crop = tracing.sample_crop(rng, len(self.ambient))
        return self._replace(
            gbuffer=tracing.GBuffer(*(buffer[crop] for buffer in self.gbuffer)),
            view_directions=self.view_directions[crop],
            ambient=self.ambient[crop],
            visibility=self.visibility[crop],
        )

    def sample_bump_normals(self, rng: np.random.Generator, bump_fraction: float) -> np.ndarray:
        """Return (H, W, 3) normals, with random bump maps on `bump_fraction` of the surfaces."""
        size_px, surface_ids = len(self.ambient), self.gbuffer.surface_ids
        surface_count = int(surface_ids.max()) + 1
        slopes = np.zeros((size_px, size_px, 2), np.float32)
        for min_cell_px, max_cell_px in ((3, 9), (9, 45)):
            cell_px = sample_log_uniform(rng, min_cell_px, max_cell_px)
            height = sample_value_noise(rng, size_px, cell_px, sample_log_uniform(rng, 0.5, 2.5))
            if rng.random() < 0.5:  # creases
                height = np.abs(height)
            has_bumps = rng.random(surface_count) < bump_fraction
            amplitudes_px = has_bumps * rng.uniform(0, 0.45, surface_count) * cell_px
            gradient = np.dstack(np.gradient(height))
            slopes += gradient * amplitudes_px.astype(np.float32)[surface_ids, None]
        right = self.view_directions[0, -1] - self.view_directions[0, 0]
        down = self.view_directions[-1, 0] - self.view_directions[0, 0]
        image_axes = normalise_vectors(np.stack([down, right]))
        return normalise_vectors(self.gbuffer.normals + slopes @ image_axes)

    def compute_direct_shading(
        self, light_index: int, normals: np.ndarray, penumbra_px: float
    ) -> np.ndarray:
        """Return the (H, W) linear Lambertian shading from one light, in [0, 1]."""
        visibility = self.visibility[..., light_index].astype(np.float32)
        cosines = (normals @ self.light_directions[light_index]).clip(0)
        return cv2.GaussianBlur(visibility, (0, 0), penumbra_px) * cosines


def render_relightable(
    rng: np.random.Generator,
    meshes: list[Mesh],
    camera: tracing.PinholeCamera,
    light_directions: np.ndarray,
    settings: DistantLight,
) -> RelightableRender:
    """Render `meshes`, whose indices become the surface ids.

    `light_directions` are (LIGHT_COUNT, 3) vectors that point to the lights.
    """
    mi = tracing.load_mitsuba(thread_count=1)
    import drjit

    colours = np.full((len(meshes), 3), TRACED_REFLECTANCE)
    shape = tracing.create_merged_shape(mi, list(enumerate(meshes)), colours, tracing.DIFFUSE_BSDF)
    scene = tracing.load_plugin(mi, {"type": "scene", "solids": shape, "sky": {"type": "constant"}})
    hits, gbuffer = tracing.trace_primary_rays(mi, scene, camera)
    view_directions = camera.get_direction_image()
    normal_signs = -np.sign((gbuffer.normals * view_directions).sum(2, keepdims=True))
    gbuffer = gbuffer._replace(normals=gbuffer.normals * normal_signs)

    def trace_visibility(light_direction: np.ndarray) -> np.ndarray:
        direction = mi.Vector3f(*light_direction.tolist())
        drjit.make_opaque(direction)
        return ~np.array(scene.ray_test(hits.spawn_ray(direction))).reshape(gbuffer.depth.shape)

    seed = int(rng.integers(2**31))
    radiance = tracing.render_radiance(mi, scene, camera, settings.samples, settings.bounces, seed)
    noisy_ambient = (radiance / TRACED_REFLECTANCE)[..., :1]
    region_ids = np.where(gbuffer.is_surface, gbuffer.surface_ids, -1)
    ambient = tracing.denoise_shading(noisy_ambient, gbuffer.normals, region_ids)[..., 0]
    light_directions = normalise_vectors(light_directions)
    visibility = np.dstack([trace_visibility(direction) for direction in light_directions])
    return RelightableRender(gbuffer, view_directions, ambient, visibility, light_directions)
