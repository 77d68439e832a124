"""Preparation of a sweep's MLflow experiment for viewing: its ranking and its saved views."""

import logging

from dashboards.mlflow_views import SavedView
from sweep.errors import SweepFailed
from sweep.reporting.saved_views import build_all_runs_view, build_stage_views
from sweep.reporting.summary_builder import build_search_groups
from sweep.results.sweep_summary import SearchGroup
from sweep.study.reader import StoredSweep
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.experiment import MlflowExperiment
from sweep.tracking.leaderboard import complete_params, log_ranking
from sweep.tracking.run_writer import interrupt_abandoned_runs

logger = logging.getLogger(__name__)

TRAINING_PARAM_PREFIX = "train."
"""Precedes the settings of the trial that trained a best trial's weights."""


def build_saved_views(groups: list[SearchGroup]) -> list[SavedView]:
    """Return the views of every search. The first has the main result and its charts."""
    results = [result for group in groups for result in reversed(group.searches)]
    views = [view for result in results for view in build_stage_views(result)]
    return views or [build_all_runs_view()]


def log_results(experiment: MlflowExperiment, groups: list[SearchGroup]) -> None:
    """Add each search's ranking to its runs, and to a refined model's run its training settings."""
    for group in groups:
        for result in group.searches:
            log_ranking(experiment, result)
        training_settings = group.best_trial.training_settings
        if training_settings and (best := group.result.get_best_trial()):
            settings = group.result.resolve_settings(best) | {
                f"{TRAINING_PARAM_PREFIX}{path}": value for path, value in training_settings.items()
            }
            complete_params(experiment, group.result, best, settings)


def save_views(sweep: StoredSweep) -> dict[str, str]:
    """Bring the sweep's MLflow views up to date, and return their URL paths by name.

    The first view is the one to open. Whatever MLflow rejects is skipped with a warning.
    """
    experiment = MlflowExperiment.find(connect_to_mlflow(), sweep.name, sweep.header.prefix)
    if experiment is None:
        return {}
    state, paths = sweep.state, {}
    groups = build_search_groups(sweep, state)
    try:
        if state.startswith("stopped"):
            interrupt_abandoned_runs(experiment, sweep.header.prefix)
        log_results(experiment, groups)
    except SweepFailed as error:
        logger.warning("Some MLflow runs are out of date: %s", error)
    for view in build_saved_views(groups):
        try:
            experiment.set_tag(view.tag_name, view.tag_value)
            paths[view.name] = view.get_url_path(experiment.id)
        except SweepFailed as error:
            logger.warning("Skipping the MLflow view %r: %s", view.name, error)
    return paths
