"""The worker's side of input tracking: adds the files that trials open to the `InputRecord`."""

import contextlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from ipd.usercode.discovery import PROJECT_PACKAGES
from ipd.usercode.importer import is_installed
from sweep import environment
from sweep.objectives.inputs.open_hook import sitecustomize
from sweep.objectives.inputs.record import FileVersion, InputRecord
from sweep.trial import Trial

MAX_HASHED_BYTES = 2 * 10**9
"""The limit per worker. Further files are identified by their size and modification time."""
MAX_INPUT_FILES = 20_000
FILE_CLOCK_TICK_NS = 10**7
"""A file's modification time can lag the system clock by this much."""
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/run", "/usr/lib", "/usr/share", "/lib")
_PACKAGE_DIRECTORIES = [Path(__file__).parents[3] / package for package in PROJECT_PACKAGES]


class InputRecorder:
    """Records all the trials of a worker, so each version of a file is hashed and stored once.

    Args:
        project_directory: The directory that recorded paths are relative to.
        code_paths: The source files that the sweep's identity already covers.
    """

    def __init__(self, project_directory: Path, code_paths: Collection[str] = ()) -> None:
        self._project_directory = project_directory.resolve()
        self._code_paths = {Path(path).resolve() for path in code_paths}
        self._log = tempfile.NamedTemporaryFile(prefix="sweep-opened-")  # noqa: SIM115
        self._versions: dict[str, FileVersion] = {}
        self._outputs: set[str] = set()
        self._hashed_bytes = 0
        self._ignored_directories = [*map(Path, _SYSTEM_DIRECTORIES), *_PACKAGE_DIRECTORIES]
        with contextlib.suppress(ValueError):  # a node needs no valid SWEEP_HOME
            self._ignored_directories.append(environment.get_sweep_home())

    @property
    def log_path(self) -> str:
        """The argument of `install_open_hook`."""
        return self._log.name

    def create_hook_env_vars(self) -> dict[str, str]:
        """Return the environment variables with which a Python command installs the hook."""
        paths = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
        python_path = os.pathsep.join(filter(None, paths))
        return {"PYTHONPATH": python_path, sitecustomize.LOG_ENV_VAR: self.log_path}

    def _get_name(self, path: Path) -> str | None:
        """Return the name of `path` in the record, or None if it is not a user file."""
        directory = self._project_directory
        name = path.relative_to(directory) if path.is_relative_to(directory) else path
        # Hidden files contain caches and credentials, whose changes do not affect results.
        is_hidden = any(part.startswith(".") for part in name.parts)
        is_ignored = any(
            path.is_relative_to(ignored) and not directory.is_relative_to(ignored)
            for ignored in self._ignored_directories
        )
        is_code = path in self._code_paths or is_installed(path)
        return None if is_hidden or is_ignored or is_code else str(name)

    def _read_log(self) -> tuple[set[Path], set[Path]]:
        """Return the paths that were read and those that were written, and empty the log."""
        read_paths, written_paths = set(), set()
        log_path = Path(self.log_path)
        for entry in set(log_path.read_bytes().split(b"\0")[:-1]):
            name = os.fsdecode(entry[1:])
            if entry.startswith(b"w"):
                written_paths.add(Path(name).resolve())
                continue
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name) if name.endswith(".pyc") else name
            read_paths.add(Path(name).resolve())
        self._log.truncate(0)
        return read_paths, written_paths

    def _read_new_version(self, name: str, path: Path, start_ns: int) -> FileVersion | None:
        """Return None if the version is already recorded, or if `path` is not an input."""
        if name not in self._versions and len(self._versions) >= MAX_INPUT_FILES:
            return None
        version = FileVersion.read(path, should_hash=False)
        is_known = name in self._versions and version.matches(self._versions[name])
        if is_known or version.modified_ns >= start_ns:  # a child process may have written it
            return None
        if self._hashed_bytes + version.size > MAX_HASHED_BYTES:
            return version
        self._hashed_bytes += version.size
        return FileVersion.read(path, should_hash=True)

    @contextlib.contextmanager
    def record_attempt(
        self,
        trial: Trial,
        list_read_files: Callable[[], Iterable[Path]] = list,
        find_original: Callable[[Path], Path | None] = lambda path: path,
    ) -> Iterator[None]:
        """Record the files that are opened during the block, even if it raises.

        Args:
            trial: The trial that the block runs.
            list_read_files: Lists files that have been read, in addition to those in the log.
            find_original: Maps a path to the user's file that it is, or is an unmodified copy of.
        """
        start_ns = time.time_ns() - FILE_CLOCK_TICK_NS
        try:
            yield
        finally:
            inputs, outputs = self._collect_files(start_ns, list_read_files(), find_original)
            if inputs or outputs:
                InputRecord(trial.store, trial.prefix.rpartition("/")[0]).add_entries(
                    inputs, outputs
                )

    def _collect_files(
        self,
        start_ns: int,
        read_copies: Iterable[Path],
        find_original: Callable[[Path], Path | None],
    ) -> tuple[dict[str, FileVersion], set[str]]:
        """Return the inputs and the outputs that this worker has not recorded yet."""
        read_paths, written_paths = self._read_log()

        def get_name(path: Path) -> str | None:
            original = find_original(path) if path.is_file() else None
            return self._get_name(original) if original else None

        outputs = set(filter(None, map(get_name, written_paths))) - self._outputs
        self._outputs |= outputs
        inputs = {}
        for path in sorted({*read_paths, *read_copies}):
            with contextlib.suppress(OSError):
                name = get_name(path)
                if not name or name in self._outputs:
                    continue
                if version := self._read_new_version(name, path, start_ns):
                    inputs[name] = self._versions[name] = version
        return inputs, outputs
