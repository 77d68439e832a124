"""Registration of a decomposer: its comparison on the `gate` split, model card and packaging."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import torch

from ipd.decomposer import Decomposer
from ipd.errors import InputError
from ipd.evaluation.holdout import get_training_fingerprints
from ipd.network_settings import Network
from ipd.training.settings import Recipe
from ipd.usercode.plugins import Plugins
from sweep.errors import SweepFailed
from sweep.execution.tasks import run_tasks_locally
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ReportSection
from sweep.results.tables import format_markdown_table
from sweep.spec.model import DEFAULT_BENCHMARK_MARGIN
from sweep.stages.decomposition.comparison import Comparator, Comparison
from sweep.stages.decomposition.datasets import DataMetadata, DecomposerData
from sweep.stages.decomposition.evaluator import Evaluator, ScoringContext
from sweep.stages.decomposition.indexes import ASSET_DATASETS, TRAINING_DATASETS
from sweep.stages.decomposition.provenance import (
    find_training_trial,
    list_sweep_fingerprints,
    list_version_fingerprints,
)
from sweep.stages.decomposition.scores import (
    MODEL_FILE,
    SampleScores,
    load_trusted_model,
    read_artifact,
)
from sweep.stages.model_card import DataDescription, SourceTrial, create_model_card
from sweep.stages.model_packaging import find_required_distributions, load_model, save_model
from sweep.stages.promotion_policy import PLACEHOLDER_TAG, ReferenceModel, decide_promotion
from sweep.study.reader import StoredSweep
from sweep.tracking.registry import LoadedVersion, ModelRegistry, ModelSubmission, PromotionDecision

MODEL_NAME = "ipd-decomposer"
REQUIREMENTS = (
    *("torch", "numpy", "safetensors"),
    *("opencv-python-headless", "pillow", "OpenImageIO", "imagecodecs", "tifffile", "rawpy"),
)
MAX_UNEQUAL_WHDR_INCREASE = 0.05
MIN_CHROMA_FRACTION = 0.75
MAX_RESIDUAL_INCREASE = 0.03


def find_guard_violations(
    candidate: dict[str, float], reference: dict[str, float], photo: dict[str, float]
) -> list[str]:
    """Return a message for each sign that the candidate's score comes from a flattened albedo.

    Args:
        candidate: The candidate's mean metrics on the benchmark.
        reference: The reference model's mean metrics.
        photo: The mean metrics of using the photo itself as the albedo.
    """
    violations = []
    candidate_whdr, reference_whdr, photo_whdr = (
        means.get("whdr_unequal", 0) for means in (candidate, reference, photo)
    )
    if candidate_whdr > max(reference_whdr, photo_whdr) + MAX_UNEQUAL_WHDR_INCREASE:
        violations.append(f"whdr_unequal rose from {reference_whdr:.3f} to {candidate_whdr:.3f}")
    if candidate["chroma"] < MIN_CHROMA_FRACTION * min(1, reference["chroma"]):
        violations.append(
            f"chroma fell from {reference['chroma']:.2f} to {candidate['chroma']:.2f} "
            "of the photo's"
        )
    if candidate["residual"] > reference["residual"] + MAX_RESIDUAL_INCREASE:
        violations.append(
            f"residual rose from {reference['residual']:.3f} to {candidate['residual']:.3f}"
        )
    return violations


def check_gate_comparison(
    comparison: Comparison, reference_name: str, photo_scores: SampleScores
) -> PromotionDecision:
    """Decide whether the challenger beats one reference without flattening the albedo.

    `photo_scores` are the benchmark scores of using the photo itself as the albedo.
    """
    candidate_means = comparison.candidate_benchmark.compute_means()
    reference_means = comparison.reference_benchmark.compute_means()
    photo_means = photo_scores.compute_means()
    violations = find_guard_violations(candidate_means, reference_means, photo_means)
    reason = comparison.describe(reference_name, "gate")
    if violations:
        reason += f" The model fails the checks for a flattened albedo: {'; '.join(violations)}."
    evidence = comparison.to_evidence() | {
        "broken_guards": violations,
        "challenger_means": candidate_means | comparison.candidate.compute_means(),
        "champion_means": reference_means | comparison.reference.compute_means(),
    }
    return PromotionDecision(comparison.is_improvement and not violations, reason, evidence)


def _compare_on_gate(
    comparator: Comparator, candidate: bytes, reference: ReferenceModel
) -> PromotionDecision:
    comparator.add_candidate(candidate)
    if reference.version and not get_training_fingerprints(load_trusted_model(reference.content)):
        fingerprints = list_version_fingerprints(reference.version)
        comparator.set_training_fingerprints(reference.content, fingerprints)
    if not comparator.has_unseen_samples("gate", reference.content):
        return PromotionDecision(
            False,
            f"The model cannot be compared with {reference.name}: "
            "the entire gate split was used as training data.",
        )
    comparison = comparator.compare(candidate, reference.content, "gate")
    photo_scores = comparator.score("photo", comparator.data.metric, "gate")
    return check_gate_comparison(comparison, reference.name, photo_scores)


def _check_prediction(loaded: LoadedVersion) -> None:
    """Raise SweepFailed unless the downloaded MLflow model decomposes a random image."""
    photo = np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8)
    layers = load_model(loaded.directory).predict(photo).values()
    if not all(layer.shape == photo.shape and np.isfinite(layer).all() for layer in layers):
        raise SweepFailed(
            f"version {loaded.version.version} of {MODEL_NAME} returns invalid layers "
            "when it is loaded from the registry"
        )


def _save_mlflow_model(model: bytes, path: Path) -> None:
    bundle = load_trusted_model(model).decomposer.code
    custom_requirements = find_required_distributions(bundle) if bundle else ()
    requirements = dict.fromkeys([*REQUIREMENTS, *custom_requirements])
    save_model(path, Path(__file__).with_name("pyfunc_model.py"), MODEL_FILE, model, requirements)


def estimate_model_bytes(recipes: list[Recipe], plugins: Plugins) -> int:
    """Return the size of the weights of the largest network in `recipes`, or 0 without recipes."""

    def count_bytes(network: Network) -> int:
        code = plugins.get_bundle(network.custom) if network.custom else None
        weights = Decomposer(network, code=code).state_dict()
        return sum(tensor.nbytes for tensor in weights.values())

    networks = {repr(recipe.network): recipe.network for recipe in recipes}
    with torch.random.fork_rng(devices=[]):
        return max(map(count_bytes, networks.values()), default=0)


def download_champion(registry: ModelRegistry) -> bytes | None:
    """Return the champion's model file, or None if there is none or it cannot be loaded."""
    if version := registry.find_version(MODEL_NAME):
        with (
            contextlib.suppress(SweepFailed, InputError),
            registry.download_version(version) as loaded,
        ):
            content = loaded.file.read_bytes()
            load_trusted_model(content)
            return content
    return None


def create_placeholder_submission(comparator: Comparator, run_id: str) -> ModelSubmission:
    """Return the better of the initial and shipped models, for a registry without a champion."""
    (name, model), *alternatives = comparator.references.items()
    for alternative_name, alternative in alternatives:
        can_compare = comparator.has_unseen_samples("gate")
        comparison = comparator.compare(model, alternative, "gate") if can_compare else None
        if comparison is None or comparison.difference.mean > 0 or comparison.exceeds_margin:
            name, model = alternative_name, alternative

    def evaluate(challenger: LoadedVersion, champion: LoadedVersion | None) -> PromotionDecision:
        _check_prediction(challenger)
        reason = f"There was no champion, so {name} is the champion until a model beats it."
        return PromotionDecision(champion is None, reason)

    save = functools.partial(_save_mlflow_model, model)
    card = f"This is {name}, unchanged."
    return ModelSubmission(MODEL_NAME, run_id, save, evaluate, card, {PLACEHOLDER_TAG: name})


def create_decomposer_card(
    trial: SourceTrial, training_trial: SourceTrial, scores: ReportSection
) -> str:
    """Return the model card of `trial`, with the table of `scores`."""
    notes = DataMetadata.from_header(trial.sweep.header).notes
    sections = {"Data": " ".join(notes), scores.title: format_markdown_table(scores.table)}
    data_keys = ("benchmark", "stacks", *TRAINING_DATASETS, *ASSET_DATASETS, "extras")
    data = DataDescription("decomposer-data.yaml", data_keys, notes)
    return create_model_card(trial, training_trial, data, sections, ("seed", "train", "refine"))


def create_submission(
    model: bytes, run_id: str, card: str, comparator: Comparator, policy: str
) -> ModelSubmission:
    """Return a submission that must beat the champion, the initial model and the shipped model."""

    def evaluate(challenger: LoadedVersion, champion: LoadedVersion | None) -> PromotionDecision:
        _check_prediction(challenger)
        compare = functools.partial(_compare_on_gate, comparator)
        return decide_promotion(policy, challenger, champion, comparator.references, compare)

    save = functools.partial(_save_mlflow_model, model)
    return ModelSubmission(MODEL_NAME, run_id, save, evaluate, card, policy=policy)


def create_trial_submission(
    sweep: StoredSweep, result: SearchResult, record: TrialRecord, run_id: str
) -> ModelSubmission:
    """Return the submission for `sweep promote`. It is scored in this process, without Ray."""
    data = DecomposerData.from_header(sweep.header)
    row = {data.objective: record.metrics[data.objective]}
    card = create_decomposer_card(
        SourceTrial.from_record(sweep, result, record),
        find_training_trial(sweep, result, record),
        ReportSection("evidence", "Scores on select", table=[row]),
    )
    context = ScoringContext(data, sweep.store, torch.get_num_threads(), "auto")
    comparator = Comparator(
        Evaluator(context, run_tasks_locally),
        sweep.header.spec.get("benchmark_margin", DEFAULT_BENCHMARK_MARGIN),
        list_sweep_fingerprints(sweep),
    )
    model = read_artifact(sweep.store, result, record)
    return create_submission(model, run_id, card, comparator, "if_better")
