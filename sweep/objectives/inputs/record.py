"""The stored record of the local files that a search's trials have read."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from sweep.hashing import compute_digest, compute_file_digest
from sweep.storage.object_store import ObjectStore

ALWAYS_HASHED_BYTES = 10**5
"""A larger file is unchanged if its size and modification time are."""


class FileVersion(NamedTuple):
    """The state of a file when a trial read it. It is stored as a JSON list."""

    size: int
    modified_ns: int
    content_digest: str | None
    """None if the file was not hashed. Its size and modification time then identify it."""

    @classmethod
    def read(cls, path: Path, *, should_hash: bool) -> Self:
        status, content_digest = path.stat(), None
        if should_hash and path.suffix == ".py":  # ignore line endings and a byte order mark
            source = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            content_digest = hashlib.sha256(source).hexdigest()
        elif should_hash:
            content_digest = compute_file_digest(path)
        return cls(status.st_size, status.st_mtime_ns, content_digest)

    def matches(self, other: Self) -> bool:
        if self.content_digest and other.content_digest:
            return self.content_digest == other.content_digest
        return (self.size, self.modified_ns) == (other.size, other.modified_ns)


class InputRecord:
    """The input files of one search. Each worker adds separate objects under a common prefix.

    A path is relative if it is inside the project directory.
    """

    def __init__(self, store: ObjectStore, search_prefix: str) -> None:
        self._store, self._prefix = store, f"{search_prefix}/.inputs"

    def add_entries(self, inputs: Mapping[str, FileVersion], outputs: Collection[str]) -> None:
        """Store more files. `outputs`, which trials write, never count as inputs."""
        document = {"inputs": inputs, "outputs": sorted(outputs)}
        self._store.put(f"{self._prefix}/{compute_digest(document)}", json.dumps(document).encode())

    def _load_entries(self) -> tuple[dict[str, set[FileVersion]], set[str]]:
        inputs, outputs = defaultdict(set), set()
        for payload in filter(None, map(self._store.get, self._store.list_sizes(self._prefix))):
            document = json.loads(payload)
            outputs.update(document["outputs"])
            for name, version in document["inputs"].items():
                inputs[name].add(FileVersion(*version))
        return {name: inputs[name] for name in sorted(inputs.keys() - outputs)}, outputs

    def list_versions(self) -> dict[str, dict[str, Any]]:
        """Return the size, modification time and digest of each input file, by path."""
        return {
            name: max(versions, key=lambda version: version.modified_ns)._asdict()
            for name, versions in self._load_entries()[0].items()
        }

    def find_inconsistent(self) -> list[str]:
        """Return the files of which trials have read different versions."""
        return [
            name
            for name, (first_version, *other_versions) in self._load_entries()[0].items()
            if not all(map(first_version.matches, other_versions))
        ]

    def find_changed(self, project_directory: Path) -> list[str]:
        """Return the files that differ from the versions that trials read.

        A missing file is not compared, since it may exist only on the workers.
        """
        changed = []
        for name, versions in self._load_entries()[0].items():
            if not (path := project_directory / name).is_file():
                continue
            current = FileVersion.read(path, should_hash=False)
            needs_hash = current.size <= ALWAYS_HASHED_BYTES or not all(
                map(current.matches, versions)
            )
            if needs_hash and any(version.content_digest for version in versions):
                current = FileVersion.read(path, should_hash=True)
            if not all(map(current.matches, versions)):
                changed.append(name)
        return changed

    def accept_changes(self, project_directory: Path) -> None:
        """Replace the recorded versions by the current ones."""
        inputs, outputs = self._load_entries()
        old_keys = self._store.list_sizes(self._prefix)
        current = {
            name: FileVersion.read(
                path, should_hash=any(version.content_digest for version in versions)
            )
            for name, versions in inputs.items()
            if (path := project_directory / name).is_file()
        }
        for key in old_keys:
            self._store.delete(key)
        if current or outputs:
            self.add_entries(current, outputs)
