"""Training of a `ChromaFilter` on scenes with measured lights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft, sparse
from scipy.optimize import minimize

from ipd.illuminant.chroma_filter import (
    FILTER_SHAPE,
    ChromaFilter,
    compute_histogram_spectra,
    compute_light_bins,
)
from ipd.illuminant.grid import ChromaticityGrid
from ipd.illuminant.histograms import BIN_COUNT
from ipd.illuminant.prior import fit_mixture_prior
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import FilterTrainingSettings

TRAINING_VERSION = 1
"""Part of every cached filter's key. Increment it when the same recipe gives different weights."""
INNER_FOLD_COUNT = 4
MAX_TRAINING_IMAGES = 12_000
"""The spectra of this many images take 1 GB."""
_PRIOR_COMPONENT_COUNT = 5
_MAX_LOG_PRIOR_RANGE = 12.0
"""During training, the log prior has a floor this far below its maximum, in nats."""


def _build_interpolation_matrix(uv: np.ndarray) -> sparse.csr_array:
    """Build the (lights, bins) matrix that interpolates responses at the lights `uv`."""
    bin_indices, bin_weights = compute_light_bins(uv)
    light_indices = np.broadcast_to(np.arange(len(uv)), bin_indices.shape)
    return sparse.csr_array(
        (bin_weights.ravel(), (light_indices.ravel(), bin_indices.ravel())), (len(uv), BIN_COUNT**2)
    )


def _compute_preconditioner(settings: FilterTrainingSettings) -> np.ndarray:
    """Compute, per frequency, the prior standard deviation that the regularisers imply."""
    row_frequencies = np.fft.fftfreq(BIN_COUNT)[:, None]
    column_frequencies = np.fft.rfftfreq(BIN_COUNT)
    roughness = 4 * (np.sin(np.pi * row_frequencies) ** 2 + np.sin(np.pi * column_frequencies) ** 2)
    return (settings.shrinkage + settings.smoothness * roughness).astype(np.float32) ** -0.5


def train_filter(
    spectra: np.ndarray,
    lights: np.ndarray,
    grid: ChromaticityGrid,
    settings: FilterTrainingSettings,
) -> ChromaFilter:
    """Train the filter that maximises the posterior probability of each scene's true light.

    The prior is a mixture fitted to `lights`. The problem is convex, and with the preconditioner a
    few dozen L-BFGS iterations suffice.

    Args:
        spectra: The scenes' `compute_histogram_spectra`.
        lights: The true illuminants in u′v′, shape (scenes, 2).
        grid: The nodes over which the posterior is normalised.
        settings: The regularisation weights and the iteration count.
    """
    nodes_uv, scene_count = grid.uv[: grid.feasible_count], len(lights)
    log_prior = fit_mixture_prior(lights, _PRIOR_COMPONENT_COUNT).compute_log_density(nodes_uv)
    log_prior = np.logaddexp(log_prior, log_prior.max() - _MAX_LOG_PRIOR_RANGE).astype(np.float32)
    interpolation = _build_interpolation_matrix(nodes_uv)
    preconditioner = _compute_preconditioner(settings)
    target_bins, target_weights = compute_light_bins(lights)
    target_index = target_bins, np.arange(scene_count)
    # The scene axis is last throughout, so that each step is a product of contiguous matrices.
    spectra_by_frequency = np.ascontiguousarray(spectra.transpose(2, 3, 1, 0))

    def compute_filter_spectrum(parameters: np.ndarray) -> np.ndarray:
        return fft.rfft2(parameters.reshape(FILTER_SHAPE).astype(np.float32)) * preconditioner

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.ascontiguousarray(compute_filter_spectrum(parameters).transpose(1, 2, 0))
        filtered = (weights[:, :, None] @ spectra_by_frequency)[:, :, 0]
        responses = fft.irfft2(filtered, axes=(0, 1)).reshape(-1, scene_count)
        logits = interpolation @ responses + log_prior[:, None]
        max_logits = logits.max(axis=0)
        posterior = np.exp(np.maximum(logits - max_logits, -60))
        normaliser = posterior.sum(axis=0)
        cross_entropy = (max_logits + np.log(normaliser)).sum(dtype=float)
        cross_entropy -= (responses[target_index] * target_weights).sum(dtype=float)

        response_gradient = interpolation.T @ (posterior / normaliser)
        response_gradient[target_index] -= target_weights
        filtered_gradient = fft.rfft2(
            response_gradient.reshape(BIN_COUNT, BIN_COUNT, scene_count), axes=(0, 1)
        )
        np.conj(filtered_gradient, out=filtered_gradient)
        weight_gradient = (spectra_by_frequency @ filtered_gradient[..., None])[..., 0].conj()
        gradient = fft.irfft2(weight_gradient.transpose(2, 0, 1) * preconditioner).ravel()
        loss = cross_entropy / scene_count + parameters @ parameters / 2
        return loss, gradient / scene_count + parameters

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(np.prod(FILTER_SHAPE)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": settings.steps},
    )
    return ChromaFilter(fft.irfft2(compute_filter_spectrum(result.x)))


@dataclass(eq=False)
class FilterTrainer:
    """Trains filters with inner cross-validation, so that every likelihood is out of sample.

    A filter fits its training scenes far better than new ones. So the training rows are split into
    inner folds, and each fold is scored by a filter trained without it. All remaining scenes are
    scored by the mean of those filters.
    """

    scenes: IlluminantScenes
    grid: ChromaticityGrid
    weights_loader: Callable[[FilterTrainingSettings, np.ndarray], np.ndarray] | None = None
    """A replacement for `train_fold_filters` that loads the same result from a store."""

    @functools.cached_property
    def spectra(self) -> np.ndarray:
        return compute_histogram_spectra(list(self.scenes.views))

    def _split_inner_folds(self, train_rows: np.ndarray) -> list[np.ndarray]:
        fold_indices = self.scenes.select(train_rows).assign_folds(INNER_FOLD_COUNT)
        return [train_rows[fold_indices == index] for index in np.unique(fold_indices)]

    def get_cache_recipe(
        self, settings: FilterTrainingSettings, train_rows: np.ndarray
    ) -> dict[str, Any]:
        """Return every input of `train_fold_filters`."""
        return {
            "version": TRAINING_VERSION,
            "scenes": self.scenes.digest,
            "rows": train_rows.tolist(),
            "learning": settings.to_dict(),
            "grid_step": self.grid.step,
        }

    def train_fold_filters(
        self, settings: FilterTrainingSettings, train_rows: np.ndarray
    ) -> np.ndarray:
        """Train one filter per inner fold, and return their weights (folds, *FILTER_SHAPE)."""
        assert self.scenes.lights is not None
        weights = []
        for held_out_rows in self._split_inner_folds(train_rows):
            rows = np.setdiff1d(train_rows, held_out_rows)
            chroma_filter = train_filter(
                self.spectra[rows], self.scenes.lights[rows], self.grid, settings
            )
            weights.append(chroma_filter.weights)
        return np.array(weights)

    def fit(
        self, settings: FilterTrainingSettings, train_rows: np.ndarray
    ) -> tuple[ChromaFilter, np.ndarray]:
        """Return the mean filter and every scene's out-of-sample log-likelihood table."""
        fold_weights = (self.weights_loader or self.train_fold_filters)(settings, train_rows)
        fold_filters = list(map(ChromaFilter, fold_weights))
        mean_filter = ChromaFilter.average(fold_filters)
        tables = mean_filter.compute_log_likelihoods(self.spectra, self.grid)
        inner_folds = self._split_inner_folds(train_rows)
        for fold_filter, rows in zip(fold_filters, inner_folds, strict=True):
            tables[rows] = fold_filter.compute_log_likelihoods(self.spectra[rows], self.grid)
        return mean_filter, tables
