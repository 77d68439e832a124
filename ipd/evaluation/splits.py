"""Assigning a benchmark's images, or the scenes of stacks, to splits."""

import csv
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ipd.errors import InputError

SPLITS_FILE = "ipd-splits.csv"
DatasetKind = Literal["benchmark", "stacks"]
CYCLES: dict[DatasetKind, tuple[str, ...]] = {
    "benchmark": ("test", "select", "select", "select", "gate"),
    "stacks": ("test", "select", "train", "gate", "train"),
}
"""The order in which splits are filled. Every fifth sorted id in `test` is IIW's rule."""


def assign_splits(
    kind: DatasetKind, groups: Mapping[str, str], known_splits: Mapping[str, str]
) -> dict[str, str]:
    """Return the split of each id in `groups`, sorted by id.

    An id in `known_splits` keeps its split. The other ids of each group, in lexicographic order,
    take the free positions of the cycle, so that the smallest splits are filled first.
    """
    occupied = Counter(
        (group, known_splits[id]) for id, group in groups.items() if id in known_splits
    )
    cycles: dict[str, itertools.cycle[str]] = defaultdict(lambda: itertools.cycle(CYCLES[kind]))

    def take_free_split(group: str) -> str:
        while occupied[group, split := next(cycles[group])]:
            occupied[group, split] -= 1
        return split

    return {id: known_splits.get(id) or take_free_split(groups[id]) for id in sorted(groups)}


@dataclass(frozen=True)
class SampleSet:
    """A benchmark or a directory of stacks, reduced to what splitting needs."""

    kind: DatasetKind
    images: Mapping[str, Sequence[Path]]
    """Each sample's files by id: a benchmark item's photo, or a scene's frames."""
    groups: Mapping[str, str]
    pinned_splits: Mapping[str, str]
    """The splits that SPLITS_FILE sets, by sample id."""
    is_standard: bool = False
    """True for the rooms, the pools and IIW, whose splits depend on no history."""

    def assign_splits(self, earlier_splits: Mapping[str, str] | None = None) -> dict[str, str]:
        known_splits = {**(earlier_splits or {}), **self.pinned_splits}
        return assign_splits(self.kind, self.groups, known_splits)


def format_splits(splits: Mapping[str, str]) -> bytes:
    """Return the content of a SPLITS_FILE."""
    csv.writer(text := io.StringIO()).writerows([("id", "split"), *splits.items()])
    return text.getvalue().encode()


def parse_splits(
    content: bytes, kind: DatasetKind, ids: Collection[str] | None = None
) -> dict[str, str]:
    """Parse a SPLITS_FILE whose rows may name only `ids`, if those are given.

    Raises:
        InputError: The header is wrong, or a row has an unknown or repeated id or split.
    """
    try:
        rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"cannot parse the file as UTF-8 CSV: {error}") from error
    if rows[:1] != [["id", "split"]]:
        raise InputError("expected the header id,split")
    splits: dict[str, str] = {}
    for line_number, row in enumerate(rows[1:], 2):
        if not row:
            continue
        if len(row) != 2 or row[1] not in CYCLES[kind]:
            names = ", ".join(sorted(set(CYCLES[kind])))
            raise InputError(f"line {line_number}: expected an id and one of {names}, got {row}")
        if row[0] in splits or (ids is not None and row[0] not in ids):
            problem = "is repeated" if row[0] in splits else "is not in this directory"
            raise InputError(f"line {line_number}: the id {row[0]!r} {problem}")
        splits[row[0]] = row[1]
    return splits


def read_pinned_splits(root: Path, kind: DatasetKind, ids: Collection[str]) -> dict[str, str]:
    """Return the splits in the SPLITS_FILE of `root`, if it has one."""
    path = root / SPLITS_FILE
    try:
        return parse_splits(path.read_bytes(), kind, ids) if path.is_file() else {}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
