"""Registration of an illuminant prior: its comparison with other priors, card and packaging."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from mlflow.entities.model_registry import ModelVersion

from ipd.errors import InputError
from ipd.illuminant.comparison import (
    EstimatorScore,
    Splits,
    score_fitted_estimator,
    score_fixed_estimates,
)
from ipd.illuminant.estimator import SHIPPED_PRIOR_PATHS, Estimator, load_shipped_estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import FitSettings, ImageKind
from ipd.illuminant.uncertainty import CONFIDENCE_LEVEL, bootstrap_error_interval
from ipd.images.fingerprints import compute_fingerprint, find_copies
from sweep.errors import SweepFailed
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ReportSection
from sweep.results.tables import format_markdown_table
from sweep.stages.illuminant import report_sections
from sweep.stages.illuminant.settings import STAGE
from sweep.stages.illuminant.tasks import PRIOR_FILE, IlluminantJobNote, load_trial_estimator
from sweep.stages.model_card import DataDescription, NamedSweep, SourceTrial, create_model_card
from sweep.stages.model_packaging import load_model, save_model
from sweep.stages.promotion_policy import (
    PLACEHOLDER_TAG,
    ReferenceModel,
    classify_difference,
    decide_promotion,
)
from sweep.study.reader import StoredSweep
from sweep.tracking.client import call_mlflow
from sweep.tracking.experiment import MlflowExperiment
from sweep.tracking.registry import LoadedVersion, ModelSubmission, PromotionDecision, was_forced

if TYPE_CHECKING:
    from sweep.session import SweepSession

SHIPPED_PRIOR = "the shipped prior"
MODEL_NAMES = {"raw": "ipd-illuminant-prior", "rendered": "ipd-rendered-prior"}
REQUIREMENTS = (
    *("numpy", "scipy", "colour-science", "threadpoolctl"),
    *("opencv-python-headless", "pillow"),
)
_DATA_KINDS = {"epsilon_a": "observers' settings", "angular_error": "measured lights"}
"""The kind of ground truth that each metric uses, as stored in a version's `data` tag."""
_SCENE_BATCH_SIZE = 100


def _fingerprint_scenes(scenes: IlluminantScenes) -> list[str]:
    return [compute_fingerprint(view.lms) for view in scenes.views]


def _compute_reference_errors(
    reference: Estimator, problem: FitProblem, splits: Splits
) -> np.ndarray:
    """Return the error of `reference` on each scene, never from a fit that included that scene.

    A scene that it was fitted to gets its stored held-out error, or NaN if it has none.
    """
    scenes, stored_errors = problem.scenes, reference.metadata.get("held_out_errors")
    if reference.metadata.get("scenes_digest") == scenes.digest:
        return np.array(stored_errors or [np.nan] * len(scenes))
    views = [view.downsample(reference.resolution.working_px) for view in scenes.views]
    batches = (
        views[start : start + _SCENE_BATCH_SIZE]
        for start in range(0, len(views), _SCENE_BATCH_SIZE)
    )
    estimates = np.concatenate(
        [reference.estimate_uv(reference.compute_log_likelihoods(batch)) for batch in batches]
    )
    errors = score_fixed_estimates("", problem, estimates, splits).held_out_errors
    assert errors is not None
    training_fingerprints = reference.metadata.get("scene_fingerprints", [])
    for row, copies in enumerate(find_copies(_fingerprint_scenes(scenes), training_fingerprints)):
        if copies:
            errors[row] = stored_errors[copies[0]] if stored_errors else np.nan
    return errors


def _find_disqualification(
    candidate: dict[str, Any], reference: dict[str, Any], reference_name: str
) -> str | None:
    """Return the reason that a prior cannot replace another, from their metadata, or None."""
    metric = candidate["metric"]
    if not reference.get("simulated"):
        if candidate["simulated"]:
            return f"The prior was fitted to simulated data, so it cannot replace {reference_name}."
        if reference.get("metric", metric) != metric:
            return (
                f"The prior is not comparable with {reference_name}: they were fitted to "
                f"{_DATA_KINDS[metric]} and {_DATA_KINDS[reference['metric']]}, respectively."
            )
    if not candidate.get("held_out_errors"):
        return f"The prior was not cross-validated, so it cannot be compared with {reference_name}."
    return None


def compare_priors(
    candidate: Estimator,
    reference: Estimator,
    reference_name: str,
    problem: FitProblem,
    splits: Splits,
) -> PromotionDecision:
    """Decide whether `candidate` has significantly lower held-out errors than `reference`.

    Args:
        candidate: The challenger, with the metadata that `add_evaluation_metadata` adds.
        reference: The champion or the shipped prior.
        reference_name: The name of `reference` in the decision's reason.
        problem: The scenes that `candidate` was fitted to.
        splits: The candidate's cross-validation folds.
    """
    if reason := _find_disqualification(candidate.metadata, reference.metadata, reference_name):
        return PromotionDecision(False, reason)
    reference_errors = _compute_reference_errors(reference, problem, splits)
    rows = np.flatnonzero(~np.isnan(reference_errors))
    scenes = problem.scenes.select(rows)
    if len(scenes.group_rows_by_scene()) < 2:
        return PromotionDecision(
            False,
            f"The prior cannot be compared with {reference_name}, which was fitted to these scenes "
            "without cross-validation.",
        )
    paired_errors = np.array(candidate.metadata["held_out_errors"])[rows], reference_errors[rows]
    error, reference_error = (float(scenes.aggregate_errors(errors)) for errors in paired_errors)
    low, high = bootstrap_error_interval(scenes, *paired_errors)
    reason = (
        f"Against {reference_name}, on {len(scenes)} held-out scenes: {scenes.metric} {error:.3g} "
        f"(reference {reference_error:.3g}), {CONFIDENCE_LEVEL:.0%} CI of the difference "
        f"{low:+.2g} to {high:+.2g}: {classify_difference(low, high)}."
    )
    evidence = {
        "challenger_error": error,
        "champion_error": reference_error,
        "difference": [low, high],
    }
    return PromotionDecision(high < 0, reason, evidence)


def _check_prediction(loaded: LoadedVersion) -> None:
    """Raise SweepFailed unless the downloaded MLflow model estimates a random image's light."""
    photo = np.random.default_rng(0).integers(1, 250, size=(37, 53, 3), dtype=np.uint8)
    if not np.isfinite(load_model(loaded.directory).predict(photo)["uv"]).all():
        raise SweepFailed(
            f"version {loaded.version.version} of {loaded.version.name} returns a non-finite "
            "estimate when it is loaded from the registry"
        )


def add_evaluation_metadata(problem: FitProblem, score: EstimatorScore) -> Estimator:
    """Return the scored estimator, with the metadata that a comparison with another prior needs."""
    assert score.estimator is not None
    scenes = problem.scenes
    metadata: dict[str, Any] = {
        "metric": scenes.metric,
        "simulated": scenes.simulated,
        "scenes_digest": scenes.digest,
    }
    if not scenes.simulated:
        metadata["scene_fingerprints"] = _fingerprint_scenes(scenes)
    metadata |= report_sections.compute_held_out_metrics(scenes, score)
    if score.held_out_errors is not None:
        metadata["held_out_errors"] = score.held_out_errors.tolist()
    return replace(score.estimator, metadata=score.estimator.metadata | metadata)


def _save_mlflow_model(content: bytes, path: Path) -> None:
    save_model(path, Path(__file__).with_name("pyfunc_model.py"), PRIOR_FILE, content, REQUIREMENTS)


def _should_use_shipped_prior(champion: ModelVersion | None) -> bool:
    """Return True if there is no champion, or it was fitted to simulated data and not forced."""
    if champion is None:
        return True
    return champion.tags.get("data") == "simulated" and not was_forced(champion)


def register_shipped_prior(sweep: SweepSession, kind: ImageKind) -> None:
    """Make the shipped prior for `kind` the champion, unless a real or forced champion exists."""
    registry, header, model_name = sweep.registry, sweep.header, MODEL_NAMES[kind]
    if not _should_use_shipped_prior(registry.find_version(model_name)):
        return

    def evaluate(challenger: LoadedVersion, champion: LoadedVersion | None) -> PromotionDecision:
        _check_prediction(challenger)
        return PromotionDecision(
            _should_use_shipped_prior(champion.version if champion else None),
            f"No champion was fitted to real data, so {SHIPPED_PRIOR} is the champion.",
        )

    # A run holds only one model, and the HTML report's run holds the decomposer's placeholder.
    experiment = MlflowExperiment.find_or_create(
        registry.client, sweep.name, header.prefix, sweep.store
    )
    key, run_tags = f"{header.prefix}/shipped-prior", {"stage": "report", "code": header.release}
    run_id = experiment.find_run_id(key) or experiment.create_run(key, "shipped prior", run_tags)
    call_mlflow(lambda: registry.client.set_terminated(run_id))
    save = functools.partial(_save_mlflow_model, SHIPPED_PRIOR_PATHS[kind].read_bytes())
    metadata = load_shipped_estimator(kind).metadata
    card = f"This is {SHIPPED_PRIOR}, unchanged. {metadata['source']}"
    version_tags = {PLACEHOLDER_TAG: SHIPPED_PRIOR, "data": _DATA_KINDS[metadata["metric"]]}
    registry.submit(ModelSubmission(model_name, run_id, save, evaluate, card, version_tags))


def create_submission(
    problem: FitProblem, splits: Splits, score: EstimatorScore, run_id: str, card: str, policy: str
) -> ModelSubmission:
    """Return a submission of the scored prior, which must beat the champion and shipped prior."""
    scenes = problem.scenes

    def save(path: Path) -> None:
        _save_mlflow_model(add_evaluation_metadata(problem, score).to_json().encode(), path)

    def compare(candidate: bytes, reference: ReferenceModel) -> PromotionDecision:
        return compare_priors(
            Estimator.from_json(candidate.decode()),
            Estimator.from_json(reference.content.decode()),
            reference.name,
            problem,
            splits,
        )

    def evaluate(challenger: LoadedVersion, champion: LoadedVersion | None) -> PromotionDecision:
        _check_prediction(challenger)
        references = {SHIPPED_PRIOR: SHIPPED_PRIOR_PATHS[scenes.kind].read_bytes()}
        return decide_promotion(policy, challenger, champion, references, compare)

    tags = {"data": "simulated" if scenes.simulated else _DATA_KINDS[scenes.metric]}
    return ModelSubmission(MODEL_NAMES[scenes.kind], run_id, save, evaluate, card, tags, policy)


def create_prior_card(
    sweep: NamedSweep,
    result: SearchResult,
    record: TrialRecord,
    scenes: IlluminantScenes,
    sections: list[ReportSection],
) -> str:
    """Return the model card of the prior that `record` fitted, with the tables of `sections`."""
    markdown_sections = {
        section.title: f"{section.text}\n\n{format_markdown_table(section.table)}"
        for section in sections
    }
    trial = SourceTrial.from_record(sweep, result, record)
    notes = [report_sections.describe_data(scenes)]
    data = DataDescription("prior-data.yaml", ("scenes", "reflectances"), notes)
    return create_model_card(trial, trial, data, markdown_sections, ("seed", "scenes", STAGE))


def create_trial_submission(
    sweep: StoredSweep, result: SearchResult, record: TrialRecord, run_id: str
) -> ModelSubmission:
    """Return the submission for `sweep promote`. Each fold is refitted in this process.

    Raises:
        InputError: The sweep fitted no prior.
    """
    metadata = sweep.header.get_metadata(IlluminantJobNote)
    if metadata is None:
        raise InputError(
            f"the sweep {sweep.name} fitted no prior: its scenes have settings but no images"
        )
    problem = metadata.job.load_problem(sweep.store)
    estimator = load_trial_estimator(sweep.store, result, record)
    scenes, settings = problem.scenes, FitSettings.from_dict(record.settings)
    splits = scenes.create_splits(metadata.folds)
    fold_estimators = {label: problem.fit(settings, rows)[0] for label, rows in splits.items()}
    score = score_fitted_estimator("this trial", problem, estimator, fold_estimators, splits)
    row = {
        scenes.metric: record.metrics[scenes.metric],
        **report_sections.compute_held_out_metrics(scenes, score),
    }
    text = "The settings were selected on all scenes, so the held-out error is slightly optimistic."
    sections = [
        report_sections.build_prior_section(scenes, estimator, [], None),
        ReportSection("evidence", "Scores", text, [row]),
    ]
    card = create_prior_card(sweep, result, record, scenes, sections)
    return create_submission(problem, splits, score, run_id, card, "if_better")
