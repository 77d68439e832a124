"""The worker's side of a function's trials: each runs in a process that a fork server creates."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Generator
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, cast

from sweep.execution.process_death import TrialProcessDied
from sweep.objectives.function.trial_messages import LazyProxy, TrialEvent
from sweep.objectives.function.trial_process import TrialProgram
from sweep.storage.object_store import ObjectStore
from sweep.trial import Trial

EXIT_TIMEOUT_S = 30
"""The time for non-daemon threads and `atexit` handlers to finish after the function ends."""
_SERVER_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    f"from {__package__}.fork_server import main; main(int(sys.argv[1]), sys.argv[2])"
)
_DISCONNECT_ERRORS = (EOFError, OSError)


def _format_exit_reason(exit_code: int | None) -> str:
    if exit_code is None:
        return "the fork server of the trial's process died"
    if exit_code < 0:
        return f"it was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"it exited with status {exit_code}"


class _ServerClient:
    """A connection to a new fork server, which exits when this object is garbage collected."""

    def __init__(self, program: TrialProgram) -> None:
        self._socket, server_socket = socket.socketpair()
        self._socket.setblocking(True)
        self._server = Connection(os.dup(self._socket.fileno()))
        weakref.finalize(self, self._socket.close)
        self.is_reusable = False
        temporary_directory = tempfile.mkdtemp(prefix="sweep-function-")
        with server_socket:
            descriptor = server_socket.fileno()
            arguments = [str(descriptor), temporary_directory]
            arguments += map(os.path.abspath, sys.path)
            subprocess.run(
                [sys.executable, "-P", "-u", "-c", _SERVER_SCRIPT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )
        # The server deletes it too, since either process may be killed.
        weakref.finalize(self, shutil.rmtree, temporary_directory, ignore_errors=True)
        self._server.send(program)

    def preload_libraries(self, names: list[str]) -> str | None:
        """Return the name of a library that has made the server unusable, if any."""
        self._server.send(names)
        return self._server.recv()

    def fork_trial(self, attempt_directory: Path) -> Connection:
        """Return a connection to a new trial process, which shares this one's stdout and stderr."""
        connection, trial_connection = Pipe()
        with trial_connection:
            socket.send_fds(self._socket, [b"\0"], [trial_connection.fileno(), 1, 2])
        self._server.send(attempt_directory)
        return connection

    def wait_for_exit(self, timeout_s: float) -> int | None:
        """Wait for the trial's processes to exit, and terminate them after `timeout_s`.

        Return the trial's exit code, or None if the server has died.
        """
        self.is_reusable = False
        with contextlib.suppress(*_DISCONNECT_ERRORS):
            has_exited = self._server.poll(timeout_s)
            if not has_exited:
                self._socket.shutdown(socket.SHUT_WR)
            exit_code = self._server.recv()
            self.is_reusable = has_exited
            return exit_code
        return None


class TrialLauncher:
    """Runs a worker's trials, and reuses fork servers between them."""

    def __init__(self, program: TrialProgram) -> None:
        self._program = program
        self._idle_servers: list[tuple[_ServerClient, int]] = []
        """Each idle server, with the number of `_libraries` that it has imported."""
        self._libraries: dict[str, None] = {}
        """The modules to preload, in import order."""
        # On macOS, system frameworks that a library has loaded do not survive a fork.
        self._accepts_libraries = sys.platform == "linux"

    def _acquire_server(self) -> tuple[_ServerClient, int]:
        """Return a server that has imported all of `_libraries`, and their number."""
        while True:
            if self._idle_servers:
                server, library_count = self._idle_servers.pop()
            else:
                server, library_count = _ServerClient(self._program), 0
            names = list(self._libraries)
            try:
                unsafe_library = server.preload_libraries(names[library_count:])
            except EOFError, ConnectionError:
                if not names:
                    raise
                unsafe_library = names[0]  # any of them may have crashed the server
            if unsafe_library is None:
                return server, len(names)
            self._libraries = dict.fromkeys(names[: names.index(unsafe_library)])
            self._accepts_libraries = False

    def _relay_events(
        self, connection: Connection, trial: Trial
    ) -> Generator[Any, Any, TrialEvent]:
        """Yield what the function yields, and return its final event."""
        connection.send(
            replace(trial, store=cast(ObjectStore, LazyProxy(pickle.dumps(trial.store))))
        )
        while True:
            event: TrialEvent = connection.recv()
            if self._accepts_libraries:
                self._libraries |= dict.fromkeys(event.imported_libraries)
            if event.kind != "yielded":
                return event
            try:
                yield event.value
            except GeneratorExit:  # the trial is paused or pruned
                with contextlib.suppress(*_DISCONNECT_ERRORS):
                    connection.send(False)
                    connection.recv_bytes()  # sent after a generator's `finally` blocks
                raise
            connection.send(True)

    def run_trial(self, trial: Trial) -> Generator[Any, Any, Any]:
        """Yield, return and raise as the function does.

        However this generator ends, all of the trial's processes have exited by then.

        Raises:
            TrialProcessDied: The trial's process ended before the function did.
        """
        try:
            server, library_count = self._acquire_server()
            connection = server.fork_trial(trial.attempt_directory)
        except (EOFError, ConnectionError) as error:
            raise TrialProcessDied(_format_exit_reason(None)) from error
        event, timeout_s = None, EXIT_TIMEOUT_S
        try:
            with contextlib.suppress(*_DISCONNECT_ERRORS):
                event = yield from self._relay_events(connection, trial)
        except KeyboardInterrupt, SystemExit:  # the worker itself is being stopped
            timeout_s = 0
            raise
        finally:
            connection.close()
            exit_code = server.wait_for_exit(timeout_s)
            if server.is_reusable:
                self._idle_servers.append((server, library_count))
        if event is None:
            raise TrialProcessDied(_format_exit_reason(exit_code))
        if event.kind == "raised":
            raise event.value.to_exception()
        return event.value
