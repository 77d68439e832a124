"""Fitting an estimator to scenes. Every fitted quantity depends only on the training rows."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from ipd.errors import InputError
from ipd.illuminant.calibration import calibrate_credible_mass
from ipd.illuminant.estimator import Estimator, compute_paper_log_likelihoods
from ipd.illuminant.filter_training import FilterTrainer
from ipd.illuminant.grid import get_grid
from ipd.illuminant.likelihood import MAX_SCALE_RATIO
from ipd.illuminant.prior import create_normal_prior
from ipd.illuminant.prior_search import (
    apply_offset,
    count_free_parameters,
    create_initial_priors,
    should_fit_exponent,
)
from ipd.illuminant.sampling import sample_points
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import FitSettings, PriorSettings, ResolutionSettings, SamplingSettings
from ipd.illuminant.surfaces import SurfaceModel

TABLE_VERSION = 1
"""Part of every cached table's key. Increment it when the same recipe gives different values."""
MAX_TABLE_BYTES = 500_000_000
_MAX_CACHE_BYTES = 250_000_000
_INITIAL_LIKELIHOOD_EXPONENT = 0.3
"""A real scene's points are not independent, so the paper's likelihood is overconfident."""


def fit_surface_model(
    scenes: IlluminantScenes, sampling: SamplingSettings, base_model: SurfaceModel
) -> SurfaceModel:
    """Fit the mean and covariance of the scenes' surfaces, in the basis of `base_model`.

    The surfaces are recovered with the measured lights. A light's intensity is not measured, so it
    is set to the middle of the range over which the likelihood integrates.
    """
    assert scenes.lights is not None
    weights_by_scene = []
    transfer_matrices = base_model.compute_transfer_matrix(scenes.lights)
    for view, transfer in zip(scenes.views, transfer_matrices, strict=True):
        weights = sample_points(view, sampling) @ np.linalg.inv(transfer).T
        min_scale = (weights @ base_model.basis.T).max(axis=(1, 2), keepdims=True)
        weights_by_scene.append((weights / min_scale / ((1 + MAX_SCALE_RATIO) / 2)).reshape(-1, 3))
    all_weights = np.concatenate(weights_by_scene)
    covariance = np.cov(all_weights.T) + 1e-8 * np.eye(3)
    return SurfaceModel(base_model.basis, all_weights.mean(axis=0), covariance)


@dataclass(eq=False)
class FitProblem:
    """The scenes to fit, the parts of the model that are not searched, and a cache of tables."""

    scenes: IlluminantScenes
    surfaces: SurfaceModel
    resolution: ResolutionSettings
    table_loader: Callable[[SamplingSettings, SurfaceModel], np.ndarray] | None = None
    """A replacement for `compute_tables` that loads the same result from a store."""
    _surface_model_cache: dict[tuple[SamplingSettings, bytes], SurfaceModel] = field(
        default_factory=dict, init=False, repr=False
    )
    _table_cache: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def filter_trainer(self) -> FilterTrainer:
        return FilterTrainer(self.scenes, get_grid(self.resolution.grid_step, learned=True))

    def validate_candidate(self, candidate: FitSettings) -> None:
        """Raise InputError if `candidate` needs data that the scenes lack, or too much memory."""
        sampling, prior = candidate.sampling, candidate.prior
        is_learned = candidate.likelihood == "learned"
        if is_learned and self.scenes.achromatic_settings is not None:
            raise InputError(
                "likelihood=learned requires measured lights, not observers' achromatic settings."
            )
        needs_lights = sampling.fit_surfaces or prior.as_measured or prior.shape == "mixture"
        if self.scenes.lights is None and needs_lights:
            raise InputError(
                "sampling.fit_surfaces, prior.as_measured and prior.shape=mixture require a "
                "measured light for each scene."
            )
        if sampling.sigma_deg and self.scenes.views[0].geometry is None:
            raise InputError(
                f"sampling.sigma_deg={sampling.sigma_deg:g} requires an observer's field of view "
                "and test patch. Set it to 0."
            )
        row_count = len(self.scenes) * (1 if sampling.pooled or is_learned else sampling.draws)
        grid = get_grid(self.resolution.grid_step, learned=is_learned)
        table_bytes = np.dtype(np.float32).itemsize * row_count * len(grid.uv)
        if table_bytes > MAX_TABLE_BYTES:
            raise InputError(
                f"the likelihood tables of {len(self.scenes)} scenes need "
                f"{table_bytes / 1e6:.0f} MB, but the limit is {MAX_TABLE_BYTES / 1e6:.0f} MB. "
                "Decrease sampling.draws or increase resolution.grid_step."
            )

    def get_surface_model(self, sampling: SamplingSettings, train_rows: np.ndarray) -> SurfaceModel:
        """Return the surface model, fitted to `train_rows` if `sampling.fit_surfaces` is set."""
        if not sampling.fit_surfaces:
            return self.surfaces
        key = (sampling, train_rows.tobytes())
        if key not in self._surface_model_cache:
            train_scenes = self.scenes.select(train_rows)
            self._surface_model_cache[key] = fit_surface_model(
                train_scenes, sampling, self.surfaces
            )
        return self._surface_model_cache[key]

    def get_cache_recipe(
        self, sampling: SamplingSettings, surfaces: SurfaceModel
    ) -> dict[str, Any]:
        """Return every input of `compute_tables`. The illuminant prior is not one of them."""
        return {
            "version": TABLE_VERSION,
            "images": self.scenes.images_digest,
            "sampling": sampling.to_dict(),
            "surfaces": surfaces.to_dict(),
            "grid_step": self.resolution.grid_step,
        }

    def compute_tables(self, sampling: SamplingSettings, surfaces: SurfaceModel) -> np.ndarray:
        """Compute the paper's log-likelihoods (scenes, draws, nodes), bypassing the cache."""
        grid = get_grid(self.resolution.grid_step)
        return compute_paper_log_likelihoods(list(self.scenes.views), sampling, surfaces, grid)

    def get_tables(self, sampling: SamplingSettings, surfaces: SurfaceModel) -> np.ndarray:
        """Return the result of `compute_tables`, from memory or `table_loader` if possible."""
        key = repr(self.get_cache_recipe(sampling, surfaces))
        if key not in self._table_cache:
            if sum(table.nbytes for table in self._table_cache.values()) > _MAX_CACHE_BYTES:
                self._table_cache.clear()
            self._table_cache[key] = (self.table_loader or self.compute_tables)(sampling, surfaces)
        return self._table_cache[key]

    def get_estimator_tables(self, estimator: Estimator) -> np.ndarray:
        """Return every scene's log-likelihoods under the likelihood of `estimator`."""
        if estimator.chroma_filter:
            spectra = self.filter_trainer.spectra
            return estimator.chroma_filter.compute_log_likelihoods(spectra, estimator.grid)
        return self.get_tables(estimator.sampling, estimator.surfaces)

    def create_initial_estimator(
        self, candidate: FitSettings, train_rows: np.ndarray
    ) -> tuple[Estimator, np.ndarray]:
        """Fit the likelihood of `candidate` and combine it with the prior `candidate.start`.

        Returns:
            The estimator, and the tables of all scenes on which to fit its prior.
        """
        estimator = Estimator(
            create_normal_prior(**candidate.start.to_dict()),
            candidate.prior.loss,
            resolution=self.resolution,
            kind=self.scenes.kind,
        )
        if candidate.likelihood == "learned":
            chroma_filter, tables = self.filter_trainer.fit(candidate.learning, train_rows)
            return replace(estimator, chroma_filter=chroma_filter), tables
        sampling = candidate.sampling
        surfaces = self.get_surface_model(sampling, train_rows)
        exponent = _INITIAL_LIKELIHOOD_EXPONENT if should_fit_exponent(candidate.prior) else 1.0
        estimator = replace(
            estimator, likelihood_exponent=exponent, sampling=sampling, surfaces=surfaces
        )
        return estimator, self.get_tables(sampling, surfaces)

    def estimate_lights(self, estimator: Estimator) -> np.ndarray:
        """Estimate every scene's illuminant in u′v′, shape (scenes, 2)."""
        return estimator.estimate_uv(self.get_estimator_tables(estimator))

    def compute_errors(
        self, estimator: Estimator, train_rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Compute every scene's error. An achromatic surface is inferred from `train_rows` only."""
        return self.scenes.compute_errors(
            self.estimate_lights(estimator), self.surfaces, train_rows
        )

    def fit(self, candidate: FitSettings, train_rows: np.ndarray) -> tuple[Estimator, float]:
        """Fit and calibrate an estimator on `train_rows`. Return it with its training error."""
        train_scenes = self.scenes.select(train_rows)
        prior_settings = candidate.prior
        base_estimator, tables = self.create_initial_estimator(candidate, train_rows)
        initial_estimators = [
            replace(base_estimator, prior=prior)
            for prior in create_initial_priors(base_estimator.prior, train_scenes, candidate)
        ]
        searches_mean = (
            prior_settings.fit_mean and candidate.polish_steps and not prior_settings.as_measured
        )
        if searches_mean and prior_settings.shape != "mixture":
            # With a free mean, the search can converge to a higher error than with the mean fixed
            # at D65, so that solution is also an initial point.
            fixed_mean = replace(candidate, prior=replace(prior_settings, fit_mean=False))
            initial_estimators.append(self.fit(fixed_mean, train_rows)[0])
        estimator, error = self.run_local_search(
            initial_estimators, tables, prior_settings, train_rows, candidate.polish_steps
        )
        return calibrate_credible_mass(estimator, train_scenes, tables[train_rows]), error

    def run_local_search(
        self,
        initial_estimators: list[Estimator],
        tables: np.ndarray,
        prior_settings: PriorSettings,
        train_rows: np.ndarray,
        max_evaluations: int,
    ) -> tuple[Estimator, float]:
        """Minimise the training error by Nelder–Mead, from the best of `initial_estimators`.

        Args:
            initial_estimators: Estimators that share one likelihood.
            tables: That likelihood's tables for all scenes.
            prior_settings: Selects the free parameters.
            train_rows: The scenes to fit.
            max_evaluations: The total budget of error evaluations, over all restarts.

        Returns:
            The best estimator and its training error.
        """
        scenes, tables = self.scenes.select(train_rows), tables[train_rows]

        def compute_error(estimator: Estimator) -> float:
            errors = scenes.compute_errors(estimator.estimate_uv(tables), self.surfaces)
            return float(scenes.aggregate_errors(errors))

        def compute_offset_error(offset: np.ndarray, origin: Estimator) -> float:
            return compute_error(apply_offset(origin, offset, prior_settings))

        best_estimator = min(initial_estimators, key=compute_error)
        best_error = compute_error(best_estimator)
        parameter_count = count_free_parameters(prior_settings)
        simplex = 0.4 * np.eye(parameter_count + 1, parameter_count, -1)
        remaining_evaluations = max_evaluations
        # A simplex can degenerate in a narrow valley or at a bound, so the search restarts while
        # each run reduces the error by more than 1%.
        while remaining_evaluations > 0 and parameter_count:
            result = minimize(
                compute_offset_error,
                simplex[0],
                (best_estimator,),
                method="Nelder-Mead",
                options={
                    "maxfev": remaining_evaluations,
                    "initial_simplex": simplex,
                    "xatol": 5e-3,
                    "fatol": math.inf,
                },
            )
            has_improved = result.fun < 0.99 * best_error
            remaining_evaluations = remaining_evaluations - result.nfev if has_improved else 0
            best_estimator = apply_offset(best_estimator, result.x, prior_settings)
            best_error = float(result.fun)
            simplex = -simplex
        return best_estimator, best_error
