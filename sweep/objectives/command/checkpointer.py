"""Checkpoints of a running command: snapshots of its files that correspond to a report.

A command is never suspended, and may save before or after it prints a step's metrics. A snapshot
is taken only if the files are unchanged for `QUIET_PERIOD_S` with no further report, and if one of
them was written in the same phase of the step as when the attempt first wrote it.
"""

import contextlib
import re
import stat
import time
from pathlib import Path

from sweep.objectives.command.process import RunningCommand
from sweep.objectives.command.workspace import FileListing, StatVersion, Workspace, get_stat_version

QUIET_PERIOD_S = 0.3
ORDER_RESOLUTION_S = QUIET_PERIOD_S / 2
"""The order of a write and a report is unknown if they are closer than this."""
POLL_INTERVAL_S = 0.05
LOG_FILE_AGE_S = 10
"""A file that stays open for writing for this long is treated as a log, and is not waited for."""


def _get_series_key(path: Path) -> str:
    """Return a key that `epoch=3-loss=0.25.ckpt` shares with the other epochs' files."""
    return re.sub(r"\d+", "0", str(path))


def _is_text_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(4096)


class Checkpointer:
    """Decides when the workspace holds the state of the latest report, and stores it."""

    def __init__(self, workspace: Workspace, command: RunningCommand) -> None:
        self._workspace, self._command = workspace, command
        self._first_write_times: dict[str, float] = {}
        self._first_report_times: list[float] = []
        """The report times of the attempt's first two steps."""
        self._previous_step_time = self._step_time = workspace.populated_time
        self._open_times: dict[Path, float] = {}

    def _scan_workspace(self) -> FileListing:
        listing = self._workspace.list_changes()
        for path, write_time in self._get_write_times(listing).items():
            series_key = _get_series_key(path)
            first_time = self._first_write_times.get(series_key, write_time)
            self._first_write_times[series_key] = min(first_time, write_time)
        return listing

    def _get_write_times(self, listing: FileListing) -> dict[Path, float]:
        """Return when this attempt last wrote or renamed each non-empty file that it changed."""
        return {
            path: status.st_ctime
            for path, status in listing.items()
            if stat.S_ISREG(status.st_mode)
            and status.st_size
            and status.st_ctime > self._workspace.populated_time
        }

    def wait_for_first_report(self) -> None:
        """Wait while recording write times, which the second step may overwrite immediately."""
        scan_s = 0.0
        while not self._command.wait_for_event(max(POLL_INTERVAL_S, 20 * scan_s)):
            start_time = time.monotonic()
            with contextlib.suppress(OSError):
                self._scan_workspace()
            self._update_open_files()
            scan_s = time.monotonic() - start_time

    def _record_report(self, report_time: float) -> None:
        """Record a step. Near-simultaneous reports, such as two losses, count as one step."""
        if self._first_report_times and report_time - self._step_time < ORDER_RESOLUTION_S:
            if self._first_report_times[-1] == self._step_time:
                self._first_report_times[-1] = report_time
        else:
            self._previous_step_time = self._step_time
            if len(self._first_report_times) < 2:
                self._first_report_times.append(report_time)
        self._step_time = report_time

    def _is_from_this_step(self, series_key: str, write_time: float) -> bool:
        first_write_time = self._first_write_times[series_key]
        first_time, *later_times = self._first_report_times
        if first_write_time < first_time - ORDER_RESOLUTION_S:  # saves, then prints
            return self._previous_step_time < write_time < self._step_time - ORDER_RESOLUTION_S
        if (
            later_times
            and first_time + QUIET_PERIOD_S < first_write_time < later_times[0] + POLL_INTERVAL_S
        ):
            # The command may print, then save so late that the write just precedes the next report.
            return write_time > self._step_time + POLL_INTERVAL_S
        return write_time > self._step_time - ORDER_RESOLUTION_S

    def _has_state_of_this_step(self, listing: FileListing) -> bool:
        """Examine the checkpoint directory, or all of `listing` if that directory is empty."""
        directory = self._workspace.checkpoint_directory
        checkpoints = {path: listing[path] for path in listing if path.is_relative_to(directory)}
        write_times = self._get_write_times(checkpoints or listing)
        latest_times = {
            _get_series_key(path): write_times[path]
            for path in sorted(write_times, key=write_times.__getitem__)
        }
        return any(self._is_from_this_step(*item) for item in latest_times.items())

    def _update_open_files(self) -> set[Path]:
        """Return the log files: those open since before this report, or for `LOG_FILE_AGE_S`."""
        now, root = time.time(), self._workspace.root
        open_paths = map(Path, self._command.find_files_open_for_writing())
        self._open_times = {
            path: self._open_times.get(path, now)
            for path in open_paths
            if path.is_relative_to(root)
        }
        # A file opened just after a report was printed can be seen before that report is read.
        cutoff_time = max(self._step_time - ORDER_RESOLUTION_S, now - LOG_FILE_AGE_S)
        return {path for path, open_time in self._open_times.items() if open_time < cutoff_time}

    def capture_checkpoint(self, report_time: float) -> bytes | None:
        """Return the checkpoint of the report just consumed, or None if its state is uncertain."""
        self._record_report(report_time)
        if self._command.wait_for_event(0):
            return None
        with contextlib.suppress(OSError):  # a file vanished, or is unreadable
            return self._capture_when_quiet()
        return None

    def _capture_when_quiet(self) -> bytes | None:
        def get_versions(listing: FileListing) -> dict[Path, StatVersion]:
            """Ignore text logs, which may grow. An open binary file may be a partial checkpoint."""
            paths = listing.keys() - filter(_is_text_file, log_paths)
            return {path: get_stat_version(listing[path]) for path in paths}

        log_paths, listing = self._update_open_files(), self._scan_workspace()
        while not self._command.wait_for_event(QUIET_PERIOD_S):
            log_paths, previous_listing, listing = (
                self._update_open_files(),
                listing,
                self._scan_workspace(),
            )
            versions = get_versions(listing)
            if versions != get_versions(previous_listing) or self._open_times.keys() - log_paths:
                continue
            if not self._has_state_of_this_step(
                {path: listing[path] for path in listing.keys() - log_paths}
            ):
                return None
            snapshot = self._workspace.upload_snapshot(listing)
            if get_versions(self._scan_workspace()) != versions:
                return None
            self._workspace.retain_snapshot(snapshot)
            return snapshot.to_bytes()
        return None
