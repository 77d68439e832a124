"""Validation of an objective's reports, and storage of their files and checkpoints."""

import contextlib
import logging
import math
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from sweep.errors import to_sweep_failure
from sweep.execution.best_step import find_best_checkpoint, revert_command_files
from sweep.execution.checkpoint_files import CheckpointManifest, claim_checkpoint_path
from sweep.execution.checkpoints import CheckpointStore, StoredCheckpoint
from sweep.execution.messages import TrialAssignment
from sweep.naming import escape_unprintable, to_hashed_name, to_safe_name
from sweep.redaction import redact_text
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import PERCENTILES, ReportRecord
from sweep.storage.distributions import DistributionStore
from sweep.storage.layout import ARTIFACTS, ERROR_FILE, IMAGES, KEEP
from sweep.storage.object_store import ObjectStore
from sweep.storage.original_names import OriginalNames
from sweep.trial import Report, create_attempt_path

logger = logging.getLogger(__name__)

MAX_STEP = 2**63 - 1
"""MLflow stores a step as a signed 64-bit integer."""


def to_report(value: Any, primary_metric: str) -> Report:
    """Convert a value that an objective yielded or returned. A number is the primary metric."""
    if isinstance(value, Report):
        metrics: Any = value.metrics
        if hasattr(metrics, "__float__"):
            return replace(value, metrics={primary_metric: metrics})
        if not hasattr(metrics, "items"):
            raise TypeError(f"a report's metrics must be a number or a dict, got {metrics!r}")
        return value
    if isinstance(value, Mapping):
        return Report(value)
    if hasattr(value, "__float__"):
        return Report({primary_metric: value})
    raise TypeError(
        f"the objective must yield or return a number, a dict of metrics or a Report, got {value!r}"
    )


def _sanitize_metric_name(name: Any) -> str:
    return escape_unprintable(redact_text(str(name)))


def convert_metrics(report: Report) -> dict[str, float]:
    """Return the metrics of `report` as floats, with NaN in place of an infinity."""
    metrics = {}
    for name, value in report.metrics.items():
        try:
            number = float(value)
        except TypeError, ValueError:
            raise TypeError(f"the metric {name} must be a number, not {value!r}") from None
        metrics[_sanitize_metric_name(name)] = number if math.isfinite(number) else math.nan
    return metrics


def _store_distributions(
    report: Report, index: int, store: DistributionStore
) -> dict[str, list[float]] | None:
    """Store the distributions of `report`, and return the percentiles of their finite values."""
    if not report.distributions:
        return None
    import numpy as np  # Imported late, so that workers start faster.

    arrays, percentiles = {}, {}
    for name, samples in report.distributions.items():
        try:
            values = np.asarray(samples, dtype=float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"the distribution {name} must be numbers ({error})") from None
        if (finite := values[np.isfinite(values)]).size:
            percentiles[_sanitize_metric_name(name)] = np.percentile(finite, PERCENTILES).tolist()
            arrays[_sanitize_metric_name(name)] = values
    store.save(index, arrays)
    return percentiles or None


class ReportRecorder:
    """Stores the files and the checkpoint of each report before the runner receives it."""

    def __init__(
        self,
        store: ObjectStore,
        trial_prefix: str,
        assignment: TrialAssignment,
        *,
        saves_final_checkpoint: bool,
        best_by: ObjectiveSpec | None = None,
    ) -> None:
        """With `best_by`, the final checkpoint is that of the best step, and not the latest."""
        self._best_by = best_by
        self._store, self._trial_prefix = store, trial_prefix
        self._checkpoints = CheckpointStore(store, trial_prefix, best_by)
        self._distributions = DistributionStore(store, trial_prefix)
        self._original_names = OriginalNames(store, trial_prefix)
        self._assignment, self._saves_final_checkpoint = assignment, saves_final_checkpoint
        self.attempt_directory = create_attempt_path()
        self.reports: list[ReportRecord] = []
        self._checkpoint: StoredCheckpoint | None = None
        self._checkpoint_index = 0
        self._path_claim: contextlib.ExitStack | None = None
        self._file_paths = {PurePosixPath(ERROR_FILE)}
        self._directory_paths: set[PurePosixPath] = set()

    def close(self) -> None:
        """Delete the attempt's local files."""
        shutil.rmtree(self.attempt_directory, ignore_errors=True)
        if self._path_claim:
            self._path_claim.close()

    def restore_checkpoint(self, parent_prefix: str | None) -> bytes | Path | None:
        """Load the latest checkpoint and its reports, and return the value of `Trial.checkpoint`.

        A trial that has none starts from the final checkpoint under `parent_prefix`. If the trial
        may not resume, its checkpoints are deleted instead.
        """
        if not self._assignment.may_resume:
            self._checkpoints.delete()
            return None
        directory = self.attempt_directory / "checkpoint"
        try:
            self.reports, checkpoint = self._checkpoints.load_latest(directory)
            if checkpoint is None and parent_prefix:
                parent_checkpoints = CheckpointStore(self._store, parent_prefix)
                self.reports, checkpoint = parent_checkpoints.load_final(directory)
                if isinstance(checkpoint, CheckpointManifest):  # A trial has its own chunks.
                    checkpoint = self._checkpoints.upload(directory / checkpoint.name)
                if self._best_by and checkpoint is not None:  # No later step may improve on it.
                    self._checkpoints.save(self.reports, checkpoint)
        except OSError as error:
            raise to_sweep_failure(f"the directory {directory}", error) from error
        self._checkpoint, self._checkpoint_index = checkpoint, len(self.reports)
        for report in self.reports:
            for path in report.files:
                self._reserve_path(PurePosixPath(path))
        if isinstance(checkpoint, CheckpointManifest):
            return directory / checkpoint.name
        return checkpoint

    def _is_best_step(self, index: int) -> bool:
        return bool(self._best_by and find_best_checkpoint(self.reports, [index], self._best_by))

    def _revert_to_best_step(self) -> None:
        if self._checkpoint is not None and not self._is_best_step(self._checkpoint_index):
            self._checkpoint_index, self._checkpoint = self._checkpoints.load_best(self.reports)
            if self._checkpoint is None:
                logger.warning("The trial's best step has no checkpoint, so none is kept.")
        revert_command_files(self._store, self._trial_prefix, self._checkpoint)

    def save_final_checkpoint(self) -> None:
        if self._best_by:
            self._revert_to_best_step()
        if self._saves_final_checkpoint and self._checkpoint:  # An empty one means none.
            self._checkpoints.save_final(self.reports[: self._checkpoint_index], self._checkpoint)

    def _claim_path(self, path: Path) -> None:
        """Claim the attempt's first path, which trials that run the same code would share."""
        if self._path_claim is None and not path.is_relative_to(self.attempt_directory):
            self._path_claim = contextlib.ExitStack()
            self._path_claim.enter_context(claim_checkpoint_path(path, self._trial_prefix))

    def _store_checkpoint(self, checkpoint: Any, *, final: bool) -> None:
        """Store the checkpoint of the latest report, unless nothing could load it."""
        is_resumable = self._assignment.saves_checkpoints and not final
        if not isinstance(checkpoint, bytes | bytearray | memoryview | str | os.PathLike):
            raise TypeError(
                f"a checkpoint must be bytes or a path, not {type(checkpoint).__name__}"
            )
        if not (is_resumable or self._saves_final_checkpoint):
            return
        if isinstance(checkpoint, str | os.PathLike):
            self._claim_path(Path(checkpoint))
            checkpoint = self._checkpoints.upload(Path(checkpoint))
        self._checkpoint, self._checkpoint_index = checkpoint, len(self.reports)
        if is_resumable or (not final and self._is_best_step(len(self.reports))):
            self._checkpoints.save(self.reports, checkpoint)
        if isinstance(checkpoint, CheckpointManifest):
            self._checkpoints.delete_obsolete_chunks()

    def _reserve_path(self, path: PurePosixPath) -> None:
        self._file_paths.add(path)
        self._directory_paths.update(path.parents)

    def _store_file(self, directory: str, name: Any, data: bytes) -> str:
        """Store `data` and return its path, relative to the trial's prefix.

        The file is renamed if MLflow would reject `name`, if it would escape `directory`, or if a
        file and a directory would have the same path.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"the file {name} must be bytes, not {type(data).__name__}")
        name = redact_text(str(name))
        path = PurePosixPath(directory, to_safe_name(name))
        collides = path in self._directory_paths or not self._file_paths.isdisjoint(path.parents)
        if collides or str(path) == ERROR_FILE:
            path = PurePosixPath(directory, to_hashed_name(name))
        elif directory in (ARTIFACTS, KEEP) and str(path) != f"{directory}/{name}":
            self._original_names.add(str(path), name)
        self._reserve_path(path)
        self._store.put(f"{self._trial_prefix}/{path}", bytes(data))
        return str(path)

    def start_clock(self) -> None:
        """Start timing the next report. This excludes the wait for the runner's decision."""
        self._start_time = time.perf_counter()

    def record(self, report: Report, *, final: bool) -> ReportRecord:
        """Validate `report`, store its files and checkpoint, and return its record."""
        index, metrics = len(self.reports) + 1, convert_metrics(report)
        step = index if report.step is None else int(report.step)
        if abs(step) > MAX_STEP:
            raise ValueError(f"a report's step may be at most {MAX_STEP}, not {step}")
        paths = [self._store_file(ARTIFACTS, *file) for file in report.artifacts.items()]
        paths += [self._store_file(f"{IMAGES}/{index}", *file) for file in report.images.items()]
        for name, data in report.keep.items():
            self._store_file(KEEP, name, data)
        self._original_names.flush()
        seconds = time.perf_counter() - self._start_time
        percentiles = _store_distributions(report, index, self._distributions)
        record = ReportRecord(
            index, step, time.time(), seconds, metrics, tuple(paths), final, percentiles
        )
        self.reports.append(record)
        if report.checkpoint is not None:
            self._store_checkpoint(report.checkpoint, final=final)
        return record
