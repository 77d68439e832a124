"""The HTML report's table of a search's trials, and the conversion of values to table cells."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from dashboards.page_model import DEFAULT_VISIBLE_ROWS, Cell, Table
from sweep.reporting.trial_logs import get_trial_key
from sweep.results.formatting import (
    format_constraint,
    format_param,
    format_state,
    format_value,
    get_progress_columns,
    get_searched_values,
)
from sweep.results.ranking import get_seed_mean, has_pareto_front, rank_leading_first
from sweep.results.records import SearchResult, State, TrialRecord, shorten_param_names
from sweep.results.tables import collect_columns

MAX_PARAM_COLUMNS, MAX_RUN_COLUMNS = 8, 5
STATE_ORDER: tuple[State, ...] = ("complete", "running", "paused", "pruned", "stopped", "failed")
_RESERVED_COLUMNS = ("trial", "rank", "state", "step", "runs", "time", "note")
Columns = dict[str, list[Any]]
"""The values of each column of a table, by its name."""


def _to_cell(value: Any, format_text: Callable[[Any], str] = format_value) -> Cell:
    if isinstance(value, Cell):
        return value
    is_rounded = isinstance(value, float) and math.isfinite(value)
    return Cell(format_text(value), value if is_rounded else None)


def to_trial_cell(result: SearchResult, record: TrialRecord) -> Cell:
    """Return a cell with the trial's name, which links to its log."""
    return Cell(result.format_trial_name(record), link=get_trial_key(result, record))


def create_table(
    columns: list[str], rows: Iterable[Iterable[Any]], visible_row_count: int = DEFAULT_VISIBLE_ROWS
) -> Table:
    """Create a table from rows of plain values or `Cell`s."""
    return Table(columns, [list(map(_to_cell, row)) for row in rows], visible_row_count)


def sort_trials(result: SearchResult) -> list[TrialRecord]:
    """Return the ranked trials, then the others by state and by decreasing report count."""
    ranked = rank_leading_first(result)
    ranked_numbers = {record.number for record in ranked}
    unranked = [record for record in result.records if record.number not in ranked_numbers]
    unranked.sort(key=lambda record: (STATE_ORDER.index(record.state), -len(record.reports)))
    return ranked + unranked


def _get_note(result: SearchResult, record: TrialRecord) -> str | None:
    if record.state == "complete" and (
        violated := result.objective_spec.find_violated_bounds(record.metrics)
    ):
        return f"violates {', '.join(map(format_constraint, violated))}"
    rerun_note = None if record.rerun_of is None else f"a rerun of trial {record.rerun_of}"
    return record.error or rerun_note


def _build_rank_column(result: SearchResult, records: list[TrialRecord]) -> Columns:
    """With several objectives, trials are not ranked, and the column marks the Pareto front."""
    if has_pareto_front(result):
        front = {record.number for record in result.compute_pareto_front()}
        return {"Pareto front": ["yes" if record.number in front else "" for record in records]}
    ranks = {record.number: rank for rank, record in enumerate(result.rank_trials(), 1)}
    return {"rank": [ranks.get(record.number) for record in records]}


def _build_metric_columns(result: SearchResult, records: list[TrialRecord], split: str) -> Columns:
    columns: Columns = {}
    trial_metrics = [record.metrics for record in records]
    for metric in {**result.objective_spec.directions, **result.objective_spec.constraints}:
        means = [get_seed_mean(result, record, metric) for record in records]
        if any(mean is not None for mean in means):
            columns[f"{metric}/mean"] = means
        name = f"metrics.{metric}" if metric in _RESERVED_COLUMNS else metric
        columns[f"{name} ({split})" if split else name] = [
            metrics.get(metric) for metrics in trial_metrics
        ]
    if len(result.run_labels) <= MAX_RUN_COLUMNS:
        for label in result.run_labels:
            name = f"{result.objective_spec.primary_metric}/{label}"
            columns[name] = [metrics.get(name) for metrics in trial_metrics]
    return columns


def _build_param_columns(result: SearchResult, records: list[TrialRecord]) -> Columns:
    spec = result.objective_spec
    used_names = {*_RESERVED_COLUMNS, *spec.directions, *spec.constraints}
    short_names = list(shorten_param_names(result.get_varied_params()).items())
    trial_params = [
        get_searched_values(result, record) if record.is_baseline else record.params
        for record in records
    ]

    def to_cell(params: dict[str, Any], *names: str) -> Cell | None:
        return next(
            (_to_cell(params[name], format_param) for name in names if name in params), None
        )

    return {
        f"params.{short}" if short in used_names else short: [
            to_cell(params, name, short) for params in trial_params
        ]
        for name, short in short_names[:MAX_PARAM_COLUMNS]
    }


def _build_progress_columns(result: SearchResult, records: list[TrialRecord]) -> Columns:
    rows = [get_progress_columns(result, record) for record in records]
    return {name: [row[name] for row in rows] for name in collect_columns(rows[:1])}


def build_trial_table(
    result: SearchResult, records: list[TrialRecord], split: str, *, is_sweep_running: bool
) -> Table:
    """Tabulate `records`. `split` names the data that their scores are measured on, if known."""
    columns: Columns = {
        "trial": [to_trial_cell(result, record) for record in records],
        **_build_rank_column(result, records),
        "state": [
            format_state(record.state, is_sweep_running=is_sweep_running) for record in records
        ],
        **_build_metric_columns(result, records, split),
        **_build_param_columns(result, records),
        **_build_progress_columns(result, records),
        "time (s)": [round(record.seconds, 2) for record in records],
    }
    if any(notes := [_get_note(result, record) for record in records]):
        columns["note"] = notes
    return create_table(list(columns), zip(*columns.values(), strict=True))
