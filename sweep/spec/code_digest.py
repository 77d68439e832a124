"""Digests of user source files, which are part of a sweep's identity."""

import hashlib
import importlib.util

from ipd.usercode.discovery import find_package_paths
from ipd.usercode.importer import SourceBundle, SourceFile
from sweep.hashing import compute_digest, compute_file_digest


def _compute_source_digest(file: SourceFile) -> str:
    """Compute a digest that ignores line endings and a byte order mark."""
    try:
        return compute_digest(importlib.util.decode_source(file.source))
    except SyntaxError, ValueError:
        return hashlib.sha256(file.source).hexdigest()


def compute_code_digests(code: SourceBundle) -> dict[str, str]:
    """Compute the digest of each module in `code`.

    Returns:
        The digests by module name. If the entry point is in an installed package, there is one
        digest of the entire package.
    """
    if code.files or not code.entry:
        return {module: _compute_source_digest(file) for module, file in code.files.items()}
    package = code.entry.partition(":")[0].partition(".")[0]
    paths = [
        path for root in find_package_paths(package) for path in (root, *sorted(root.rglob("*.py")))
    ]
    digests = [compute_file_digest(path) for path in paths if path.is_file()]
    return {package: compute_digest(digests)} if digests else {}


def qualify_digests(digests: dict[str, str], stage: str) -> dict[str, str]:
    """Return a custom stage's `digests` under the keys that `SweepIdentity.code` stores."""
    return {f"{name} in the stage {stage}": digest for name, digest in digests.items()}
