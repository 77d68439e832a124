"""The paper's ablation analysis, which compares a search's named baselines on `select`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from dashboards import plots
from ipd.statistics import bootstrap_mean, simulate_test_sets
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ReportSection, StageSummary
from sweep.stages.decomposition.comparison import format_interval
from sweep.stages.decomposition.evaluator import Evaluator
from sweep.stages.decomposition.scores import (
    SampleScores,
    load_trusted_model,
    read_artifact,
    select_diagnostic_columns,
)
from sweep.stages.promotion_policy import classify_difference

if TYPE_CHECKING:
    from sweep.session import SweepSession


def _list_complete_baselines(result: SearchResult) -> list[TrialRecord]:
    """Return each baseline's latest trial if it is complete, in the order of the spec."""
    latest = {record.label: record for record in result.records if record.is_baseline}
    return [record for record in latest.values() if record.state == "complete"]


def _score_with_next_dither_seed(
    sweep: SweepSession, evaluator: Evaluator, result: SearchResult, record: TrialRecord
) -> pd.Series:
    """Score a trial's model with different tile offsets, which is the paper's measure of noise."""
    model, metric = read_artifact(sweep.store, result, record), result.objective_spec.primary_metric
    inference = load_trusted_model(model).inference
    scores = evaluator.score(
        model,
        metric,
        "select",
        record.metrics.get("threshold"),
        inference=replace(inference, dither_seed=(inference.dither_seed + 1) % 2**32),
        name=result.format_trial_name(record),
    )
    return scores.table[metric]


def _plot_test_sets(series: dict[str, pd.Series], label: str, *, mark_zero: bool = False) -> bytes:
    set_means = {name: simulate_test_sets(values.to_numpy()) for name, values in series.items()}
    return plots.render_box_plot(set_means, label, zero=mark_zero)


def compare_baselines(
    sweep: SweepSession, evaluator: Evaluator, result: SearchResult
) -> StageSummary:
    """Compare each complete baseline of `result` with the first, in a table and two box plots."""
    records, metric = _list_complete_baselines(result), result.objective_spec.primary_metric
    if len(records) < 2:
        return StageSummary([])
    scores = {
        str(record.label): SampleScores.from_trial(sweep.store, result, record)
        for record in records
    }
    series = {label: scores[label].table[metric] for label in scores}
    reference_label, reference = next(iter(scores.items()))
    reference_series = series[reference_label]

    dithered = _score_with_next_dither_seed(sweep, evaluator, result, records[0])
    effects = {"different dither_seed": dithered.reindex(reference_series.index) - reference_series}
    effects |= {
        label: values - reference_series
        for label, values in series.items()
        if label != reference_label
    }

    rows: list[dict[str, Any]] = []
    for record, candidate in zip(records, scores.values(), strict=True):
        interval = outcome = ""
        if candidate is not reference:
            difference = bootstrap_mean(
                candidate.values, reference.values, weights=reference.weights
            )
            interval = format_interval(difference, "+")
            outcome = classify_difference(difference.low, difference.high)
        rows.append(
            {
                "model": record.label,
                metric: record.metrics[metric],
                f"minus {reference_label} (95% CI)": interval,
                "result": outcome,
                **select_diagnostic_columns(record.metrics),
            }
        )

    title = f"Baselines of {result.stage}"
    table_text = (
        f"Scored on {reference.describe_samples('select')} with one seed each, at each model's "
        f"best threshold if the metric has one. Intervals bootstrap the {reference.sample_noun}."
    )
    sets_text = (
        "The 50 simulated test sets overlap, so the notches are not a significance test. "
        "Use the table's intervals for that."
    )
    effects_text = (
        f"Each model's score minus that of {reference_label}, on each simulated test set. "
        "Negative is better."
    )
    sets_plot = _plot_test_sets(series, metric)
    effects_plot = _plot_test_sets(effects, f"{metric} minus {reference_label}", mark_zero=True)
    return StageSummary(
        [
            ReportSection("settings", title, table_text, rows, in_summary=True),
            ReportSection("settings", f"{title}: simulated test sets", sets_text, image=sets_plot),
            ReportSection(
                "settings", f"{title}: treatment effects", effects_text, image=effects_plot
            ),
        ]
    )
