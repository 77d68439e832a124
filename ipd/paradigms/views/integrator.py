"""The irradiance from each of a view's lights, traced with Mitsuba's rays on grey surfaces.

All lights share the indirect paths. Arrays have one row for each pixel that shows a surface.
"""

import math
from typing import Any, NamedTuple

import drjit
import numpy as np
import torch

from ipd.paradigms.views.encoding import TRACED_REFLECTANCE
from ipd.paradigms.views.lights import POINT_COUNT, LightSource

BOUNCE_WEIGHTS = (TRACED_REFLECTANCE, TRACED_REFLECTANCE**2 / (1 - TRACED_REFLECTANCE))
"""The weight of each traced bounce. The last also stands for all later bounces."""
UNSHADOWED_POINT_COUNT = 32
MIN_SQUARED_DISTANCE_M2 = 0.15
"""Added to squared distances, so that a surface that touches a lamp receives finite light."""


class SurfacePoints(NamedTuple):
    positions: np.ndarray
    """(N, 3), slightly above the surface."""
    normals: np.ndarray
    """(N, 3) unit shading normals."""
    dither: np.ndarray
    """(N, 3) values from 0 to 1 that differ between neighbouring pixels, so errors cancel."""


def compute_unshadowed_irradiance(light: LightSource, points: SurfacePoints) -> np.ndarray:
    """Return (N, 3) direct irradiance without occlusion. It has no noise."""
    stride = POINT_COUNT // UNSHADOWED_POINT_COUNT
    targets, colours = (torch.tensor(x[stride // 2 :: stride], dtype=torch.float32) for x in light)
    positions, normals = (torch.tensor(x, dtype=torch.float32) for x in points[:2])
    distances = torch.cdist(positions, targets).clamp_(min=1e-3)
    cosines = (normals @ targets.T).sub_((normals * positions).sum(1, keepdim=True)).div_(distances)
    weights = cosines.clamp_(0, 1).div_(distances.square_().add_(MIN_SQUARED_DISTANCE_M2))
    return (weights @ colours).numpy() / UNSHADOWED_POINT_COUNT


class Integrator:
    def __init__(self, mi: Any, scene: Any, points: SurfacePoints, ray_offset_m: float) -> None:
        """`ray_offset_m` is the distance from a surface at which a reflected ray starts."""
        self._mi, self._scene, self._point_count = mi, scene, len(points.positions)
        self._points = SurfacePoints(*map(self._to_vectors, points))
        self._ray_offset_m = drjit.opaque(mi.Float, ray_offset_m)

    def _to_vectors(self, array: np.ndarray) -> Any:
        return self._mi.Vector3f(np.ascontiguousarray(array.T, np.float32))

    def _repeat_points(self, sample_count: int) -> tuple[Any, Any]:
        """Return each sample's number, and its point. A pixel's samples are consecutive."""
        indices = drjit.arange(self._mi.UInt32, self._point_count * sample_count)
        pixels = indices // sample_count
        fields = (drjit.gather(self._mi.Vector3f, field, pixels) for field in self._points)
        return self._mi.Float(indices % sample_count), SurfacePoints(*fields)

    def _sample_light(
        self, light: LightSource, quantiles: Any, positions: Any, normals: Any
    ) -> tuple[Any, Any]:
        """Return the unshadowed RGB irradiance from one point of `light`, and the ray to it."""
        mi = self._mi
        indices = drjit.minimum(mi.UInt32(quantiles * POINT_COUNT), POINT_COUNT - 1)
        targets, colours = (
            drjit.gather(mi.Vector3f, self._to_vectors(array), indices) for array in light
        )
        distances = drjit.norm(targets - positions)
        rays = mi.Ray3f(mi.Point3f(positions), (targets - positions) / distances)
        rays.maxt = distances
        cosines = drjit.maximum(drjit.dot(normals, rays.d), 0)
        return colours * cosines / (distances * distances + MIN_SQUARED_DISTANCE_M2), rays

    def _apply_shadows(self, rays: Any, irradiance: Any) -> Any:
        """Return the grey `irradiance` where `rays` reach their light, and 0 elsewhere."""
        is_occluded = self._scene.ray_test(rays, coherent=False, active=irradiance > 0)
        return drjit.select(is_occluded, 0, irradiance)

    def _average(self, samples: list[Any]) -> np.ndarray:
        """Return the mean over each pixel's samples, as (N, len(samples))."""
        drjit.eval(samples)
        return np.stack([np.array(x).reshape(self._point_count, -1).mean(1) for x in samples], 1)

    def trace_visibility(self, light: LightSource, sample_count: int) -> np.ndarray:
        """Return the (N,) fraction of the direct irradiance that is not occluded."""
        numbers, points = self._repeat_points(sample_count)
        quantiles = (numbers + points.dither.x) / sample_count
        colours, rays = self._sample_light(light, quantiles, points.positions, points.normals)
        irradiance = drjit.mean(colours, axis=0)
        shadowed, unshadowed = self._average([self._apply_shadows(rays, irradiance), irradiance]).T
        return shadowed / np.maximum(unshadowed, 1e-30)

    def trace_indirect(self, lights: list[LightSource], sample_count: int) -> np.ndarray:
        """Return the (N, len(lights)) grey irradiance that other surfaces reflect."""
        mi = self._mi
        numbers, (positions, normals, dither) = self._repeat_points(sample_count)
        totals, is_active = [mi.Float(0) for _ in lights], mi.Bool(True)
        for bounce, weight in enumerate(BOUNCE_WEIGHTS, 1):
            uniforms = bounce * dither + numbers * mi.Vector3f(1 / sample_count, 0.618, 0.414)
            uniforms -= drjit.floor(uniforms)
            sine, cosine = drjit.sincos(2 * math.pi * uniforms.x)
            radius = drjit.sqrt(uniforms.y)
            local = mi.Vector3f(radius * cosine, radius * sine, drjit.sqrt(1 - uniforms.y))
            rays = mi.Ray3f(mi.Point3f(positions), mi.Frame3f(normals).to_world(local))
            hits = self._scene.ray_intersect(
                rays, ray_flags=mi.RayFlags.Minimal, coherent=False, active=is_active
            )
            is_active &= hits.is_valid()
            normals = drjit.mulsign(mi.Vector3f(hits.n), -drjit.dot(hits.n, rays.d))
            positions = mi.Vector3f(hits.p) + self._ray_offset_m * normals
            for index, light in enumerate(lights):
                colours, shadow_rays = self._sample_light(light, uniforms.z, positions, normals)
                irradiance = drjit.select(is_active, drjit.mean(colours, axis=0), 0)
                totals[index] += weight * self._apply_shadows(shadow_rays, irradiance)
        return self._average(totals)
