"""Short text representations of values, trials and searches."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from sweep.results.objective_spec import MetricBound
from sweep.results.ranking import get_seed_mean, has_pareto_front, rank_leading_first
from sweep.results.records import (
    SearchResult,
    TrialRecord,
    shorten_param_names,
    strip_case_labels,
)

_RESERVED_COLUMNS = ("trial", "state", "step", "runs", "settings")
_JSON_LITERAL = re.compile(r'true|false|null|-?\d+(\.\d+)?(e[+-]?\d+)?|".*"|')
"""A string that matches is quoted, which includes the empty string."""


def format_value(value: Any) -> str:
    """Format a float with 4 significant digits, None as "", and anything else with `str`."""
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.4g}"
    return "" if value is None else str(value)


def format_choice(value: Any) -> str:
    """Format a setting's value exactly, so that `1`, `1.0`, `true` and `"1"` all differ."""
    if isinstance(value, str) and not _JSON_LITERAL.fullmatch(value):
        return value
    return repr(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def format_param(value: Any) -> str:
    """Format a setting's value like `format_choice`, but a float with 4 significant digits."""
    if not isinstance(value, float):
        return format_choice(value)
    text = format_value(value)
    return f"{text}.0" if text.lstrip("-").isdecimal() else text


def sort_choices(values: Iterable[Any]) -> list[Any]:
    """Return the distinct `values`: the numbers in increasing order, then the others by text."""
    choices = {format_choice(value): value for value in values}

    def get_sort_key(text: str) -> tuple[float, str]:
        return choices[text] if type(choices[text]) in (int, float) else math.inf, text

    return [choices[text] for text in sorted(choices, key=get_sort_key)]


def format_duration(seconds: float | None) -> str:
    """Format `seconds` in seconds, minutes or hours, or as "unknown" if it is None."""
    if seconds is None:
        return "unknown"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_state(state: str, *, is_sweep_running: bool) -> str:
    """Return a trial's `state`, or "unfinished" if it was running when its sweep stopped."""
    return "unfinished" if state == "running" and not is_sweep_running else state


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 trial" or "1,200 trials"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_paths(paths: list[str], max_count: int = 5) -> str:
    """List the first `max_count` paths, followed by the number of omitted ones."""
    omitted_count = len(paths) - max_count
    suffix = f" and {format_count(omitted_count, 'other file')}" if omitted_count > 0 else ""
    return ", ".join(paths[:max_count]) + suffix


def format_assignments(values: dict[str, Any], separator: str = " ") -> str:
    """Format `values` as `name=value` pairs."""
    return separator.join(f"{name}={format_param(value)}" for name, value in values.items())


def format_constraint(bound: MetricBound) -> str:
    """Return an inequality such as "loss <= 0.5"."""
    return f"{bound.metric} {bound.operator} {format_value(bound.value)}"


def _get_short_params(record: TrialRecord) -> dict[str, Any]:
    short_names = shorten_param_names(record.params)
    return {short: record.params[name] for name, short in short_names.items()}


def format_params(record: TrialRecord) -> str:
    """Format a trial's sampled values. They are omitted for a baseline, which has a label."""
    assignments = "" if record.is_baseline else format_assignments(_get_short_params(record))
    rerun_note = "" if record.rerun_of is None else f"(a rerun of trial {record.rerun_of})"
    return " ".join(filter(None, [assignments, rerun_note]))


def get_searched_values(result: SearchResult, record: TrialRecord) -> dict[str, Any]:
    """Return the values of `record` for the parameters that the search varies, by short name.

    For a baseline, the result also includes every setting that the baseline specifies.
    """
    params = _get_short_params(record)
    if not record.is_baseline:
        return params
    settings = result.resolve_settings(record)
    paths = map(strip_case_labels, result.get_varied_params())
    return {path: settings[path] for path in paths if path in settings} | params


def format_scores(result: SearchResult, record: TrialRecord) -> str:
    """Format the objective values, as in "loss 0.25, seconds 12", or a finalist's means."""
    metrics, scores = record.metrics, []
    for name in result.objective_spec.directions:
        if (mean := get_seed_mean(result, record, name)) is None:
            scores.append(f"{name} {format_value(metrics.get(name))}")
        else:
            scores.append(f"mean {name} {format_value(mean)}")
    return ", ".join(scores)


def format_best_scores(result: SearchResult) -> str:
    """Format the best trial's scores, the size of the Pareto front, or "" if there is neither."""
    best = result.get_best_trial()
    if best and has_pareto_front(result):
        return f"Pareto front of {format_count(len(result.compute_pareto_front()), 'trial')}"
    return format_scores(result, best) if best else ""


def format_trial_counts(result: SearchResult) -> str:
    """Return a line such as "train: 6 of 8 trials (4 complete, 2 paused)"."""
    counts = result.count_states()
    trial_count = sum(counts.values())
    if result.total_reports:
        progress = f"{result.report_count} of {result.total_reports} reports in {trial_count}"
    else:
        progress = f"{trial_count} of {result.budget}"
    line = f"{result.short_name}: {progress} trials"
    states = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    return f"{line} ({states})" if states else line


def get_progress_columns(result: SearchResult, record: TrialRecord) -> dict[str, int | None]:
    """Return how far the trial has run, and the step that scores it if that may be earlier."""
    if result.run_labels:
        metric, metrics = result.objective_spec.primary_metric, record.metrics
        return {"runs": sum(f"{metric}/{label}" in metrics for label in result.run_labels)}
    columns = {"step": record.reports[-1].step if record.reports else None}
    if result.objective_spec.aggregate == "best":
        report = record.scored_report
        columns["best step"] = report.step if report else None
    return columns


def format_progress(result: SearchResult, record: TrialRecord) -> str:
    """Return a phrase such as "at step 3" or "after 2 of 5 runs", for the trial's score."""
    if result.run_labels:
        return (
            f"after {get_progress_columns(result, record)['runs']} of {len(result.run_labels)} runs"
        )
    report = record.scored_report
    return f"at step {report.step}" if report else "before its first score"


def build_trial_rows(result: SearchResult, records: Iterable[TrialRecord]) -> list[dict[str, Any]]:
    """Return one table row per trial, with its state, last step, objectives and parameters."""
    front = result.compute_pareto_front() if has_pareto_front(result) else []
    front_numbers, rows = {record.number for record in front}, []
    for record in records:
        row: dict[str, Any] = {"trial": result.format_trial_name(record), "state": record.state}
        if has_pareto_front(result):
            row["Pareto front"] = "yes" if record.number in front_numbers else ""
        row |= get_progress_columns(result, record)
        for metric in result.objective_spec.directions:
            if result.finalist_metrics:
                row[f"{metric}/mean"] = get_seed_mean(result, record, metric)
            column = f"metric {metric}" if metric in _RESERVED_COLUMNS else metric
            row[column] = record.metrics.get(metric)
        rows.append(row | {"settings": record.error or format_params(record)})
    return rows


def build_leading_rows(result: SearchResult, max_count: int) -> list[dict[str, Any]]:
    """Return the rows of up to `max_count` of the best trials, starting with any Pareto front."""
    return build_trial_rows(result, rank_leading_first(result)[:max_count])
