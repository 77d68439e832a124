"""The recommended next step: use the best trial, raise the budget, widen a range, or stop."""

import statistics
from collections.abc import Callable

from sweep.analysis.eta import format_remaining_time
from sweep.analysis.history import group_failures
from sweep.analysis.importance import (
    RELIABLE_TRIALS_PER_PARAM,
    compute_importances,
    estimate_final_costs,
)
from sweep.results.formatting import format_count, format_value
from sweep.results.ranking import has_unmet_target
from sweep.results.records import Bounds, SearchResult, shorten_param_names
from sweep.results.sweep_summary import SearchGroup

BOUNDARY_FRACTION = 0.05
"""A value within this fraction of its range from a bound counts as being at that bound."""
MIN_TRIALS = 10
"""A search with fewer trials, or with too few per parameter, gets no advice on its space."""
MIN_LATE_IMPROVEMENT = 0.05
"""A search is still improving if its last third of trials contributed over this fraction of the
total improvement, which is measured from the median of the first third."""
MAX_ERROR_LENGTH = 200


def _find_extendable_bound(bounds: Bounds, value: float) -> str | None:
    """Return "low" or "high" if `value` is at that bound and the bound is not a natural limit.

    The natural limits are a lower bound of 0 (or 1 for integers) and an upper bound of 1.
    """
    position, tolerance = bounds.normalize(value), 0 if bounds.is_integer else BOUNDARY_FRACTION
    if position <= tolerance and bounds.low != 0 and not (bounds.is_integer and bounds.low == 1):
        return "low"
    return "high" if position >= 1 - tolerance and bounds.high != 1 else None


def _has_too_few_trials(result: SearchResult) -> bool:
    """Return True if too few sampled trials have a score to draw conclusions on the space."""
    param_count = len(result.get_varied_params())
    required_count = max(MIN_TRIALS, RELIABLE_TRIALS_PER_PARAM * param_count)
    return len(estimate_final_costs(result)) < required_count


def _suggest_wider_range(result: SearchResult) -> str | None:
    """Suggest widening a range if both the best trial and the fitted optimum are at one bound."""
    best = result.get_best_trial()
    if best is None or best.label is not None or _has_too_few_trials(result):
        return None
    params = best.params
    reached_bounds = {
        name: _find_extendable_bound(bounds, params[name])
        for name, bounds in result.bounds.items()
        if type(params.get(name)) in (int, float)
    }
    if not any(reached_bounds.values()):
        return None
    for param in compute_importances(result).importances:
        if param.is_important and param.optimum == reached_bounds.get(param.name):
            name, value = shorten_param_names(params)[param.name], format_value(params[param.name])
            return (
                f"widen the range of {name} in {result.stage}: its best value, {value}, is at the "
                f"{'lower' if param.optimum == 'low' else 'upper'} bound"
            )
    return None


def _is_still_improving(result: SearchResult) -> bool:
    ranked, third_count = result.rank_trials(), len(result.records) / 3
    earlier_best = next((record for record in ranked if record.number < 2 * third_count), None)
    initial_costs = [
        cost for record, cost in estimate_final_costs(result) if record.number < third_count
    ]
    if earlier_best is None or not initial_costs:
        return True
    best_cost = result.compute_costs(ranked[0])[0]
    late_improvement = result.compute_costs(earlier_best)[0] - best_cost
    total_improvement = max(0, statistics.median_low(initial_costs) - best_cost)
    return late_improvement > MIN_LATE_IMPROVEMENT * total_improvement


def _has_fixed_trials(result: SearchResult) -> bool:
    """Return True if the search enumerated its space, or ran only baselines."""
    return result.covers_space or all(record.label is not None for record in result.records)


def _suggest_larger_budget(result: SearchResult) -> str | None:
    if result.stop_reason or _has_fixed_trials(result) or _has_too_few_trials(result):
        return None
    if not _is_still_improving(result):
        return None
    return f"raise the budget of {result.stage}: the search was still improving when it ended"


def _describe_too_few_trials(result: SearchResult) -> str | None:
    if _has_fixed_trials(result) or not _has_too_few_trials(result):
        return None
    trials = format_count(len(result.records), "trial")
    return f"{result.stage} ran only {trials}, which is too few for advice on its search"


def _truncate_error(error: str) -> str:
    """Omit the middle of a long error: a command's error has its cause at the end."""
    if len(error) <= MAX_ERROR_LENGTH:
        return error
    start_length = MAX_ERROR_LENGTH // 3
    return f"{error[:start_length]} … {error[start_length - MAX_ERROR_LENGTH :]}"


def _get_first_line(message: str) -> str:
    return message.partition("\n")[0].rstrip(".")


def _describe_majority_failure(result: SearchResult) -> str | None:
    """Describe the most frequent error if over half of the trials failed."""
    groups = group_failures(result)
    failed_count = sum(map(len, groups))
    trial_count = sum(record.rerun_of is None for record in result.records)
    if 2 * failed_count <= trial_count:
        return None
    error = _truncate_error(_get_first_line(groups[0][0].error or ""))
    qualifier = "with" if len(groups) == 1 else "most often with"
    counts = f"{failed_count:,} of {trial_count:,} trials"
    return f"{counts} of {result.stage} failed, {qualifier} “{error}”"


def _find_first_message(
    group: SearchGroup, check: Callable[[SearchResult], str | None]
) -> str | None:
    """Return the first message that `check` gives for a search of `group`."""
    return next(filter(None, map(check, group.searches)), None)


def recommend_next_step(group: SearchGroup, state: str, retained_reference: str | None) -> str:
    """Return one sentence that tells the user what to do next.

    Args:
        group: The searches to analyse.
        state: The sweep's state.
        retained_reference: The name of the baseline or reference model, if the best trial is not
            significantly better than it.
    """
    result, details = group.result, group.best_trial
    if failure := _find_first_message(group, _describe_majority_failure):
        return f"Fix the error and run the sweep again: {failure}."
    if state == "running":
        remaining_time = format_remaining_time(result, result.seconds)
        suffix = f"; this search has {remaining_time}" if remaining_time else ""
        return f"Wait: the sweep is still running{suffix}."
    if state != "finished":
        reason = _get_first_line(state.removeprefix("stopped: "))
        return f"Run the same command to resume: the sweep stopped early ({reason})."
    if result.get_best_trial() is None:
        return "Relax the constraint, or search a region that is more likely to satisfy it."
    if not group.has_single_winner:
        suffix = f"; the search ended because {result.stop_reason}" if result.stop_reason else ""
        return f"Choose the trial on the Pareto front whose trade-off suits you{suffix}."
    if details.warning and not retained_reference:
        return details.warning
    if retained_reference:
        action = f"Keep {retained_reference}"
    elif details.export_command:
        action = f"Use this trial (`{details.export_command}`)"
    else:
        action = "Use this trial"
    if has_unmet_target(result):
        action += f" (the target, {format_value(result.target)}, was not reached)"
    if result.stop_reason:
        return f"{action}: the search ended because {result.stop_reason}."
    for suggest in (_suggest_wider_range, _suggest_larger_budget):
        if suggestion := _find_first_message(group, suggest):
            return f"{action}{' for now, and' if retained_reference else ', or'} {suggestion}."
    if caveat := _find_first_message(group, _describe_too_few_trials):
        return f"{action}; {caveat}."
    if all(search.covers_space for search in group.searches):
        return f"{action} and stop searching: every combination was evaluated."
    if all(map(_has_fixed_trials, group.searches)):
        return f"{action}: only the baselines were evaluated."
    return f"{action} and stop searching: the best score has plateaued."
