"""The learned likelihood: a filter that is convolved with an image's log-chroma histograms.

The response at a light's log-chroma is that light's log-likelihood. As in Barron and Tsai's Fast
Fourier Color Constancy (2017), the filter is applied and trained in the frequency domain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.colorimetry import uv_to_xyz
from ipd.illuminant.grid import ChromaticityGrid
from ipd.illuminant.histograms import (
    BIN_COUNT,
    HISTOGRAM_CHANNELS,
    XYZ_TO_SENSOR,
    compute_bilinear_bins,
    compute_histograms,
)
from ipd.illuminant.sampling import SceneView

FILTER_SHAPE = (len(HISTOGRAM_CHANNELS), BIN_COUNT, BIN_COUNT)
_WEIGHT_DECIMALS = 4


def compute_histogram_spectra(views: Sequence[SceneView]) -> np.ndarray:
    """Compute the real FFT of each view's histograms, which is a filter's only input.

    Returns:
        A complex64 array of shape (views, channels, BIN_COUNT, BIN_COUNT / 2 + 1).
    """
    spectra = np.empty((len(views), *FILTER_SHAPE[:2], BIN_COUNT // 2 + 1), np.complex64)
    for view, spectrum in zip(views, spectra, strict=True):
        spectrum[:] = np.fft.rfft2(compute_histograms(view))
    return spectra


def compute_light_bins(uv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat bin indices and bilinear weights, both (4, n), of the lights `uv` (n, 2)."""
    bin_indices, bin_weights = compute_bilinear_bins(uv_to_xyz(uv) @ XYZ_TO_SENSOR.T)
    return bin_indices, bin_weights.astype(np.float32)


@dataclass(frozen=True, eq=False)
class ChromaFilter:
    """A circular convolution from log-chroma histograms to log-likelihoods."""

    weights: np.ndarray
    """The kernel, of shape `FILTER_SHAPE`."""

    def compute_log_likelihoods(self, spectra: np.ndarray, grid: ChromaticityGrid) -> np.ndarray:
        """Compute float32 tables (views, 1, nodes) from `compute_histogram_spectra`."""
        filter_spectrum = np.fft.rfft2(self.weights.astype(np.float32))
        filtered = np.einsum("nkij,kij->nij", spectra, filter_spectrum)
        responses = np.fft.irfft2(filtered).reshape(len(spectra), 1, -1)
        bin_indices, bin_weights = compute_light_bins(grid.uv)
        return np.einsum("nebg,bg->neg", responses[..., bin_indices], bin_weights)

    @classmethod
    def average(cls, filters: Sequence[Self]) -> Self:
        """Return the mean of `filters`, rounded so that its JSON form is small and lossless."""
        kernels = [chroma_filter.weights for chroma_filter in filters]
        return cls(np.mean(kernels, axis=0, dtype=float).round(_WEIGHT_DECIMALS))

    @classmethod
    def from_list(cls, values: Any) -> Self:
        weights = np.array(values, float)
        if weights.shape != FILTER_SHAPE or not np.isfinite(weights).all():
            raise InputError(
                f"filter: expected finite numbers of shape {FILTER_SHAPE}, "
                f"got shape {weights.shape}"
            )
        return cls(weights)
