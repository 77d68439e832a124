"""Hyperparameter importances from an additive model.

Ridge regression fits the trials' costs as a sum of one piecewise-linear or categorical curve per
parameter. A parameter's importance is its curve's fraction of the summed variance of all curves,
over the values that were sampled.
"""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sweep.results.formatting import format_choice, format_count, format_value
from sweep.results.records import SearchResult, TrialRecord

MIN_TRIALS, MAX_TRIALS = 3, 2000
RELIABLE_TRIAL_COUNT, RELIABLE_TRIALS_PER_PARAM = 15, 5
"""Importances from fewer trials than either of these come with a warning."""
MAX_CATEGORIES = 30
"""The less frequent values of a categorical parameter are treated as one category."""
MAX_KNOTS = 8
RIDGE_PENALTY = 0.3
MIN_IMPORTANCE = 0.05
"""A parameter with a lower importance is reported as having little effect."""
MIN_R_SQUARED = 0.25
"""Importances from a fit with a lower leave-one-out R² come with a warning."""
OptimumLocation = Literal["low", "high", "middle", "category"]
TrialCost = tuple[TrialRecord, float]


@dataclass(frozen=True)
class ParamImportance:
    """The fitted effect of one parameter."""

    name: str
    importance: float
    best_value: Any
    """The number, or the text of the category, that minimises the parameter's fitted curve."""
    optimum: OptimumLocation
    """The location of `best_value` in the sampled range, or `category` if it is not a number."""

    @property
    def is_important(self) -> bool:
        return self.importance >= MIN_IMPORTANCE

    def describe_trend(self) -> str:
        """Return a phrase such as "lower is better"."""
        if not self.is_important:
            return "little effect"
        return {
            "low": "lower is better",
            "high": "higher is better",
            "middle": f"best near {format_value(self.best_value)}",
            "category": f"best value: {format_value(self.best_value)}",
        }[self.optimum]


@dataclass(frozen=True)
class ImportanceAnalysis:
    """The importances of a search's parameters, and the data that they were fitted to."""

    importances: list[ParamImportance]
    """Sorted by decreasing importance. It is empty if there is too little data."""
    costs: list[TrialCost]
    """The trials that were used, each with its actual or extrapolated final cost."""
    warning: str = ""


def subsample_evenly[T](items: Sequence[T], max_count: int | None) -> list[T]:
    """Return at most `max_count` evenly spaced items, starting with the first. None is no limit."""
    step = math.ceil(len(items) / max_count) if max_count else 1
    return list(items[:: step or 1])


def is_numeric(values: list[Any]) -> bool:
    """Return True if every value is an int or a float. Booleans are not numeric."""
    return all(type(value) in (int, float) for value in values)


def _get_learning_curve(result: SearchResult, record: TrialRecord) -> dict[int, float]:
    """Return the trial's finite costs on the primary metric, had it ended at each report index."""
    metric = result.objective_spec.primary_metric
    direction = result.objective_spec.directions[metric]
    scores = ((report.index, report.metrics.get(metric, math.nan)) for report in record.reports)
    costs = {index: direction * score for index, score in scores if not math.isnan(score)}
    if result.objective_spec.aggregate == "best":
        return dict(zip(costs, itertools.accumulate(costs.values(), min), strict=True))
    return costs


def estimate_final_costs(result: SearchResult) -> list[TrialCost]:
    """Return the sampled trials with their final costs on the primary metric.

    The cost of an unfinished or pruned trial is its last cost plus the median change of the
    complete trials from that report to their end. A diverged trial's cost is infinite, and other
    failed trials are omitted.
    """
    sampled = [record for record in result.records if record.label is None]
    curves = [
        (record, _get_learning_curve(result, record))
        for record in subsample_evenly(sampled, MAX_TRIALS)
    ]
    changes_by_index = defaultdict(list)
    for record, curve in curves:
        if record.state == "complete" and curve:
            final_cost = curve[max(curve)]
            for index, cost in curve.items():
                changes_by_index[index].append(final_cost - cost)
    median_changes = {
        index: statistics.median(changes) for index, changes in changes_by_index.items()
    }
    costs = []
    for record, curve in curves:
        if record.diverged:
            costs.append((record, math.inf))
        elif curve and record.state != "failed":
            last_index = max(curve)
            change = 0 if record.state == "complete" else median_changes.get(last_index, 0)
            costs.append((record, curve[last_index] + change))
    return costs


def _compute_ranks(values: list[float]) -> np.ndarray:
    """Return ranks scaled to [0, 1]. Ties get their mean rank."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[indices]


def _compute_targets(costs: list[float]) -> np.ndarray:
    """Return zero-mean regression targets: each cost's rank plus its normalised value.

    Ranks separate the best trials, and values preserve how much worse the others are. Values are
    clipped at the 90th percentile so that one outlier cannot dominate the fit.
    """
    finite_costs = [cost for cost in costs if math.isfinite(cost)] or [0.0]
    low, high = min(finite_costs), np.quantile(finite_costs, 0.9, method="higher")
    # Halving before subtracting prevents overflow.
    normalised = (np.minimum(costs, high) / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    targets = _compute_ranks(costs) + normalised
    return targets - targets.mean()


def _build_basis(values: list[Any], knot_count: int) -> tuple[np.ndarray, list[Any]]:
    """Return a basis matrix with one row per value and one column per knot, and the knots.

    Categories are one-hot encoded. Numbers get hat functions on up to `knot_count` quantiles, so
    the knots are dense where the search sampled densely.
    """
    if not is_numeric(values):
        labels = list(map(format_choice, values))
        frequent_labels = [label for label, _ in Counter(labels).most_common(MAX_CATEGORIES)]
        one_hot = [[label == category for category in frequent_labels] for label in labels]
        return np.array(one_hot, float), frequent_labels
    distinct, indices = np.unique(np.array(values, float), return_inverse=True)
    knot_indices = np.unique(np.linspace(0, len(distinct) - 1, knot_count).round().astype(int))
    columns = [np.interp(indices, knot_indices, peak) for peak in np.eye(len(knot_indices))]
    return np.transpose(columns), distinct[knot_indices].tolist()


def _build_features(
    records: list[TrialRecord], name: str, knot_count: int
) -> tuple[np.ndarray, list[Any]]:
    """Return the centred design-matrix columns of parameter `name`, and its knots.

    The rows of trials whose case does not have the parameter are zero.
    """
    rows = [row for row, record in enumerate(records) if name in record.params]
    basis, knots = _build_basis([records[row].params[name] for row in rows], knot_count)
    features = np.zeros((len(records), len(knots)))
    features[rows] = basis - basis.mean(axis=0)
    return features, knots


def _compute_curve_variance(features: np.ndarray, weights: np.ndarray) -> float:
    """Return the variance of a fitted curve over the distinct sampled values.

    For a conditional parameter, it is scaled by the fraction of trials that have the parameter.
    """
    is_active = features.any(axis=1)
    return is_active.mean() * (np.unique(features[is_active], axis=0) @ weights).var()


def _summarize_curve(
    name: str, importance: float, knots: list[Any], weights: np.ndarray
) -> ParamImportance:
    best_index = int(weights.argmin())
    endpoints: dict[int, OptimumLocation] = {0: "low", len(knots) - 1: "high"}
    optimum = endpoints.get(best_index, "middle") if is_numeric(knots) else "category"
    return ParamImportance(name, importance, knots[best_index], optimum)


def _get_reliability_warning(trial_count: int, param_count: int, r_squared: float) -> str:
    required_count = max(RELIABLE_TRIAL_COUNT, RELIABLE_TRIALS_PER_PARAM * param_count)
    if trial_count < required_count:
        return (
            f"These importances are unreliable: {trial_count} trials are too few "
            f"(at least {required_count} are needed)."
        )
    if r_squared < MIN_R_SQUARED:
        return (
            "These importances are unreliable: the parameters individually explain under "
            f"{MIN_R_SQUARED:.0%} of the variance between trials. "
            "The rest is due to noise or interactions."
        )
    return ""


def compute_importances(result: SearchResult) -> ImportanceAnalysis:
    """Estimate the effect of each varied parameter on the search's primary metric."""
    costs = estimate_final_costs(result)
    records = [record for record, _ in costs]
    names = [
        name
        for name in result.get_varied_params()
        if len({record.params[name] for record in records if name in record.params}) > 1
    ]
    if not names or len(records) < MIN_TRIALS:
        count_text = format_count(len(records), "sampled trial")
        warning = f"There are too few scores to estimate importances ({count_text})."
        return ImportanceAnalysis([], costs, warning)
    if len({cost for _, cost in costs}) == 1:
        warning = "Every trial had the same score, so no parameter had an effect."
        return ImportanceAnalysis([], costs, warning)

    targets = _compute_targets([cost for _, cost in costs])
    knot_count = min(MAX_KNOTS, max(2, round(math.sqrt(1.5 * len(records) / len(names)))))
    features, knots = zip(
        *(_build_features(records, name, knot_count) for name in names), strict=True
    )
    design = np.hstack(features)
    gram = design.T @ design + RIDGE_PENALTY * np.eye(design.shape[1])
    pseudo_inverse = np.linalg.solve(gram, design.T)
    weights = pseudo_inverse @ targets
    leverages = np.einsum("ij,ji->i", design, pseudo_inverse)
    leave_one_out_errors = (targets - design @ weights) / (1 - leverages)
    r_squared = 1 - np.square(leave_one_out_errors).mean() / targets.var()

    curve_weights = np.split(weights, np.cumsum(list(map(len, knots)))[:-1])
    variances = np.array(list(map(_compute_curve_variance, features, curve_weights, strict=True)))
    fractions = (variances / (variances.sum() or 1)).tolist()
    importances = sorted(
        map(_summarize_curve, names, fractions, knots, curve_weights, strict=True),
        key=lambda param: -param.importance,
    )
    warning = _get_reliability_warning(len(records), len(names), r_squared)
    return ImportanceAnalysis(importances, costs, warning)
