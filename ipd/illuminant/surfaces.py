"""The prior over surfaces (the paper's equation 3): reflectance = basis · w, with normal w ∈ ℝ³."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.colorimetry import (
    DATA_DIRECTORY,
    WAVELENGTHS_NM,
    load_cone_sensitivities,
    load_daylight_basis,
    uv_to_xyz,
)
from ipd.illuminant.csv_table import read_table

MIN_REFLECTANCES = 10
_JSON_KEYS = ("basis", "mean", "covariance")
_WAVELENGTH_COLUMNS = ("wavelength_nm", "wavelength", "nm")


@dataclass(frozen=True, eq=False)
class SurfaceModel:
    """A linear model of reflectance spectra, with a normal distribution over its three weights."""

    basis: np.ndarray
    """Reflectance basis functions at `WAVELENGTHS_NM`, shape (wavelengths, 3)."""
    mean: np.ndarray
    covariance: np.ndarray

    @functools.cached_property
    def _transfer_tensor(self) -> np.ndarray:
        """The imaging model integrated over wavelength, indexed by (light XYZ, cone, weight)."""
        return np.einsum(
            "cl,lx,lw->xcw", load_cone_sensitivities(), load_daylight_basis(), self.basis
        )

    def compute_transfer_matrix(self, uv: np.ndarray) -> np.ndarray:
        """Compute A = T·diag(e)·B, shape (..., 3, 3), for unit-luminance lights `uv` (..., 2).

        The matrix maps a surface's weights to LMS cone responses.
        """
        return (uv_to_xyz(uv) @ self._transfer_tensor.reshape(3, 9)).reshape(*uv.shape[:-1], 3, 3)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample weights (count, 3), rejecting surfaces with a reflectance outside (0, 1)."""
        weights = rng.multivariate_normal(self.mean, self.covariance, 50 * count, method="cholesky")
        reflectances = weights @ self.basis.T
        accepted = weights[((reflectances > 0) & (reflectances < 1)).all(axis=1)]
        if len(accepted) < count:
            raise InputError(
                "almost all samples of the surface model have a reflectance outside 0 to 1."
            )
        return accepted[:count]

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key).tolist() for key in _JSON_KEYS}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Parse the output of `to_dict`, and raise InputError for an invalid model."""
        basis, mean, covariance = (np.array(document[key], float) for key in _JSON_KEYS)
        shapes = basis.shape, mean.shape, covariance.shape
        expected_shapes = (len(WAVELENGTHS_NM), 3), (3,), (3, 3)
        if shapes != expected_shapes:
            raise InputError(
                f"surfaces: expected basis, mean and covariance of shapes {expected_shapes}, "
                f"got {shapes}"
            )
        if not all(np.isfinite(array).all() for array in (basis, mean, covariance)):
            raise InputError("surfaces: the model contains NaN or infinity")
        if np.linalg.matrix_rank(basis) < 3 or np.linalg.eigvalsh(covariance)[0] <= 0:
            raise InputError("surfaces: the basis and the covariance must have rank 3")
        return cls(basis, mean, covariance)

    @classmethod
    def from_reflectances(cls, reflectances: np.ndarray) -> Self:
        """Fit `reflectances` (surfaces, wavelengths) with three uncentred singular vectors."""
        _, singular_values, vectors = np.linalg.svd(reflectances, full_matrices=False)
        basis = vectors[:3].T * np.where(vectors[:3] @ WAVELENGTHS_NM**2 < 0, -1, 1)
        weights = reflectances @ basis
        if np.linalg.matrix_rank(weights - weights.mean(axis=0), tol=1e-4 * singular_values[0]) < 3:
            raise InputError(
                "the reflectances span fewer than three dimensions. Add more varied surfaces."
            )
        return cls(basis, weights.mean(axis=0), np.cov(weights.T))


@functools.cache
def load_nickerson_model() -> SurfaceModel:
    """Load the default model, which is derived from Nickerson's 462 Munsell papers."""
    text = (DATA_DIRECTORY / "nickerson.json").read_text(encoding="utf-8")
    return SurfaceModel.from_dict(json.loads(text))


def read_reflectances(path: Path) -> np.ndarray:
    """Read a table with one row per wavelength and one column per surface.

    Returns:
        Reflectances (nominally 0 to 1) at `WAVELENGTHS_NM`, shape (surfaces, wavelengths).
    """
    table = read_table(path, _WAVELENGTH_COLUMNS)
    wavelength_column = next(name for name in table.columns if name in _WAVELENGTH_COLUMNS)
    surface_columns = [name for name in table.columns if name != wavelength_column]
    if len(surface_columns) < MIN_REFLECTANCES:
        raise InputError(
            f"{path}: expected at least {MIN_REFLECTANCES} surfaces, got {len(surface_columns)}."
        )
    wavelengths_nm = table.read_numbers(wavelength_column, low=100, high=3000)[:, 0]
    reflectances = table.read_numbers(*surface_columns, low=-0.1, high=2)
    order = np.argsort(wavelengths_nm)
    table.add_error(order[1:][np.diff(wavelengths_nm[order]) == 0], "duplicate wavelength")
    table.raise_for_errors()
    if wavelengths_nm.min() > WAVELENGTHS_NM[0] or wavelengths_nm.max() < WAVELENGTHS_NM[-1]:
        raise InputError(
            f"{path}: the wavelengths must cover 400 to 700 nm, "
            f"got {wavelengths_nm.min():g} to {wavelengths_nm.max():g} nm."
        )
    return np.stack(
        [
            np.interp(WAVELENGTHS_NM, wavelengths_nm[order], spectrum[order])
            for spectrum in reflectances.T
        ]
    )


def load_surface_model(path: Path | None) -> SurfaceModel:
    """Fit a model to the reflectance table at `path`, or load Nickerson's if `path` is None.

    Raises:
        InputError: If the table is invalid or its reflectances span fewer than three dimensions.
    """
    if path is None:
        return load_nickerson_model()
    reflectances = read_reflectances(path)
    try:
        return SurfaceModel.from_reflectances(reflectances)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
