"""The worker's handle on a running command: its reports and its exit code."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import psutil

from sweep.errors import TrialError, format_error
from sweep.objectives import supervisor
from sweep.objectives.command.event_files import EventFileReader, EventReport, ScalarGrouper
from sweep.objectives.command.metric_parser import MetricParser, strip_escape_codes
from sweep.objectives.command.workspace import Workspace

RETAINED_LINE_COUNT = 50
MAX_LINE_BYTES = 2**20
MAX_LEASED_FILES = 100
"""The supervisor needs a descriptor for each. The largest files are chosen."""
TERMINAL_ROWS, TERMINAL_COLUMNS = 50, 400
"""The terminal is wide because progress bars truncate the metrics that do not fit."""
EVENT_POLL_INTERVAL_S = 0.05
_LINE_END = re.compile(rb"\r\n|\r|\n")


class PrintedReport(NamedTuple):
    metrics: dict[str, float]
    time: float
    """When the line was read or the event was created, in seconds since the epoch."""


class RunningCommand:
    """A command under a supervisor. Threads drain its output, so it never blocks on the worker.

    The workspace is deleted when this object is closed, or when the worker dies. Reports come from
    the output through a `MetricParser`, or from TensorBoard event files through a `ScalarGrouper`.
    """

    def __init__(
        self,
        arguments: list[str],
        workspace: Workspace,
        env_vars: Mapping[str, str],
        metric_source: MetricParser | ScalarGrouper,
    ) -> None:
        self.reports: deque[PrintedReport] = deque()
        self.parse_error: TrialError | None = None
        """Once it is set, no further report is queued."""
        self.last_lines: deque[str] = deque(maxlen=RETAINED_LINE_COUNT)
        self.exit_code: int | None = None
        """Set once the command has exited and all its output has been read."""
        self._parser = metric_source if isinstance(metric_source, MetricParser) else None
        self._condition, self._has_exited = threading.Condition(), threading.Event()
        self._reader_threads = []
        if isinstance(metric_source, ScalarGrouper):
            thread_arguments = EventFileReader(workspace.root), metric_source
            self._reader_threads.append(
                threading.Thread(target=self._read_events, args=thread_arguments, daemon=True)
            )
        # Most languages buffer their output to a pipe, but flush each line to a terminal.
        stdout_reader, stdout_writer = pty.openpty()
        stderr_reader, stderr_writer = os.pipe()
        status_reader, status_writer = os.pipe()
        tty.setraw(stdout_writer)
        termios.tcsetwinsize(stdout_writer, (TERMINAL_ROWS, TERMINAL_COLUMNS))
        read_only_files = json.dumps(list(map(str, workspace.linked_files[-MAX_LEASED_FILES:])))
        supervisor_arguments = [str(status_writer), str(workspace.root), read_only_files]
        self._status_pipe = os.fdopen(status_reader)
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, *supervisor_arguments, *arguments],
            cwd=workspace.working_directory,
            env={**env_vars, "LINES": str(TERMINAL_ROWS), "COLUMNS": str(TERMINAL_COLUMNS)},
            stdin=subprocess.PIPE,
            stdout=stdout_writer,
            stderr=stderr_writer,
            pass_fds=[status_writer, workspace.lock_descriptor],
        )
        for descriptor in (stdout_writer, stderr_writer, status_writer):
            os.close(descriptor)
        self._launcher.wait()
        self._supervisor_pid = int(self._status_pipe.readline() or 0)
        self._reader_threads += [
            threading.Thread(target=self._read_output, args=[descriptor], daemon=True)
            for descriptor in (stdout_reader, stderr_reader)
        ]
        self._exit_thread = threading.Thread(target=self._read_exit_code, daemon=True)
        for thread in (*self._reader_threads, self._exit_thread):
            thread.start()

    def _read_output(self, descriptor: int) -> None:
        partial_line = b""
        with contextlib.suppress(OSError):  # a closed terminal raises EIO instead of returning EOF
            while chunk := os.read(descriptor, 2**16):
                *lines, partial_line = _LINE_END.split(partial_line + chunk)
                if len(partial_line) > MAX_LINE_BYTES:
                    lines, partial_line = [*lines, partial_line], b""
                self._handle_lines(lines)
        self._handle_lines([partial_line] if partial_line else [])
        os.close(descriptor)

    def _handle_lines(self, raw_lines: list[bytes]) -> None:
        read_time = time.time()
        lines = [strip_escape_codes(line.decode(errors="replace")) for line in raw_lines]
        with self._condition:
            os.write(1, "".join(f"{line}\n" for line in lines).encode())  # to the trial's log
            self.last_lines.extend(filter(str.strip, lines))
            try:
                for line in [] if self.parse_error else lines:
                    if self._parser and (metrics := self._parser.parse_line(line)):
                        self.reports.append(PrintedReport(metrics, read_time))
            except TrialError as error:
                self.parse_error = error
            self._condition.notify_all()

    def _queue_event_reports(self, reports: Iterable[EventReport]) -> None:
        with self._condition:
            self.reports.extend(PrintedReport(*report) for report in reports)
            self._condition.notify_all()

    def _poll_event_files(self, reader: EventFileReader, grouper: ScalarGrouper) -> None:
        has_exited, next_scan_time = False, 0.0
        while not has_exited:
            has_exited = self._has_exited.wait(EVENT_POLL_INTERVAL_S)
            if (now := time.monotonic()) >= next_scan_time or has_exited:
                reader.discover_files()
                next_scan_time = now + 20 * (time.monotonic() - now)
            scalars = reader.read_scalars()
            reports = [report for scalar in scalars for report in grouper.add_scalar(scalar)]
            if has_exited or not scalars:  # otherwise more of the same step may follow
                reports += grouper.flush(is_final=has_exited)
            self._queue_event_reports(reports)

    def _read_events(self, reader: EventFileReader, grouper: ScalarGrouper) -> None:
        try:
            self._poll_event_files(reader, grouper)
        except Exception as error:  # otherwise an earlier report would become the trial's result
            with self._condition:
                self.parse_error = TrialError(format_error(error))
                self._condition.notify_all()

    def _read_exit_code(self) -> None:
        exit_code = int(self._status_pipe.readline() or 1)
        self._has_exited.set()
        for thread in self._reader_threads:
            thread.join()
        with self._condition:
            self.exit_code = exit_code
            self._condition.notify_all()

    def wait_for_event(self, timeout_s: float | None = None) -> bool:
        """Wait for a report, a parse error or the command's exit. Return False on timeout."""
        with self._condition:
            return self._condition.wait_for(
                lambda: bool(self.reports or self.parse_error) or self.exit_code is not None,
                timeout_s,
            )

    def wait_until_quiet(self, quiet_period_s: float, deadline: float) -> bool:
        """Wait until the command has printed no report for `quiet_period_s`, or has exited.

        Return False if it is still printing after `deadline`. `reports` must not be empty.
        """
        with self._condition:
            while self.exit_code is None:
                last_report_time = self.reports[-1].time
                if (remaining_s := last_report_time + quiet_period_s - time.time()) <= 0:
                    break
                if last_report_time >= deadline:
                    return False
                self._condition.wait(remaining_s)
            return True

    def find_files_open_for_writing(self) -> set[str]:
        paths: set[str] = set()
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._supervisor_pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    files = process.open_files()
                    paths.update(file.path for file in files if getattr(file, "mode", "w") != "r")
        return paths

    def close(self) -> None:
        """Terminate the command, and wait until all its processes have exited."""
        assert self._launcher.stdin is not None
        self._launcher.stdin.close()
        self._exit_thread.join()
        self._status_pipe.read()  # until the supervisor exits, which releases the workspace's lock
        self._status_pipe.close()
