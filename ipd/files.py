"""Atomic file writes, and validation of an output file's suffix."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from ipd.errors import InputError

PARTIAL_MARKER = ".partial"
"""The substring that marks the name of a file that is still being written."""


@contextlib.contextmanager
def replace_atomically(path: Path, *, sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. A symbolic link is followed.
        sync: Flush the content to disk before the rename, so that it survives a power failure.
    """
    if path.exists() and not path.is_file():  # such as /dev/stdout, which cannot be replaced
        yield path
        return
    target = path.resolve() if path.is_symlink() else path
    temporary_path = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_MARKER}{path.suffix[:16]}")
    try:
        yield temporary_path
        if sync:
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically, creating the parent directory if necessary.

    Raises:
        OSError: The write failed. The error names `path`, not the temporary file.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path, sync=True) as temporary_path:
            temporary_path.write_bytes(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def check_suffix(path: Path, *suffixes: str) -> None:
    """Raise InputError if the suffix of `path` names a file format other than `suffixes`."""
    has_format_suffix = path.suffix[1:2].isalpha()
    if has_format_suffix and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: this command writes {suffixes[0]} files, not {path.suffix}")
