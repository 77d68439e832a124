"""Prediction of an observer's achromatic settings from illuminants.

An achromatic setting is the chromaticity at which a test patch looks grey to the observer. The
model predicts it as the light reflected by a single inferred achromatic surface.
"""

import numpy as np

from ipd.illuminant.colorimetry import LMS_TO_XYZ, lms_to_uv
from ipd.illuminant.surfaces import SurfaceModel

_LMS_TO_HOMOGENEOUS_UV = np.array([[4, 0, 0], [0, 9, 0], [1, 15, 3]]) @ LMS_TO_XYZ
_MAX_ITERATIONS = 20
_STEP_TOLERANCE = 1e-6


def predict_achromatic_settings(
    lights: np.ndarray, surface_weights: np.ndarray, surfaces: SurfaceModel
) -> np.ndarray:
    """Return the u′v′ (n, 2) that a surface reflects under each of the u′v′ `lights` (n, 2)."""
    return lms_to_uv(surfaces.compute_transfer_matrix(lights) @ surface_weights)


def infer_achromatic_surface(
    lights: np.ndarray, achromatic_settings: np.ndarray, surfaces: SurfaceModel
) -> np.ndarray:
    """Fit the surface that best predicts `achromatic_settings`, by Gauss–Newton least squares.

    A prediction is a ratio of linear functions of the weights and is nearly linear, so a few
    iterations converge.

    Args:
        lights: The u′v′ of each scene's illuminant, shape (n, 2).
        achromatic_settings: The u′v′ of each scene's setting, shape (n, 2).
        surfaces: The model whose basis defines the weights.

    Returns:
        The basis weights (1, w₂, w₃). Chromaticity does not determine the scale, so w₁ is fixed.
    """
    to_homogeneous = _LMS_TO_HOMOGENEOUS_UV @ surfaces.compute_transfer_matrix(lights)
    weights = np.array([1.0, 0, 0])
    for _ in range(_MAX_ITERATIONS):
        reflected = to_homogeneous @ weights
        predicted = reflected[:, :2] / reflected[:, 2:]
        slopes = to_homogeneous[:, :2, 1:] - predicted[..., None] * to_homogeneous[:, 2:, 1:]
        jacobian = (slopes / reflected[:, 2, None, None]).reshape(-1, 2)
        residuals = (achromatic_settings - predicted).ravel()
        step = np.linalg.solve(jacobian.T @ jacobian, residuals @ jacobian)
        weights[1:] += step
        if np.abs(step).max() < _STEP_TOLERANCE:
            break
    return weights


def compute_epsilon_a(distances_uv: np.ndarray) -> np.ndarray:
    """Compute the paper's fit error ε_a: the root mean square over the last axis."""
    return np.sqrt((distances_uv**2).mean(axis=-1))
