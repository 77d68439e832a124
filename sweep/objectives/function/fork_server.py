"""The process that forks a function's trials, one at a time. It never runs user code.

For each trial, the worker sends the libraries to preload, and gets back None, or the name of one
that makes forking unsafe. It then sends the trial's connection, stdout, stderr and attempt
directory, and gets back the exit code once the trial's process and all its descendants have ended.
When the worker's connection closes, the server terminates them, deletes their files and exits.
"""

import contextlib
import ctypes
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from sweep.objectives.function.main_module import publish_function
from sweep.objectives.function.preloading import ImportRecorder, Preloader
from sweep.objectives.function.trial_process import TrialProgram, run_trial_process
from sweep.objectives.supervisor import detach_from_worker, terminate_descendants
from sweep.tracking.run_redirect import configure_mlflow

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0


class _ProcessTree:
    """A trial's process and its descendants, which are all of this process's descendants."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self.exit_code: int | None = None

    def reap_children(self) -> bool:
        """Reap the children that have exited, and return whether any is still running."""
        try:
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                if result[0] == self._root_pid:
                    self.exit_code = os.waitstatus_to_exitcode(result[1])
        except ChildProcessError:
            return False
        return True

    def terminate_all(self) -> None:
        terminate_descendants(self.reap_children)
        with contextlib.suppress(OSError):  # only Linux reparents orphans to this process
            os.killpg(self._root_pid, signal.SIGKILL)


class _ForkServer:
    def __init__(self, descriptor: int, temporary_directory: Path) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._worker = Connection(os.dup(descriptor))
        self._program: TrialProgram = pickle.loads(self._worker.recv_bytes())
        self._recorder, self._preloader = ImportRecorder(), Preloader()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *arguments: None)
        function = self._program.function
        os.chdir(self._program.working_directory)
        function.set_argv()
        function.code.precompile()
        publish_function(function, temporary_directory)
        configure_mlflow(self._program.tracking)

    def serve_trials(self) -> None:
        while True:
            unsafe_library = self._preloader.import_libraries(self._worker.recv())
            self._worker.send(unsafe_library)
            descriptors = socket.recv_fds(self._socket, 1, 3)[1]
            if not descriptors:
                return
            attempt_directory = self._worker.recv()
            if not (pid := os.fork()):
                self._run_in_child(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            process_tree = _ProcessTree(pid)
            try:
                self._wait_for_exit(process_tree)
            finally:
                process_tree.terminate_all()
            try:
                self._worker.send(process_tree.exit_code)
            except ConnectionError:  # the worker has died, and cannot delete the directory
                shutil.rmtree(attempt_directory, ignore_errors=True)
                raise

    def _wait_for_exit(self, process_tree: _ProcessTree) -> None:
        """Return when the trial's process has exited, or the worker has closed its connection."""
        while process_tree.exit_code is None:
            if self._socket in select.select([self._socket, self._wakeup_reader], [], [])[0]:
                return
            self._wakeup_reader.recv(4096)
            process_tree.reap_children()

    def _run_in_child(self, connection: int, stdout: int, stderr: int) -> NoReturn:
        """Set up the forked child process, and run the trial in it."""
        try:
            os.setsid()
            _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for resource in (self._socket, self._worker, self._wakeup_reader, self._wakeup_writer):
                resource.close()
            for source, target in ((stdout, 1), (stderr, 2)):
                os.dup2(source, target)
                os.close(source)
            os.set_inheritable(connection, False)
            self._preloader.reseed_generators()
            run_trial_process(self._program, Connection(connection), self._recorder)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def main(descriptor: int, temporary_directory: str) -> None:
    """Serve the worker that is connected to the socket `descriptor`."""
    detach_from_worker()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, r"sweep\.objectives")
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            server = _ForkServer(descriptor, Path(temporary_directory))
            os.dup2(1, 2)  # stderr was the first trial's log, for errors at start-up
            server.serve_trials()
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(0)  # a library's thread could block a normal exit
