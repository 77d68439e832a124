"""The process of one trial of a user's function. `run_trial_process` is its entry point."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import threading
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import CoroutineType, GeneratorType
from typing import Any, NoReturn

from sweep.objectives.function.main_module import load_as_main
from sweep.objectives.function.preloading import ImportRecorder
from sweep.objectives.function.signature import CallSignature
from sweep.objectives.function.trial_messages import (
    EventKind,
    SerializedError,
    TrialEvent,
    to_builtin_types,
)
from sweep.objectives.function.user_function import UserFunction
from sweep.objectives.inputs.open_hook.sitecustomize import install_open_hook
from sweep.tracking.run_redirect import TrackingConfig, end_active_runs, redirect_to_run
from sweep.trial import Report, Trial, TrialStopped, set_report_handler

_fflush = ctypes.CDLL(None).fflush
_FILE_BASE = io.IOBase.__bases__[0]
"""The concrete base class of all files. Checks against the abstract one are much slower."""


@dataclass(frozen=True)
class TrialProgram:
    """The state that all trials of one function on one node share."""

    function: UserFunction
    signature: CallSignature
    has_seeds: bool
    tracking: TrackingConfig
    working_directory: str
    open_log_path: str
    """The argument of `install_open_hook`."""


def _call_function(
    program: TrialProgram, trial: Trial, recorder: ImportRecorder
) -> Generator[Any, Any, Any]:
    """Load and call the function. All user code runs inside this generator."""
    redirect_to_run(program.tracking, trial.prefix, trial.settings)
    recorder.start_recording()  # after the redirect, whose environment variable would stop it
    try:
        result = program.signature.call_function(
            load_as_main(program.function), trial, has_seeds=program.has_seeds
        )
        if isinstance(result, CoroutineType):
            import asyncio  # slow to import, and rarely needed

            result = asyncio.run(result)
        if isinstance(result, GeneratorType):
            result = yield from result
        return result
    finally:
        end_active_runs()


def _advance_generator(generator: Generator[Any, Any, Any]) -> tuple[EventKind, Any]:
    try:
        try:
            value = next(generator)
        except StopIteration as stop:
            return "returned", to_builtin_types(stop.value)
        return "yielded", to_builtin_types(value)
    except (Exception, SystemExit, BaseExceptionGroup, TrialStopped) as error:
        return "raised", SerializedError.from_exception(error)


class _WorkerChannel:
    """Sends the function's events to the worker, whether they are yielded or reported."""

    def __init__(self, worker: Connection, recorder: ImportRecorder) -> None:
        self._worker, self._recorder = worker, recorder
        self._lock = threading.Lock()
        self._is_open = True

    def send_event(self, kind: EventKind, value: Any) -> bool:
        """Return whether the function continues. Once it must not, nothing more is sent."""
        with self._lock, contextlib.suppress(EOFError, OSError):  # the worker has died
            if self._is_open:
                self._is_open = False
                self._worker.send(TrialEvent(kind, value, self._recorder.pop_libraries()))
                self._is_open = kind == "yielded" and self._worker.recv()
                return self._is_open
        return False

    def send_report(self, report: Report) -> None:
        """Implement `Trial.report`."""
        if not self.send_event("yielded", to_builtin_types(report)):
            self.release_worker()  # The function may catch the exception, and never end.
            raise TrialStopped

    def release_worker(self) -> None:
        """Start the timeout after which the worker terminates this process."""
        with self._lock, contextlib.suppress(OSError), self._worker:
            self._worker.send_bytes(b"")


def _get_layer_index(file: io.IOBase) -> int:
    """Return the depth of `file` in a stack of text, compressed, buffered and raw files."""
    if isinstance(file, io.TextIOBase):
        return 0
    if isinstance(file, io.BufferedWriter | io.BufferedRandom):
        return 2
    return 3 if isinstance(file, io.RawIOBase) else 1


def _exit_process() -> NoReturn:
    """Run the observable steps of Python's shutdown, and skip the slow unloading of libraries."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # The fork server's objects are frozen, so this lists only those that the trial created.
    files = [value for value in gc.get_objects() if issubclass(type(value), _FILE_BASE)]
    # Wrappers close first, since a compressed file writes its trailer to the file below it.
    for file in sorted(files, key=_get_layer_index):
        with contextlib.suppress(Exception):
            file.close()
    _fflush(None)
    os._exit(0)


def run_trial_process(
    program: TrialProgram, worker: Connection, recorder: ImportRecorder
) -> NoReturn:
    """Receive a `Trial`, and send a `TrialEvent` for each step of the function.

    After a `yielded` event, the function is suspended until `worker` sends whether to continue.
    """
    os.register_at_fork(after_in_child=worker.close)  # lets the worker detect this process's exit
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False  # later trials need the preloaded libraries' temporary files
    generator = _call_function(program, worker.recv(), recorder)
    install_open_hook(program.open_log_path)
    channel = _WorkerChannel(worker, recorder)
    set_report_handler(channel.send_report)
    while channel.send_event(*_advance_generator(generator)):
        pass
    with contextlib.suppress(Exception, TrialStopped):  # the trial's outcome is already decided
        generator.close()
    channel.release_worker()
    _exit_process()
