"""Output file names that collide with neither an input nor another output."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ipd.errors import InputError


def _normalise_name(name: str) -> str:
    """Map names that some file systems treat as equal to the same string."""
    return unicodedata.normalize("NFC", name).casefold()


def choose_output_stems(
    photos: Sequence[Path], output_directory: Path, suffixes: Sequence[str]
) -> list[str]:
    """Return a stem for each photo, such that no `<stem><suffix>` overwrites an input or output.

    The photo's stem is preferred, then the stem with the extension (`a_jpg`), then that with a
    number (`a_jpg_2`).

    Raises:
        InputError: `output_directory` is a file.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory}: --out must be a directory, but this is a file")
    used_names = {
        _normalise_name(photo.resolve().name)
        for photo in photos
        if photo.resolve().parent == output_directory.resolve()
    }
    stem_counts = Counter(_normalise_name(photo.stem) for photo in photos)

    def has_duplicate_stem(photo: Path) -> bool:
        return stem_counts[_normalise_name(photo.stem)] > 1

    stems: dict[Path, str] = {}
    for photo in sorted(photos, key=has_duplicate_stem):
        extended_stem = f"{photo.stem}_{photo.suffix[1:]}"
        stem, number = extended_stem if has_duplicate_stem(photo) else photo.stem, 1
        while any(_normalise_name(stem + suffix) in used_names for suffix in suffixes):
            stem, number = extended_stem + (f"_{number}" if number > 1 else ""), number + 1
        used_names.update(_normalise_name(stem + suffix) for suffix in suffixes)
        stems[photo] = stem
    return [stems[photo] for photo in photos]
