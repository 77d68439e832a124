"""Listing the image files in a directory, with a warning for each image that is skipped."""

import functools
import logging
import mimetypes
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from ipd.errors import InputError
from ipd.images.formats import SUPPORTED_FORMATS
from ipd.images.raw import is_raw_file
from ipd.images.reading import SUFFIXES

logger = logging.getLogger(__name__)

_UNSUPPORTED_SUFFIXES = (
    *(".pfm", ".psd", ".psb", ".xcf"),
    *(".jxl", ".raw", ".x3f", ".gpr", ".dpx"),
)
"""Suffixes of image formats that `mimetypes` may not know."""
_MAX_NAMES_IN_WARNING = 20


def _is_image_file(path: Path) -> bool:
    """Detect an image by its suffix or, if the suffix is unknown, by its header."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        return True
    if media_type := mimetypes.guess_type(f"file{path.suffix}")[0]:
        return media_type.startswith("image/")
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


@functools.cache  # a directory that is listed twice causes only one warning
def _warn_skipped(directory: Path, paths: tuple[Path, ...], reason: str) -> None:
    if not paths:
        return
    names = ", ".join(str(path.relative_to(directory)) for path in paths[:_MAX_NAMES_IN_WARNING])
    if len(paths) > _MAX_NAMES_IN_WARNING:
        names += f" and {len(paths) - _MAX_NAMES_IN_WARNING:,} more"
    logger.warning("%s: skipped %s. %s", directory, names, reason)


def _list_supported_files(directory: Path, *, recursive: bool) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    files = sorted(
        path
        for path in (directory.rglob("*") if recursive else directory.iterdir())
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and path.is_file()
    )
    unsupported_images = tuple(
        path for path in files if path.suffix.lower() not in SUFFIXES and _is_image_file(path)
    )
    reason = f"Only {SUPPORTED_FORMATS} files are read, and they are identified by suffix."
    _warn_skipped(directory, unsupported_images, reason)
    return [path for path in files if path.suffix.lower() in SUFFIXES]


def list_images(directory: Path, *, recursive: bool = False) -> list[Path]:
    """Return the sorted paths of the supported images in `directory`, except hidden files.

    A raw file is skipped if a processed file, such as a JPEG, has the same stem: cameras can save
    one photo in both formats.

    Raises:
        InputError: `directory` does not exist.
    """
    files = _list_supported_files(directory, recursive=recursive)
    processed_stems = {path.with_suffix("") for path in files if not is_raw_file(path)}
    duplicates = {
        path for path in files if is_raw_file(path) and path.with_suffix("") in processed_stems
    }
    reason = "The processed image with the same name is used instead."
    _warn_skipped(directory, tuple(sorted(duplicates)), reason)
    return [path for path in files if path not in duplicates]


def expand_image_paths(paths: Iterable[Path]) -> list[Path]:
    """Replace each directory in `paths` with its image files, and remove repeated files.

    Raises:
        InputError: A directory contains no supported image.
    """
    files_by_real_path: dict[Path, Path] = {}
    for path in paths:
        files = _list_supported_files(path, recursive=False) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: the directory contains no images ({SUPPORTED_FORMATS})")
        for file in files:
            files_by_real_path.setdefault(file.resolve(), file)
    return list(files_by_real_path.values())
