"""Supervision of a trial's processes, so that none is left running when its worker ends.

The fork server of function trials imports `detach_from_worker` and `terminate_descendants`. For a
command, this file runs as a script, which imports nothing from this project so that it starts fast:

    supervisor.py STATUS_DESCRIPTOR WORKSPACE READ_ONLY_FILES COMMAND...

It writes its process ID to STATUS_DESCRIPTOR, and then the command's exit code once all of the
command's processes have ended. When its standard input closes, which happens however the worker
ends, it terminates the command and deletes the directory WORKSPACE. Until then it holds that
directory's lock through an inherited descriptor. READ_ONLY_FILES is a JSON list. On Linux, the
command is terminated before it can write to one of those files.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

KILL_TIMEOUT_S = 3
"""The delay between SIGTERM and SIGKILL."""
POLL_INTERVAL_S = 0.01
SPAWN_FAILURE_EXIT_CODE = 127
_PR_SET_CHILD_SUBREAPER = 36


def detach_from_worker() -> None:
    """Continue in a process with its own session, which on Linux adopts orphaned descendants.

    Ray kills a worker's direct children and its session, which would leave their descendants
    running.
    """
    if os.fork():
        os._exit(0)
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Trials would otherwise inherit the signals that Ray's worker blocks or ignores.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_DFL)


def terminate_descendants(
    has_children: Callable[[], bool], wait: Callable[[float], None] = time.sleep
) -> None:
    """Send SIGTERM to every descendant of this process, and SIGKILL after `KILL_TIMEOUT_S`.

    Args:
        has_children: Returns whether any child has not been reaped yet.
        wait: Blocks for at most the given number of seconds.
    """
    deadline, terminated = time.monotonic() + KILL_TIMEOUT_S, set()
    while has_children():
        import psutil  # slow to import, and most trials leave no process running

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in terminated:
                    terminated.add(process)
                    process.terminate()
        wait(POLL_INTERVAL_S)


def _acquire_read_leases(paths: list[str]) -> dict[int, str]:
    """Return each leased path by descriptor. Opening one for writing blocks, and sends SIGIO."""
    leases = {}
    if sys.platform == "linux":
        for path in paths:
            with contextlib.suppress(OSError):  # another user's file, or a network file system
                descriptor = os.open(path, os.O_RDONLY)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                leases[descriptor] = path
    return leases


def _release_leases(leases: dict[int, str]) -> bool:
    """Release `leases`, and return whether a process tried to write to one of the files."""
    has_conflict = False
    for descriptor, path in leases.items():
        if fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_UNLCK:
            has_conflict = True
            _append_to_output(
                f"{path} was opened for writing, but is too large to copy for each trial. "
                "Write to a new file, or list it under `shared`."
            )
        os.close(descriptor)
    return has_conflict


def _append_to_output(message: str) -> None:
    """Write `message` to the command's stderr, whose last lines become the trial's error."""
    print(message, file=sys.stderr, flush=True)


class _Command:
    """The user's command. `stop_event` is set when it exits or fails to start."""

    def __init__(self, arguments: list[str], stop_event: threading.Event) -> None:
        self.exit_code, self._stop_event = SPAWN_FAILURE_EXIT_CODE, stop_event
        try:
            self._process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, start_new_session=True
            )
        except OSError as error:
            _append_to_output(f"cannot run {arguments[0]}: {error.strerror}")
            stop_event.set()
        self._reaper = threading.Thread(target=self._reap_children, daemon=True)
        self._reaper.start()

    def _reap_children(self) -> None:
        """Return once this process has no children."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, wait_status = os.wait()
                if pid == self._process.pid:
                    self.exit_code = os.waitstatus_to_exitcode(wait_status)
                    self._stop_event.set()

    def terminate_all(self) -> None:
        terminate_descendants(self._reaper.is_alive, self._reaper.join)


def _supervise_command(
    status_descriptor: int, workspace: str, read_only_files: list[str], arguments: list[str]
) -> None:
    detach_from_worker()
    stop_event = threading.Event()

    def wait_for_stdin_close() -> None:
        os.read(0, 1)
        stop_event.set()

    # A daemon thread, so that an error in this function ends the process and unblocks the worker.
    stdin_watcher = threading.Thread(target=wait_for_stdin_close, daemon=True)
    stdin_watcher.start()
    with contextlib.suppress(BrokenPipeError):
        os.write(status_descriptor, b"%d\n" % os.getpid())
    # The handler starts a thread, since it may interrupt one that holds the event's lock.
    signal.signal(signal.SIGIO, lambda *_: threading.Thread(target=stop_event.set).start())
    leases = _acquire_read_leases(read_only_files)
    command = _Command(arguments, stop_event)
    stop_event.wait()
    command.terminate_all()
    if _release_leases(leases):
        command.exit_code = 1
    os.close(1)
    os.close(2)
    with contextlib.suppress(BrokenPipeError):
        os.write(status_descriptor, b"%d\n" % command.exit_code)
    stdin_watcher.join()
    shutil.rmtree(workspace, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _supervise_command(int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), sys.argv[4:])
