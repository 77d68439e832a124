"""Assignment of samples to splits.

A resumed sweep retains its splits. A new sweep extends the splits of earlier sweeps.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ipd.errors import InputError
from ipd.evaluation.split_history import (
    IndexEntry,
    assign_stable_splits,
    create_index,
    get_splits,
    save_history,
)
from ipd.evaluation.splits import (
    CYCLES,
    SPLITS_FILE,
    SampleSet,
    assign_splits,
    format_splits,
    parse_splits,
)
from ipd.files import write_atomically
from sweep import environment
from sweep.hashing import compute_digest
from sweep.stages.base import StoredHeaders
from sweep.stages.decomposition.image_conversion import match_stored_version
from sweep.stages.decomposition.indexes import load_index
from sweep.storage.backends import open_store
from sweep.storage.datasets import LocalFiles, StoredDataset
from sweep.study.storage import StudyStorage


@dataclass(frozen=True)
class SplitDataset:
    """A dataset whose samples are assigned to splits."""

    files: LocalFiles
    """The files to upload, from which workers derive the same splits."""
    index: list[IndexEntry]


def _attach_splits(files: LocalFiles, samples: SampleSet, splits: Mapping[str, str]) -> LocalFiles:
    """Add a SPLITS_FILE to `files`, unless the sorted sample ids already imply `splits`.

    Omitting the file leaves the dataset's digest unchanged.
    """
    if splits == assign_splits(samples.kind, samples.groups, {}):
        return files
    path = environment.get_sweep_home() / "cache" / f"splits-{compute_digest(splits)}.csv"
    write_atomically(path, format_splits(splits))
    return replace(
        files,
        paths={**files.paths, SPLITS_FILE: path},
        convert=lambda file: file.read_bytes() if file == path else files.convert(file),
        known_digests=files.digests | LocalFiles({SPLITS_FILE: path}).digests,
    )


def _find_resumed_splits(
    samples: SampleSet, files: LocalFiles, stored_headers: StoredHeaders
) -> dict[str, str] | None:
    """Return the splits of a stored sweep that has this spec and exactly these samples."""
    kind = samples.kind
    for header in stored_headers():
        if (stored_digest := header.identity.data.get(kind)) is None:
            continue
        splits = assign_splits(kind, samples.groups, {})
        if match_stored_version(kind, files, stored_headers).dataset.digest != stored_digest:
            key = f"{StoredDataset(stored_digest).prefix}/files/{SPLITS_FILE}"
            if (content := open_store(header.store).read(key)) is None:
                continue
            splits = parse_splits(content, kind)
            if _attach_splits(files, samples, splits).dataset.digest != stored_digest:
                continue
        if samples.pinned_splits.items() <= splits.items():
            return splits
    return None


def _read_stored_entries(kind: str, store_url: str) -> Iterator[IndexEntry]:
    """Yield the index entries of every sweep in the store, newest sweep first."""
    if not StudyStorage.exists():
        return
    storage = StudyStorage()
    headers = filter(None, map(storage.load_header, reversed(storage.list_sweep_names())))
    digests = (header.identity.data.get(kind) for header in headers if header.store == store_url)
    for dataset in map(StoredDataset, filter(None, dict.fromkeys(digests))):
        store = open_store(store_url)
        if store.exists(f"{dataset.prefix}/manifest"):
            yield from load_index(store, kind, dataset)


def split_dataset(
    samples: SampleSet, files: LocalFiles, stored_headers: StoredHeaders, store_url: str
) -> SplitDataset:
    """Assign `samples`, whose files are `files`, to splits, and record that in the history.

    Raises:
        InputError: The samples' earlier or pinned splits leave a split empty.
    """
    kind = samples.kind
    splits = (
        samples.assign_splits()
        if samples.is_standard
        else _find_resumed_splits(samples, files, stored_headers)
    )
    if splits:
        index = create_index(samples.images, splits)
    else:
        index = assign_stable_splits(samples, _read_stored_entries(kind, store_url))
        splits = get_splits(index)
    if empty_splits := sorted(set(CYCLES[kind]) - set(splits.values())):
        unit = "scene" if kind == "stacks" else "image"
        raise InputError(
            f"{kind}: the {empty_splits[0]} split is empty, because each {unit} retains its "
            f"earlier split. Add new {unit}s, or assign splits in {SPLITS_FILE}."
        )
    if not samples.is_standard:
        save_history(kind, index)
    files = match_stored_version(kind, _attach_splits(files, samples, splits), stored_headers)
    return SplitDataset(files, index)
