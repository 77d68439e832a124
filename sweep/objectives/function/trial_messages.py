"""The messages between a function's trial process and its worker.

The worker must import neither user code nor a GPU library, so results and exceptions are reduced to
built-in types before they are sent.
"""

import contextlib
import dataclasses
import functools
import operator
import os
import pickle
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from ipd.errors import InputError
from sweep.errors import SweepFailed, TrialError, iter_causes
from sweep.trial import Report

_BUILTIN_SCALARS = (type(None), bool, int, float, str, bytes)
_HANDLED_ERRORS = (SweepFailed, TrialError, InputError, FloatingPointError)
"""The exception classes that the worker distinguishes."""
EventKind = Literal["yielded", "returned", "raised"]


class TrialEvent(NamedTuple):
    """The result of advancing the user's function by one step."""

    kind: EventKind
    value: Any
    imported_libraries: list[str]
    """The library modules that were imported since the previous event."""


class LazyProxy:
    """Unpickles its target on first use. Creating an S3 client takes longer than a short trial."""

    def __init__(self, pickled_target: bytes) -> None:
        self._pickled_target = pickled_target

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyProxy, (self._pickled_target,)

    @functools.cached_property
    def _target(self) -> Any:
        return pickle.loads(self._pickled_target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def _create_placeholder(type_name: str, text: str) -> Any:
    return type(type_name, (), {"__repr__": lambda self: text})()


class _InvalidValue:
    """Unpickles as an object with the type name and repr of `value`, for the worker's error."""

    def __init__(self, value: Any) -> None:
        self._arguments = type(value).__name__, repr(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_placeholder, self._arguments


def _to_float_list(values: Any) -> Any:
    import numpy as np  # slow to import, and most reports have no distribution

    try:
        return np.asarray(values, dtype=float).tolist()
    except TypeError, ValueError:
        return _InvalidValue(values)


def _to_absolute_path(path: str | os.PathLike[str]) -> str:
    """Resolve `path` here, since the worker has another working directory."""
    if not os.fspath(path):  # It would mean the whole working directory.
        raise ValueError("the checkpoint's path is empty")
    absolute_path = Path(path).absolute()
    return str(absolute_path.resolve() if absolute_path.name == ".." else absolute_path)


def to_builtin_types(value: Any) -> Any:
    """Convert what a function yields or returns, such as a dict of tensors, for the worker.

    A metric or file whose value is None is omitted.
    """
    if type(value) in _BUILTIN_SCALARS:
        return value
    if isinstance(value, Report):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(Report)}
        samples = fields.pop("distributions") or {}
        distributions = {str(name): _to_float_list(values) for name, values in samples.items()}
        if isinstance(checkpoint := fields.pop("checkpoint"), str | os.PathLike):
            checkpoint = _to_absolute_path(checkpoint)
        else:
            checkpoint = to_builtin_types(checkpoint)
        converted = {name: to_builtin_types(item) for name, item in fields.items()}
        return Report(**converted, checkpoint=checkpoint, distributions=distributions)
    if isinstance(value, Mapping):
        return {str(key): to_builtin_types(item) for key, item in value.items() if item is not None}
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    for convert in (operator.index, float):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return convert(value)
    return _InvalidValue(value)


@dataclass(frozen=True)
class SerializedError:
    """An exception in a form that can be unpickled without importing its class."""

    chain: list[tuple[str, type[Exception], str]]
    """The class name, handled base class and message of the exception and of each cause."""
    traceback: str

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        chain = []
        for cause in iter_causes(error):
            base = next((base for base in _HANDLED_ERRORS if isinstance(cause, base)), Exception)
            message = ""
            with contextlib.suppress(Exception):  # a user's class may have a broken __str__
                message = str(cause)
            chain.append((type(cause).__name__, base, message))
        return cls(chain, "".join(traceback.format_exception(error)))

    def to_exception(self) -> Exception:
        """Return an exception that the worker classifies and describes as it would the original."""
        error: Any = None
        for name, base, message in reversed(self.chain):
            cause, error = error, type(name, (base,), {"__module__": "builtins"})(message)
            error.__cause__ = cause
        error.add_note(f"\nIn the trial's process:\n{self.traceback.rstrip()}")
        return error
