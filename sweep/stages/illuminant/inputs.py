"""The illuminant stage's data, which are loaded and validated before any trial starts."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.constancy import AchromaticObservations
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.grid import get_grid
from ipd.illuminant.rendering import render_photos
from ipd.illuminant.scene_loader import load_scene_directory
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import FitSettings
from ipd.illuminant.simulate import simulate_experiment
from ipd.illuminant.surfaces import load_surface_model
from sweep.hashing import compute_digest
from sweep.spec.stage_config import StageConfig
from sweep.stages.base import Cost
from sweep.stages.illuminant.settings import (
    DEFAULT_FOLDS,
    FITTED_METRICS,
    MAX_FOLDS,
    MEASURED_GRID_STEP,
    STAGE,
    IlluminantSetup,
    build_search_config,
)
from sweep.storage.datasets import resolve_local_directory

# Approximate single-core times, for the cost estimate. An entry is one draw at one grid node.
_TABULATION_S_PER_ENTRY = 3e-7
_SCORING_S_PER_ENTRY = 1e-9
_EVALUATION_OVERHEAD_S = 3e-4
_TRIAL_OVERHEAD_S = 0.15
_FILTER_TRAINING_S_PER_IMAGE = 0.015


def _get_base_settings(config: StageConfig) -> FitSettings:
    """Return the settings of a baseline with no overrides."""
    return FitSettings.from_dict(config.space.get_baseline_settings({}))


class IlluminantInputs:
    """The stage's data and the search configuration that depends on them.

    Attributes:
        data: The scenes, or achromatic settings without images. In the second case there is no
            prior to fit, and the attributes below are not set.
        resolution: The spec's resolution, adapted to the scenes.
        search_config: The configuration of every search.
        base_settings: The values that `search_config` fixes, with defaults for the remainder.
        splits: The training rows of each outer fold.
    """

    def __init__(self, location: str | None, config: StageConfig, setup: IlluminantSetup) -> None:
        """Load the scenes at `location` (a path or URL), or simulate them if it is None."""
        self.setup = setup
        self.surfaces = load_surface_model(
            Path(setup.reflectances).expanduser() if setup.reflectances else None
        )
        self.data = self._load_data(location, config)
        if setup.kind == "rendered":
            self.data = self._render_photos(self.data)
        if isinstance(self.data, IlluminantScenes):
            self._configure_search(self.data, config)

    def _load_data(
        self, location: str | None, config: StageConfig
    ) -> IlluminantScenes | AchromaticObservations:
        setup = self.setup
        if location is None:
            sampling = _get_base_settings(build_search_config(config, has_observer=True)).sampling
            return simulate_experiment(setup.simulation, sampling, setup.resolution, self.surfaces)
        return load_scene_directory(resolve_local_directory(location), setup.resolution.working_px)

    def _render_photos(self, data: IlluminantScenes | AchromaticObservations) -> IlluminantScenes:
        if isinstance(data, AchromaticObservations) or data.achromatic_settings is not None:
            raise InputError(f"{STAGE}.kind=rendered requires --scenes with measured lights")
        # The folds are validated first, so that copies of one scene do not count as more scenes.
        data.create_splits(self.setup.folds or DEFAULT_FOLDS)
        return render_photos(data, self.setup.rendering)

    def _configure_search(self, scenes: IlluminantScenes, config: StageConfig) -> None:
        setup, has_observer = self.setup, scenes.achromatic_settings is not None
        # A prior that is fitted to thumbnails must also downsample to that size at inference.
        max_size_px = max(max(view.lms.shape[:2]) for view in scenes.views)
        self.resolution = replace(setup.resolution, working_px=max(16, max_size_px))
        if not has_observer and "resolution.grid_step" not in config.space.fixed:
            self.resolution = replace(self.resolution, grid_step=MEASURED_GRID_STEP)
        self.search_config = build_search_config(
            config, has_observer=has_observer, kind=scenes.kind
        )
        self.base_settings = _get_base_settings(self.search_config)
        self.splits = scenes.create_splits(setup.folds or (0 if has_observer else DEFAULT_FOLDS))
        if len(self.splits) > MAX_FOLDS:
            raise InputError(
                f"the scene table has {len(self.splits)} folds, but the limit is {MAX_FOLDS}"
            )
        self._problem = FitProblem(scenes, self.surfaces, self.resolution)
        metrics = (scenes.metric, *FITTED_METRICS)
        self.search_config.check(STAGE, self.validate_settings, metrics, scenes.metric)
        if not scenes.rendered:
            # The paper's models in the final comparison do not pool draws, so need larger tables.
            unpooled = replace(self.base_settings.sampling, pooled=False)
            self._problem.validate_candidate(FitSettings(unpooled))

    def validate_settings(self, settings: dict[str, Any]) -> FitSettings:
        """Parse a trial's `settings`, and raise InputError if the scenes cannot support them."""
        candidate = FitSettings.from_dict(settings)
        self._problem.validate_candidate(candidate)
        return candidate

    @functools.cached_property
    def _probe_settings(self) -> list[FitSettings]:
        return list(map(FitSettings.from_dict, self.search_config.iter_probe_settings()))

    @property
    def sigmas_deg(self) -> list[float]:
        """The distinct values of `sampling.sigma_deg` in the search, in ascending order."""
        return sorted({settings.sampling.sigma_deg for settings in self._probe_settings})

    def compute_digests(self) -> dict[str, str]:
        """Compute the digests of the user's data, which are part of the sweep's identity."""
        digests, data = {}, self.data
        if self.setup.reflectances:
            digests["reflectances"] = compute_digest(np.round(self.surfaces.mean, 6).tolist())
        if isinstance(data, AchromaticObservations):
            arrays = (data.contexts, data.observers, data.lights, data.achromatic_settings)
            digests["scenes"] = compute_digest(
                [None if array is None else array.tolist() for array in arrays]
            )
        elif not data.simulated:
            digests["scenes"] = data.digest[:32]
        return digests

    def estimate_costs(self) -> list[Cost]:
        """Estimate the single-core time of the searches and of the final comparison."""
        if isinstance(self.data, AchromaticObservations):
            setting_count = len(self.data.achromatic_settings)
            return [Cost(STAGE, 1, 2.0, f"constancy analysis of {setting_count} settings")]
        scene_count, search_count = len(self.data), len(self.splits) + 1
        trial_budget = self.search_config.trial_budget
        filter_count = len(
            {probe.learning for probe in self._probe_settings if probe.likelihood == "learned"}
        )
        training_count = min(filter_count, trial_budget) * search_count
        training_s = training_count * scene_count * _FILTER_TRAINING_S_PER_IMAGE
        if self.data.rendered and filter_count:
            trial_count = search_count * self.search_config.space.count_combinations(trial_budget)
            basis = f"{search_count} searches on {scene_count} photos"
            return [Cost(STAGE, trial_count, training_s + trial_count * _TRIAL_OVERHEAD_S, basis)]

        sampling, polish_steps = self.base_settings.sampling, self.base_settings.polish_steps
        sigma_count, trial_count = len(self.sigmas_deg), search_count * trial_budget
        entries_per_draw = scene_count * len(get_grid(self.resolution.grid_step).uv)
        entries_per_table = entries_per_draw * (1 if sampling.pooled else sampling.draws)
        table_count = sigma_count if sigma_count > 1 else 6 * search_count
        tabulation_s = table_count * entries_per_table * _TABULATION_S_PER_ENTRY
        fit_s = polish_steps * (entries_per_table * _SCORING_S_PER_ENTRY + _EVALUATION_OVERHEAD_S)
        search_s = trial_count * (_TRIAL_OVERHEAD_S + fit_s) + tabulation_s + training_s
        comparison_evaluations = 4 * search_count * sigma_count * polish_steps
        comparison_s = (entries_per_draw * sampling.draws) * (
            _TABULATION_S_PER_ENTRY + comparison_evaluations * _SCORING_S_PER_ENTRY
        )
        bootstrap_s = self.setup.resamples * fit_s
        return [
            Cost(STAGE, trial_count, search_s, f"{search_count} searches on {scene_count} scenes"),
            Cost("illuminant comparison", 0, comparison_s + bootstrap_s, "including the bootstrap"),
        ]
