"""Random scalars and smooth noise fields that several paradigms use."""

import functools

import cv2
import numpy as np

from ipd.network_settings import TILE_PX


def sample_log_uniform_array(
    rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...]
) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(sample_log_uniform_array(rng, low, high, ()))


@functools.lru_cache(maxsize=64)
def _compute_basis(sigma_px: float, tile_px: int) -> np.ndarray:
    """Return U such that U·Uᵀ is the 1-D correlation of white noise blurred by `sigma_px`."""
    offsets = np.subtract.outer(np.arange(tile_px), np.arange(tile_px))
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-(offsets**2) / (4 * sigma_px**2)))
    is_significant = eigenvalues > 1e-5 * eigenvalues[-1]
    # An eigenvector's sign depends on the linear algebra library, and a seed's samples must not.
    basis = (eigenvectors * np.sign(eigenvectors[0]))[:, is_significant].astype(np.float32)
    return basis * np.sqrt(eigenvalues[is_significant], dtype=np.float32)


def sample_smooth_noise(
    rng: np.random.Generator, count: int, sigma_px: float, tile_px: int = TILE_PX
) -> np.ndarray:
    """Return (count, tile_px, tile_px) float32 Gaussian-blurred white noise of unit variance.

    The fields are sampled in a low-rank basis, so no blur is computed.
    """
    basis = _compute_basis(sigma_px, tile_px)
    rank = basis.shape[1]
    return basis @ rng.standard_normal((count, rank, rank), np.float32) @ basis.T


def sample_value_noise(
    rng: np.random.Generator, size_px: int, cell_px: float, aspect_ratio: float = 1.0
) -> np.ndarray:
    """Return (size_px, size_px) float32 bicubic value noise of approximately unit variance.

    Its lattice cells are `cell_px` high and `cell_px * aspect_ratio` wide.
    """
    lattice_shape = [
        max(2, round(size_px / spacing_px) + 1) for spacing_px in (cell_px, cell_px * aspect_ratio)
    ]
    lattice = rng.standard_normal(lattice_shape, np.float32)
    return cv2.resize(lattice, (size_px, size_px), interpolation=cv2.INTER_CUBIC)
