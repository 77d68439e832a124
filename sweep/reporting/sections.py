"""The blocks of the HTML report that apply to any search, regardless of its stage."""

from collections.abc import Iterator
from typing import Any

from dashboards.page_model import DEFAULT_VISIBLE_ROWS, Block, Cell
from sweep.analysis.history import group_failures
from sweep.analysis.importance import compute_importances
from sweep.reporting import charts
from sweep.reporting.trial_table import (
    STATE_ORDER,
    build_trial_table,
    create_table,
    sort_trials,
    to_trial_cell,
)
from sweep.results.device_usage import PHASE_LABELS, DeviceUsage, compute_fractions
from sweep.results.formatting import (
    format_choice,
    format_count,
    format_duration,
    format_trial_counts,
    format_value,
    sort_choices,
)
from sweep.results.ranking import has_pareto_front, has_unmet_target
from sweep.results.records import (
    Bounds,
    SearchResult,
    shorten_param_names,
    strip_case_labels,
)
from sweep.results.sweep_summary import SearchGroup

MAX_TRIAL_ROWS, MAX_PARAM_CHARTS = 5000, 6
MAX_ERROR_GROUPS, MAX_LISTED_CHOICES, MAX_DISTRIBUTIONS = 10, 12, 4
VISIBLE_FIXED_SETTINGS = 4
"""The number of fixed settings that a long table initially shows after the searched ones."""


def _to_bar_cell(fraction: float) -> Cell:
    return Cell(f"{fraction:.0%}", fraction, has_bar=True)


def _to_duration_cell(seconds: float) -> Cell:
    return Cell(format_duration(seconds), seconds)


def _describe_bounds(bounds: Bounds) -> str:
    parts = [f"{bounds.low:.10g} to {bounds.high:.10g}"]
    if bounds.step and not (bounds.is_integer and bounds.step == 1):
        parts.append(f"in steps of {bounds.step:.10g}")
    elif bounds.is_integer:
        parts.append("integers")
    return ", ".join([*parts, "log scale"] if bounds.log else parts)


def _describe_search_space(result: SearchResult) -> dict[str, str]:
    """Return the range or the sampled choices of each varied parameter, by setting path."""
    descriptions = {}
    for name in result.get_varied_params():
        if bounds := result.bounds.get(name):
            description = _describe_bounds(bounds)
        else:
            choices = sort_choices(
                record.params[name]
                for record in result.records
                if name in record.params and record.label is None
            )
            is_short = len(choices) <= MAX_LISTED_CHOICES
            description = (
                ", ".join(map(format_choice, choices)) if is_short else f"{len(choices)} values"
            )
        descriptions[strip_case_labels(name)] = description
    return descriptions


def build_settings_block(
    trial_name: str, settings: dict[str, Any], result: SearchResult | None
) -> Block:
    """List a trial's settings, starting with those that `result` searched."""
    title = f"Settings of {trial_name}"
    space = _describe_search_space(result) if result else {}
    # With `cases`, a missing setting may belong to another case rather than take its default.
    has_cases = result and any("/" in name for name in result.get_varied_params())
    values = {path: "(default)" for path in space if path in settings or not has_cases}
    values |= {path: format_choice(value) for path, value in settings.items()}
    if not values:
        return Block("winner", title, "This trial has no settings.")
    rows = [[path, value, space.get(path)] for path, value in values.items()]
    is_short = len(rows) <= DEFAULT_VISIBLE_ROWS
    visible_row_count = len(rows) if is_short else len(space) + VISIBLE_FIXED_SETTINGS
    table = create_table(["setting", "value", "search space"], rows, visible_row_count)
    return Block("winner", title, table=table)


def build_best_settings_blocks(group: SearchGroup) -> Iterator[Block]:
    """Yield the settings of each trial that contributed to the group's result."""
    if not group.has_single_winner:
        space = _describe_search_space(group.result)
        table = create_table(["setting", "search space"], space.items())
        yield Block("settings", f"Search space of {group.result.stage}", table=table)
        return
    details = group.best_trial
    if details.training_trial:
        training_search = group.searches[0] if len(group.searches) > 1 else None
        yield build_settings_block(
            details.training_trial, details.training_settings, training_search
        )
    for result in [group.result] if details.training_trial else group.searches:
        if best := result.get_best_trial():
            name = result.format_trial_name(best)
            yield build_settings_block(name, result.resolve_settings(best), result)


def _describe_scoring(result: SearchResult, split: str) -> Iterator[str]:
    """Yield sentences on which trials were run, and on how they are scored and ordered."""
    if result.conditions:
        conditions = " and ".join(f"`{condition}`" for condition in result.conditions)
        yield f"Sampled settings satisfy {conditions}."
    if result.stop_reason:
        yield f"The search ended because {result.stop_reason}."
    if has_unmet_target(result):
        yield f"No trial has reached the target, {format_value(result.target)}."
    if result.objective_spec.aggregate == "best":
        yield "Each trial is scored at its best step."
    if result.run_labels:
        runs = format_count(len(result.run_labels), "run")
        yield f"A score is the mean over {runs}, or over those that an incomplete trial finished."
    if split:
        yield f"Scores are on the {split} split, which selected the best trial."
    if has_pareto_front(result):
        yield "The Pareto front is listed first."
    elif result.objective_spec.constraints:
        yield "Only complete trials that meet the constraints are ranked."
    else:
        yield "Only complete trials are ranked."
    if result.finalists:
        yield "The finalists come first, in the order of their mean over seeds."


def _build_trials_block(result: SearchResult, split: str, is_sweep_running: bool) -> Block:
    sentences = [f"{format_trial_counts(result)}.", *_describe_scoring(result, split)]
    sentences.append("Each trial's name links to its log.")
    if len(result.records) > MAX_TRIAL_ROWS:
        sentences.append(
            f"The table has the first {MAX_TRIAL_ROWS:,}; `sweep trials` exports all of them."
        )
    records = sort_trials(result)[:MAX_TRIAL_ROWS]
    table = build_trial_table(result, records, split, is_sweep_running=is_sweep_running)
    return Block("trials", f"Trials of {result.stage}", " ".join(sentences), table=table)


def _build_failure_blocks(result: SearchResult) -> Iterator[Block]:
    if groups := group_failures(result)[:MAX_ERROR_GROUPS]:
        rows = [[to_trial_cell(result, group[0]), len(group), group[0].error] for group in groups]
        text = "Failures are grouped by error."
        table = create_table(["first trial", "trials", "error"], rows)
        yield Block("trials", f"Failures in {result.stage}", text, table=table)


def _build_progress_blocks(result: SearchResult, is_sweep_running: bool) -> Iterator[Block]:
    metric = result.objective_spec.primary_metric
    if chart := charts.build_progress_chart(result):
        direction = "Lower" if result.objective_spec.directions[metric] > 0 else "Higher"
        text = (
            f"{direction} {metric} is better. If the line is still improving at the right, "
            "a larger budget may help."
        )
        if result.finalists:
            text += (
                " The line follows single runs, but the best trial has the best mean over seeds."
            )
        title = f"{result.stage}: best score versus compute time"
        yield Block("progress", title, text, charts=[chart])
    if chart := charts.build_learning_curve_chart(result, is_sweep_running=is_sweep_running):
        text = (
            f"Each line is a trial, and its marker shows its state. {format_trial_counts(result)}."
        )
        if result.run_labels:
            text += " A line is the mean over the trial's runs so far."
        elif result.objective_spec.aggregate == "best":
            text += " The marker is at the trial's best step."
        if len(result.records) > charts.MAX_CURVES:
            text += (
                f" The chart has the best {charts.BEST_CURVE_COUNT} trials and a sample of up to "
                f"{charts.MAX_CURVES} others."
            )
        yield Block("progress", f"{result.stage}: learning curves", text, charts=[chart])


def _build_distribution_blocks(result: SearchResult) -> Iterator[Block]:
    best = result.get_best_trial()
    for name in list(best.percentiles)[:MAX_DISTRIBUTIONS] if best else ():
        text = "Boxes span the 25th to 75th percentiles, and whiskers the 5th to 95th."
        title = f"{result.stage}: distribution of {name} in the best trials"
        chart = charts.build_distribution_chart(result, name)
        yield Block("progress", title, text, charts=[chart])


def _build_pareto_blocks(result: SearchResult, split: str) -> Iterator[Block]:
    if has_pareto_front(result) and (front := result.compute_pareto_front()):
        table = build_trial_table(result, front[:MAX_TRIAL_ROWS], split, is_sweep_running=False)
        chart = charts.build_pareto_chart(result)
        yield Block("pareto", f"{result.stage}: Pareto front", table=table, charts=[chart])


def _build_importance_blocks(result: SearchResult, is_sweep_running: bool) -> Iterator[Block]:
    if not (names := shorten_param_names(result.get_varied_params())):
        return
    analysis, title = compute_importances(result), f"Parameters of {result.stage}"
    if not analysis.importances:
        yield Block("settings", title, warning=analysis.warning)
        return
    metric, trials = result.objective_spec.primary_metric, len(analysis.costs)
    text = f"The effect on {metric}, estimated from {format_count(trials, 'sampled trial')}."
    if any(record.state != "complete" for record, _ in analysis.costs):
        text += (
            " For incomplete trials, the estimate uses projected final scores. The charts show "
            "only measured scores, so theirs are from an earlier step."
        )
    columns: dict[str, list[Any]] = {
        "parameter": [names[param.name] for param in analysis.importances],
        "importance": [_to_bar_cell(param.importance) for param in analysis.importances],
    }
    if not analysis.warning:  # An unreliable trend would be misleading advice.
        columns["trend"] = [param.describe_trend() for param in analysis.importances]
    table = create_table(list(columns), zip(*columns.values(), strict=True))
    param_charts = [
        charts.build_param_chart(
            result, param.name, analysis.costs, is_sweep_running=is_sweep_running
        )
        for param in analysis.importances[:MAX_PARAM_CHARTS]
    ]
    yield Block("settings", title, text, analysis.warning, table, param_charts)


def build_search_blocks(
    result: SearchResult, split: str, *, is_sweep_running: bool
) -> Iterator[Block]:
    """Yield a search's charts, parameter importances, failures and table of trials.

    Args:
        result: The search.
        split: The data that its trials are scored on, or "" if that is unknown.
        is_sweep_running: If False, the trials whose state is `running` are shown as unfinished.
    """
    yield from _build_pareto_blocks(result, split)
    yield from _build_progress_blocks(result, is_sweep_running)
    yield from _build_distribution_blocks(result)
    yield from _build_importance_blocks(result, is_sweep_running)
    yield from _build_failure_blocks(result)
    if result.records:
        yield _build_trials_block(result, split, is_sweep_running)


def build_cost_block(searches: list[SearchResult]) -> Block:
    """Tabulate each search's trial counts and its wall-clock, CPU and GPU time."""
    counted_states = {state for result in searches for state in result.count_states()}
    states, rows = [state for state in STATE_ORDER if state in counted_states], []
    for result in searches:
        counts = result.count_states()
        running_s = sum(record.seconds for record in result.records)
        times_s = [result.seconds, *(running_s * result.resources[key] for key in ("cpus", "gpus"))]
        state_counts = (counts.get(state, 0) for state in states)
        rows.append([result.short_name, *state_counts, *map(_to_duration_cell, times_s)])
    columns = ["search", *states, "wall time", "CPU time", "GPU time"]
    text = "CPU and GPU time are the trials' running time × the resources that each reserved."
    return Block("cost", text=text, table=create_table(columns, rows) if rows else None)


def build_usage_block(usage: DeviceUsage) -> Block:
    """Tabulate the fraction of device time in each phase, per activity and in total."""
    rows = [
        [
            name,
            _to_duration_cell(sum(seconds.values())),
            *map(_to_bar_cell, compute_fractions(seconds).values()),
        ]
        for name, seconds in [*usage.activities.items(), ("total", usage.sum_activities())]
    ]
    text = (
        f"{usage.device} time that workers reserved, or that was idle while training data (shards) "
        "was generated. “Other” covers process start-up, storage I/O, waiting for the driver, and "
        "work lost to failures."
    )
    table = create_table(["activity", f"{usage.device} time", *PHASE_LABELS.values()], rows)
    return Block("cost", f"{usage.device} usage", text, table=table)
