"""The registry submission of a custom stage's trial: its model, lineage and model card."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModel

from ipd.errors import InputError
from sweep.hashing import compute_digest
from sweep.objectives.inputs.record import InputRecord
from sweep.reporting.trial_outputs import TrialOutputs
from sweep.results.formatting import format_constraint, format_paths
from sweep.results.records import TrialRecord
from sweep.results.tables import format_markdown_table
from sweep.stages.model_card import SourceTrial, create_model_card
from sweep.stages.promotion_policy import decide_promotion
from sweep.stages.user_models import files
from sweep.stages.user_models.comparison import compare_scores
from sweep.stages.user_models.downloads import is_checkpoint_deleted
from sweep.stages.user_models.scores import ModelScores
from sweep.study.trial_lookup import TrialHandle
from sweep.tracking.client import call_mlflow, connect_to_mlflow
from sweep.tracking.experiment import MlflowExperiment
from sweep.tracking.logged_models import find_trial_models
from sweep.tracking.registry import LoadedVersion, ModelSubmission, PromotionDecision

LATE_MODEL_CAVEAT = (
    "The model was logged after a later step than the best one, which scores the trial. Unless the "
    "code restored that step's weights, the model is worse than its score."
)


def filter_models_by_scored_step(
    record: TrialRecord, models: list[LoggedModel]
) -> list[LoggedModel]:
    """Return the models that were logged up to the step that scores the trial, in their order."""
    spec, scored_report = record.objective_spec, record.scored_report
    if not (models and spec and scored_report) or spec.aggregate == "last":
        return models
    score_times = [
        report.time for report in record.reports if spec.primary_metric in report.metrics
    ]
    cutoff_time = scored_report.time
    if models[0].creation_timestamp / 1000 > score_times[0]:  # The code reports, and then logs.
        cutoff_time = min((time for time in score_times if time > cutoff_time), default=math.inf)
    return [model for model in models if model.creation_timestamp / 1000 <= cutoff_time]


def _create_lineage(trial: TrialHandle, run_id: str) -> dict[str, Any]:
    header, record = trial.sweep.header, trial.record
    return {
        "sweep": trial.sweep.name,
        "trial": trial.name,
        "continues": record.continued_from,
        "run_id": run_id,
        "release": header.release,
        "code": header.identity.code,
        "inputs": InputRecord(trial.sweep.store, trial.result.prefix).list_versions(),
        "spec": header.spec,
    }


def _create_card(trial: TrialHandle, logged_model: LoggedModel | None) -> str:
    record, objectives = trial.record, trial.result.objective_spec.directions
    names = [f"`{name}`" for name in TrialOutputs(trial).names]
    contents = [
        f"The trial's files: {format_paths(names)}." if names else "The trial has no files."
    ]
    if logged_model:
        contents.insert(0, f"The logged MLflow model `{logged_model.name}`.")
    sections = {
        "Scores": format_markdown_table([{name: record.metrics[name] for name in objectives}]),
        "Contents": " ".join(contents),
    }
    source = SourceTrial.from_record(trial.sweep, trial.result, record)
    return create_model_card(source, source, None, sections, ("seed", "custom"))


def create_submission(
    trial: TrialHandle, run_id: str, model_name: str, policy: str
) -> ModelSubmission:
    """Upload the trial's current scores to its run, and return the submission of its model.

    Raises:
        InputError: The trial logged no model, and its checkpoint has been deleted.
    """
    client = connect_to_mlflow()
    models = find_trial_models(client, trial.prefix, run_id)
    scored_models = filter_models_by_scored_step(trial.record, models)
    logged_model = next(reversed(scored_models or models), None)
    if logged_model is None and is_checkpoint_deleted(trial):
        raise InputError(
            f"{trial.name} has no model to register, since only a stage's best trials retain "
            "their checkpoints. To train it again, add its settings to `baselines`."
        )
    run = call_mlflow(lambda: client.get_run(run_id)).info
    files_uri, scores = f"{run.artifact_uri}/{files.ARTIFACT_PATH}", ModelScores.from_trial(trial)
    scores_file = {f"{files.ARTIFACT_PATH}/{files.SCORES_FILE}": scores.model_dump_json().encode()}
    MlflowExperiment(client, run.experiment_id).log_files(run_id, scores_file)

    def save(directory: Path) -> str | None:
        directory.mkdir()
        for name, document in (
            (files.SETTINGS_FILE, trial.record.settings),
            (files.LINEAGE_FILE, _create_lineage(trial, run_id)),
        ):
            (directory / name).write_text(json.dumps(document, indent=2))
        files.write_trial_files(trial, directory / files.FILES_DIRECTORY)
        if logged_model:
            return logged_model.model_uri
        saved_model = files.find_saved_model(directory)
        return f"{files_uri}/{saved_model.relative_to(directory)}" if saved_model else None

    def evaluate(challenger: LoadedVersion, champion: LoadedVersion | None) -> PromotionDecision:
        if violations := trial.result.objective_spec.find_violated_bounds(trial.record.metrics):
            constraints = " and ".join(map(format_constraint, violations))
            return PromotionDecision(False, f"The trial violates the constraint {constraints}.")
        decision = decide_promotion(policy, challenger, champion, {}, compare_scores)
        if models and not scored_models:
            return replace(decision, reason=f"{decision.reason} {LATE_MODEL_CAVEAT}")
        return decision

    return ModelSubmission(
        model_name,
        run_id,
        save,
        evaluate,
        _create_card(trial, logged_model),
        {"sweep": trial.sweep.name, "trial": trial.name, files.FILES_URI_TAG: files_uri},
        policy,
        artifact_path=files.ARTIFACT_PATH,
        model_id=logged_model.model_id if logged_model else None,
        download=files.download_scores,
        evidence_digest=compute_digest(list(scores.runs)),
    )
