"""Capture of a worker's stdout and stderr, including those of subprocesses, as a trial's log."""

import contextlib
import os
import sys
import tempfile
import threading
import time

from sweep.errors import SweepFailed
from sweep.execution.messages import TrialAssignment, TrialReported
from sweep.execution.worker import MessageStream, WorkerContext, run_attempt
from sweep.redaction import redact_text
from sweep.storage.logs import LogWriter

POLL_INTERVAL_S = 0.1
UPLOAD_INTERVAL_S = 1
MAX_LINE_BYTES = 2**20
MAX_CAPTURE_FILE_BYTES = 2**26
"""The capture file is truncated once this many bytes have been read from it."""


class _OutputCapture:
    """Redirects file descriptors 1 and 2 to a temporary file, which a thread uploads.

    A pipe could deadlock: a library that holds the GIL would block on it once it was full.
    """

    def __init__(self, writer: LogWriter, *, echo: bool) -> None:
        self._writer, self._echo = writer, echo
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._read_offset = 0
        self._buffer = bytearray()
        self._closed = threading.Event()
        self._original_descriptors = os.dup(1), os.dup(2)
        self._redirect(self._file.fileno(), self._file.fileno())
        self._thread = threading.Thread(target=self._poll_output, daemon=True, name="log")
        self._thread.start()

    @staticmethod
    def _redirect(stdout_descriptor: int, stderr_descriptor: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # A trial may have closed or replaced the stream.
                stream.flush()
        os.dup2(stdout_descriptor, 1)
        os.dup2(stderr_descriptor, 2)

    def _poll_output(self) -> None:
        upload_time = 0.0
        while not self._closed.wait(POLL_INTERVAL_S):
            self._read_new_output()
            if self._buffer and time.monotonic() - upload_time > UPLOAD_INTERVAL_S:
                # Upload only complete lines: a secret split across uploads would not be redacted.
                line_end = max(map(self._buffer.rfind, (b"\n", b"\r"))) + 1
                is_line_too_long = len(self._buffer) - line_end >= MAX_LINE_BYTES
                self._upload(len(self._buffer) if is_line_too_long else line_end)
                upload_time = time.monotonic()

    def _read_new_output(self) -> None:
        descriptor = self._file.fileno()
        unread_bytes = os.fstat(descriptor).st_size - self._read_offset
        output = os.pread(descriptor, unread_bytes, self._read_offset)
        self._read_offset += len(output)
        if self._read_offset > MAX_CAPTURE_FILE_BYTES and not output:
            self._read_offset = self._file.truncate(0)
        self._buffer += output
        if self._echo and output:
            os.write(self._original_descriptors[0], output)

    def _upload(self, byte_count: int) -> None:
        text = self._buffer[:byte_count].decode(errors="backslashreplace")
        del self._buffer[:byte_count]
        with contextlib.suppress(SweepFailed):  # The trial's next report raises the store's error.
            self._writer.write(redact_text(text).encode())

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._thread.join()
        self._redirect(*self._original_descriptors)
        self._read_new_output()
        self._upload(len(self._buffer))
        self._file.close()
        for descriptor in self._original_descriptors:
            os.close(descriptor)


def run_attempt_with_capture(context: WorkerContext, assignment: TrialAssignment) -> MessageStream:
    """Call `run_attempt` and store its output. The process must run only one trial at a time."""
    writer = LogWriter(context.store, context.get_trial_prefix(assignment.number))
    with (
        contextlib.closing(_OutputCapture(writer, echo=context.echo_output)) as capture,
        contextlib.closing(run_attempt(context, assignment)) as messages,
    ):
        for message in messages:
            if not isinstance(message, TrialReported):
                capture.close()  # The log must be complete before the runner ends the trial.
            yield message
