"""Scene descriptions, and the objects and skies from which scenes are assembled."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ipd.paradigms.geometry import Mesh, sample_displaced_sphere, sample_object
from ipd.paradigms.settings import ViewTracing
from ipd.paradigms.tracing import PinholeCamera
from ipd.paradigms.views.encoding import SurfaceClass
from ipd.paradigms.views.furniture import FurnitureItem, list_items, load_parts
from ipd.paradigms.views.lights import LightSource
from ipd.paradigms.views.skies import SKY_SHAPE, read_sky, sample_procedural_sky


class SceneObject(NamedTuple):
    """Meshes that may share one material."""

    parts: Sequence[Mesh]
    surface_class: SurfaceClass = SurfaceClass.OBJECT

    def compute_bounds(self) -> np.ndarray:
        """Return the minimum and maximum corner, as (2, 3)."""
        points = np.concatenate([part.vertices for part in self.parts])
        return np.array([points.min(axis=0), points.max(axis=0)])

    def map_vertices(self, function: Callable[[np.ndarray], np.ndarray]) -> "SceneObject":
        parts = [part._replace(vertices=function(part.vertices)) for part in self.parts]
        return self._replace(parts=parts)

    def transform(self, translation: np.ndarray, yaw_rad: float = 0.0) -> "SceneObject":
        return self._replace(parts=[part.transform(translation, yaw_rad) for part in self.parts])

    def fit(self, size_m: float, rotation: Rotation) -> "SceneObject":
        """Return a rotated copy that stands on the origin, and whose longest side is `size_m`."""
        rotated = self.map_vertices(lambda vertices: vertices @ rotation.as_matrix().T)
        low, high = rotated.compute_bounds()
        base = np.r_[(low + high)[:2] / 2, low[2]]
        return rotated.map_vertices(lambda points: (points - base) * size_m / (high - low).max())


class ViewScene(NamedTuple):
    objects: list[SceneObject]
    camera: PinholeCamera
    lights: list[LightSource]
    """The ambient light, then the key lights."""
    sky_radiance: np.ndarray | None = None
    """(H, W, 3) radiance behind the objects, relative to the ambient light. None is black."""


class AssetSampler:
    """Draws objects and skies from the user's files, or generates them."""

    def __init__(
        self,
        rng: np.random.Generator,
        settings: ViewTracing,
        libraries: Sequence[Path],
        skies: Sequence[Path],
    ) -> None:
        self._rng, self._settings = rng, settings
        self._items, self._skies = list_items(libraries), skies

    def sample_item(self, is_eligible: Callable[[FurnitureItem], bool]) -> FurnitureItem | None:
        """Return an eligible piece of furniture, or None if the object is to be generated."""
        if self._rng.random() >= self._settings.furniture:
            return None
        items = list(filter(is_eligible, self._items))
        return items[self._rng.integers(len(items))] if items else None

    def generate_object(self, size_m: float, organic_fraction: float = 0.1) -> SceneObject:
        """Return a random shape that stands on the origin, and whose longest side is `size_m`."""
        is_organic = self._rng.random() < organic_fraction
        sample_mesh = sample_displaced_sphere if is_organic else sample_object
        mesh = sample_mesh(self._rng, np.exp(self._rng.normal(0, 0.2 if is_organic else 0.45, 3)))
        return SceneObject([mesh]).fit(size_m, Rotation.identity())

    def sample_object(
        self,
        is_eligible: Callable[[FurnitureItem], bool],
        generated_size_m: float,
        organic_fraction: float = 0.1,
    ) -> SceneObject:
        """Return eligible furniture at its real size, or a generated shape."""
        if item := self.sample_item(is_eligible):
            return SceneObject(load_parts(item))
        return self.generate_object(generated_size_m, organic_fraction)

    def sample_sky(self) -> np.ndarray:
        """Return an equirectangular environment whose mean is about white."""
        if self._rng.random() >= self._settings.skies:
            return sample_procedural_sky(self._rng)
        sky = read_sky(self._skies[int(self._rng.integers(len(self._skies)))])
        return np.roll(sky, self._rng.integers(SKY_SHAPE[1]), axis=1)
