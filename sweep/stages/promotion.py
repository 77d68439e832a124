"""Promotion of any stored trial, as `sweep promote` does it. The module imports quickly."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ipd.errors import InputError
from sweep.results.records import SearchResult, TrialRecord
from sweep.stages import get_stage_types

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

    from sweep.stages.base import Stage
    from sweep.study.header import SweepHeader
    from sweep.study.trial_lookup import TrialHandle


def _find_stage_type(header: SweepHeader, stage: str) -> type[Stage] | None:
    return next((cls for cls in get_stage_types() if cls.registers_model(header, stage)), None)


def can_promote(header: SweepHeader, stage: str) -> bool:
    """Return whether the complete trials of `stage` have a model that can be registered."""
    return _find_stage_type(header, stage) is not None


def list_winners(result: SearchResult) -> list[TrialRecord]:
    """Return the best trial, or with several objectives the Pareto front."""
    if len(result.objective_spec.directions) > 1:
        return result.compute_pareto_front()
    return result.rank_trials()[:1]


def promote_trial(trial: TrialHandle, *, force: bool = False) -> ModelVersion:
    """Register a trial's model, and promote it if it beats the champion or `force` is set.

    Returns:
        The version, whose tags `promoted` and `reason` hold the decision.

    Raises:
        InputError: The trial has no model, or its MLflow run is deleted.
    """
    from sweep.tracking.client import connect_to_mlflow
    from sweep.tracking.experiment import MlflowExperiment
    from sweep.tracking.registry import ModelRegistry

    sweep, result, record = trial.sweep, trial.result, trial.record
    if record.state != "complete":
        raise InputError(f"{trial.name} is {record.state}; only a complete trial has a model")
    stage_type = _find_stage_type(sweep.header, result.stage)
    if stage_type is None:
        message = f"{trial.name} belongs to stage {result.stage}, which registers no model"
        if sweep.header.is_custom_stage(result.stage):
            message += ". Add `register: NAME` to it and run the sweep again; no trial is repeated."
        raise InputError(message)
    client = connect_to_mlflow()
    experiment = MlflowExperiment.find(client, sweep.name, sweep.header.prefix)
    run_id = experiment.find_run_id(trial.prefix) if experiment else None
    if run_id is None:
        raise InputError(f"the MLflow run of {trial.name} is deleted. Restore it in MLflow first.")
    submission = stage_type.create_submission(sweep, result, record, run_id)
    return ModelRegistry(client).submit(replace(submission, is_forced=force), reevaluate=True)
