"""The comparison of a challenger's stored scores with the champion's.

The built-in models are rescored on held-out data. A user's model has only the scores that selected
it, which are optimistic. Each interval therefore has a Bonferroni correction for the number of
trials that competed. It is Student's, since a bootstrap cannot resolve such small tails, and is far
too narrow for a few seeds.
"""

import math
from dataclasses import asdict, dataclass

import numpy as np
from scipy.special import stdtrit

from sweep.results.formatting import format_count, format_value
from sweep.stages.promotion_policy import ReferenceModel, classify_difference
from sweep.stages.user_models.scores import ModelScores, RunScore
from sweep.tracking.registry import PromotionDecision

CONFIDENCE_LEVEL = 0.95
ScoresByRun = dict[str, RunScore]


class IncomparableScoresError(ValueError):
    """The two models were not scored in the same way."""


@dataclass(frozen=True)
class DifferenceInterval:
    """A confidence interval of the challenger's score minus the champion's."""

    basis: str
    low: float
    high: float
    trial_count: int
    """The number of trials that the interval is corrected for."""

    def __str__(self) -> str:
        text = f"{self.basis}, the {CONFIDENCE_LEVEL:.0%} CI of the difference is "
        text += f"{self.low:+.2g} to {self.high:+.2g}"
        if self.trial_count > 1:
            text += f", corrected for the selection among {self.trial_count:,} trials"
        return text


@dataclass(frozen=True)
class ObjectiveComparison:
    """The comparison of two models on one objective."""

    direction: int
    score: float
    champion_score: float
    intervals: list[DifferenceInterval]

    @property
    def cost_difference(self) -> float:
        return self.direction * (self.score - self.champion_score)

    @property
    def outcome(self) -> str:
        """The classification on which the scores and every interval agree."""
        cost_differences = [self.cost_difference]
        for interval in self.intervals:
            cost_differences += [self.direction * interval.low, self.direction * interval.high]
        return classify_difference(min(cost_differences), max(cost_differences))

    def describe(self, metric: str, champion_name: str) -> str:
        score, champion_score = map(format_value, (self.score, self.champion_score))
        evidence = "; ".join(map(str, self.intervals)) or (
            "without paired samples or several seeds, the difference may be noise"
        )
        return f"{metric}: {score} ({champion_name}: {champion_score}), {self.outcome}; {evidence}."


def _compute_interval(basis: str, groups: list[np.ndarray], trial_count: int) -> DifferenceInterval:
    """Return Student's interval for one group's mean, or the difference of two groups' means."""
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    pooled_variance = sum(len(group) * group.var() for group in groups) / degrees_of_freedom
    standard_error = math.sqrt(pooled_variance * sum(1 / len(group) for group in groups))
    tail = (1 - CONFIDENCE_LEVEL) / 2 / trial_count
    half_width = float(stdtrit(degrees_of_freedom, 1 - tail)) * standard_error
    mean = float(groups[0].mean() - sum(group.mean() for group in groups[1:]))
    return DifferenceInterval(basis, mean - half_width, mean + half_width, trial_count)


def _compute_sample_differences(challenger: ScoresByRun, champion: ScoresByRun) -> np.ndarray:
    """Return the difference for each sample, averaged over runs. It is empty without samples."""
    sides = [[run.samples for run in runs.values()] for runs in (challenger, champion)]
    if not all(samples for side in sides for samples in side):
        return np.empty(0)
    if len(counts := sorted({len(samples) for side in sides for samples in side})) > 1:
        raise IncomparableScoresError(
            f"they were scored on different data, with {counts[0]:,} and {counts[-1]:,} samples"
        )
    challenger_means, champion_means = (np.mean(side, axis=0) for side in sides)
    is_scored = np.isfinite(champion_means)
    if invalid_count := int((~np.isfinite(challenger_means[is_scored])).sum()):
        raise IncomparableScoresError(
            f"only the champion has a finite value for {format_count(invalid_count, 'sample')}"
        )
    return challenger_means[is_scored] - champion_means[is_scored]


def _compare_objective(
    metric: str, challenger: ModelScores, champion: ModelScores
) -> ObjectiveComparison:
    common_labels = sorted(challenger.runs.keys() & champion.runs.keys())
    is_paired = len(common_labels) > 1
    runs, champion_runs = (
        {run: scores.runs[run][metric] for run in (common_labels if is_paired else scores.runs)}
        for scores in (challenger, champion)
    )
    values, champion_values = (
        np.array([run.value for run in side.values()]) for side in (runs, champion_runs)
    )
    trial_count, intervals = challenger.trial_count, []
    noun = "seed" if all(label.startswith("seed_") for label in runs) else "run"
    if is_paired:
        basis = f"paired over {format_count(len(values), noun)}"
        intervals.append(_compute_interval(basis, [values - champion_values], trial_count))
    elif len(values) + len(champion_values) > 2:
        basis = f"over {format_count(len(values), noun)} (champion: {len(champion_values)})"
        intervals.append(_compute_interval(basis, [values, champion_values], trial_count))
    differences = _compute_sample_differences(runs, champion_runs)
    if len(differences) > 1:
        basis = f"paired over {len(differences):,} samples"
        intervals.append(_compute_interval(basis, [differences], trial_count))
    return ObjectiveComparison(
        challenger.directions[metric],
        float(values.mean()),
        float(champion_values.mean()),
        intervals,
    )


def check_same_objectives(directions: dict[str, int], champion: ModelScores) -> None:
    """Raise IncomparableScoresError unless the champion was selected by `directions`."""
    if directions != champion.directions:
        objectives = " and ".join(
            f"{'minimises' if direction > 0 else 'maximises'} {metric}"
            for metric, direction in champion.directions.items()
        )
        raise IncomparableScoresError(f"the objectives differ, since the champion {objectives}")


def compare_scores(content: bytes, reference: ReferenceModel) -> PromotionDecision:
    """Decide whether the challenger is better on one objective, and worse on none.

    `content` and `reference.content` are serialised `ModelScores`.
    """
    challenger, champion = map(ModelScores.model_validate_json, (content, reference.content))
    try:
        check_same_objectives(challenger.directions, champion)
        comparisons = {
            metric: _compare_objective(metric, challenger, champion)
            for metric in challenger.directions
        }
    except IncomparableScoresError as error:
        reason = f"The model cannot be compared with {reference.name}: {error}."
        return PromotionDecision(False, reason)
    return PromotionDecision(
        any(comparison.outcome == "better" for comparison in comparisons.values())
        and all(comparison.cost_difference <= 0 for comparison in comparisons.values()),
        " ".join(item.describe(metric, reference.name) for metric, item in comparisons.items()),
        {metric: asdict(item) | {"outcome": item.outcome} for metric, item in comparisons.items()},
    )
