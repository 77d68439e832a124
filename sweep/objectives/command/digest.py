"""Digests of a command's code: the files that it names, and recursively those that they name."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ipd.errors import InputError
from ipd.usercode.discovery import bundle_entry_point, bundle_modules
from sweep.hashing import compute_file_digest
from sweep.objectives.directory_snapshot import DirectorySnapshot
from sweep.spec.code_digest import compute_code_digests

MAX_SCRIPT_BYTES = 10**6
"""A larger file is treated as data, and is not scanned for file names."""
_WORD = re.compile(r"[\w./+-]{1,255}")


class _DigestCollector:
    def __init__(self, project: DirectorySnapshot) -> None:
        self._project = project
        self.digests: dict[str, str] = {}
        self._visited_paths: set[Path] = set()

    def scan_words(self, words: Iterable[str], directory: Path, *, allow_external: bool) -> None:
        """Add the files that `words` name, relative to the project or to its `directory`.

        Without `allow_external`, only files in the snapshot count, since trials cannot modify them.
        """
        for previous_word, word in dict.fromkeys(itertools.pairwise(["", *words])):
            name = word.partition("=")[2] if word.startswith("-") else word
            if previous_word == "-m":
                code = bundle_modules([word, f"{word}.__main__"], self._project.original)
                self.digests |= compute_code_digests(code)
            for parent in {Path(), directory}:
                path = Path(os.path.normpath(parent / {"make": "Makefile"}.get(name, name)))
                if path in self._project.files or (
                    allow_external and self._is_external_script(path, previous_word)
                ):
                    self._add_file(path)

    def _is_external_script(self, path: Path, previous_word: str) -> bool:
        """Return True only for scripts, since other files outside the snapshot may be outputs."""
        full_path = self._project.original / path
        exists = os.path.isfile(full_path)  # noqa: PTH113  # Path.is_file raises for a long name
        if path.suffix == ".py" and "python" in previous_word and not exists:
            raise InputError(f"no such file: {full_path}")
        return exists and path.suffix in (".py", ".sh")

    def _add_file(self, path: Path) -> None:
        if path in self._visited_paths:
            return
        self._visited_paths.add(path)
        full_path = self._project.original / path
        if path.suffix == ".py":
            code = bundle_entry_point(f"{full_path}:main", self._project.original)
            self.digests |= compute_code_digests(code)
            return
        name = path.name if path.is_absolute() else str(path)
        self.digests[name] = compute_file_digest(full_path)
        if full_path.stat().st_size <= MAX_SCRIPT_BYTES:
            words = _WORD.findall(full_path.read_text(errors="replace"))
            self.scan_words(words, path.parent, allow_external=False)


def compute_command_digests(
    commands: Iterable[list[str]], project: DirectorySnapshot
) -> dict[str, str]:
    """Return the digest of each file or Python module that `commands` refer to.

    Raises:
        InputError: A command runs a Python file that does not exist.
    """
    collector = _DigestCollector(project)
    for arguments in commands:
        collector.scan_words(arguments, Path(), allow_external=True)
    return dict(sorted(collector.digests.items()))
