"""Synchronisation of each trial's MLflow run with its record in the study."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_IMAGES

from sweep.environment import parse_sqlite_path
from sweep.errors import ServiceUnavailableError, format_error
from sweep.naming import PERCENTILES_SUFFIX, to_percentile_metric_name, to_safe_name
from sweep.results.records import (
    PERCENTILES,
    TERMINAL_STATES,
    ReportRecord,
    SearchResult,
    State,
    TrialRecord,
)
from sweep.storage.logs import LogReader
from sweep.storage.object_store import ObjectStore
from sweep.tracking.artifacts import CHART_IMAGES_PREFIX, collect_artifacts
from sweep.tracking.client import call_mlflow
from sweep.tracking.experiment import (
    KEY_TAG,
    SUPERSEDED,
    USER_LOGS_TAG,
    MlflowExperiment,
    is_active,
)
from sweep.tracking.mlflow_internals import FinishedRun, insert_run

RUN_STATUSES = {
    "running": "RUNNING",
    "paused": "SCHEDULED",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
    "stopped": "KILLED",
}
LOG_FILE = "trial-output.txt"
MetricCoordinates = tuple[int, int]
"""A report's timestamp in milliseconds and its step, which identify its metrics in MLflow."""


def _get_metric_coordinates(report: ReportRecord) -> MetricCoordinates:
    return int(1000 * report.time), report.step


def _to_metrics(reports: list[ReportRecord]) -> list[Metric]:
    return [
        Metric(to_safe_name(name), value, *_get_metric_coordinates(report))
        for report in reports
        for name, value in report.metrics.items()
    ]


def get_score_metric_name(result: SearchResult, metric: str) -> str:
    """Return the MLflow metric whose latest value is a complete trial's score on `metric`."""
    has_best_step = result.objective_spec.aggregate == "best"
    return to_safe_name(f"{metric}/best" if has_best_step else metric)


def _get_summary_metrics(result: SearchResult, record: TrialRecord, state: State) -> list[Metric]:
    """Return a complete trial's distributions, and its scores if its best step gives them.

    MLflow has no chart of distributions, but it can plot a metric's steps for many runs at once,
    so each step is a percentile. It sorts and filters runs only by a metric's latest value.
    """
    if state != "complete":
        return []
    end_time_ms, spec = _get_end_time_ms(record.reports, state), result.objective_spec
    percentiles = [
        Metric(to_percentile_metric_name(name), value, end_time_ms, percent)
        for name, values in record.percentiles.items()
        for percent, value in zip(PERCENTILES, values, strict=True)
    ]
    scores = [
        Metric(name, record.metrics[metric], *_get_metric_coordinates(record.reports[-1]))
        for metric in {**spec.directions, **spec.constraints}
        if (name := get_score_metric_name(result, metric)) != to_safe_name(metric)
    ]
    return percentiles + scores


def to_params(settings: Mapping[str, Any]) -> list[Param]:
    """Convert settings, by dotted path, to MLflow parameters."""
    return [
        Param(to_safe_name(name), value if isinstance(value, str) else json.dumps(value))
        for name, value in settings.items()
    ]


def log_missing_params(client: MlflowClient, run: Run, settings: Mapping[str, Any]) -> None:
    """Log those of `settings`, by dotted path, that `run` has no parameter for."""
    if params := [param for param in to_params(settings) if param.key not in run.data.params]:
        call_mlflow(lambda: client.log_batch(run.info.run_id, params=params))


def _get_outcome_tags(record: TrialRecord, state: State) -> list[RunTag]:
    error = [RunTag("error", record.error or "")] if state in ("failed", "stopped") else []
    return [RunTag("outcome", state), *error]


def _get_start_time(reports: list[ReportRecord]) -> float:
    return reports[0].time - reports[0].seconds if reports else time.time()


def _get_end_time_ms(reports: list[ReportRecord], state: State) -> int:
    return int(1000 * (reports[-1].time if reports and state != "failed" else time.time()))


@dataclass(slots=True)
class _RunState:
    """What the writer knows about an existing run."""

    id: str
    outcome: str | None
    """The outcome tag; None if a crash may have left the run incomplete; or `deleted`."""
    coordinates: frozenset[MetricCoordinates] = frozenset()
    """The coordinates of the run's metrics. They are discarded when its trial ends."""
    written_report_count: int = 0


class RunWriter:
    """Creates and updates the runs of a sweep's trials. A run's key is its trial's store prefix."""

    def __init__(
        self,
        experiment: MlflowExperiment,
        store: ObjectStore,
        release: str,
        warn: Callable[[str], None],
    ) -> None:
        self._experiment, self._client, self._store = experiment, experiment.client, store
        self._release, self._warn = release, warn
        self._runs: dict[str, _RunState] = {}

    def load_existing_runs(self, result: SearchResult) -> None:
        """Read the state of the runs that the search already has."""
        for run in list(self._experiment.search_runs_by_prefix(result.prefix)):
            key, outcome = run.data.tags[KEY_TAG], run.data.tags.get("outcome", "")
            if outcome == SUPERSEDED:
                if is_active(run):
                    self.supersede(run.info.run_id)
            elif not is_active(run):
                self._runs.setdefault(key, _RunState(run.info.run_id, "deleted"))
            elif outcome in TERMINAL_STATES and run.info.status == RUN_STATUSES[outcome]:
                self._runs[key] = _RunState(run.info.run_id, outcome)
            else:
                known_outcome = (
                    outcome if (outcome, run.info.status) == ("paused", "SCHEDULED") else None
                )
                self._runs[key] = _RunState(
                    run.info.run_id, known_outcome, self._read_metric_coordinates(run)
                )

    def _read_metric_coordinates(self, run: Run) -> frozenset[MetricCoordinates]:
        history = functools.partial(self._client.get_metric_history, run.info.run_id)
        return frozenset(
            (metric.timestamp, metric.step)
            for name in run.data.metrics
            if not name.endswith(PERCENTILES_SUFFIX)
            for metric in call_mlflow(functools.partial(history, name))
        )

    def forget(self, key: str) -> None:
        """Make the next `write` of the trial `key` create a new run."""
        self._runs.pop(key, None)

    def write(self, result: SearchResult, record: TrialRecord) -> None:
        """Create or update the trial's run, unless a user has deleted it."""
        # The runner may be updating the record. Read the state first: once it is terminal, the
        # reports are final.
        key = result.get_trial_prefix(record)
        state = record.state
        reports = list(record.reports)
        run = self._runs.get(key)
        if run and (
            run.outcome == "deleted" or (run.outcome == state and state in TERMINAL_STATES)
        ):
            return
        coordinates = frozenset(map(_get_metric_coordinates, reports))
        if run and not run.coordinates <= coordinates:
            if self._has_user_logs(run.id):
                run.written_report_count = 0
            else:
                self.supersede(run.id)
                self.forget(key)
                run = None
        if (
            run is None
            and state in TERMINAL_STATES
            and (run_id := self._insert_finished_run(result, record))
        ):
            self._runs[key] = _RunState(run_id, state)
            return
        if run is None:
            tags, start_time = self._get_initial_tags(result, record), _get_start_time(reports)
            run_id = self._experiment.create_run(
                key, result.format_trial_name(record), tags, start_time
            )
            run = self._runs[key] = _RunState(run_id, "running")
        run.coordinates = coordinates
        self._log_reports(run, result, record, state, reports[run.written_report_count :])
        run.written_report_count = len(reports)
        if state != "running" and result.defaults:
            self._log_defaults(run.id, result, record)
        self._set_status(run, state, reports)

    def _get_initial_tags(self, result: SearchResult, record: TrialRecord) -> dict[str, str]:
        tags = {"stage": result.stage, "code": self._release}
        if record.rerun_of is not None:
            tags["rerun_of"] = result.format_trial_name(result.records[record.rerun_of])
        if record.continued_from is not None:
            tags["continues"] = result.format_trial_name(result.records[record.continued_from])
        return tags

    def _insert_finished_run(self, result: SearchResult, record: TrialRecord) -> str | None:
        """Create the run of an ended trial in one transaction, and return its id.

        Return None if the client must be used instead: the trial has files or a log, the tracking
        store is not SQLite, or the insertion failed.
        """
        key, state, reports = result.get_trial_prefix(record), record.state, record.reports
        has_files = state == "failed" or any(report.files for report in reports)
        if has_files or not parse_sqlite_path(self._client.tracking_uri):
            return None
        initial_tags = self._get_initial_tags(result, record) | {KEY_TAG: key}
        run = FinishedRun(
            name=result.format_trial_name(record),
            status=RUN_STATUSES[state],
            start_time_ms=int(1000 * _get_start_time(reports)),
            end_time_ms=_get_end_time_ms(reports, state),
            metrics=_to_metrics(reports) + _get_summary_metrics(result, record, state),
            params=to_params(result.resolve_settings(record)),
            tags=[
                *(RunTag(*tag) for tag in initial_tags.items()),
                *_get_outcome_tags(record, state),
            ],
        )
        with contextlib.suppress(Exception):  # The client then retries, or reports the error.
            if not LogReader(self._store, key).read():
                return insert_run(self._client, self._experiment.id, run)
        return None

    def _has_user_logs(self, run_id: str) -> bool:
        return USER_LOGS_TAG in call_mlflow(lambda: self._client.get_run(run_id)).data.tags

    def supersede(self, run_id: str) -> None:
        """Delete a run that must be replaced, since MLflow cannot delete a metric or parameter."""
        with self._warn_on_error("the deletion of a superseded run"):
            call_mlflow(lambda: self._client.set_tag(run_id, "outcome", SUPERSEDED))
            call_mlflow(lambda: self._client.set_terminated(run_id, "KILLED"))
            call_mlflow(lambda: self._client.delete_run(run_id))

    def _log_reports(
        self,
        run: _RunState,
        result: SearchResult,
        record: TrialRecord,
        state: State,
        new_reports: list[ReportRecord],
    ) -> None:
        key, tags = result.get_trial_prefix(record), _get_outcome_tags(record, state)
        with self._warn_on_error("a trial's files"):
            files = collect_artifacts(
                self._store, key, new_reports, failed=state == "failed", warn=self._warn
            )
            if state != "running" and (log := LogReader(self._store, key).read()):
                files[LOG_FILE] = log
            if files:
                self._experiment.log_files(run.id, files)
            if any(name.startswith(CHART_IMAGES_PREFIX) for name in files):
                tags.append(RunTag(MLFLOW_LOGGED_IMAGES, "True"))
        params = [] if run.written_report_count else to_params(record.flat_settings)
        metrics = _to_metrics(new_reports) + _get_summary_metrics(result, record, state)
        self._log_batch(run.id, {"metrics": metrics, "params": params, "tags": tags})

    def _log_defaults(self, run_id: str, result: SearchResult, record: TrialRecord) -> None:
        """Log the defaults after the trial has run, so that parameters that it logs prevail."""
        with self._warn_on_error("a trial's default settings"):
            run = call_mlflow(lambda: self._client.get_run(run_id))
            log_missing_params(self._client, run, result.resolve_settings(record))

    def _log_batch(self, run_id: str, parts: Mapping[str, list]) -> None:
        """Log one batch. If MLflow rejects it, log each part separately to save the valid ones."""
        log = functools.partial(self._client.log_batch, run_id)
        try:
            call_mlflow(functools.partial(log, **parts))
        except ServiceUnavailableError:
            raise
        except Exception:
            self._experiment.restore_if_deleted()
            for field_name, items in parts.items():
                with self._warn_on_error(f"a trial's {field_name}"):
                    call_mlflow(functools.partial(log, **{field_name: items}))

    def _set_status(self, run: _RunState, state: State, reports: list[ReportRecord]) -> None:
        if state != "running":
            end_time_ms = _get_end_time_ms(reports, state)
            call_mlflow(
                lambda: self._client.set_terminated(run.id, RUN_STATUSES[state], end_time_ms)
            )
            run.coordinates = frozenset() if state in TERMINAL_STATES else run.coordinates
        elif run.outcome != "running":
            call_mlflow(lambda: self._client.update_run(run.id, "RUNNING"))
        run.outcome = state

    @contextlib.contextmanager
    def _warn_on_error(self, description: str) -> Iterator[None]:
        try:
            yield
        except ServiceUnavailableError:
            raise
        except Exception as error:
            self._warn(f"skipped {description}: {format_error(error)}")

    def interrupt_unfinished(self) -> None:
        """Mark unfinished runs as interrupted, without retries: Ray kills a stopped job in 3 s."""
        for run in list(self._runs.values()):
            if run.outcome in (None, "running"):
                with contextlib.suppress(Exception):
                    _mark_interrupted(self._client, run.id)


def _mark_interrupted(client: MlflowClient, run_id: str) -> None:
    client.set_tag(run_id, "outcome", "interrupted")
    client.set_terminated(run_id, "KILLED")


def interrupt_abandoned_runs(experiment: MlflowExperiment, sweep_prefix: str) -> None:
    """Mark the runs that a killed driver left running. A resumed trial resets its status."""
    for run in list(
        experiment.search_runs_by_prefix(sweep_prefix, "attributes.status = 'RUNNING'")
    ):
        if is_active(run) and run.data.tags.get("outcome") != SUPERSEDED:
            call_mlflow(functools.partial(_mark_interrupted, experiment.client, run.info.run_id))
