"""The HTML report's charts, as plotly.js traces and layouts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dashboards.page_model import Chart
from sweep.analysis.history import list_completions, select_best_so_far
from sweep.analysis.importance import TrialCost, is_numeric, subsample_evenly
from sweep.reporting.axes import (
    MAX_X_TICKS,
    Axis,
    build_axis,
    build_category_axis,
    build_score_axis,
    escape_text,
    format_label,
)
from sweep.results.formatting import (
    format_choice,
    format_param,
    format_progress,
    format_state,
    format_value,
    sort_choices,
)
from sweep.results.ranking import get_seed_mean, has_pareto_front, list_leading_trials
from sweep.results.records import (
    PERCENTILES,
    ReportRecord,
    SearchResult,
    TrialRecord,
    shorten_param_names,
)

Trace = dict[str, Any]
MAX_MARKERS, MAX_CURVES, MAX_POINTS_PER_CURVE, MAX_BOXES = 400, 120, 60, 12
BEST_CURVE_COUNT = 10
"""The number of top trials whose learning curves are drawn in addition to `MAX_CURVES`."""
MAX_CHOICE_TICKS = 12
"""Numeric choices get one evenly spaced tick each, up to this many."""


class TrialStyle(NamedTuple):
    """A colour and a marker symbol. The symbol keeps trials distinguishable in greyscale."""

    colour: str
    symbol: str


STYLES = {
    "pruned": TrialStyle("#8d949c", "x-thin-open"),
    "stopped": TrialStyle("#7a5a3a", "square"),
    "paused": TrialStyle("#3d9455", "square-open"),
    "failed": TrialStyle("#c23b3b", "triangle-down"),
    "running": TrialStyle("#8a5cc2", "triangle-right"),
    "unfinished": TrialStyle("#8a5cc2", "triangle-right-open"),
    "infeasible": TrialStyle("#8d949c", "circle-open"),
    "complete": TrialStyle("#2a6fb0", "circle"),
    "best": TrialStyle("#d9730d", "star"),
    "Pareto front": TrialStyle("#d9730d", "diamond"),
}
"""The style of each trial category, in drawing order."""
MAX_LEADING_MARKERS = 100


class TrialPoint(NamedTuple):
    """The position of one trial's marker."""

    record: TrialRecord
    x: Any
    y: float
    note: str = ""
    """Text that follows the score when the pointer is over the marker."""


def _subsample_keeping_last[T](items: Sequence[T], max_count: int) -> list[T]:
    return subsample_evenly(items[::-1], max_count)[::-1]


def _build_chart(traces: list[Trace], x_axis: Axis, y_axis: Axis, height_px: int = 320) -> Chart:
    layout = {"xaxis": x_axis, "yaxis": y_axis, "height": height_px}
    return {"data": [trace for trace in traces if trace.get("y")], "layout": layout}


class _TrialMarkers:
    """Assigns each trial of a search to a key of `STYLES`, and draws its marker."""

    def __init__(self, result: SearchResult, *, is_sweep_running: bool = True) -> None:
        self._result, self._is_sweep_running = result, is_sweep_running
        self._leading_numbers = {record.number for record in list_leading_trials(result)}

    def classify(self, record: TrialRecord) -> str:
        if record.number in self._leading_numbers:
            return "Pareto front" if has_pareto_front(self._result) else "best"
        is_complete, objective_spec = record.state == "complete", self._result.objective_spec
        if is_complete and not objective_spec.is_feasible(record.metrics):
            return "infeasible"
        return format_state(record.state, is_sweep_running=self._is_sweep_running)

    def _format_hover_text(self, point: TrialPoint) -> str:
        result, record = self._result, point.record
        metric = result.objective_spec.primary_metric
        score = f"{result.format_trial_name(record)}: {metric} {format_value(point.y)}"
        if record.state != "complete" or result.objective_spec.aggregate == "best":
            score += f" {format_progress(result, record)}"
        mean = get_seed_mean(result, record, metric)
        mean_note = "" if mean is None else f"mean over seeds: {format_value(mean)}"
        return "<br>".join(map(escape_text, filter(None, [score, mean_note, point.note])))

    def build_traces(self, points: list[TrialPoint]) -> list[Trace]:
        """Return one trace per category. The leading trials are subsampled separately."""
        leading_points = [point for point in points if point.record.number in self._leading_numbers]
        other_points = [
            point for point in points if point.record.number not in self._leading_numbers
        ]
        visible_points = _subsample_keeping_last(other_points, MAX_MARKERS)
        visible_points += _subsample_keeping_last(leading_points, MAX_LEADING_MARKERS)
        groups: dict[str, list[TrialPoint]] = {category: [] for category in STYLES}
        for point in visible_points:
            groups[self.classify(point.record)].append(point)
        size = 7 if len(visible_points) < 100 else 5
        return [
            {
                "name": category,
                "uid": f"markers-{index}",
                "legendgroup": category,
                "mode": "markers",
                "marker": {
                    "color": STYLES[category].colour,
                    "symbol": STYLES[category].symbol,
                    "size": {"best": 13, "Pareto front": size + 2}.get(category, size),
                },
                "x": [point.x for point in group],
                "y": [point.y for point in group],
                "hovertext": list(map(self._format_hover_text, group)),
                "hoverinfo": "text",
            }
            for index, (category, group) in enumerate(groups.items())
        ]


def _build_line_trace(name: str, xs: list, ys: list, **style: Any) -> Trace:
    return {"name": name, "mode": "lines", "x": xs, "y": ys, "line": style, "hoverinfo": "skip"}


def _choose_time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and length in seconds of the largest unit that fits twice in `seconds`."""
    units = (("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))


def _list_scored_reports(record: TrialRecord, metric: str) -> list[ReportRecord]:
    return [
        report for report in record.reports if not math.isnan(report.metrics.get(metric, math.nan))
    ]


def _get_scored_report(record: TrialRecord, metric: str) -> ReportRecord:
    """Return the report that scores the trial, or if that is NaN, its last finite one."""
    report = record.scored_report
    if report and not math.isnan(report.metrics.get(metric, math.nan)):
        return report
    return _list_scored_reports(record, metric)[-1]


def _get_best_scores(result: SearchResult) -> list[float]:
    """Return a list with the best trial's primary score, or an empty list if there is none."""
    best = result.get_best_trial()
    return [best.metrics[result.objective_spec.primary_metric]] if best else []


def build_progress_chart(result: SearchResult) -> Chart | None:
    """Plot the best score so far against compute time. Return None if no trial is feasible."""
    completions, total_s = list_completions(result)
    best_so_far = select_best_so_far(result, completions)
    if not best_so_far:
        return None
    metric = result.objective_spec.primary_metric
    resource, device = ("gpus", "GPU") if result.resources.get("gpus") else ("cpus", "CPU")
    device_count = result.resources.get(resource, 1)
    unit, unit_s = _choose_time_unit(total_s * device_count)
    scale = device_count / unit_s

    scores = [completion.record.metrics[metric] for completion in best_so_far]
    times = [scale * completion.cumulative_s for completion in best_so_far] + [scale * total_s]
    colour = STYLES["best"].colour
    traces = [
        _build_line_trace("best so far", times, [*scores, scores[-1]], shape="hv", color=colour)
    ]
    required_scores = [scores[-1]]
    if baseline := result.get_baseline():
        score = baseline.metrics[metric]
        required_scores.append(score)
        traces.append(
            _build_line_trace("baseline", [0, times[-1]], [score] * 2, dash="dot", color="#5c6670")
        )
    points = [
        TrialPoint(record, scale * cumulative_s, record.metrics[metric])
        for record, cumulative_s in completions
    ]
    x_axis = build_axis(f"{device} {unit}") | {"rangemode": "tozero"}
    y_axis = build_score_axis(metric, [point.y for point in points], required_scores)
    return _build_chart(traces + _TrialMarkers(result).build_traces(points), x_axis, y_axis)


def build_learning_curve_chart(result: SearchResult, *, is_sweep_running: bool) -> Chart | None:
    """Plot the primary metric against the step. Return None if no trial reported it twice."""
    metric, ranked = result.objective_spec.primary_metric, result.rank_trials()
    markers = _TrialMarkers(result, is_sweep_running=is_sweep_running)
    records = [*_subsample_keeping_last(result.records, MAX_CURVES), *ranked[:BEST_CURVE_COUNT]]
    # The curves of one category share a trace, in which None separates them.
    lines: dict[str, tuple[list, list]] = {category: ([], []) for category in STYLES}
    score_points, max_point_count = [], 0
    for record in {record.number: record for record in records}.values():
        reports = _list_scored_reports(record, metric)
        if reports := _subsample_keeping_last(reports, MAX_POINTS_PER_CURVE):
            steps, scores = lines[markers.classify(record)]
            steps += [*(report.step for report in reports), None]
            scores += [*(report.metrics[metric] for report in reports), None]
            scored = _get_scored_report(record, metric)
            score_points.append(TrialPoint(record, scored.step, scored.metrics[metric]))
            max_point_count = max(max_point_count, len(reports))
    if max_point_count < 2:
        return None
    traces = [
        _build_line_trace(
            category, *line, color=STYLES[category].colour, width=2.5 if category == "best" else 1
        )
        | {"showlegend": False, "legendgroup": category}
        for category, line in lines.items()
    ]
    all_scores = [score for _, scores in lines.values() for score in scores if score is not None]
    y_axis = build_score_axis(metric, all_scores, _get_best_scores(result))
    traces += markers.build_traces(score_points)
    x_axis = build_axis("runs") | {"dtick": 1} if result.run_labels else build_axis("step")
    return _build_chart(traces, x_axis, y_axis)


def build_metric_chart(record: TrialRecord, metric: str) -> Chart:
    """Plot one trial's `metric` against the step."""
    reports = _subsample_keeping_last(_list_scored_reports(record, metric), MAX_MARKERS)
    scores = [report.metrics[metric] for report in reports]
    trace = {
        "name": format_label(metric),
        "mode": "lines+markers",
        "x": [report.step for report in reports],
        "y": scores,
        "line": {"color": STYLES["complete"].colour},
        "marker": {"size": 4},
        "showlegend": False,
    }
    return _build_chart([trace], build_axis("step"), build_axis(metric, scores), height_px=250)


def _list_measured_points(
    result: SearchResult, name: str, costs: list[TrialCost]
) -> list[TrialPoint]:
    """Return each trial's latest measured score. A projected final score is only its `note`."""
    metric = result.objective_spec.primary_metric
    direction = result.objective_spec.directions[metric]
    trials = [
        (record, _get_scored_report(record, metric).metrics[metric], direction * cost)
        for record, cost in costs
        if name in record.params and math.isfinite(cost)
    ]
    scores = [score for _, score, _ in trials]
    low, high = min(scores, default=0), max(scores, default=0)
    points = []
    for record, score, projection in trials:
        # A projection outside the measured range may be impossible, such as a negative loss.
        is_projected = record.state != "complete" and projection != score
        note = f"projected final {metric}: {format_value(projection)}"
        has_note = is_projected and low <= projection <= high
        points.append(TrialPoint(record, record.params[name], score, note if has_note else ""))
    return points


def build_param_chart(
    result: SearchResult, name: str, costs: list[TrialCost], *, is_sweep_running: bool
) -> Chart:
    """Plot the measured scores of the trials in `costs` against the parameter `name`."""
    points, bounds = _list_measured_points(result, name, costs), result.bounds.get(name)
    values = [point.x for point in points]
    short_name = shorten_param_names(result.get_varied_params())[name]
    choices = [] if bounds and is_numeric(values) else sort_choices(values)
    if not choices or (len(choices) > MAX_CHOICE_TICKS and is_numeric(values)):
        limits = [bounds.low, bounds.high] if bounds else []
        x_axis = build_axis(short_name, limits if bounds and bounds.log else (), log=True)
        x_axis |= {"autorangeoptions": {"include": limits}} if limits else {}
    else:
        labels = {format_choice(choice): format_label(format_param(choice)) for choice in choices}
        x_axis = build_category_axis(short_name, list(dict.fromkeys(labels.values())))
        points = [point._replace(x=labels[format_choice(point.x)]) for point in points]
    metric = result.objective_spec.primary_metric
    y_axis = build_score_axis(metric, [point.y for point in points], _get_best_scores(result))
    traces = _TrialMarkers(result, is_sweep_running=is_sweep_running).build_traces(points)
    return _build_chart(traces, x_axis, y_axis, height_px=250)


def build_pareto_chart(result: SearchResult) -> Chart:
    """Plot the first objective against the second, and mark the Pareto front."""
    y_metric, x_metric, *_ = result.objective_spec.directions
    points = []
    for record in result.rank_trials():
        x, y = record.metrics[x_metric], record.metrics[y_metric]
        points.append(TrialPoint(record, x, y, f"{x_metric} {format_value(x)}"))
    front = result.compute_pareto_front()
    xs, ys = ([record.metrics[metric] for record in front] for metric in (x_metric, y_metric))
    traces = _TrialMarkers(result).build_traces(points)
    if len(result.objective_spec.directions) == 2:  # With more, the front is not a curve.
        line = _build_line_trace("Pareto front", xs, ys, color=STYLES["best"].colour, width=1)
        traces.insert(0, line | {"showlegend": False, "legendgroup": "Pareto front"})
    x_axis = build_score_axis(x_metric, [point.x for point in points], xs, MAX_X_TICKS)
    y_axis = build_score_axis(y_metric, [point.y for point in points], ys)
    return _build_chart(traces, x_axis, y_axis)


def build_distribution_chart(result: SearchResult, name: str) -> Chart:
    """Draw a box plot of the distribution `name` for the best trials and the baseline."""
    candidates = [*result.rank_trials()[:MAX_BOXES], result.get_baseline()]
    records = {
        record.number: record for record in candidates if record and name in record.percentiles
    }.values()
    box_percentiles = {"lowerfence": 5, "q1": 25, "median": 50, "q3": 75, "upperfence": 95}
    statistics = {
        key: [record.percentiles[name][PERCENTILES.index(percentile)] for record in records]
        for key, percentile in box_percentiles.items()
    }
    labels = [format_label(result.format_trial_name(record)) for record in records]
    trace = {
        "type": "box",
        "name": "",
        "y": labels,
        **statistics,
        "orientation": "h",
        "marker": {"color": STYLES["complete"].colour},
        "showlegend": False,
    }
    y_axis = {"type": "category", "autorange": "reversed", "automargin": True}
    return _build_chart([trace], build_axis(name), y_axis, height_px=90 + 28 * len(labels))
