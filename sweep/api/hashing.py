"""Hashing of Python object graphs, with the same result in every process.

A pickle is unsuitable: it includes line numbers, the temporary file names of a notebook, addresses
of tensors and the order of sets.
"""

import contextlib
import dis
import hashlib
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle

from ipd.errors import InputError
from sweep.api.pickling import is_importable
from sweep.api.result import BestTrial
from sweep.errors import ServiceUnavailableError, SweepFailed, TrialError
from sweep.trial import Report, Trial

_SCALAR_TYPES = (str, int, float, complex, bool, type(None), type(...), type(NotImplemented))
_ORIGINAL_CLASS_NAMES: dict[Any, tuple[str, str]] = {
    Report: ("sweep.core.execution.objective", "Report"),
    Trial: ("sweep.core.execution.objective", "Trial"),
    BestTrial: ("sweep.python_api.outcome", "BestTrial"),
    InputError: ("plumbing.errors", "BadInput"),
    SweepFailed: ("sweep.core.support.errors", "SweepFailed"),
    ServiceUnavailableError: ("sweep.core.support.errors", "ServerDown"),
    TrialError: ("sweep.core.support.errors", "TrialFailed"),
}
"""The module and name under which stored digests hash these classes, wherever they are defined."""


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def get_closure(function: FunctionType) -> dict[str, Any]:
    """Return the free variables of `function` that have a value, by name."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            closure[name] = cell.cell_contents
    return closure


class ObjectHasher(ABC):
    """Computes the `digest` of `root` and of everything that it refers to.

    Digests are part of stored sweeps' names, so what is hashed for a value must not change.
    """

    def __init__(self, root: Any) -> None:
        self.modules: set[str] = set()
        """The modules that `root` refers to or imports."""
        self._digests: dict[int, tuple[bytes, Any]] = {}
        """The digest of each visited object, by id. The object is kept so its id is not reused."""
        self.digest = self._hash_value(root).hex()[:32]

    @abstractmethod
    def _describe_function(self, function: FunctionType) -> list[Any]: ...

    @abstractmethod
    def _describe_class(self, cls: type) -> list[Any]: ...

    def _get_qualified_name(self, value: type | FunctionType) -> tuple[str, str]:
        """Return the module and the name that are hashed for an importable `value`."""
        for cls, name in _ORIGINAL_CLASS_NAMES.items():
            if value is cls:
                return name
        return value.__module__, value.__qualname__

    def _hash_value(self, value: Any) -> bytes:
        if type(value) in _SCALAR_TYPES:
            return ascii(value).encode()
        if id(value) not in self._digests:
            self._digests[id(value)] = b"cycle", value
            hasher = hashlib.sha256(type(value).__name__.encode())
            for part in self._hash_parts(value):
                hasher.update(b"%d:" % len(part))
                hasher.update(part)
            self._digests[id(value)] = hasher.digest(), value
        return self._digests[id(value)][0]

    def _hash_parts(self, value: Any) -> Iterable[bytes | memoryview]:
        if type(value) in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            return [pickle.PickleBuffer(value).raw()]
        if type(value) in (set, frozenset):
            return sorted(map(self._hash_value, value))
        return map(self._hash_value, self._describe_value(value))

    def _describe_value(self, value: Any) -> Iterable[Any]:
        """Return the values that identify `value`."""
        torch = sys.modules.get("torch")
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, MappingProxyType):
            return (part for item in value.items() for part in item)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, type | FunctionType) and is_importable(value):
            self.modules.add(value.__module__)
            return self._get_qualified_name(value)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, type):
            return self._describe_class(value)
        if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            raw_bytes = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), tuple(value.shape), memoryview(raw_bytes)]
        return self._describe_pickled_state(value)

    def _collect_globals(self, function: FunctionType) -> dict[str, Any]:
        """Return the globals that `function` reads, with None for built-ins. Record its imports."""
        referenced, imported_module = {}, ""
        for instruction in _iterate_instructions(function.__code__):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                imported_module = name
                self.modules.add(name)
            elif instruction.opname == "IMPORT_FROM":
                self.modules.add(f"{imported_module}.{name}")
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name != "__file__":
                referenced[name] = function.__globals__.get(name)
        return referenced

    def _describe_pickled_state(self, value: Any) -> list[Any]:
        self.modules.add(getattr(value, "__module__", None) or type(value).__module__)
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except TypeError:  # the function's pickle omits such values, for example a class's slots
            return []
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
