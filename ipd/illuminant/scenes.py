"""A dataset of scenes, each labelled with an observer's achromatic setting or a measured light."""

import functools
import hashlib
import io
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.achromatic import (
    compute_epsilon_a,
    infer_achromatic_surface,
    predict_achromatic_settings,
)
from ipd.illuminant.colorimetry import compute_angle_deg, uv_to_xyz
from ipd.illuminant.sampling import SceneView, ViewingGeometry
from ipd.illuminant.settings import ImageKind
from ipd.illuminant.surfaces import SurfaceModel

MIN_TRAINING_SCENES = 3
FORMAT_VERSION = 1
_NPZ_KEYS = {
    "names": "names",
    "to_xyz": "to_xyz",
    "lights": "lights",
    "achromatic_settings": "settings",
    "folds": "folds",
}
"""The stored key of each plain array field. The digest depends on their order."""


@dataclass(frozen=True, eq=False)
class IlluminantScenes:
    """Scenes and their labels. Every array has one row per scene."""

    names: np.ndarray
    views: np.ndarray
    """An object array of `SceneView`."""
    to_xyz: np.ndarray
    """Matrices (n, 3, 3) from each image's linear channels, where angular errors are measured."""
    lights: np.ndarray | None = None
    """The true illuminants in u′v′, shape (n, 2)."""
    achromatic_settings: np.ndarray | None = None
    """The mean settings in u′v′, shape (n, 2). If present, they are the target of the fit."""
    folds: np.ndarray | None = None
    """The cross-validation fold labels, if the scene table has a `fold` column."""
    simulated: bool = False
    rendered: bool = False
    """Whether the images are white-balanced photos, in which case `lights` are residual casts."""

    def __len__(self) -> int:
        return len(self.names)

    @property
    def kind(self) -> ImageKind:
        return "rendered" if self.rendered else "raw"

    @property
    def metric(self) -> str:
        return "angular_error" if self.achromatic_settings is None else "epsilon_a"

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all the data that a fit depends on."""
        hasher = hashlib.sha256(f"{FORMAT_VERSION} {self.simulated} {self.images_digest}".encode())
        hasher.update(b"rendered" if self.rendered else b"")
        for array in (getattr(self, name) for name in _NPZ_KEYS):
            hasher.update(repr(None if array is None else array.tolist()).encode())
        return hasher.hexdigest()

    @functools.cached_property
    def images_digest(self) -> str:
        """A hash of the likelihood's inputs: the cone responses and the viewing geometries."""
        hasher = hashlib.sha256()
        for view in self.views:
            layout = (view.lms.shape, view.geometry and astuple(view.geometry))
            hasher.update(view.lms.tobytes() + repr(layout).encode())
        return hasher.hexdigest()

    def to_bytes(self) -> bytes:
        """Serialise to an NPZ file that contains no pickled objects."""
        arrays = {
            key: array
            for name, key in _NPZ_KEYS.items()
            if (array := getattr(self, name)) is not None
        }
        for row, view in enumerate(self.views):
            geometry = astuple(view.geometry) if view.geometry else ()
            arrays |= {f"lms{row}": view.lms, f"view{row}": np.array([*view.mean_uv, *geometry])}
        flags = {"simulated": self.simulated, "rendered": self.rendered}
        np.savez(buffer := io.BytesIO(), format=FORMAT_VERSION, **flags, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as archive:
            if archive["format"] != FORMAT_VERSION:
                raise InputError(
                    f"the stored scenes have format {archive['format']}, "
                    f"but this release reads format {FORMAT_VERSION}"
                )
            views = []
            for row in range(len(archive["names"])):
                lms, values = archive[f"lms{row}"], archive[f"view{row}"]
                geometry = ViewingGeometry(*values[2:].tolist()) if len(values) > 2 else None
                views.append(SceneView(lms, values[:2], geometry))
            return cls(
                views=to_view_array(views),
                simulated=bool(archive["simulated"]),
                rendered=bool(archive.get("rendered", False)),
                **{name: archive[key] for name, key in _NPZ_KEYS.items() if key in archive},
            )

    def select(self, rows: np.ndarray) -> Self:
        """Return the scenes at `rows`, which can contain repeats."""
        arrays: dict[str, Any] = {
            field.name: value[rows]
            for field in fields(self)
            if isinstance(value := getattr(self, field.name), np.ndarray)
        }
        return replace(self, **arrays)

    def group_rows_by_scene(self) -> list[list[int]]:
        """Return the bootstrap's independent units: single rows, or one scene's rendered photos."""
        groups: dict[str | int, list[int]] = {}
        for row, name in enumerate(self.names.tolist()):
            groups.setdefault(name if self.rendered else row, []).append(row)
        return list(groups.values())

    def assign_folds(self, fold_count: int) -> np.ndarray:
        """Return a pseudo-random fold index for each row. Rows of one image get the same index."""
        images, image_indices = np.unique(self.names, return_inverse=True)
        return np.random.default_rng(0).permutation(len(images))[image_indices] % fold_count

    def create_splits(self, fold_count: int) -> dict[str, np.ndarray]:
        """Return the training rows of each fold, by label.

        A `fold_count` of 0 gives no folds. Otherwise the labels in `folds`, if any, override it.

        Raises:
            InputError: If a fold has fewer than `MIN_TRAINING_SCENES` training rows.
        """
        if fold_count == 0:
            return {}
        labels = self.folds
        if labels is None:
            labels = (self.assign_folds(fold_count) + 1).astype(str)
        splits = {str(label): np.flatnonzero(labels != label) for label in np.unique(labels)}
        for label, train_rows in splits.items():
            if len(train_rows) < MIN_TRAINING_SCENES:
                raise InputError(
                    f"fold {label} has {len(train_rows)} training scenes, but a fit requires at "
                    f"least {MIN_TRAINING_SCENES}. Add scenes or folds."
                )
        return splits

    def compute_errors(
        self,
        estimates: np.ndarray,
        surfaces: SurfaceModel,
        train_rows: np.ndarray | slice = slice(None),
    ) -> np.ndarray:
        """Compute each scene's error for the u′v′ illuminant `estimates` (n, 2).

        Returns:
            For measured lights, the angular error in degrees. For achromatic settings, the u′v′
            distance from the prediction, whose achromatic surface is inferred from `train_rows`.
        """
        if (settings := self.achromatic_settings) is not None:
            weights = infer_achromatic_surface(
                estimates[train_rows], settings[train_rows], surfaces
            )
            predicted = predict_achromatic_settings(estimates, weights, surfaces)
            return np.linalg.norm(predicted - settings, axis=1)
        assert self.lights is not None
        camera_rgb = np.linalg.solve(
            self.to_xyz, np.stack([uv_to_xyz(estimates), uv_to_xyz(self.lights)], axis=-1)
        )
        return compute_angle_deg(camera_rgb[..., 0], camera_rgb[..., 1])

    def aggregate_errors(self, errors: np.ndarray) -> np.ndarray:
        """Reduce the last axis of `errors` to the metric: the mean angular error, or ε_a."""
        if self.achromatic_settings is None:
            return errors.mean(axis=-1)
        return compute_epsilon_a(errors)


def to_view_array(views: list[SceneView]) -> np.ndarray:
    return np.fromiter(views, object, len(views))
