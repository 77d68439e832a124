"""Digests for content addressing."""

import hashlib
import json
from pathlib import Path
from typing import Any


def compute_digest(value: Any) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `value` as key-sorted JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
