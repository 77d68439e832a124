"""What MLflow needs to rank trials as the HTML report does, which is known only after a search."""

import functools
import time
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Metric, Run, RunTag

from sweep.naming import to_safe_name
from sweep.results.ranking import has_pareto_front
from sweep.results.records import SearchResult, TrialRecord
from sweep.tracking.client import call_mlflow
from sweep.tracking.experiment import KEY_TAG, MlflowExperiment, is_active
from sweep.tracking.run_writer import log_missing_params

RANK_METRIC = "leaderboard_rank"
"""A trial's rank in a search whose finalists are ranked by their mean over seeds."""
PARETO_TAG = "pareto_front"
MAX_RANKED_RUNS = 100
"""Each rank is one request, so only MLflow's first page of runs gets `RANK_METRIC`."""


def _log_changes(
    experiment: MlflowExperiment, run: Run, metrics: Mapping[str, float], tags: Mapping[str, str]
) -> None:
    """Log the values that differ from those of `run`. MLflow shows a metric's latest value."""
    time_ms = int(1000 * time.time())
    changed_metrics = [
        Metric(name, value, time_ms, 0)
        for name, value in metrics.items()
        if run.data.metrics.get(name) != value
    ]
    changed_tags = [RunTag(*tag) for tag in tags.items() if run.data.tags.get(tag[0], "") != tag[1]]
    if changed_metrics or changed_tags:
        log_batch = functools.partial(experiment.client.log_batch, run.info.run_id)
        call_mlflow(lambda: log_batch(metrics=changed_metrics, tags=changed_tags))


def log_ranking(experiment: MlflowExperiment, result: SearchResult) -> None:
    """Record the finalists' means and ranks, and the Pareto front, if the search has them."""
    if not (result.finalists or has_pareto_front(result)):
        return
    runs = {
        run.data.tags[KEY_TAG]: run
        for run in experiment.search_runs_by_prefix(result.prefix)
        if is_active(run)
    }
    front = {record.number for record in result.compute_pareto_front()}
    ranks = {record.number: rank for rank, record in enumerate(result.rank_trials(), 1)}
    for record in result.filter_by_state("complete"):
        if (run := runs.get(result.get_trial_prefix(record))) is None:
            continue
        seed_metrics = result.finalist_metrics.get(record.number, {})
        metrics = {to_safe_name(name): value for name, value in seed_metrics.items()}
        rank = ranks.get(record.number) if result.finalists else None
        if rank and (rank <= MAX_RANKED_RUNS or RANK_METRIC in run.data.metrics):
            metrics[RANK_METRIC] = rank
        is_on_front = has_pareto_front(result) and record.number in front
        _log_changes(experiment, run, metrics, {PARETO_TAG: "yes" if is_on_front else ""})


def complete_params(
    experiment: MlflowExperiment,
    result: SearchResult,
    record: TrialRecord,
    settings: Mapping[str, Any],
) -> None:
    """Log those of `settings`, by dotted path, that the trial's run has no parameter for."""
    runs = experiment.search_runs(f"tags.`{KEY_TAG}` = '{result.get_trial_prefix(record)}'")
    for run in filter(is_active, runs):
        log_missing_params(experiment.client, run, settings)
