"""The directory tree in which one trial's command runs, and its snapshots in the store.

    ROOT/checkpoints        `{checkpoints}`
    ROOT/work/PARENT/NAME   the working directory, among its siblings

ROOT is derived from the trial and recorded in its snapshots, so all attempts and continuations
see the same absolute paths.
"""

import contextlib
import fcntl
import io
import os
import shutil
import stat
import tarfile
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sweep.errors import TrialError
from sweep.execution.checkpoints import CheckpointStore
from sweep.hashing import compute_digest
from sweep.objectives.command.workspace_template import WORKSPACE_PREFIX, WorkspaceTemplate
from sweep.objectives.directory_snapshot import link_children
from sweep.storage.layout import CHECKPOINTS, FINAL_SNAPSHOT
from sweep.storage.snapshots import ChunkStore, MissingChunkError, Snapshot, SnapshotEntry
from sweep.trial import Trial

RETAINED_SNAPSHOT_COUNT = 3
"""The two checkpoints that the store retains, and the one that is about to be added."""
_WORK_DIRECTORY = "work"
FileListing = dict[Path, os.stat_result]
StatVersion = tuple[int, ...]


def get_stat_version(status: os.stat_result) -> StatVersion:
    """Return a value that changes whenever the file is modified or replaced."""
    if stat.S_ISDIR(status.st_mode):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_checkpoint_files(snapshot: Snapshot) -> bool:
    return any(path.startswith(f"{CHECKPOINTS}/") for path in snapshot.entries)


def _list_entries(directory: Path) -> FileListing:
    """List recursively without following links. Sockets and pipes have no content to store."""
    listing = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for child in list(os.scandir(directory)):
            with contextlib.suppress(FileNotFoundError):
                status = child.stat(follow_symlinks=False)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    listing[Path(child)] = status
                elif stat.S_ISDIR(status.st_mode) and child.name != "__pycache__":
                    listing[Path(child)] = status
                    listing |= _list_entries(Path(child))
    return listing


def _remove_path(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)
    for child in path.iterdir():
        _remove_path(child)
    path.rmdir()


def _is_same_file(descriptor: int, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    return False


def _lock_directory(path: Path) -> int:
    """Create and lock `path`, waiting until its previous user has deleted or released it."""
    while True:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid != os.geteuid():
                raise PermissionError(f"{path} belongs to another user")
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _is_same_file(descriptor, path):
                return descriptor
            os.close(descriptor)


class Workspace:
    """A locked directory tree, which tracks how it differs from its template."""

    def __init__(self, root: Path, working_path: Path, lock_descriptor: int, trial: Trial) -> None:
        self.root, self.lock_descriptor, self._trial = root, lock_descriptor, trial
        self.working_directory, self.checkpoint_directory = root / working_path, root / CHECKPOINTS
        self.populated_time = 0.0
        self.keeps_best_step = False
        """Whether an old checkpoint may be retained, whose chunks must then be too."""
        self.linked_files: list[Path] = []
        """The originals that were too large to copy, the smallest first."""
        self._chunk_store = ChunkStore(trial.store, trial.prefix)
        self._template_versions: dict[Path, StatVersion] = {}
        self._linked_versions: dict[Path, StatVersion] = {}
        self._access_times: dict[Path, int] = {}
        self._uploaded_entries: dict[Path, tuple[StatVersion, SnapshotEntry]] = {}
        self._recent_chunks = deque[set[str]](maxlen=RETAINED_SNAPSHOT_COUNT)

    def populate(self, template: WorkspaceTemplate, snapshot: Snapshot | None) -> None:
        """Instantiate `template` in the empty root, and restore the trial's checkpoint over it."""
        trial, work_directory = self._trial, self.root / _WORK_DIRECTORY
        self.checkpoint_directory.mkdir()
        paths = template.instantiate(
            work_directory, self.working_directory.relative_to(work_directory)
        )
        self.linked_files = sorted(paths, key=lambda path: path.stat().st_size)
        self._linked_versions = {path: get_stat_version(path.stat()) for path in paths}
        entries = _list_entries(self.root)
        self._template_versions = {
            path: get_stat_version(status) for path, status in entries.items()
        }
        self._access_times = {
            path: status.st_atime_ns
            for path, status in entries.items()
            if stat.S_ISREG(status.st_mode)
        }
        self._original_directory = template.project.original
        if trial.store.exists(self._final_key):
            trial.store.delete(self._final_key)  # from an attempt whose result was not recorded
        if snapshot:
            self._restore_snapshot(snapshot)
            self._recent_chunks.append(set(self._chunk_store.stored_chunks))
        elif isinstance(trial.checkpoint, bytes):  # earlier releases stored a tar archive
            with tarfile.open(fileobj=io.BytesIO(trial.checkpoint)) as archive:
                archive.extractall(self.checkpoint_directory, filter="data")
        self.populated_time = time.time()

    @property
    def _final_key(self) -> str:
        return f"{self._trial.prefix}/{FINAL_SNAPSHOT}"

    def _detach_parents(self, relative_path: str) -> None:
        """Turn linked parents into directories, so that no original is modified through them."""
        for parent in reversed(Path(relative_path).parents):
            directory = self.root / parent
            if directory.is_symlink():
                original = directory.resolve()
                directory.unlink()
                directory.mkdir()
                for link in link_children(directory, original):
                    self._template_versions[link] = get_stat_version(link.lstat())
            elif directory.is_file():
                directory.unlink()

    def _restore_snapshot(self, snapshot: Snapshot) -> None:
        for relative_path in [*snapshot.deleted_paths, *snapshot.entries]:
            self._detach_parents(relative_path)
            entry, path = snapshot.entries.get(relative_path), self.root / relative_path
            if not (entry and stat.S_ISDIR(entry.mode) and path.is_dir()):
                _remove_path(path)
        entries = {self.root / path: entry for path, entry in snapshot.entries.items()}
        try:
            ChunkStore(self._trial.store, snapshot.trial_prefix).download(entries)
        except MissingChunkError as error:
            raise TrialError(f"cannot restore the checkpoint: {error}") from None
        if snapshot.trial_prefix == self._trial.prefix:
            self._uploaded_entries = {
                path: (get_stat_version(path.lstat()), entry) for path, entry in entries.items()
            }

    def list_changes(self) -> FileListing:
        """List the entries that differ from the template: the output of all attempts so far."""
        return {
            path: status
            for path, status in _list_entries(self.root).items()
            if self._template_versions.get(path) != get_stat_version(status)
        }

    def list_read_files(self) -> Iterator[Path]:
        """List the template's files that any program has read, if access times are recorded."""
        for path, access_time in self._access_times.items():
            with contextlib.suppress(OSError):
                if path.lstat().st_atime_ns != access_time:
                    yield path

    def find_original(self, path: Path) -> Path | None:
        """Return the user's file that `path` is or is a copy of, or None for a trial's output."""
        if not path.is_relative_to(self.root):
            return path
        if self._template_versions.get(path) != get_stat_version(path.lstat()):
            return None
        relative_path = os.path.relpath(path, self.working_directory)
        return Path(os.path.normpath(self._original_directory / relative_path))

    def upload_snapshot(self, changes: FileListing) -> Snapshot:
        """Upload the files in `changes` that are not stored yet."""
        deleted_paths = [path for path in self._template_versions if not os.path.lexists(path)]
        pending_files = {
            path: status
            for path, status in changes.items()
            if path not in self._uploaded_entries
            or self._uploaded_entries[path][0] != get_stat_version(status)
        }
        for path, entry in self._chunk_store.upload(pending_files).items():
            self._uploaded_entries[path] = get_stat_version(changes[path]), entry
        return Snapshot(
            trial_prefix=self._trial.prefix,
            root=str(self.root),
            working_directory=str(self.working_directory.relative_to(self.root)),
            entries={
                str(path.relative_to(self.root)): self._uploaded_entries[path][1]
                for path in changes
            },
            deleted_paths=[str(path.relative_to(self.root)) for path in deleted_paths],
        )

    def _retain_chunks(self, chunks: set[str]) -> None:
        if self.keeps_best_step:
            chunks |= CheckpointStore(self._trial.store, self._trial.prefix).list_snapshot_chunks()
        self._chunk_store.retain_only(chunks)

    def retain_snapshot(self, snapshot: Snapshot) -> None:
        """Keep the chunks of `snapshot`, and delete those that no recent one refers to."""
        self._recent_chunks.append(snapshot.chunks)
        self._retain_chunks(set[str]().union(*self._recent_chunks))
        self._uploaded_entries = {
            path: self._uploaded_entries[path] for path in map(self.root.joinpath, snapshot.entries)
        }

    def save_final_snapshot(self) -> Snapshot:
        """Store the files of a command that has exited.

        Raises:
            TrialError: A file cannot be read, or an original was modified through its link.
        """
        for path, version in self._linked_versions.items():
            if not path.exists() or get_stat_version(path.stat()) != version:
                raise TrialError(
                    f"{path} changed during the trial, but is too large to copy for each "
                    "trial. Write to a new file, or list it under `shared`."
                )
        try:
            snapshot = self.upload_snapshot(self.list_changes())
        except OSError as error:
            raise TrialError(f"cannot store the file {error.filename}: {error.strerror}") from None
        if snapshot.entries:
            self._trial.store.put(self._final_key, snapshot.to_bytes())
        self._retain_chunks(snapshot.chunks)
        return snapshot


@contextlib.contextmanager
def open_workspace(template: WorkspaceTemplate, trial: Trial) -> Iterator[Workspace]:
    """Lock and populate the trial's workspace, and delete it on exit."""
    name = WORKSPACE_PREFIX + compute_digest([trial.store.url, trial.prefix])[:12]
    root, descriptor = Path(tempfile.gettempdir(), name).resolve(), None
    working_path = _WORK_DIRECTORY / template.project.get_relative_root(template.parent_count)
    if snapshot := Snapshot.from_bytes(trial.checkpoint):
        working_path = Path(snapshot.working_directory)
        if Path(snapshot.root).name.startswith(WORKSPACE_PREFIX):  # it is emptied below
            with contextlib.suppress(OSError):  # another node's TMPDIR may be unusable here
                descriptor, root = _lock_directory(Path(snapshot.root)), Path(snapshot.root)
    if descriptor is None:
        descriptor = _lock_directory(root)
    try:
        for stale_path in root.iterdir():
            _remove_path(stale_path)
        workspace = Workspace(root, working_path, descriptor, trial)
        workspace.populate(template, snapshot)
        yield workspace
    finally:
        if _is_same_file(descriptor, root):  # otherwise the supervisor has deleted it
            shutil.rmtree(root, ignore_errors=True)
        os.close(descriptor)
