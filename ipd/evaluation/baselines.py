"""Decomposition methods that need no training. Each takes a linear (H, W, 3) photo."""

from collections.abc import Callable

import cv2
import numpy as np
from scipy import fft

from ipd.inference.full_size import Decomposition

DecompositionMethod = Callable[[np.ndarray], Decomposition]


def decompose_constant_albedo(photo: np.ndarray) -> Decomposition:
    return Decomposition(np.ones_like(photo), photo)


def decompose_constant_shading(photo: np.ndarray) -> Decomposition:
    return Decomposition(photo, np.ones_like(photo))


def decompose_retinex(
    photo: np.ndarray, brightness_threshold: float = 0.75, chroma_threshold: float = 0.075
) -> Decomposition:
    """Decompose `photo` with colour Retinex.

    A log gradient belongs to albedo if its brightness or chroma reaches the threshold. The
    remaining gradients are integrated into shading by a Poisson solver.
    """
    log_photo = np.log(photo + np.float32(0.003 * max(photo.max(), 1e-9)))
    divergence = np.zeros(photo.shape[:2], np.float32)
    for axis in (0, 1):
        gradient = np.diff(log_photo, axis=axis)
        grey_gradient = gradient.mean(axis=2)
        is_shading = (np.abs(grey_gradient) < brightness_threshold) & (
            np.linalg.norm(gradient - grey_gradient[..., None], axis=2) < chroma_threshold
        )
        divergence += np.diff(grey_gradient * is_shading, axis=axis, prepend=0, append=0)
    rows, columns = (2 * np.cos(np.pi * np.arange(n) / n) - 2 for n in map(int, photo.shape[:2]))
    eigenvalues = rows[:, None] + columns
    eigenvalues[0, 0] = np.inf
    shading = np.exp(fft.idctn(fft.dctn(divergence) / eigenvalues)).astype(np.float32)[..., None]
    shading *= max(float((photo / shading).max()), 1e-9)
    return Decomposition(photo / shading, shading.repeat(3, axis=2))


def decompose_high_pass(photo: np.ndarray, sigma_px: float = 3.0) -> Decomposition:
    """Use a Gaussian blur of the log photo as shading.

    This scores well only on flat, finely textured scenes.
    """
    photo = photo.clip(1e-4)
    shading = np.exp(cv2.GaussianBlur(np.log(photo), (0, 0), sigma_px))
    shading *= (photo / shading).max()
    return Decomposition(photo / shading, shading)


BASELINES: dict[str, DecompositionMethod] = {
    "constant": decompose_constant_albedo,
    "photo": decompose_constant_shading,
    "retinex": decompose_retinex,
    "high_pass": decompose_high_pass,
}
