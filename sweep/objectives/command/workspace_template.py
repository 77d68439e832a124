"""The initial content of a trial's workspace: the project, its hidden files and its siblings.

`DirectorySnapshot` links hidden files and `../` paths to the originals. For a command, these links
are replaced by copies, so that trials overwrite neither the user's files nor each other's.
"""

import contextlib
import os
import re
import shutil
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sweep.objectives.directory_snapshot import (
    DEFAULT_PARENT_COUNT,
    MAX_BYTES,
    MAX_FILES,
    DirectorySnapshot,
    is_copyable,
)

WORKSPACE_PREFIX = "sweep-trial-"
MAX_SOURCE_BYTES = 10**7
"""The total size of the text files, smallest first, that are searched for siblings' names."""
MAX_UNNAMED_ENTRIES, MAX_UNNAMED_BYTES = 100, 10**7
"""The limits for all siblings that the project does not name, which are mostly unrelated to it."""
MAX_LISTED_ENTRIES = 1000
"""Bounds the time spent looking for the smallest of those siblings."""


def _list_tree(root_path: Path, max_count: int) -> list[Path] | None:
    """Return `root_path` and its descendants, parents first, or None if over `max_count`."""
    paths, pending = [root_path], deque([root_path])
    while pending and len(paths) <= max_count:
        directory = pending.popleft()
        if directory.is_dir() and is_copyable(directory):
            with contextlib.suppress(OSError), os.scandir(directory) as children:
                for child in children:
                    paths.append(Path(child))
                    if child.is_dir(follow_symlinks=False):
                        pending.append(paths[-1])
                    if len(paths) > max_count:
                        break
    return paths if len(paths) <= max_count else None


def _create_directories(link: Path, paths: list[Path]) -> dict[Path, Path]:
    """Replace `link` by the directories and links in `paths`. Return the files to copy.

    The result maps each destination to its source.
    """
    root_path, files = paths[0], {}
    link.unlink()
    for path in paths:
        copy = link / path.relative_to(root_path)
        if not is_copyable(path):
            target = Path(os.path.realpath(path))
            is_internal = path.is_symlink() and target.is_relative_to(root_path)
            copy.symlink_to(link / target.relative_to(root_path) if is_internal else path)
        elif path.is_dir():
            copy.mkdir()
        else:
            files[copy] = path
    return files


def _copy_trees(trees: dict[Path, list[Path]], max_count: int, max_bytes: int) -> list[Path]:
    """Replace links by copies, the smallest first. Return the files that are only linked."""
    files: dict[Path, Path] = {}
    for link, paths in sorted(trees.items(), key=lambda item: len(item[1])):
        if (max_count := max_count - len(paths)) >= 0:
            files |= _create_directories(link, paths)
    sizes, linked_files = {}, []
    for copy, path in files.items():
        with contextlib.suppress(FileNotFoundError):  # another program's temporary file
            sizes[copy] = path.stat().st_size
    for copy in sorted(sizes, key=sizes.__getitem__):
        if (max_bytes := max_bytes - sizes[copy]) >= 0:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(files[copy], copy)
        else:
            copy.symlink_to(files[copy])
            linked_files.append(files[copy])
    return linked_files


@dataclass(frozen=True)
class WorkspaceTemplate:
    """The project, and the information that decides which of its siblings are copied."""

    project: DirectorySnapshot
    words: frozenset[str]
    """The words in the command and the project's text files. Siblings they name have priority."""
    parent_count: int
    """The number of parent directories that are mirrored."""

    @classmethod
    def create(cls, project: DirectorySnapshot, commands: Iterable[list[str]]) -> Self:
        texts = [argument for command in commands for argument in command]
        texts += map(str, project.shared_paths)
        remaining_bytes = MAX_SOURCE_BYTES
        for content in sorted((file.content for file in project.files.values()), key=len):
            if b"\0" not in content and (remaining_bytes := remaining_bytes - len(content)) >= 0:
                texts.append(os.fsdecode(content))
        text = "\n".join(texts)
        depths = [len(match) // 3 for match in re.findall(r"(?:\.\./)+", text)]
        depths += map(int, re.findall(r"\.parents\[(\d)\]", text))
        return cls(
            project, frozenset(re.findall(r"[^\W\d]+", text)), max([DEFAULT_PARENT_COUNT, *depths])
        )

    def _is_named(self, path: Path) -> bool:
        """Return whether the project names `path`, ignoring digits: `run_{seed}` names `run_7`."""
        return self.words.issuperset(re.findall(r"[^\W\d]+", path.name))

    def instantiate(self, destination: Path, relative_root: Path) -> list[Path]:
        """Create the files. Return the named originals that were too large to be copied."""
        root, original = destination / relative_root, self.project.original
        named_trees, unnamed_trees, listed_count = {}, {}, 0
        for link in self.project.unpack_at(destination, relative_root):
            target = link.readlink()
            if target.is_symlink() and (resolved := Path(os.path.realpath(target))).is_relative_to(
                original
            ):
                link.unlink()
                link.symlink_to(root / resolved.relative_to(original))
                continue
            is_system = len(target.parts) == 2 or target.name.startswith(WORKSPACE_PREFIX)
            if is_system or not is_copyable(target):
                continue
            if link.is_relative_to(root) or self._is_named(target):
                if paths := _list_tree(target, MAX_FILES):
                    named_trees[link] = paths
            elif listed_count < MAX_LISTED_ENTRIES and not target.name.startswith("."):
                paths = _list_tree(target, MAX_UNNAMED_ENTRIES)
                listed_count += len(paths) if paths else MAX_UNNAMED_ENTRIES
                if paths:
                    unnamed_trees[link] = paths
        _copy_trees(unnamed_trees, MAX_UNNAMED_ENTRIES, MAX_UNNAMED_BYTES)
        return _copy_trees(named_trees, MAX_FILES, MAX_BYTES)
