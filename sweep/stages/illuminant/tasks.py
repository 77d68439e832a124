"""The stage's work on the cluster: trials, likelihood shards and the final evaluation."""

import functools
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipd.illuminant.comparison import (
    CrossValidation,
    EstimatorScore,
    Splits,
    cross_validate,
    score_best_candidate,
)
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.prior import Prior
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import (
    FilterTrainingSettings,
    FitSettings,
    ResolutionSettings,
    SamplingSettings,
)
from ipd.illuminant.surfaces import SurfaceModel
from ipd.illuminant.uncertainty import refit_resamples
from sweep.hashing import compute_digest
from sweep.results.records import SearchResult, TrialRecord
from sweep.storage.object_store import ObjectStore
from sweep.storage.shards import ShardRequest
from sweep.study.header import StageMetadata
from sweep.trial import Report, Trial

PRIOR_FILE = "prior.json"


def _to_npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _load_array(store: ObjectStore, request: ShardRequest) -> np.ndarray:
    return np.load(io.BytesIO(request.load(store)))


@dataclass(frozen=True)
class IlluminantJob:
    """A small, picklable reference to a `FitProblem` whose scenes and tables are in the store.

    The field names are stored keys of the sweep's header.
    """

    scenes_key: str
    surfaces_json: str
    resolution: ResolutionSettings

    @classmethod
    def publish(
        cls,
        scenes: IlluminantScenes,
        surfaces: SurfaceModel,
        resolution: ResolutionSettings,
        store: ObjectStore,
    ) -> IlluminantJob:
        """Upload `scenes` unless they are already stored, and return the job."""
        job = cls(f"data/{scenes.digest[:32]}/scenes", json.dumps(surfaces.to_dict()), resolution)
        ShardRequest(job.scenes_key, lambda _: scenes.to_bytes()).load(store)
        return job

    def load_problem(self, store: ObjectStore) -> FitProblem:
        """Load the problem. Each process caches the latest, so later trials reuse its tables."""
        key = (self, store.url)
        if key not in _problem_cache:
            _problem_cache.clear()
            scenes = IlluminantScenes.from_bytes(store.get_required(self.scenes_key))
            surfaces = SurfaceModel.from_dict(json.loads(self.surfaces_json))
            problem = FitProblem(scenes, surfaces, self.resolution)
            problem.table_loader = functools.partial(self._load_tables, store)
            problem.filter_trainer.weights_loader = functools.partial(self._load_filters, store)
            _problem_cache[key] = problem
        return _problem_cache[key]

    def list_shard_requests(
        self, store: ObjectStore, train_rows: np.ndarray, settings: dict[str, Any]
    ) -> list[ShardRequest]:
        """Return the shards that a trial with `settings` needs."""
        candidate = FitSettings.from_dict(settings)
        if candidate.likelihood == "learned":
            return [self._create_filter_request(store, candidate.learning, train_rows)]
        surfaces = self.load_problem(store).get_surface_model(candidate.sampling, train_rows)
        return [self.create_table_request(store, candidate.sampling, surfaces)]

    def create_table_request(
        self, store: ObjectStore, sampling: SamplingSettings, surfaces: SurfaceModel
    ) -> ShardRequest:
        recipe = self.load_problem(store).get_cache_recipe(sampling, surfaces)
        build = functools.partial(self._build_tables, sampling, surfaces)
        return ShardRequest(f"shards/likelihood/{compute_digest(recipe)}", build)

    def _build_tables(
        self, sampling: SamplingSettings, surfaces: SurfaceModel, store: ObjectStore
    ) -> bytes:
        return _to_npy(self.load_problem(store).compute_tables(sampling, surfaces))

    def _load_tables(
        self, store: ObjectStore, sampling: SamplingSettings, surfaces: SurfaceModel
    ) -> np.ndarray:
        return _load_array(store, self.create_table_request(store, sampling, surfaces))

    def _create_filter_request(
        self, store: ObjectStore, settings: FilterTrainingSettings, train_rows: np.ndarray
    ) -> ShardRequest:
        recipe = self.load_problem(store).filter_trainer.get_cache_recipe(settings, train_rows)
        build = functools.partial(self._build_filters, settings, train_rows)
        return ShardRequest(f"shards/filters/{compute_digest(recipe)}", build)

    def _build_filters(
        self, settings: FilterTrainingSettings, train_rows: np.ndarray, store: ObjectStore
    ) -> bytes:
        trainer = self.load_problem(store).filter_trainer
        return _to_npy(trainer.train_fold_filters(settings, train_rows))

    def _load_filters(
        self, store: ObjectStore, settings: FilterTrainingSettings, train_rows: np.ndarray
    ) -> np.ndarray:
        return _load_array(store, self._create_filter_request(store, settings, train_rows))

    def run_trial(self, train_rows: np.ndarray, trial: Trial) -> Report:
        """Fit the trial's settings to `train_rows`, without reading any held-out label."""
        problem = self.load_problem(trial.store)
        estimator, error = problem.fit(FitSettings.from_dict(trial.settings), train_rows)
        metadata = {
            "metric": problem.scenes.metric,
            "error": error,
            "scenes": len(train_rows),
            "simulated": problem.scenes.simulated,
        }
        files = {PRIOR_FILE: replace(estimator, metadata=metadata).to_json().encode()}
        metrics = {problem.scenes.metric: error, **_get_fitted_metrics(estimator.prior)}
        return Report(metrics, artifacts=files, keep=files)

    def build_shard(self, store: ObjectStore, request: ShardRequest) -> None:
        """Build and store a shard, without sending its content back to the driver."""
        request.load(store)

    def score_model(
        self, store: ObjectStore, splits: Splits, label: str, candidates: list[FitSettings]
    ) -> EstimatorScore:
        return score_best_candidate(label, self.load_problem(store), candidates, splits)

    def cross_validate(
        self,
        store: ObjectStore,
        splits: Splits,
        label: str,
        estimator: Estimator,
        fold_estimators: Mapping[str, Estimator],
    ) -> CrossValidation:
        return cross_validate(label, self.load_problem(store), estimator, fold_estimators, splits)

    def refit_resamples(
        self, store: ObjectStore, estimator: Estimator, candidate: FitSettings, seeds: range
    ) -> list[Prior]:
        return refit_resamples(self.load_problem(store), estimator, candidate, seeds)


class IlluminantJobNote(StageMetadata):
    """The stored data with which `sweep promote` refits a trial's settings."""

    KEY = "illuminant"
    job: IlluminantJob
    folds: int


_problem_cache: dict[tuple[IlluminantJob, str], FitProblem] = {}


def load_trial_estimator(
    store: ObjectStore, result: SearchResult, record: TrialRecord
) -> Estimator:
    """Load the estimator that the complete trial `record` fitted."""
    key = f"{result.get_keep_prefix(record)}/{PRIOR_FILE}"
    return Estimator.from_json(store.get_required(key).decode())


def _get_fitted_metrics(prior: Prior) -> dict[str, float]:
    """Return the result of the local search. A trial's params are only its initial point."""
    mean_u, mean_v = prior.mean.tolist()
    return {**prior.axes._asdict(), "mean_u": mean_u, "mean_v": mean_v}
