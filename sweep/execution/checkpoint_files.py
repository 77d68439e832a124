"""Checkpoints that are a file or a directory. They are streamed to and from the store in chunks."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from sweep.errors import TrialError
from sweep.hashing import compute_digest
from sweep.storage.snapshots import ChunkStore, MissingChunkError, SnapshotEntry

MAX_UPLOAD_ATTEMPTS = 3
"""An upload is repeated if a file changes during it, as when a background thread flushes a log."""


class CheckpointManifest(NamedTuple):
    """The entries of a stored file or directory, by relative path. Its own path is `.`."""

    name: str
    entries: dict[str, SnapshotEntry]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        name, entries = fields
        return cls(name, {path: SnapshotEntry(*entry) for path, entry in entries.items()})

    @property
    def chunks(self) -> set[str]:
        return {chunk for entry in self.entries.values() for chunk in entry.chunks}


def _list_files(path: Path) -> dict[Path, os.stat_result]:
    """List `path` and its descendants. Links are followed, since their targets are not stored."""
    status = path.stat()
    listing = {path: status} if stat.S_ISREG(status.st_mode) or path.is_dir() else {}
    if stat.S_ISDIR(status.st_mode):
        for child in path.iterdir():
            listing |= _list_files(child)
    return listing


def _get_versions(listing: dict[Path, os.stat_result]) -> dict[Path, tuple[int, int]]:
    return {path: (status.st_size, status.st_mtime_ns) for path, status in listing.items()}


def upload_checkpoint(chunk_store: ChunkStore, root: Path) -> CheckpointManifest:
    """Store the file or directory `root`.

    Raises:
        TrialError: A file is missing or unreadable, or keeps changing.
    """
    try:
        for _ in range(MAX_UPLOAD_ATTEMPTS):
            if not (listing := _list_files(root)):
                raise TrialError(f"the checkpoint {root} is not a regular file or a directory")
            entries = chunk_store.upload(listing)
            if _get_versions(_list_files(root)) == _get_versions(listing):
                relative_entries = {str(path.relative_to(root)): entries[path] for path in entries}
                return CheckpointManifest(root.name, relative_entries)
    except OSError as error:
        raise TrialError(f"cannot read the checkpoint {error.filename}: {error.strerror}") from None
    raise TrialError(f"the checkpoint {root} is still being written. Report it once it is saved.")


def download_checkpoint(
    chunk_store: ChunkStore, manifest: CheckpointManifest, destination: Path
) -> bool:
    """Create `destination`. Return False, and leave nothing there, if a chunk is corrupt."""
    try:
        chunk_store.download({destination / path: item for path, item in manifest.entries.items()})
    except MissingChunkError:
        if destination.is_dir():
            shutil.rmtree(destination)
        else:
            destination.unlink()
        return False
    return True


@contextlib.contextmanager
def claim_checkpoint_path(path: Path, trial_prefix: str) -> Iterator[None]:
    """Register that a trial saves its checkpoints at `path`, for the duration of the block.

    Raises:
        TrialError: Another trial on this node does too, so each may store the other's state.
    """
    digest = compute_digest([os.geteuid(), os.fsencode(path.resolve()).hex()])
    lock_path = Path(tempfile.gettempdir(), f"sweep-checkpoint-{digest[:16]}.lock")
    with lock_path.open("a") as file, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if lock_path.read_text() != trial_prefix:  # Its previous attempt may still be exiting.
                raise TrialError(
                    f"another running trial also saves its checkpoint at {path}. "
                    "Save it under trial.directory."
                ) from None
        else:
            stack.callback(lock_path.unlink, missing_ok=True)
            lock_path.write_text(trial_prefix)
        yield
