"""The bytecode digest that named sweeps in earlier releases. It is computed to find them."""

from types import FunctionType
from typing import Any

from sweep.api.hashing import ObjectHasher, get_closure

_IMPLICIT_ATTRIBUTES = {
    *("__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__static_attributes__", "__annotate_func__", "__annotations_cache__"),
}


class LegacyFunctionHasher(ObjectHasher):
    def _describe_function(self, function: FunctionType) -> list[Any]:
        defaults = function.__defaults__, function.__kwdefaults__
        closure = list(get_closure(function).values())
        return [function.__code__, defaults, closure, self._collect_globals(function)]

    def _describe_class(self, cls: type) -> list[Any]:
        members = {key: item for key, item in vars(cls).items() if key not in _IMPLICIT_ATTRIBUTES}
        return [cls.__qualname__, cls.__bases__, members]
