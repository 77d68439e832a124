"""Importing libraries once in the fork server, so that each trial starts with them loaded.

Trials record the library modules that they import, and the server imports the same ones. This must
not be observable in a trial: imports that may depend on its environment variables are not recorded,
and random generators that were seeded from entropy are seeded again.
"""

import contextlib
import functools
import gc
import importlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from ipd.usercode.discovery import PROJECT_PACKAGES
from ipd.usercode.importer import is_installed

_FORK_SAFE_THREAD_NAME = "jemalloc"
"""The prefix of the allocator thread that pyarrow starts. jemalloc handles forks."""
_MIN_ENTROPY = 2**64
"""NumPy draws 128 bits for an unseeded generator."""


class ImportRecorder:
    """An import hook that lists the library modules that a trial imports, in order.

    It stops when the trial changes an environment variable, which a library may read on import.
    """

    def __init__(self) -> None:
        """Create it in the fork server, before user code can change `sys.path`."""
        self._library_directories = tuple(path for path in sys.path if is_installed(Path(path)))
        self._module_names: list[str] = []
        self._is_recording = True

    def start_recording(self) -> None:
        sys.meta_path.insert(0, self)
        for name in ("putenv", "unsetenv"):  # os.environ calls these
            setattr(os, name, self._wrap_environment_writer(getattr(os, name)))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if self._is_recording:
            self._module_names.append(name)

    def pop_libraries(self) -> list[str]:
        """Return the library modules that were imported since the last call."""
        names, self._module_names = self._module_names, []
        return [name for name in names if self._is_library(name)]

    def _is_library(self, name: str) -> bool:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        origin = getattr(spec, "origin", None) or ""
        is_in_project = name.partition(".")[0] in PROJECT_PACKAGES
        return bool(origin) and (is_in_project or origin.startswith(self._library_directories))

    def _is_importing_library(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame is not None and self._is_library(frame.f_globals.get("__name__", ""))

    def _wrap_environment_writer(self, write: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(write)
        def wrapper(*arguments: Any) -> None:
            self._is_recording = self._is_recording and self._is_importing_library()
            write(*arguments)

        return wrapper


def _count_unsafe_threads() -> int:
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has exited
            names.append(path.read_text())
    return sum(not name.startswith(_FORK_SAFE_THREAD_NAME) for name in names) - 1


def _is_fork_safe() -> bool:
    """Return False if this process has initialised a GPU, or has threads that a fork would lack."""
    with contextlib.suppress(OSError):
        paths = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        if any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for path in paths):
            return False
    if threading.active_count() == 1 and _count_unsafe_threads():
        # OpenBLAS stops its thread pool at a fork, and restarts it on demand.
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    return not _count_unsafe_threads()


class Preloader:
    """Imports libraries in the fork server, and tracks the random generators that they create."""

    def __init__(self) -> None:
        self._python_generators: list[random.Random] = []
        self._numpy_generators: list[Any] = []

    def import_libraries(self, names: list[str]) -> str | None:
        """Import `names`. Return the first one after which this process must not fork, if any."""
        missing_names = [name for name in names if name not in sys.modules]
        for name in missing_names:
            if name in sys.modules:
                continue
            try:
                with self._track_python_generators():
                    importlib.import_module(name)
            except Exception, SystemExit:  # the package may be left partly initialised
                return name
            if not _is_fork_safe():
                return name
        if missing_names:
            self._track_numpy_generators()
        gc.freeze()  # otherwise a trial's garbage collections would copy every page
        return None

    @contextlib.contextmanager
    def _track_python_generators(self) -> Iterator[None]:
        original_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            tracked_generators = [item for item in self._python_generators if item is not generator]
            self._python_generators = (
                [*tracked_generators, generator] if a is None else tracked_generators
            )
            original_seed(generator, a, version)

        random.Random.seed = seed  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            random.Random.seed = original_seed  # type: ignore[method-assign]

    def _track_numpy_generators(self) -> None:
        if numpy_random := sys.modules.get("numpy.random"):
            for value in gc.get_objects():  # only those created since the last freeze
                if issubclass(type(value), numpy_random.BitGenerator):
                    self._numpy_generators.append(value)

    def reseed_generators(self) -> None:
        """Reseed after a fork. Generators that a library seeded explicitly keep their state."""
        for generator in self._python_generators:
            generator.seed()
        for bit_generator in self._numpy_generators:
            entropy = getattr(bit_generator.seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy >= _MIN_ENTROPY:
                bit_generator.state = type(bit_generator)().state
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
