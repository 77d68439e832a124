"""Path tracing with Mitsuba: meshes, a pinhole camera, G-buffers, radiance and a denoiser.

Mitsuba and Dr.Jit are optional dependencies. `mi` is the module that `load_mitsuba` returns.
"""

import atexit
import itertools
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from ipd.errors import InputError
from ipd.paradigms.geometry import Mesh, merge_meshes

DIFFUSE_BSDF = {
    "type": "diffuse",
    "reflectance": {"type": "mesh_attribute", "name": "vertex_colour"},
}


@atexit.register
def _drain_drjit_tasks() -> None:
    """Run Dr.Jit's pending tasks. With one thread, it would leave them and warn at exit."""
    if drjit := sys.modules.get("drjit"):
        drjit.set_thread_count(2)
        drjit.sync_thread()


def load_mitsuba(thread_count: int | None = None) -> Any:
    """Import Mitsuba with its LLVM back end. By default, it gets as many threads as torch uses.

    Several threads sum a large mesh's normals in a nondeterministic order, so that one seed gives
    different samples.

    Raises:
        InputError: Mitsuba or LLVM is not installed.
    """
    # Dr.Jit loads the first LLVM that it finds, and aborts the process if that is 15 or older.
    for library in Path("/usr/lib").glob("*/libLLVM-19.so"):
        os.environ.setdefault("DRJIT_LIBLLVM_PATH", str(library))
    try:
        import mitsuba

        mitsuba.set_variant("llvm_ad_rgb")
    except ImportError as error:
        raise InputError(
            f"path-traced paradigms require Mitsuba 3 and LLVM 19 ({error}). "
            "Install this package's `render` extra and the system package libllvm19."
        ) from error
    import drjit

    drjit.set_thread_count(thread_count or torch.get_num_threads())
    return mitsuba


def load_plugin(mi: Any, definition: dict) -> Any:
    """Load a Mitsuba object serially. A parallel load deadlocks if there is only one thread."""
    return mi.load_dict(definition, optimize=False, parallel=False)


def create_shape(
    mi: Any, mesh: Mesh, bsdf_or_emitter: dict, *, is_smooth: bool = False, **attributes: np.ndarray
) -> Any:
    """Convert `mesh` to a Mitsuba mesh with per-vertex `attributes`, and normals if `is_smooth`.

    Mitsuba's built-in shapes are avoided because their positions become constants of the kernel,
    which would then be recompiled for each scene.
    """
    properties = mi.Properties()
    properties["child"] = load_plugin(mi, bsdf_or_emitter)
    properties["face_normals"] = not is_smooth
    shape = mi.Mesh(properties)
    faces, vertices = mesh.faces.astype(np.uint32), mesh.vertices.astype(np.float32)
    shape.from_fields(mi.TensorXu(faces), mi.TensorXf(vertices))
    for name, values in attributes.items():
        shape.add_attribute(name, mi.TensorXf(values.astype(np.float32)))
    return shape


def create_merged_shape(
    mi: Any, surfaces: list[tuple[int, Mesh]], colours: np.ndarray, bsdf: dict
) -> Any:
    """Merge (surface id, mesh) pairs into one shape, so that all scenes have the same structure.

    `colours` holds the linear reflectance of each surface id.
    """
    merged_mesh = merge_meshes([mesh for _, mesh in surfaces])
    surface_ids = np.concatenate(
        [np.full(len(mesh.vertices), surface_id) for surface_id, mesh in surfaces]
    )
    return create_shape(
        mi,
        merged_mesh,
        {"type": "twosided", "side": bsdf},
        is_smooth=True,
        vertex_colour=colours[surface_ids],
        vertex_uv_and_id=np.c_[merged_mesh.uv, surface_ids],
    )


def get_render_px(tile_px: int) -> int:
    """Return the size of a render from which tiles of `tile_px` are cropped."""
    return tile_px * 5 // 2


class PinholeCamera(NamedTuple):
    position: np.ndarray
    ray_directions: np.ndarray
    """(size_px², 3) unit vectors, in row-major pixel order."""
    pixel_angle_rad: float
    size_px: int
    """The width and height of the render."""

    @classmethod
    def look_at(
        cls, position: np.ndarray, target: np.ndarray, roll: float, fov_deg: float, size_px: int
    ) -> "PinholeCamera":
        """Point a camera from `position` at `target`. Its up vector is (roll, 0, 1)."""
        forward = (target - position) / np.linalg.norm(target - position)
        right = np.cross(forward, [roll, 0, 1])
        right /= np.linalg.norm(right)
        half_extent = np.tan(np.radians(fov_deg / 2))
        offsets = np.linspace(-half_extent, half_extent, size_px)
        y, x = np.meshgrid(offsets, offsets, indexing="ij")
        down = np.cross(forward, right)
        directions = forward + x.reshape(-1, 1) * right + y.reshape(-1, 1) * down
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return cls(position, directions.astype(np.float32), 2 * half_extent / size_px, size_px)

    def get_direction_image(self) -> np.ndarray:
        return self.ray_directions.reshape(self.size_px, self.size_px, 3)

    def create_rays(self, mi: Any, samples_per_pixel: int = 1) -> Any:
        import drjit

        origin = mi.Point3f(*self.position.tolist())
        drjit.make_opaque(origin)  # otherwise its value becomes a constant of the kernel
        directions = self.ray_directions.repeat(samples_per_pixel, 0)
        return mi.Ray3f(origin, mi.Vector3f(directions.T.copy()))


class GBuffer(NamedTuple):
    """The geometry that is visible at each pixel."""

    surface_ids: np.ndarray
    """(H, W) surface indices."""
    uv_px: np.ndarray
    """(H, W, 2) texture coordinates. One unit is about one pixel."""
    normals: np.ndarray
    """(H, W, 3) unit shading normals."""
    depth: np.ndarray
    """(H, W) distances from the camera. It is 0 where the ray hits an emitter or nothing."""

    @property
    def is_surface(self) -> np.ndarray:
        return self.depth > 0


def trace_primary_rays(mi: Any, scene: Any, camera: PinholeCamera) -> tuple[Any, GBuffer]:
    """Return Mitsuba's intersections of the camera's rays with `scene`, and their G-buffer."""
    import drjit

    hits = scene.ray_intersect(camera.create_rays(mi))
    buffers = (
        hits.shape.eval_attribute_3("vertex_uv_and_id", hits, hits.is_valid()),
        hits.sh_frame.n,
        drjit.select(hits.is_valid() & ~hits.shape.is_emitter(), hits.t, 0),
    )
    drjit.eval(buffers, hits.p, hits.n)
    uv_and_id, normals, depth = (
        np.array(buffer).T.reshape(camera.size_px, camera.size_px, -1) for buffer in buffers
    )
    units_per_px = np.median(depth[depth > 0]) * camera.pixel_angle_rad if depth.any() else 1
    surface_ids = uv_and_id[..., 2].round().astype(np.intp)
    uv_px = uv_and_id[..., :2] / np.float32(units_per_px)
    return hits, GBuffer(surface_ids, uv_px, normals, depth[..., 0])


def render_radiance(
    mi: Any, scene: Any, camera: PinholeCamera, samples_per_pixel: int, max_bounces: int, seed: int
) -> np.ndarray:
    """Return (H, W, 3) linear radiance. Each sample is clamped to 6 times the local mean."""
    sampler = load_plugin(mi, {"type": "multijitter", "sample_count": samples_per_pixel})
    sampler.set_samples_per_wavefront(sampler.sample_count())
    sampler.seed(seed, camera.size_px**2 * samples_per_pixel)
    integrator = load_plugin(mi, {"type": "path", "max_depth": max_bounces + 1})
    radiance = integrator.sample(scene, sampler, camera.create_rays(mi, samples_per_pixel))[0]
    samples = torch.from_numpy(np.array(radiance)).nan_to_num()
    samples = samples.reshape(3, camera.size_px, camera.size_px, -1)
    local_mean = F.avg_pool2d(samples.mean(3), 7, 1, 3)[..., None]
    return samples.minimum(6 * local_mean).mean(3).permute(1, 2, 0).numpy()


def denoise_shading(
    shading: np.ndarray, normals: np.ndarray, surface_ids: np.ndarray, edge_sensitivity: float = 1
) -> np.ndarray:
    """Apply an à-trous filter to linear (H, W, C) `shading`.

    It preserves discontinuities of `normals` and `surface_ids`, and sharp shadow edges. A lower
    `edge_sensitivity` removes more noise, and blurs those edges.
    """
    height, width, channel_count = shading.shape
    image = torch.from_numpy(shading).permute(2, 0, 1).contiguous()
    geometry = np.dstack([5 * normals, 9 * surface_ids]).astype(np.float32)
    guide = torch.from_numpy(geometry).permute(2, 0, 1)
    epsilon = 0.05 * image.mean() + 1e-9
    for step_px, brightness_weight in ((1, 0.0), (1, 1.0), (2, 3.0), (4, 7.0), (8, 14.0)):
        log_brightness = (image.mean(0, keepdim=True) + epsilon).log()
        features = torch.cat([guide, edge_sensitivity * brightness_weight * log_brightness])
        padded = F.pad(torch.cat([image, features]), [step_px] * 4, mode="replicate")
        weighted_sum, weight_sum = torch.zeros_like(image), torch.zeros_like(image[0])
        for y, x in itertools.product((0, step_px, 2 * step_px), repeat=2):
            neighbour = padded[:, y : y + height, x : x + width]
            squared_distance = (neighbour[channel_count:] - features).square_().sum(0)
            weight = squared_distance.clamp_(max=30).neg_().exp_()
            weighted_sum.addcmul_(neighbour[:channel_count], weight)
            weight_sum += weight
        image = weighted_sum / weight_sum
    return image.permute(1, 2, 0).contiguous().numpy()


def sample_crop(rng: np.random.Generator, render_px: int) -> tuple[slice, slice]:
    """Return a random square of a render, with at least half of the render's width."""
    crop_px = int(rng.integers(render_px // 2, render_px + 1))
    top, left = rng.integers(render_px - crop_px + 1, size=2)
    return np.s_[top : top + crop_px, left : left + crop_px]
