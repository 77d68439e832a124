"""The provenance of a sweep's models: the trials that trained them, and their training images."""

import contextlib
from typing import TYPE_CHECKING

from mlflow.entities.model_registry import ModelVersion
from pydantic import Field

from ipd.errors import InputError
from ipd.training.settings import Recipe
from sweep.results.records import SearchResult, TrialRecord
from sweep.spec.model import TrainStageConfig
from sweep.stages.decomposition.datasets import DecomposerData
from sweep.stages.decomposition.objectives import Finalist
from sweep.stages.decomposition.scores import load_trusted_model, read_artifact
from sweep.stages.model_card import SourceTrial
from sweep.stages.seed_replication import find_complete_replicas
from sweep.study.header import StageMetadata
from sweep.study.reader import StoredSweep
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.experiment import find_trial_by_run_id

if TYPE_CHECKING:
    from sweep.session import SweepSession


class FinalistMetadata(StageMetadata):
    """The `train` trials that each `refine` search selects from."""

    KEY = "refine_finalists"
    trial_prefixes: dict[str, list[str]] = Field(default_factory=dict)
    """By search name, the trials' store prefixes, which the `finalist` setting indexes."""


def load_finalists(sweep: StoredSweep) -> tuple[Finalist, ...]:
    """Return the best `train.finalists` trials of `sweep`, each with its complete replicas.

    Raises:
        InputError: The sweep has no feasible `train` trial.
    """
    result, seed_result = sweep.stages.get("train"), sweep.searches.get("seeds")
    if result is None or sweep.header.is_custom_stage("train") or not result.rank_trials():
        raise InputError(f"the sweep {sweep.name} has no complete training to refine")
    finalist_count = TrainStageConfig.model_validate(sweep.header.spec["train"]).finalists
    finalists = []
    for record in result.rank_trials()[:finalist_count]:
        weight_prefixes = [result.get_keep_prefix(record)]
        if seed_result:
            replicas = find_complete_replicas(sweep.header, result, record, seed_result)
            weight_prefixes += map(seed_result.get_keep_prefix, replicas)
        finalists.append(
            Finalist(
                name=result.format_trial_name(record),
                trial_prefix=result.get_trial_prefix(record),
                weight_prefixes=tuple(weight_prefixes),
                weight_names=tuple(Recipe.from_dict(record.settings).averaging.list_weight_names()),
            )
        )
    return tuple(finalists)


def save_finalists(sweep: SweepSession, search_name: str, finalists: tuple[Finalist, ...]) -> None:
    """Record the finalists of the `refine` search `search_name` in the sweep's header."""
    metadata = sweep.header.get_metadata(FinalistMetadata) or FinalistMetadata()
    metadata.trial_prefixes[search_name] = [finalist.trial_prefix for finalist in finalists]
    sweep.save_metadata(metadata)


def _open_training_sweep(sweep: StoredSweep) -> StoredSweep:
    """Return the sweep that `sweep` rescores, or else `sweep`. Raise InputError if deleted."""
    source_name = (sweep.header.spec.get("refine") or {}).get("finalists_from")
    return StoredSweep.open(source_name, sweep.storage) if source_name else sweep


def _find_finalist_record(
    sweep: StoredSweep, result: SearchResult, record: TrialRecord, training_sweep: StoredSweep
) -> TrialRecord | None:
    """Return the `train` trial of `training_sweep` whose weights the `refine` trial uses."""
    data, store = DecomposerData.from_header(training_sweep.header), training_sweep.store
    train_result = training_sweep.stages["train"]
    trials = train_result.filter_by_state("complete")
    metadata = sweep.header.get_metadata(FinalistMetadata) or FinalistMetadata()
    if prefixes := metadata.trial_prefixes.get(result.name):
        prefix = prefixes[data.create_refinement(store, record.settings).finalist]
        matches = (trial for trial in trials if train_result.get_trial_prefix(trial) == prefix)
    else:  # sweeps of release 0.1 record only the recipe, in the model file
        model = load_trusted_model(read_artifact(sweep.store, result, record))
        recipe = Recipe.from_dict(model.metadata["recipe"])
        matches = (trial for trial in trials if data.create_recipe(store, trial.settings) == recipe)
    return next(matches, None)


def find_training_trial(
    sweep: StoredSweep, result: SearchResult, record: TrialRecord
) -> SourceTrial:
    """Return the trial that trained the weights of `record`, in `sweep` or the sweep it rescores.

    If the rescored sweep is deleted, return `record` itself.
    """
    if result.stage == "refine":
        with contextlib.suppress(InputError):
            training_sweep = _open_training_sweep(sweep)
            if finalist := _find_finalist_record(sweep, result, record, training_sweep):
                train_result = training_sweep.stages["train"]
                return SourceTrial.from_record(training_sweep, train_result, finalist)
    return SourceTrial.from_record(sweep, result, record)


def list_sweep_fingerprints(sweep: StoredSweep) -> list[str]:
    """Return the fingerprints of the training images of `sweep`, or of the sweep it rescores.

    They also cover model files that do not list their training images. The list is empty if the
    rescored sweep is deleted.
    """
    with contextlib.suppress(InputError):
        training_sweep = _open_training_sweep(sweep)
        data = DecomposerData.from_header(training_sweep.header)
        return data.list_training_fingerprints(training_sweep.store)
    return []


def list_version_fingerprints(version: ModelVersion) -> list[str]:
    """Return the training fingerprints of the sweep that registered `version`, if it is stored."""
    with contextlib.suppress(InputError):
        sweep_name, _, _ = find_trial_by_run_id(connect_to_mlflow(), version.run_id or "")
        return list_sweep_fingerprints(StoredSweep.open(sweep_name))
    return []
