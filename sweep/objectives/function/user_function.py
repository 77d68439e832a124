"""A user's function and its code, in the form that is sent to workers."""

import pickle
import sys
from dataclasses import dataclass
from typing import Any

from ipd.usercode.discovery import find_imports
from ipd.usercode.importer import SourceBundle

GPU_LIBRARIES = {
    *("torch", "torchvision", "lightning", "pytorch_lightning", "timm", "transformers"),
    *("jax", "flax", "tensorflow", "keras", "cupy", "cuml"),
}
"""With `gpus: auto`, a function gets a GPU if its code imports one of these."""


@dataclass(frozen=True)
class UserFunction:
    """A function with its local source files. Only `load` runs user code."""

    code: SourceBundle
    pickled: bytes = b""
    """The function itself, if it was passed to `sweep.search`. Otherwise `code.entry` names it."""
    modules: frozenset[str] = frozenset()
    """The modules that the pickled function refers to or imports."""

    @property
    def can_use_gpu(self) -> bool:
        modules = set(self.modules)
        for name, file in self.code.files.items():
            modules |= find_imports(name, file)
        return any(module.partition(".")[0] in GPU_LIBRARIES for module in modules)

    @property
    def entry_module(self) -> str:
        """The name of the function's module, or an empty string if the function is pickled."""
        return self.code.entry.partition(":")[0]

    def load(self) -> Any:
        """Import or unpickle the function, which runs user code."""
        if not self.pickled:
            return self.code.load()
        self.code.install()
        return pickle.loads(self.pickled)

    def set_argv(self) -> None:
        """Set `sys.argv` as `python FILE` would."""
        entry = self.code.files.get(self.entry_module)
        sys.argv = [entry.path if entry else ""]

    def extend_import_path(self) -> None:
        """Add the code's directory to `sys.path`: first for a file, as `python FILE` would."""
        if self.code.is_script:
            sys.path.insert(0, self.code.directory)
        elif self.code.directory not in sys.path:
            sys.path.append(self.code.directory)
