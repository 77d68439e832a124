"""The original names of the reported files that are stored under MLflow-safe names."""

import json
from collections.abc import Collection
from pathlib import PurePosixPath

from sweep.storage.object_store import ObjectStore

ORIGINAL_NAMES_FILE = "original-names.json"
MAX_COMPONENT_BYTES = 255
"""The limit of common file systems on the length of a file name."""


class OriginalNames:
    """A stored mapping from a file's path under its trial's prefix to its reported name."""

    def __init__(self, store: ObjectStore, trial_prefix: str) -> None:
        self._store, self._key = store, f"{trial_prefix}/{ORIGINAL_NAMES_FILE}"
        self._names: dict[str, str] | None = None
        self._is_modified = False

    def load(self) -> dict[str, str]:
        if self._names is None:
            self._names = json.loads(self._store.get(self._key) or b"{}")
        return self._names

    def add(self, path: str, original_name: str) -> None:
        names = self.load()
        self._is_modified |= path not in names
        names[path] = original_name

    def flush(self) -> None:
        if self._is_modified:
            self._store.put(self._key, json.dumps(self._names).encode())
            self._is_modified = False


def can_restore_name(name: str, used_names: Collection[str]) -> bool:
    """Return whether `name` is a normalised relative path that collides with no `used_names`."""
    if not name.isprintable() or any(
        part in ("", ".", "..") or len(part.encode()) > MAX_COMPONENT_BYTES
        for part in name.split("/")
    ):
        return False
    is_directory = any(used_name.startswith(f"{name}/") for used_name in used_names)
    path = PurePosixPath(name)
    return not is_directory and not any(str(part) in used_names for part in (path, *path.parents))
