"""The public JSON documents that describe a sweep and its best trials."""

from collections.abc import Callable
from typing import Any

from sweep.results.ranking import has_pareto_front
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import StageSummary, select_stage_summaries
from sweep.study.reader import StoredSweep

RunIdLookup = Callable[[str], str | None]
"""Maps a trial's store prefix to its MLflow run id, or to None if it has no run."""


def _serialize_trial(
    result: SearchResult,
    record: TrialRecord,
    stage_summaries: dict[str, StageSummary],
    find_run_id: RunIdLookup,
) -> dict[str, Any]:
    metrics = record.metrics | result.finalist_metrics.get(record.number, {})
    summaries = select_stage_summaries(stage_summaries, result.stage)
    if summaries and record is result.get_best_trial():
        for summary in summaries:
            metrics |= summary.metrics
    return {
        "number": record.number,
        "run_id": find_run_id(result.get_trial_prefix(record)),
        "params": record.settings,
        "metrics": metrics,
    }


def serialize_best_trial(
    result: SearchResult, stage_summaries: dict[str, StageSummary], find_run_id: RunIdLookup
) -> dict[str, Any] | None:
    """Return a search's best trial in the form that `--json` and `sweep.search` share.

    Args:
        result: A stage's main search.
        stage_summaries: The sweep's stage summaries, which hold metrics such as test scores.
        find_run_id: The lookup of MLflow run ids.

    Returns:
        The trial's `number`, `run_id`, `params` (all of its settings, nested) and `metrics`, or
        None if no trial is complete and feasible. With several objectives, it is best on the first.
    """
    best = result.get_best_trial()
    return _serialize_trial(result, best, stage_summaries, find_run_id) if best else None


def _serialize_stage(
    result: SearchResult, stage_summaries: dict[str, StageSummary], find_run_id: RunIdLookup
) -> dict[str, Any]:
    """Return a stage's trial counts and best trial, and any Pareto front or stop reason."""
    stage: dict[str, Any] = {
        "trials": result.count_states(),
        "best": serialize_best_trial(result, stage_summaries, find_run_id),
    }
    if result.stop_reason:
        stage["stop_reason"] = result.stop_reason
    if has_pareto_front(result):
        stage["pareto_front"] = [
            _serialize_trial(result, record, stage_summaries, find_run_id)
            for record in result.compute_pareto_front()
        ]
    return stage


def serialize_sweep(sweep: StoredSweep, find_run_id: RunIdLookup) -> dict[str, Any]:
    """Return the document that `sweep run --json` and `sweep status --json` print."""
    summaries, comparison = sweep.load_stage_summaries(), sweep.load_comparison()
    stages = {
        stage: _serialize_stage(result, summaries, find_run_id)
        for stage, result in sweep.stages.items()
    }
    usage = sweep.header.device_usage
    return {
        "verdict": comparison and comparison.to_json(),
        "name": sweep.name,
        "state": sweep.state,
        "stages": stages,
        "device_usage": usage and {"device": usage.device, "seconds": usage.sum_activities()},
    }


def serialize_sweep_overview(sweep: StoredSweep, find_run_id: RunIdLookup) -> dict[str, Any]:
    """Return one sweep's entry in `sweep list --json` and `sweep compare --json`."""
    summaries = sweep.load_stage_summaries()
    stages = {
        stage: {
            **_serialize_stage(result, summaries, find_run_id),
            "budget": result.budget,
            "total_reports": result.total_reports,
            "seconds": result.seconds,
        }
        for stage, result in sweep.stages.items()
    }
    return {
        "name": sweep.name,
        "state": sweep.state,
        "last_started": sweep.header.start_time,
        "stages": stages,
    }
