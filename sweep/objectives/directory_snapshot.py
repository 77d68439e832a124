"""An in-memory copy of a user's directory, which is sent to the workers."""

import contextlib
import itertools
import os
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from ipd.errors import InputError
from sweep import environment

MAX_FILES, MAX_BYTES = 10_000, 200 * 10**6
DEFAULT_PARENT_COUNT = 2
"""This many parent directories are mirrored with links, so that paths such as `../data` resolve."""
MAX_LINKS_PER_DIRECTORY = 1000
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class CopiedFile(NamedTuple):
    content: bytes
    mode: int
    modified_ns: int


def is_copyable(path: Path) -> bool:
    """Return False for symlinks, special or unreadable files, environments and repositories."""
    if path.is_symlink() or not os.access(path, os.R_OK):
        return False
    if not path.is_dir():
        return path.is_file()
    is_environment = any(os.path.lexists(path / marker) for marker in _ENVIRONMENT_MARKERS)
    is_excluded = is_environment or path.name in ("node_modules", ".git")
    return not is_excluded and path.resolve() != environment.get_sweep_home()


def _create_link(link: Path, target: Path) -> bool:
    """Create `link` if it is missing and `target` exists. Return whether it was created."""
    is_needed = os.path.lexists(target) and not os.path.lexists(link)
    if is_needed:
        link.symlink_to(target)
    return is_needed


def link_children(directory: Path, original: Path) -> list[Path]:
    """Link the entries of `original` that `directory` lacks, and return the new links."""
    links = []
    with contextlib.suppress(OSError):
        for child in itertools.islice(original.iterdir(), MAX_LINKS_PER_DIRECTORY):
            if _create_link(directory / child.name, child):
                links.append(directory / child.name)
    return links


@dataclass(frozen=True)
class DirectorySnapshot:
    """The content of the directory `original`. All other paths are relative to it."""

    original: Path
    files: dict[Path, CopiedFile] = field(default_factory=dict)
    directories: list[Path] = field(default_factory=list)
    linked_paths: list[Path] = field(default_factory=list)
    """Paths that are not copied. They are linked on a node that has them at the same location."""
    shared_paths: tuple[Path, ...] = ()
    """Like `linked_paths`, but a node that lacks one creates it as a directory."""

    @classmethod
    def read(
        cls, directory: Path, shared_paths: Collection[str] = (), *, must_be_complete: bool = True
    ) -> Self:
        """Read `directory` into memory, except for `shared_paths`.

        Raises:
            InputError: It exceeds `MAX_FILES` or `MAX_BYTES`. If `must_be_complete` is false, the
                files that do not fit are omitted instead.
        """
        directory = directory.resolve()
        normalized_paths = tuple(Path(os.path.normpath(path)) for path in shared_paths)
        snapshot = cls(directory, shared_paths=normalized_paths)
        top_level_sizes: Counter[str] = Counter()
        selected_paths = []
        candidates = itertools.islice(snapshot._iter_copyable_paths(), MAX_FILES + 1)
        for count, relative_path in enumerate(candidates, 1):
            path = directory / relative_path
            size = path.stat().st_size if path.is_file() else 0
            top_level_sizes[relative_path.parts[0]] += size + 1
            if count <= MAX_FILES and top_level_sizes.total() <= MAX_BYTES:
                selected_paths.append(relative_path)
            elif must_be_complete:
                raise InputError(
                    f"each trial gets a copy of {directory}, which exceeds the limit of "
                    f"{MAX_BYTES // 10**6} MB or {MAX_FILES:,} files. List read-only data under "
                    f"`shared`, as in `shared: [{top_level_sizes.most_common(1)[0][0]}]`, or move "
                    "it out of the directory."
                )
            else:
                top_level_sizes[relative_path.parts[0]] -= size
        for relative_path in selected_paths:
            snapshot._add_entry(relative_path)
        return snapshot

    def _iter_copyable_paths(self) -> Iterator[Path]:
        """Yield the paths to copy, breadth first, and add the others to `linked_paths`."""
        pending = deque([Path()])
        while pending:
            parent = pending.popleft()
            for path in (self.original / parent).iterdir():
                relative_path = parent / path.name
                if relative_path in self.shared_paths or path.name == "__pycache__":
                    continue
                if path.name.startswith(".") or not is_copyable(path):  # `.env` may have secrets
                    self.linked_paths.append(relative_path)
                    continue
                if path.is_dir():
                    pending.append(relative_path)
                yield relative_path

    def _add_entry(self, relative_path: Path) -> None:
        path = self.original / relative_path
        with contextlib.suppress(FileNotFoundError):  # another program's temporary file
            status = path.stat()
            if path.is_dir():
                self.directories.append(relative_path)
            else:
                content = path.read_bytes()
                self.files[relative_path] = CopiedFile(content, status.st_mode, status.st_mtime_ns)

    def get_relative_root(self, parent_count: int = DEFAULT_PARENT_COUNT) -> Path:
        """Return the last `parent_count` components of the original's path."""
        return Path(*self.original.parts[1:][-parent_count:])

    def unpack(self, destination: Path) -> Path:
        """Write a copy under the empty directory `destination`, and return the copy's path."""
        self.unpack_at(destination, self.get_relative_root())
        return destination / self.get_relative_root()

    def unpack_at(self, destination: Path, relative_root: Path) -> list[Path]:
        """Write a copy at `destination / relative_root`. Return its links to unshared originals."""
        root = destination / relative_root
        for relative_path in [Path(), *self.directories]:
            (root / relative_path).mkdir(parents=True, exist_ok=True)
        for relative_path, file in self.files.items():
            (root / relative_path).write_bytes(file.content)
            (root / relative_path).chmod(file.mode)
            os.utime(root / relative_path, ns=(file.modified_ns, file.modified_ns))
        mirrored_parents = dict(
            zip(root.parents[: len(relative_root.parts)], self.original.parents, strict=False)
        )
        for relative_path in self.shared_paths:
            link = Path(os.path.normpath(root / relative_path))
            target = Path(os.path.normpath(self.original / relative_path))
            with contextlib.suppress(OSError):
                target.mkdir(parents=True)
            if link.is_relative_to(destination):
                link.parent.mkdir(parents=True, exist_ok=True)
                _create_link(link, target)
                if relative_path.parts[0] == "..":
                    depth = len(relative_path.parts) - relative_path.parts.count("..")
                    mirrored_parents |= zip(link.parents[:depth], target.parents, strict=False)
        links = [
            root / path
            for path in self.linked_paths
            if _create_link(root / path, self.original / path)
        ]
        return links + [link for pair in mirrored_parents.items() for link in link_children(*pair)]
