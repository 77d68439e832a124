"""The three-sentence summary of a search: its best trial, the improvement, and the next step."""

import math
from typing import Literal, NamedTuple

from sweep.analysis.recommendation import recommend_next_step
from sweep.results.formatting import (
    format_assignments,
    format_constraint,
    format_count,
    format_scores,
    format_value,
    get_searched_values,
)
from sweep.results.ranking import get_seed_mean
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ComparisonResult, Improvement
from sweep.results.sweep_summary import SearchGroup

MAX_LISTED_PARAMS = 4
TIE_TOLERANCE = 1e-6
"""Scores with a smaller relative difference are equal, up to single-precision rounding."""
Significance = Literal["significant", "untested", "inconclusive", "no_improvement", "no_reference"]
"""`untested` is an improvement without a confidence interval, and `inconclusive` one whose
interval includes zero."""


class OutcomeSummary(NamedTuple):
    """The sentences that open the HTML report and end the terminal summary."""

    best_trial: str
    comparison: str
    recommendation: str
    significance: Significance

    @property
    def sentences(self) -> tuple[str, str, str]:
        return self.best_trial, self.comparison, self.recommendation


def _extract_improvement(comparison: ComparisonResult) -> Improvement:
    """Compare with the first reference that was not outperformed, or else the first reference."""
    name, evidence = min(comparison.evidence.items(), key=lambda item: item[1]["won"])
    _, *interval = evidence["difference"]
    samples = comparison.sample_description or f"{comparison.split} data"
    usage = "also used for selection" if comparison.split == "select" else "held out"
    is_rejected = evidence["past_margin"]
    return Improvement(
        score=evidence["score"],
        reference_name=name,
        reference_score=evidence["rival_score"],
        description=f"on {samples} ({usage})",
        interval=None if None in interval else interval,
        rejection_reason="its benchmark regression exceeds benchmark_margin" if is_rejected else "",
    )


def _describe_aggregation(result: SearchResult) -> str:
    """Return a phrase that says how a trial's reports give its score, unless the last one does."""
    if result.run_labels:
        return f"averaged over {format_count(len(result.run_labels), 'run')}"
    return "at the best step" if result.objective_spec.aggregate == "best" else ""


def _compare_with_baseline(result: SearchResult) -> Improvement | None:
    """Compare the best trial that is not the baseline with the baseline."""
    baseline, metric = result.get_baseline(), result.objective_spec.primary_metric
    candidates = [record for record in result.rank_trials()[:2] if record is not baseline]
    if baseline is None or not candidates:
        return None
    return Improvement(
        score=candidates[0].metrics[metric],
        reference_name=result.format_reference_name(baseline),
        reference_score=baseline.metrics[metric],
        description=_describe_aggregation(result),
        reference_is_baseline=True,
    )


def _get_improvement(group: SearchGroup) -> Improvement | None:
    if group.comparison:
        return _extract_improvement(group.comparison)
    return group.best_trial.improvement or _compare_with_baseline(group.result)


def _is_tie(improvement: Improvement) -> bool:
    return math.isclose(improvement.score, improvement.reference_score, rel_tol=TIE_TOLERANCE)


def _classify_improvement(group: SearchGroup, improvement: Improvement | None) -> Significance:
    if group.result.get_best_trial() is None or (improvement and improvement.rejection_reason):
        return "no_improvement"
    if improvement is None:
        return "no_reference"
    objective_spec = group.result.objective_spec
    direction = objective_spec.directions[objective_spec.primary_metric]
    if _is_tie(improvement) or direction * (improvement.score - improvement.reference_score) > 0:
        return "no_improvement"
    if improvement.interval is None:
        return "inconclusive" if group.comparison else "untested"
    low, high = improvement.interval
    return "inconclusive" if low <= 0 <= high else "significant"


def _is_reference_best(result: SearchResult, improvement: Improvement) -> bool:
    """Return True if the reference of `improvement` is itself the search's best trial."""
    best = result.get_best_trial()
    return improvement.reference_is_baseline and best is not None and best is result.get_baseline()


def _is_tied_with_baseline(group: SearchGroup) -> bool:
    """Return True if the group is one search, whose sampled trials did not beat its baseline.

    Its best trial may still beat an external reference, but not because of the search.
    """
    result = group.result
    best, baseline = result.get_best_trial(), result.get_baseline()
    has_sampled_trials = any(record.label is None for record in result.records)
    if not (best and baseline and has_sampled_trials) or len(group.searches) > 1:
        return False
    costs = (result.compute_costs(record)[0] for record in (best, baseline))
    return not result.finalists and math.isclose(*costs, rel_tol=TIE_TOLERANCE)


def _describe_missing_best_trial(result: SearchResult) -> str:
    if complete := result.filter_by_state("complete"):
        lowest_cost_trial = min(complete, key=result.compute_costs)
        bound = result.objective_spec.find_violated_bounds(lowest_cost_trial.metrics)[0]
        return f"Every complete trial violates a constraint ({format_constraint(bound)})."
    if failed := result.get_unresolved_failures():
        return f"No trial has completed, and {len(failed):,} failed."
    return "No trial has completed yet."


def _format_best_trial(group: SearchGroup, best: TrialRecord) -> str:
    text = group.result.format_trial_name(best)
    values = get_searched_values(group.result, best)
    if group.best_trial.training_trial:
        text += f", with the weights of {group.best_trial.training_trial}"
    elif 0 < len(values) <= MAX_LISTED_PARAMS:
        text += f", with {format_assignments(values, ', ')}"
    if group.split:
        text += f" ({format_scores(group.result, best)} on the {group.split} split)"
    return text


def _describe_best_trial(
    group: SearchGroup,
    improvement: Improvement | None,
    significance: Significance,
    is_finished: bool,
) -> str:
    best = group.result.get_best_trial()
    if best is None:
        return _describe_missing_best_trial(group.result)
    trials = format_count(sum(len(result.records) for result in group.searches), "trial")
    if not is_finished:
        return f"The best of {trials} so far is {_format_best_trial(group, best)}."
    clause = f"best of {trials} is {_format_best_trial(group, best)}"
    if improvement is None or significance in ("significant", "untested"):
        has_gain = improvement is None or not _is_tied_with_baseline(group)
        return f"The {clause}." if has_gain else f"No gain over the baseline trial: the {clause}."
    if _is_reference_best(group.result, improvement):
        return f"No trial beat the baseline, so the {clause}."
    verb = "significantly beat" if significance == "inconclusive" else "beat"
    return f"No trial {verb} {improvement.reference_name}; the {clause}."


def _format_difference(improvement: Improvement) -> str:
    """Format the difference as a percentage where that is meaningful, else as an absolute value."""
    score, reference_score = improvement.score, improvement.reference_score
    difference = score - reference_score
    direction = "lower" if difference < 0 else "higher"
    if score < 0 or not 0 < reference_score > score / 2:
        return f"{abs(difference):.3g} {direction}"
    percent = 100 * abs(difference) / reference_score
    return f"over 99% {direction}" if percent > 99 else f"{percent:.2g}% {direction}"


def _describe_significance(
    result: SearchResult, improvement: Improvement, significance: Significance
) -> str:
    if improvement.rejection_reason:
        return f"but {improvement.rejection_reason}"
    if improvement.interval is None:
        if significance == "no_improvement":
            return "so there is no improvement"
        cause = "the same runs selected it" if result.run_labels else "each was measured once"
        return f"but {cause}, so the difference may be noise"
    low, high = improvement.interval
    adjective = "not significant" if low <= 0 <= high else "significant"
    interval = f"{improvement.confidence_level:.0%} CI of the difference: {low:+.2g} to {high:+.2g}"
    return f"which is {adjective} ({interval})"


def _describe_score_without_reference(result: SearchResult) -> str:
    best, metric = result.get_best_trial(), result.objective_spec.primary_metric
    if best is None:
        return "There is no result to compare."
    if result.get_baseline():
        reason = "there is no other result"
    elif any(record.is_baseline for record in result.records):
        reason = "no baseline has a usable result"
    else:
        reason = "there is no baseline"
    if (mean := get_seed_mean(result, best, metric)) is None:
        parts = [format_value(best.metrics[metric]), _describe_aggregation(result)]
        score = ", ".join(filter(None, parts))
    else:
        score = f"{format_value(mean)}, averaged over its seeds"
    return f"Its {metric} is {score}; {reason} to compare with."


def _describe_improvement(
    group: SearchGroup, improvement: Improvement | None, significance: Significance
) -> str:
    result = group.result
    if improvement is None:
        return _describe_score_without_reference(result)
    if _is_reference_best(result, improvement):
        owner = "the runner-up's"
    else:
        owner = "its" if result.get_best_trial() else "their best"
    clauses = [
        f"{owner} {result.objective_spec.primary_metric} is {format_value(improvement.score)}",
        f"versus {format_value(improvement.reference_score)} for {improvement.reference_name}",
    ]
    if improvement.description:
        # The preceding sentence of a built-in stage has a score on another split.
        clauses.insert(0 if group.split else len(clauses), improvement.description)
    scores = ", ".join(clauses)
    if _is_tie(improvement):
        return f"No gain: {scores}."
    conclusion = _describe_significance(result, improvement, significance)
    return f"{scores[0].upper()}{scores[1:]}: {_format_difference(improvement)}, {conclusion}."


def _describe_front_extent(result: SearchResult, front: list[TrialRecord]) -> str:
    """Name the front's trials that are best on each objective, and say where the baseline is."""
    extremes = []
    for index, metric in enumerate(result.objective_spec.directions):
        record = min(front, key=lambda record: result.compute_costs(record)[index])
        name, scores = result.format_trial_name(record), format_scores(result, record)
        extremes.append(f"{name} has the best {metric} ({scores})")
    text = f"On it, {', '.join(extremes[:-1])} and {extremes[-1]}"
    if baseline := result.get_baseline():
        position = "on it too" if baseline in front else "dominated"
        text += f"; {result.format_reference_name(baseline)} is {position}"
    return f"{text}."


def _summarize_pareto_front(group: SearchGroup, state: str) -> OutcomeSummary:
    result, front = group.result, group.result.compute_pareto_front()
    trials = format_count(len(result.records), "trial")
    opening = "No single trial is best" if state == "finished" else "No single trial is best so far"
    objectives = " and ".join(result.objective_spec.directions)
    return OutcomeSummary(
        f"{opening}: {len(front):,} of {trials} are on the Pareto front of {objectives}.",
        _describe_front_extent(result, front),
        recommend_next_step(group, state, None),
        "no_reference",
    )


def summarize_outcome(group: SearchGroup, state: str) -> OutcomeSummary:
    """Describe the best trial of `group`, its improvement over a reference, and the next step.

    Args:
        group: The searches to summarise.
        state: The sweep's state: `running`, `finished`, or `stopped: ` and a reason.
    """
    if not group.has_single_winner:
        return _summarize_pareto_front(group, state)
    improvement = _get_improvement(group)
    significance = _classify_improvement(group, improvement)
    retained_reference = None
    if improvement and significance in ("inconclusive", "no_improvement"):
        retained_reference = improvement.reference_name
    return OutcomeSummary(
        _describe_best_trial(group, improvement, significance, state == "finished"),
        _describe_improvement(group, improvement, significance),
        recommend_next_step(group, state, retained_reference),
        significance,
    )
