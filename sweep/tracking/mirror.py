"""A mirror of the study in MLflow, written by a background thread.

A write that fails is skipped with a warning. The sweep's next run repairs the runs that it can.
"""

import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

import mlflow
from mlflow.entities import Metric

from sweep.errors import ServiceUnavailableError, SweepFailed, format_error
from sweep.naming import to_safe_name
from sweep.redaction import MASK
from sweep.results.records import SearchResult, TrialRecord
from sweep.storage.object_store import ObjectStore
from sweep.study.header import SweepHeader
from sweep.tracking.client import call_mlflow
from sweep.tracking.experiment import PREFIX_TAG, REPORT_FILE, MlflowExperiment
from sweep.tracking.run_writer import RunWriter, interrupt_abandoned_runs
from sweep.tracking.stored_secrets import remove_stored_secrets

DEBOUNCE_S = 0.3
"""The delay before a change is written, so that a short trial's run is written only once."""
MAX_WARNINGS = 10


class MlflowMirror:
    """Copies one sweep's trials to MLflow. Errors in MLflow never stop a search."""

    def __init__(
        self,
        client: mlflow.MlflowClient,
        name: str,
        header: SweepHeader,
        store: ObjectStore,
        log: Callable[[str], None],
    ) -> None:
        self.client, self._header, self._store, self._log = client, header, store, log
        self._warnings: set[str] = set()
        self.is_unavailable = False
        """Whether an MLflow call exceeded the retry timeout. If so, nothing waits for MLflow."""
        self.experiment = MlflowExperiment.find_or_create(client, name, header.prefix, store)
        self._run_writer = RunWriter(self.experiment, store, header.release, self._warn)
        self._unlisted_searches: set[str] = set()
        """The searches whose runs could not be listed. Writing to them could duplicate a run."""
        with self._warn_on_error("the experiment"):
            if self.experiment.restore_if_deleted():
                log(f"MLflow's experiment for {name} was deleted, and is now restored.")
            self.experiment.set_tag(PREFIX_TAG, header.prefix)
            if header.searches:
                interrupt_abandoned_runs(self.experiment, header.prefix)
        self._pending_changes: OrderedDict[str, tuple[float, SearchResult, TrialRecord]] = (
            OrderedDict()
        )
        """Each changed trial, with the time at which its write is due, by store prefix."""
        self._condition = threading.Condition()
        self._is_writing = self._is_flushing = self._is_stopped = False
        threading.Thread(target=self._write_changes, daemon=True, name="mirror").start()

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(text)
            self._log(f"In MLflow, {text}")

    @contextlib.contextmanager
    def _warn_on_error(self, description: str) -> Iterator[None]:
        try:
            yield
        except ServiceUnavailableError as error:
            self.is_unavailable = True
            self._warn(f"some runs are out of date until the sweep is run again: {error}")
        except Exception as error:
            self._warn(f"skipped {description}: {format_error(error)}")

    def sync_search(self, result: SearchResult) -> None:
        """Find the search's existing runs, and update any that are behind the study."""
        if MASK in str(self._header.spec) and not self.is_unavailable:
            with self._warn_on_error(f"the removal of stored secrets from {result.short_name}"):
                remove_stored_secrets(
                    self._store, self.experiment, result, self._run_writer.supersede
                )
        if not result.records:
            return
        self._unlisted_searches.add(result.prefix)
        if not self.is_unavailable:
            with self._warn_on_error(f"the runs of {result.short_name}"):
                self._run_writer.load_existing_runs(result)
                self._unlisted_searches.remove(result.prefix)
        for record in result.records:
            if record.state != "running":
                self.on_change(result, record)

    def on_change(self, result: SearchResult, record: TrialRecord) -> None:
        """Queue an update of the trial's run."""
        if result.prefix not in self._unlisted_searches:
            with self._condition:
                if not self._pending_changes:
                    self._condition.notify_all()
                change = (time.monotonic() + DEBOUNCE_S, result, record)
                self._pending_changes.setdefault(result.get_trial_prefix(record), change)

    def _write_changes(self) -> None:
        while change := self._wait_for_change():
            with self._warn_on_error("a trial's run"):
                self._write_run(*change)

    def _wait_for_change(self) -> tuple[SearchResult, TrialRecord] | None:
        """Wait until the oldest queued change is due and return it, or None after `stop`."""
        with self._condition:
            self._is_writing = False
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._pending_changes or self._is_stopped)
            if self._pending_changes:
                due_time, *_ = next(iter(self._pending_changes.values()))
                self._condition.wait_for(
                    lambda: self._is_flushing or self._is_stopped, due_time - time.monotonic()
                )
            if self._is_stopped:
                return None
            self._is_writing = True
            return self._pending_changes.popitem(last=False)[1][1:]

    def _write_run(self, result: SearchResult, record: TrialRecord) -> None:
        try:
            self._run_writer.write(result, record)
        except ServiceUnavailableError:
            raise
        except SweepFailed:
            if not self.experiment.restore_if_deleted():
                raise
            self._run_writer.write(result, record)
        self.is_unavailable = False

    def flush(self, timeout_s: float | None = None) -> None:
        """Wait until the queue is written, MLflow is unavailable or `timeout_s` expires."""
        with self._condition:
            self._is_flushing = True
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: self.is_unavailable or not (self._pending_changes or self._is_writing),
                timeout_s,
            )
            self._is_flushing = False

    def stop(self) -> None:
        """Stop writing, and mark the unfinished runs as interrupted."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: not self._is_writing, 1)
        if not self.is_unavailable:
            self._run_writer.interrupt_unfinished()

    def _ensure_available(self) -> None:
        self.flush()
        if self.is_unavailable:
            raise ServiceUnavailableError(
                "MLflow is unavailable. Run the same command when it has recovered."
            )
        self.experiment.restore_if_deleted()

    def get_or_create_trial_run(self, result: SearchResult, record: TrialRecord) -> str:
        """Return the run id of a trial that has ended, recreating the run if a user deleted it.

        Raises:
            ServiceUnavailableError: MLflow is unavailable.
        """
        self._ensure_available()
        key = result.get_trial_prefix(record)
        if self.experiment.find_run_id(key) is None:
            self._run_writer.forget(key)
            self._run_writer.write(result, record)
        return str(self.experiment.find_run_id(key))

    def get_or_create_report_run(self) -> str:
        """Return the id of the run that holds the HTML report and other sweep-level artifacts."""
        self._ensure_available()
        return self.experiment.get_or_create_report_run(self._header.prefix, self._header.release)

    def log_to_trial_run(
        self,
        result: SearchResult,
        record: TrialRecord,
        metrics: Mapping[str, float],
        files: Mapping[str, bytes],
    ) -> None:
        """Add metrics and files that were computed after a trial ended. This is idempotent."""
        with self._warn_on_error("the best trial's scores and images"):
            run_id = self.get_or_create_trial_run(result, record)
            start_time = call_mlflow(lambda: self.client.get_run(run_id)).info.start_time
            batch = [
                Metric(to_safe_name(name), value, start_time, 0) for name, value in metrics.items()
            ]
            call_mlflow(lambda: self.client.log_batch(run_id, batch))
            self.experiment.log_files(
                run_id, {to_safe_name(name): data for name, data in files.items()}
            )

    def update_experiment(
        self, description: str, update: Callable[[MlflowExperiment], None]
    ) -> None:
        """Call `update` once all runs are written. If it fails, warn about `description`."""
        with self._warn_on_error(description):
            self._ensure_available()
            update(self.experiment)

    def log_html_report(self, html: bytes, tags: Mapping[str, str]) -> None:
        """Upload `html` to the report run, and set `tags` on the experiment."""
        with self._warn_on_error("the HTML report"):
            self.experiment.log_files(self.get_or_create_report_run(), {REPORT_FILE: html})
        for key, value in tags.items():
            if not self.is_unavailable:
                with self._warn_on_error("a saved view"):
                    self.experiment.set_tag(key, value)

    def find_run_id(self, key: str) -> str | None:
        """Return the id of the run for `key`, or None if it is deleted or MLflow is unavailable."""
        if not self.is_unavailable:
            with self._warn_on_error("a run lookup"):
                return self.experiment.find_run_id(key)
        return None
