"""The history of split assignments, which keeps splits stable when samples are added or renamed.

Samples are identified by fingerprint, so the history still applies after they are moved. It is
stored in SWEEP_HOME, where `ipd evaluate` and sweeps share it.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ipd.errors import InputError
from ipd.evaluation.splits import DatasetKind, SampleSet
from ipd.files import write_atomically
from ipd.images.fingerprints import find_copies, fingerprint_files
from ipd.runtime import get_home_directory


class IndexEntry(NamedTuple):
    """One image of a sample."""

    id: str
    fingerprint: str
    split: str


def serialize_index(index: Sequence[IndexEntry]) -> bytes:
    return json.dumps(index).encode()


def parse_index(content: bytes) -> list[IndexEntry]:
    return [IndexEntry(*entry) for entry in json.loads(content)]


def get_fingerprints(paths: Iterable[Path]) -> dict[Path, str]:
    """Return each file's fingerprint, through a cache if SWEEP_HOME exists."""
    home = get_home_directory()
    return fingerprint_files(paths, home / "cache" / "fingerprints" if home.is_dir() else None)


def create_index(
    images: Mapping[str, Sequence[Path]], splits: Mapping[str, str]
) -> list[IndexEntry]:
    """Return an entry for each image of the samples in `splits`."""
    fingerprints = get_fingerprints(path for id in splits for path in images[id])
    return [
        IndexEntry(id, fingerprints[path], split)
        for id, split in splits.items()
        for path in images[id]
    ]


def _load_history(kind: DatasetKind) -> list[IndexEntry]:
    """Return the entries of every saved index, the latest first."""
    paths = (get_home_directory() / "splits" / kind).glob("*.json")
    history = []
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            history += parse_index(path.read_bytes())
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: this split history is corrupt; delete it") from error
    return history


def save_history(kind: DatasetKind, index: Sequence[IndexEntry]) -> None:
    """Record `index` as the latest. Each index is a separate file, so writers never conflict."""
    content = serialize_index(index)
    name = f"{hashlib.sha256(content).hexdigest()[:32]}.json"
    write_atomically(get_home_directory() / "splits" / kind / name, content)


def assign_stable_splits(
    samples: SampleSet, stored_entries: Iterable[IndexEntry] = ()
) -> list[IndexEntry]:
    """Return the index of `samples`, in which each sample that had a split before keeps it.

    Args:
        samples: The samples to split.
        stored_entries: Entries that take precedence over the saved history, the latest first.
    """
    index = create_index(samples.images, samples.assign_splits())
    history = list(dict.fromkeys([*stored_entries, *_load_history(samples.kind)]))
    copies = find_copies(
        [entry.fingerprint for entry in index], [entry.fingerprint for entry in history]
    )
    # A uniform image has no fingerprint, and only its id identifies it.
    uniform_rows = {entry.id: row for row, entry in enumerate(history) if not entry.fingerprint}
    rows_by_id: dict[str, list[int]] = {id: [] for id in samples.images}
    for entry, rows in zip(index, copies, strict=True):
        is_known_uniform = not entry.fingerprint and entry.id in uniform_rows
        rows_by_id[entry.id] += [uniform_rows[entry.id]] if is_known_uniform else rows
    earlier_splits = {
        id: history[min((history[row].id != id, row) for row in rows)[1]].split
        for id, rows in rows_by_id.items()
        if rows
    }
    splits = samples.assign_splits(earlier_splits)
    return [entry._replace(split=splits[entry.id]) for entry in index]


def get_splits(index: Iterable[IndexEntry]) -> dict[str, str]:
    """Return the split of each sample id in `index`."""
    return {entry.id: entry.split for entry in index}
