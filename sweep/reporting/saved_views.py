"""The MLflow views of a stage: its leaderboard, its charts, and all its trials."""

import math
from collections import defaultdict
from typing import Any

from dashboards import mlflow_views
from dashboards.mlflow_views import Card, SavedView, ViewState
from sweep.analysis.importance import compute_importances, is_numeric
from sweep.naming import to_percentile_metric_name, to_safe_name
from sweep.results.ranking import has_pareto_front
from sweep.results.records import SearchResult, strip_case_labels
from sweep.tracking.leaderboard import PARETO_TAG, RANK_METRIC
from sweep.tracking.run_writer import get_score_metric_name

MAX_PARAM_COLUMNS, MAX_SCATTER_CARDS, MAX_IMAGE_CARDS, MAX_DISTRIBUTION_CARDS = 8, 4, 3, 4
MAX_COLLAPSED_SECTIONS = 20
FLOAT_COLUMN_PX = 215
"""The width of a float with 17 digits and an exponent. MLflow does not round parameters."""
DEFAULT_SECTIONS = ("Model metrics", "test")
"""MLflow's sections for metrics without a prefix, and for the best trial's test metrics."""
ParamValues = dict[str, list[Any]]


def _collect_param_values(result: SearchResult) -> ParamValues:
    """Return the sampled trials' values of each varied parameter, most important first."""
    trial_settings = [record.flat_settings for record in result.records if record.label is None]
    logged_names = {name for settings in trial_settings for name in settings}
    ordered_names = [param.name for param in compute_importances(result).importances]
    names = dict.fromkeys(
        name if name in logged_names else strip_case_labels(name)
        for name in ordered_names + result.get_varied_params()
    )
    return {
        name: [settings.get(name) for settings in trial_settings]
        for name in list(names)[:MAX_PARAM_COLUMNS]
    }


def _format_metric_column(name: str) -> str:
    return f"metrics.`{to_safe_name(name)}`"


def _format_score_column(result: SearchResult, metric: str) -> str:
    return _format_metric_column(get_score_metric_name(result, metric))


def _list_feasibility_conditions(result: SearchResult) -> list[str]:
    """Return the MLflow filter conditions that select complete, feasible trials."""
    return ["tags.outcome = 'complete'"] + [
        f"{_format_score_column(result, bound.metric)} {bound.operator} {bound.value!r}"
        for bound in result.objective_spec.bounds
        if math.isfinite(bound.value)
    ]


def _build_table_state(result: SearchResult, params: ParamValues, tags: list[str]) -> ViewState:
    widths = {f"tags.`{tag}`": 320 if tag == "error" else 110 for tag in tags}
    seed_metrics = next(iter(result.finalist_metrics.values()), {})
    if result.finalists:
        widths[_format_metric_column(RANK_METRIC)] = 130
    widths |= {
        _format_metric_column(name): FLOAT_COLUMN_PX
        for name in seed_metrics
        if name.endswith("/mean")
    }
    for name in {**result.objective_spec.directions, **result.objective_spec.constraints}:
        has_exponent = any("e" in repr(record.metrics.get(name, 0)) for record in result.records)
        widths[_format_score_column(result, name)] = FLOAT_COLUMN_PX if has_exponent else 130
    widths |= {
        f"params.`{to_safe_name(name)}`": FLOAT_COLUMN_PX if float in map(type, values) else 150
        for name, values in params.items()
    }
    return mlflow_views.build_table_state(widths)


def _build_curve_cards(result: SearchResult) -> list[Card]:
    longest = max((record.reports for record in result.records), key=len, default=[])
    if len(longest) < 2 and result.filter_by_state("complete"):
        return []
    loss = ["loss"] if longest and "loss" in longest[-1].metrics else []
    metrics = dict.fromkeys([*result.objective_spec.directions, *loss])
    return [mlflow_views.build_line_card(to_safe_name(name)) for name in metrics]


def _build_param_cards(result: SearchResult, params: ParamValues) -> list[Card]:
    """Use scatter plots rather than MLflow's bar charts, whose labels have only two decimals."""
    primary_metric, *other_metrics = (
        get_score_metric_name(result, name) for name in result.objective_spec.directions
    )
    numeric_params = [to_safe_name(name) for name, values in params.items() if is_numeric(values)]
    cards = [
        mlflow_views.build_scatter_card(metric, primary_metric, x_is_param=False)
        for metric in other_metrics
    ] + [
        mlflow_views.build_scatter_card(name, primary_metric, x_is_param=True)
        for name in numeric_params[:MAX_SCATTER_CARDS]
    ]
    if common := [to_safe_name(name) for name, values in params.items() if None not in values]:
        cards.append(mlflow_views.build_parallel_card(common, primary_metric))
    return cards


def _build_distribution_cards(result: SearchResult) -> list[Card]:
    best = result.get_best_trial()
    names = list(best.percentiles)[:MAX_DISTRIBUTION_CARDS] if best else []
    return [mlflow_views.build_line_card(to_percentile_metric_name(name)) for name in names]


def _build_image_cards(result: SearchResult) -> list[Card]:
    """Build one card for each prefix of the best trial's image keys."""
    if (best := result.get_best_trial()) is None:
        return []
    paths, keys_by_prefix = best.images, defaultdict(list)
    for key in paths:
        keys_by_prefix[key.rpartition("/")[0] or key].append(key)
    cards = []
    for keys in list(keys_by_prefix.values())[:MAX_IMAGE_CARDS]:
        step = next(report.step for report in best.reports if paths[keys[0]] in report.files)
        cards.append(mlflow_views.build_image_card(list(map(to_safe_name, keys)), step))
    return cards


def _list_generated_sections(result: SearchResult) -> list[str]:
    """Return the sections that MLflow generates: one per prefix of the metric and image names."""
    best = result.get_best_trial()
    names = [get_score_metric_name(result, name) for name in result.objective_spec.directions]
    if best:
        names += [*best.metrics, *best.images, *result.finalist_metrics.get(best.number, {})]
    prefixes = {name.rpartition("/")[0] for name in names} - {""}
    return sorted({*DEFAULT_SECTIONS, *prefixes})[:MAX_COLLAPSED_SECTIONS]


def _build_ranking_state(result: SearchResult) -> ViewState:
    """Sort the runs as `rank_trials` does."""
    if result.finalists:
        return mlflow_views.build_sort_state(_format_metric_column(RANK_METRIC), ascending=True)
    metric = result.objective_spec.primary_metric
    is_minimised = result.objective_spec.directions[metric] > 0
    return mlflow_views.build_sort_state(
        _format_score_column(result, metric), ascending=is_minimised
    )


def build_stage_views(result: SearchResult) -> list[SavedView]:
    """Return the views of a stage's main search, starting with its charts.

    Scores from partial training are not comparable, so the leaderboard includes only complete,
    feasible trials. So do the charts, once there is such a trial.
    """
    stage, params = result.stage, _collect_param_values(result)
    collapsed, curve_cards = _list_generated_sections(result), _build_curve_cards(result)
    stage_conditions = [f"tags.stage = '{stage}'"]
    ranked_conditions = stage_conditions + _list_feasibility_conditions(result)
    ranked_state = _build_ranking_state(result) | _build_table_state(
        result, params, [PARETO_TAG] if has_pareto_front(result) else []
    )
    sections = {
        "Distributions": _build_distribution_cards(result),
        "Images": _build_image_cards(result),
        "Learning curves": curve_cards,
        "Settings": _build_param_cards(result, params),
    }
    has_errors = any(record.error for record in result.records)
    all_trials_state = _build_table_state(
        result, params, ["outcome", "error"] if has_errors else ["outcome"]
    ) | mlflow_views.build_chart_state({"Learning curves": curve_cards}, collapsed)

    def create_view(title: str, state: ViewState, conditions: list[str]) -> SavedView:
        query_state = mlflow_views.build_query_state(conditions)
        return SavedView(f"{stage} {title}", state | query_state, shows_charts=title == "charts")

    views = [
        create_view(
            "charts",
            ranked_state | mlflow_views.build_chart_state(sections, collapsed),
            ranked_conditions if result.get_best_trial() else stage_conditions,
        ),
        create_view("leaderboard", ranked_state, ranked_conditions),
        create_view("all trials", all_trials_state, stage_conditions),
    ]
    if has_pareto_front(result):
        front_conditions = [*stage_conditions, f"tags.{PARETO_TAG} = 'yes'"]
        views.append(create_view("Pareto front", ranked_state, front_conditions))
    return views


def build_all_runs_view() -> SavedView:
    """Return the view of a sweep that has not started a search yet."""
    return SavedView("all runs", mlflow_views.build_query_state([]), shows_charts=True)
