"""Export of a trial's files to a directory, under the names that its code gave them."""

import contextlib
import itertools
import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from ipd.errors import InputError
from ipd.files import PARTIAL_MARKER, write_atomically
from sweep.storage.layout import ARTIFACTS, CHECKPOINTS, KEEP
from sweep.storage.object_store import ObjectStore
from sweep.storage.original_names import OriginalNames, can_restore_name
from sweep.storage.snapshots import ChunkStore, Snapshot, SnapshotEntry, load_final_snapshot

PARENT = "_parent"
"""Replaces `..`, so that nothing is written outside the output directory."""


@contextlib.contextmanager
def create_output_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose content is moved to `directory` if the block succeeds.

    Raises:
        InputError: `directory` is neither new nor empty.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"expected a new or empty output directory, got {directory}")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_MARKER, ".", directory) as temporary_directory:
        yield Path(temporary_directory)
        for path in list(Path(temporary_directory).iterdir()):
            path.rename(directory / path.name)


def get_unused_name(name: str, paths: Collection[str]) -> str:
    """Return `name`, or `name-2` and so on if one of `paths` starts with that component."""
    used_names = {path.partition("/")[0] for path in paths}
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _get_exported_entries(snapshot: Snapshot) -> dict[str, SnapshotEntry]:
    """Key the entries by their paths relative to the command's working directory."""
    working_directory = PurePosixPath(snapshot.working_directory)
    relative_paths = {
        path: PurePosixPath(path).relative_to(working_directory, walk_up=True)
        for path in snapshot.entries
    }
    used_paths = list(map(str, relative_paths.values()))
    parent, checkpoints = (get_unused_name(name, used_paths) for name in (PARENT, CHECKPOINTS))
    names = {}
    for path, relative_path in relative_paths.items():
        if path.startswith(f"{CHECKPOINTS}/"):
            names[path] = checkpoints + path.removeprefix(CHECKPOINTS)
        else:
            names[path] = "/".join(parent if part == ".." else part for part in relative_path.parts)
    entries = {}
    for path, entry in snapshot.entries.items():
        entries[names[path]] = entry
        if entry.link_target is not None:
            target = os.path.normpath(Path(snapshot.root, path).parent / entry.link_target)
            if target_name := names.get(os.path.relpath(target, snapshot.root)):
                link_target = os.path.relpath(target_name, Path(names[path]).parent)
                entries[names[path]] = entry._replace(link_target=link_target)
    return entries


class TrialExport:
    """The files that a function reported, or that a command wrote."""

    def __init__(self, store: ObjectStore, trial_prefix: str) -> None:
        self._store, self._trial_prefix = store, trial_prefix
        prefixes = [f"{trial_prefix}/{kind}" for kind in (ARTIFACTS, KEEP)]
        self._keys = {
            key.removeprefix(f"{prefix}/"): key
            for prefix in prefixes
            for key in sorted(store.list_sizes(prefix))
        }
        for path, original_name in OriginalNames(store, trial_prefix).load().items():
            stored_name = path.partition("/")[2]
            if stored_name in self._keys and can_restore_name(original_name, self._keys):
                self._keys[original_name] = self._keys.pop(stored_name)
        snapshot = load_final_snapshot(store, trial_prefix)
        self._entries = _get_exported_entries(snapshot) if snapshot else {}

    @property
    def names(self) -> list[str]:
        """The relative paths of the exported files."""
        entries = self._entries.items()
        file_names = (name for name, entry in entries if not stat.S_ISDIR(entry.mode))
        return [*self._keys, *sorted(file_names)]

    def read_file(self, name: str) -> Iterable[bytes] | None:
        """Return the chunks of one of `names`, or None if it is a symbolic link."""
        if name in self._keys:
            return [self._store.get_required(self._keys[name])]
        if (entry := self._entries[name]).link_target is not None:
            return None
        return ChunkStore(self._store, self._trial_prefix).iter_content(entry, name)

    def write_to(self, directory: Path) -> None:
        """Write every file under `directory`."""
        for name, key in self._keys.items():
            write_atomically(directory / name, self._store.get_required(key))
        entries = {directory / name: entry for name, entry in self._entries.items()}
        ChunkStore(self._store, self._trial_prefix).download(entries)
