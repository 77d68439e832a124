"""Pickling a function of the calling script, so that a trial gets a working `__main__` module.

cloudpickle gives such a function a detached dict of globals, in which `pickle` and
`multiprocessing` cannot find the script's classes and functions.
"""

import contextlib
import functools
import io
import pickle
import sys
import typing
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle

MAX_UNREFERENCED_CLASS_BYTES = 10**6
CachedFunction = type(functools.cache(print))
_MODULE_ATTRIBUTES = ("__file__", "__package__")


def _get_main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    """Unpickles as the globals of `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_main_globals, ()


def _create_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def is_importable(value: Any) -> bool:
    """Return whether a function or class can be pickled as its name."""
    resolved: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        resolved = getattr(resolved, part, None)
    return resolved is value or value.__module__ == "builtins"


class _ScriptPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.globals_ref[id(_get_main_globals())] = _MainGlobals()
        self.definitions: dict[str, Any] = {}
        """The script's top-level classes and functions that have been pickled, by name."""

    def reducer_override(self, value: Any) -> Any:
        is_definition = issubclass(type(value), type | FunctionType | CachedFunction)
        if is_definition and getattr(value, "__module__", None) == "__main__":
            name = value.__qualname__.partition(".")[0]
            if _get_main_globals().get(name) is value:
                self.definitions[name] = value
        if type(value) is CachedFunction and not is_importable(value):
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        if type(value) is weakref.WeakKeyDictionary:  # the cache of functools.singledispatch
            return weakref.WeakKeyDictionary, (), None, None, iter(list(value.items()))
        if type(value) is typing.NewType and value.__module__ == "__main__":
            return typing.NewType, (value.__name__, value.__supertype__)
        if type(value) is typing.TypeAliasType and value.__module__ == "__main__":
            return typing.ForwardRef, (value.__name__,)
        try:
            return super().reducer_override(value)
        except NameError:  # an annotation refers to a name imported only for type checking
            if type(value) is not FunctionType:
                raise
            return super().reducer_override(_copy_without_annotations(value))


def _pickle_with_definitions(value: Any, file: io.BytesIO) -> bytes:
    pickler = _ScriptPickler(file)
    pickler.dump(value)
    pickler.dump(dict(pickler.definitions))
    return file.getvalue()


def _unpickle_with_definitions(pickled: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    value = unpickler.load()
    _get_main_globals().update(unpickler.load())
    return value


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_UNREFERENCED_CLASS_BYTES:
            raise pickle.PicklingError("the class refers to too much data")
        return super().write(data)


def _pickle_script_classes() -> dict[str, bytes]:
    """Pickle each class of the script separately. A trial may unpickle an instance of any."""
    classes = {}
    for name, value in list(_get_main_globals().items()):
        if issubclass(type(value), type) and value.__module__ == "__main__":
            with contextlib.suppress(Exception):  # the function does not refer to it
                classes[name] = _pickle_with_definitions(value, _BoundedBuffer())
    return classes


def _restore_script(pickled: bytes, attributes: dict[str, Any], classes: dict[str, bytes]) -> Any:
    main_globals = _get_main_globals()

    def load_class(name: str) -> type:
        if name not in classes:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        current_globals = dict(main_globals)  # unpickling resets those that the class refers to
        main_globals[name] = _unpickle_with_definitions(classes[name])
        main_globals.update(current_globals)
        return main_globals[name]

    main_globals.update(attributes, __getattr__=load_class)
    return _unpickle_with_definitions(pickled)


class _Script:
    """Unpickles as `function`, after restoring the script's definitions."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        main_globals = _get_main_globals()
        attributes = {
            name: main_globals[name] for name in _MODULE_ATTRIBUTES if name in main_globals
        }
        pickled = _pickle_with_definitions(self._function, io.BytesIO())
        return _restore_script, (pickled, attributes, _pickle_script_classes())


def pickle_function(function: Callable[..., Any]) -> bytes:
    """Return a pickle of `function`. Loading it restores its dependencies in `__main__`."""
    return pickle.dumps(_Script(function))
