"""Paired comparison of a candidate model with the initial model, shipped model or champion."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipd.evaluation.holdout import HELD_OUT_SPLITS, find_trained_ids, get_training_fingerprints
from ipd.evaluation.split_history import IndexEntry
from ipd.inference.model import SHIPPED_MODEL_PATH
from ipd.statistics import ConfidenceInterval, bootstrap_mean
from sweep.results.stage_summary import ComparisonResult
from sweep.stages.decomposition.datasets import STACK_ERROR
from sweep.stages.decomposition.evaluator import Evaluator, MethodSource
from sweep.stages.decomposition.scores import SampleScores, load_trusted_model
from sweep.stages.promotion_policy import classify_difference

MAX_THRESHOLD_IMAGES = 512
"""The maximum number of `select` images on which a reference's WHDR threshold is fitted."""
INITIAL_MODEL, SHIPPED_MODEL, CHAMPION = "the initial model", "the shipped model", "the champion"


def format_interval(interval: ConfidenceInterval, sign: str = "") -> str:
    """Format `interval` as `mean (low to high)`. `sign` is a format sign option, such as `+`."""
    return f"{interval.mean:{sign}.4f} ({interval.low:{sign}.4f} to {interval.high:{sign}.4f})"


def describe_difference(difference: ConfidenceInterval) -> str:
    """Return the mean of a paired difference, its 95% interval and its classification."""
    mean, low, high = difference
    return f"{mean:+.4f} (95% CI {low:+.4f} to {high:+.4f}): {classify_difference(low, high)}"


@dataclass(frozen=True)
class Comparison:
    """The scores of a candidate and one reference model on the same samples."""

    candidate: SampleScores
    reference: SampleScores
    candidate_benchmark: SampleScores
    """Equal to `candidate`, unless that is scored on stacks."""
    reference_benchmark: SampleScores
    margin: float
    """The spec's `benchmark_margin`."""
    excluded_count: int = 0
    """The number of the split's samples that are excluded because a model was trained on them."""

    @functools.cached_property
    def difference(self) -> ConfidenceInterval:
        """The candidate's score minus the reference's."""
        candidate = self.candidate
        return bootstrap_mean(candidate.values, self.reference.values, weights=candidate.weights)

    @property
    def uses_stacks(self) -> bool:
        return self.candidate.metric != self.candidate_benchmark.metric

    @property
    def exceeds_margin(self) -> bool:
        """Whether a candidate that is scored on stacks is over `margin` worse on the benchmark."""
        if not self.uses_stacks:
            return False
        return self.candidate_benchmark.mean > (1 + self.margin) * self.reference_benchmark.mean

    @property
    def is_improvement(self) -> bool:
        """Whether the candidate is significantly better, and within `margin` on the benchmark."""
        return self.difference.high < 0 and not self.exceeds_margin

    def describe(self, reference_name: str, split: str) -> str:
        """Return the scores, their difference and the margin check as sentences."""
        candidate = self.candidate
        text = (
            f"Against {reference_name}, on {candidate.describe_samples(split)}: "
            f"{_format_scores(candidate, self.reference)}, "
            f"difference {describe_difference(self.difference)}."
        )
        if self.uses_stacks:
            scores = _format_scores(self.candidate_benchmark, self.reference_benchmark)
            outcome = "which exceeds" if self.exceeds_margin else "within"
            text += f" On the benchmark: {scores}, {outcome} benchmark_margin ({self.margin:g})."
        if self.excluded_count:
            count, noun = self.excluded_count, candidate.sample_noun
            text += f" Excluded as training data: {count} of the {noun}."
        return text

    def to_evidence(self) -> dict[str, Any]:
        """Return the comparison as it appears in `--json` and in a version's `evidence` tag."""
        return {
            "won": self.is_improvement,
            "verdict": classify_difference(self.difference.low, self.difference.high),
            "difference": [value if np.isfinite(value) else None for value in self.difference],
            "score": self.candidate.mean,
            "rival_score": self.reference.mean,
            "past_margin": self.exceeds_margin,
            "excluded_count": self.excluded_count,
        }


def _format_scores(candidate: SampleScores, reference: SampleScores) -> str:
    return f"{candidate.metric} {candidate.mean:.4f} (reference {reference.mean:.4f})"


def summarise_comparisons(
    trial_name: str, comparisons: dict[str, Comparison], split: str
) -> ComparisonResult:
    """Return whether the best trial beats every reference, in at most two terminal lines.

    Args:
        trial_name: The name of the best trial.
        comparisons: Its comparisons, by the reference's name.
        split: The split that they were scored on.
    """
    candidate = next(iter(comparisons.values())).candidate
    samples = candidate.describe_samples(split)
    unbeaten = [name for name, comparison in comparisons.items() if not comparison.is_improvement]
    names = unbeaten or list(comparisons)
    reference_scores = " and ".join(f"{comparisons[name].reference.mean:.4f}" for name in names)
    scores = f"{candidate.metric} {candidate.mean:.4f} vs {reference_scores}"
    if unbeaten:
        exceeds_margin = any(comparisons[name].exceeds_margin for name in unbeaten)
        cause = "exceeds benchmark_margin" if exceeds_margin else "is not significantly better"
        text = f"No trial beat {' or '.join(names)}: {trial_name} {cause} ({scores} on {samples})."
    else:
        text = f"The best trial, {trial_name}, beat {' and '.join(names)}: {scores} on {samples}."
    evidence = {name: comparison.to_evidence() for name, comparison in comparisons.items()}
    return ComparisonResult(not unbeaten, text, candidate.metric, split, evidence, samples)


class Comparator:
    """Scores and compares models, requesting each score from the evaluator only once.

    Scores on `gate` and `test` exclude the samples that this sweep's models, the initial model or
    the shipped model were trained on. A comparison also excludes those of its reference model.
    """

    def __init__(
        self, evaluator: Evaluator, margin: float, training_fingerprints: Sequence[str] = ()
    ) -> None:
        self.evaluator, self.data, self.margin = evaluator, evaluator.context.data, margin
        self.thresholds: dict[MethodSource, float | None] = {}
        self._candidates: set[bytes] = set()
        self._sweep_fingerprints = training_fingerprints
        self._extra_fingerprints: dict[bytes, Sequence[str]] = {}
        self._get_split_scores = functools.cache(self._score_split)
        self._get_trained_ids = functools.cache(self._find_trained_ids)

    @functools.cached_property
    def references(self) -> dict[str, bytes]:
        """The files of the initial and shipped models by name. Identical files are one entry."""
        initial_path = self.data.fetch_initial_model(self.evaluator.context.store)
        shipped_model = SHIPPED_MODEL_PATH.read_bytes()
        if initial_path is None:
            return {SHIPPED_MODEL: shipped_model}
        initial_model = initial_path.read_bytes()
        if initial_model == shipped_model:
            return {f"{INITIAL_MODEL} ({SHIPPED_MODEL})": shipped_model}
        return {INITIAL_MODEL: initial_model, SHIPPED_MODEL: shipped_model}

    def add_candidate(self, model: bytes) -> None:
        """Add a model of this sweep. Its file's threshold is already fitted on `select`."""
        if model not in self._candidates:
            self.thresholds[model] = load_trusted_model(model).threshold
            self._candidates.add(model)

    def set_training_fingerprints(self, model: bytes, fingerprints: Sequence[str]) -> None:
        """Declare training images of `model` that its file may not list."""
        self._extra_fingerprints[model] = fingerprints
        self._get_trained_ids.cache_clear()

    def _get_display_name(self, source: MethodSource) -> str:
        if isinstance(source, str):
            return f"the baseline {source}"
        if source in self._candidates:
            return "the best trial"
        return next((name for name, model in self.references.items() if model == source), CHAMPION)

    def _score_split(self, source: MethodSource, metric: str, split: str) -> SampleScores:
        """Score every sample of `split`, at a threshold fitted on `select` if `metric` has one."""
        name = self._get_display_name(source)
        score = functools.partial(self.evaluator.score, source, metric, name=name)
        if split == "select" or not metric.startswith("whdr"):
            return score(split)
        if source not in self.thresholds:
            self.thresholds[source] = score("select", max_images=MAX_THRESHOLD_IMAGES).threshold
        return score(split, self.thresholds[source])

    def _get_index(self, metric: str, split: str) -> list[IndexEntry]:
        dataset_name = "stacks" if metric == STACK_ERROR else "benchmark"
        return self.data.get_index(self.evaluator.context.store, dataset_name, split)

    def _find_trained_ids(self, model: bytes, metric: str, split: str) -> set[str]:
        fingerprints = [
            *self._sweep_fingerprints,
            *self._extra_fingerprints.get(model, ()),
            *get_training_fingerprints(load_trusted_model(model)),
        ]
        return find_trained_ids(self._get_index(metric, split), fingerprints)

    def _get_excluded_ids(self, metric: str, split: str, reference: bytes | None) -> set[str]:
        if split not in HELD_OUT_SPLITS:
            return set()
        models = filter(None, [*self.references.values(), *self._candidates, reference])
        return set().union(*(self._get_trained_ids(model, metric, split) for model in models))

    def has_unseen_samples(self, split: str, reference: bytes | None = None) -> bool:
        """Return True if `split` has samples that no model, including `reference`, trained on."""
        return all(
            {entry.id for entry in self._get_index(metric, split)}
            - self._get_excluded_ids(metric, split, reference)
            for metric in (self.data.objective, self.data.metric)
        )

    def score(
        self, source: MethodSource, metric: str, split: str, reference: bytes | None = None
    ) -> SampleScores:
        """Score the samples of `split` that no model, including `reference`, was trained on."""
        scores = self._get_split_scores(source, metric, split)
        is_excluded = scores.table.index.isin(self._get_excluded_ids(metric, split, reference))
        return replace(scores, table=scores.table[~is_excluded])

    def compare(self, candidate: bytes, reference: bytes, split: str) -> Comparison:
        """Score two model files on the same samples of `split`."""
        objective, metric = self.data.objective, self.data.metric
        return Comparison(
            candidate=self.score(candidate, objective, split, reference),
            reference=self.score(reference, objective, split, reference),
            candidate_benchmark=self.score(candidate, metric, split, reference),
            reference_benchmark=self.score(reference, metric, split, reference),
            margin=self.margin,
            excluded_count=len(self._get_excluded_ids(objective, split, reference)),
        )
