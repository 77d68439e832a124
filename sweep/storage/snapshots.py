"""Snapshots of a command's files: a JSON manifest, and content-addressed chunks in the store.

Files are transferred chunk by chunk, so memory use does not depend on their size.
"""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from sweep.errors import SweepFailed
from sweep.storage.layout import CHUNKS, FINAL_SNAPSHOT
from sweep.storage.object_store import ObjectStore

CHUNK_BYTES = 2**24
THREAD_COUNT = 4
_MAGIC = b"sweep snapshot 1\n"


class MissingChunkError(SweepFailed):
    """A chunk that a snapshot refers to is missing or corrupt."""


class SnapshotEntry(NamedTuple):
    """A regular file, a directory or a symbolic link."""

    mode: int
    modified_ns: int
    chunks: list[str]
    link_target: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """The manifest of a command's files at one point in time."""

    trial_prefix: str
    """The store prefix of the trial that uploaded the chunks."""
    root: str
    """The absolute path that all other paths are relative to."""
    working_directory: str
    entries: dict[str, SnapshotEntry]
    deleted_paths: list[str]

    def to_bytes(self) -> bytes:
        return _MAGIC + json.dumps(vars(self)).encode()

    @classmethod
    def from_bytes(cls, payload: object) -> Self | None:
        """Parse `payload`, or return None if it is not a snapshot."""
        if not (isinstance(payload, bytes) and payload.startswith(_MAGIC)):
            return None
        fields = json.loads(payload.removeprefix(_MAGIC))
        entries = {path: SnapshotEntry(*entry) for path, entry in fields["entries"].items()}
        return cls(**fields | {"entries": entries})

    @property
    def chunks(self) -> set[str]:
        return {chunk for entry in self.entries.values() for chunk in entry.chunks}


def _map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class ChunkStore:
    """The content-addressed chunks of one trial's files."""

    def __init__(self, store: ObjectStore, trial_prefix: str) -> None:
        self._store, self._prefix = store, f"{trial_prefix}/{CHUNKS}"
        self.stored_chunks = {key.rpartition("/")[2] for key in store.list_sizes(self._prefix)}
        self._uploaded_chunks: set[str] = set()
        """Only these are deduplicated, since an earlier attempt's chunks may be corrupt."""

    def _upload_chunk(self, location: tuple[Path, int]) -> str:
        path, offset = location
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(CHUNK_BYTES)
        chunk = hashlib.sha256(data).hexdigest()
        if chunk not in self._uploaded_chunks:
            self._store.put(f"{self._prefix}/{chunk}", data)
            self._uploaded_chunks.add(chunk)
            self.stored_chunks.add(chunk)
        return chunk

    def upload(self, files: Mapping[Path, os.stat_result]) -> dict[Path, SnapshotEntry]:
        """Store the first `st_size` bytes of each regular file."""
        entries, locations = {}, []
        for path, status in files.items():
            target = str(path.readlink()) if stat.S_ISLNK(status.st_mode) else None
            entries[path] = SnapshotEntry(status.st_mode, status.st_mtime_ns, [], target)
            if stat.S_ISREG(status.st_mode):
                locations += [(path, offset) for offset in range(0, status.st_size, CHUNK_BYTES)]
        chunks = _map_in_threads(self._upload_chunk, locations)
        for (path, _), chunk in zip(locations, chunks, strict=True):
            entries[path].chunks.append(chunk)
        return entries

    def iter_content(self, entry: SnapshotEntry, path: Path | str) -> Iterator[bytes]:
        """Yield the chunks of the file `path`. Raise MissingChunkError at a corrupt one."""
        for chunk in entry.chunks:
            if (data := self._store.get(f"{self._prefix}/{chunk}")) is None:
                raise MissingChunkError(f"the stored content of {path} is missing or corrupt")
            yield data

    def download(self, entries: Mapping[Path, SnapshotEntry]) -> None:
        """Create each path. Only a directory may exist already.

        Raises:
            ChunkMissing: A chunk is missing or corrupt.
        """

        def download_file(path: Path) -> None:
            entry = entries[path]
            with path.open("xb") as file:
                file.writelines(self.iter_content(entry, path))
            path.chmod(stat.S_IMODE(entry.mode))
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns))

        for path, entry in entries.items():
            (path if stat.S_ISDIR(entry.mode) else path.parent).mkdir(parents=True, exist_ok=True)
        file_paths = [path for path, entry in entries.items() if stat.S_ISREG(entry.mode)]
        _map_in_threads(download_file, file_paths)
        for path, entry in entries.items():
            if entry.link_target is not None:
                path.symlink_to(entry.link_target)

    def retain_only(self, chunks: Collection[str]) -> None:
        """Delete every stored chunk except `chunks`."""
        obsolete_keys = [f"{self._prefix}/{name}" for name in self.stored_chunks.difference(chunks)]
        _map_in_threads(self._store.delete, obsolete_keys)
        self.stored_chunks.intersection_update(chunks)
        self._uploaded_chunks.intersection_update(chunks)


def load_final_snapshot(store: ObjectStore, trial_prefix: str) -> Snapshot | None:
    """Return the trial's final snapshot, or None if it has none. Raise SweepFailed if corrupt."""
    key = f"{trial_prefix}/{FINAL_SNAPSHOT}"
    return Snapshot.from_bytes(store.get_required(key)) if store.exists(key) else None


def delete_checkpoint_chunks(store: ObjectStore, trial_prefix: str) -> None:
    """Delete the chunks of an ended trial, unless they hold its final files."""
    if not store.exists(f"{trial_prefix}/{FINAL_SNAPSHOT}"):
        store.delete_prefix(f"{trial_prefix}/{CHUNKS}")
