"""Loading and serialising the source of custom networks, losses and paradigms."""

import copy
import functools
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipd.errors import InputError
from ipd.usercode.discovery import bundle_entry_point
from ipd.usercode.importer import SourceBundle, SourceFile


@functools.lru_cache(maxsize=32)
def _load_cached(entry: str, files: tuple[tuple[str, SourceFile], ...]) -> Any:
    # The cache is keyed by content: two models may contain different versions of one module.
    try:
        return SourceBundle(entry, dict(files), "").load()
    except Exception as error:
        raise InputError(f"cannot import {entry} ({type(error).__name__}: {error})") from error


def load_entry_point(bundle: SourceBundle) -> Any:
    """Import and return the bundle's class or function. This runs user code.

    Raises:
        InputError: The import failed.
    """
    return _load_cached(bundle.entry, tuple(bundle.files.items()))


def bind_arguments(bundle: SourceBundle, arguments: Mapping[str, Any]) -> functools.partial:
    """Return the bundle's entry point, bound to a deep copy of the keyword `arguments`."""
    return functools.partial(load_entry_point(bundle), **copy.deepcopy(dict(arguments)))


@dataclass(frozen=True, eq=False)
class Plugins:
    """A cache of the source code that settings such as `network.custom` refer to."""

    bundles: dict[str, SourceBundle] = field(default_factory=dict)
    """The source, keyed by the setting's value."""

    def get_bundle(self, entry: str, directory: Path = Path()) -> SourceBundle:
        """Return the source of `entry`. On first use it is read, starting from `directory`.

        Raises:
            InputError: `entry` is malformed, its file does not exist, or the source is too large.
        """
        if entry not in self.bundles:
            self.bundles[entry] = bundle_entry_point(entry, directory)
        return self.bundles[entry]


def serialize_bundle(bundle: SourceBundle) -> dict[str, Any]:
    """Return `bundle` as JSON-compatible data that contains no local paths."""
    files = {}
    for module, file in bundle.files.items():
        suffix = "/__init__.py" if Path(file.path).name == "__init__.py" else ".py"
        files[module.replace(".", "/") + suffix] = importlib.util.decode_source(file.source)
    return {"entry": bundle.entry, "files": files}


def deserialize_bundle(data: Mapping[str, Any]) -> SourceBundle:
    """Invert `serialize_bundle`."""
    files = {}
    for path, text in data["files"].items():
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        files[module] = SourceFile(f"<model>/{path}", text.encode())
    return SourceBundle(data["entry"], files, "")
