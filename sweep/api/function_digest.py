"""The digest of a function and everything that it refers to, stable across Python versions.

Functions are hashed by their syntax trees, and classes by what their author wrote, without the
members that Python, dataclasses or pydantic generate.
"""

import dataclasses
import enum
import functools
import inspect
import sys
import typing
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

import sweep
from ipd.usercode.importer import is_installed
from sweep.api.hashing import ObjectHasher, get_closure
from sweep.api.pickling import CachedFunction, is_importable
from sweep.api.syntax_trees import SourceIndex

_IGNORED_MEMBERS = {"__doc__", "__module__", "_abc_impl"}
_NAMEDTUPLE_METHODS = {"_make", "_replace", "_asdict"}
_PYDANTIC_MEMBERS = {"__pydantic_fields__", "__private_attributes__"}
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("name", "type", "default", "default_factory", "init", "compare", "kw_only")


def _is_library_function(function: FunctionType) -> bool:
    """Return whether a library defines `function`, or generates it as dataclasses do."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    return (
        (is_installed(Path(code.co_filename)) and module != "__main__")
        or code.co_filename.startswith("<frozen ")
        or code.co_qualname.startswith("__create_fn__.")
        or module.startswith("namedtuple_")
    )


def _is_authored_member(name: str, member: Any) -> bool:
    if name in _IGNORED_MEMBERS:
        return False
    is_reserved = (name.startswith("_") and name.endswith("_")) or name in _NAMEDTUPLE_METHODS
    if not is_reserved or name in _PYDANTIC_MEMBERS:
        return True
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, FunctionType | CachedFunction | staticmethod | classmethod):
        member = inspect.unwrap(typing.cast(Any, member))
    if isinstance(member, FunctionType):
        return not name.startswith("__annotate") and not _is_library_function(member)
    return isinstance(member, str | functools.partial | functools.partialmethod)


def _sort_by_name(values: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(values.items(), key=lambda item: item[0])


class FunctionHasher(ObjectHasher):
    """Computes the digest that is part of the default name of a `sweep.search` sweep."""

    def __init__(self, function: Any) -> None:
        self._sources = SourceIndex()
        super().__init__(function)

    def _get_qualified_name(self, value: type | FunctionType) -> tuple[str, str]:
        """Prefer a public module, since private modules move between releases."""
        module, name = super()._get_qualified_name(value)
        package = module.partition(".")[0]
        if package == "sweep" and name in sweep.__all__:
            return package, name
        if package in sys.stdlib_module_names:
            return module.partition("._")[0], name
        return module, name

    def _describe_value(self, value: Any) -> Iterable[Any]:
        if isinstance(value, CachedFunction) and not is_importable(value):
            return [value.__wrapped__, value.cache_parameters()]
        if isinstance(value, CachedFunction):
            self.modules.add(value.__module__)
            return [value.__module__, value.__wrapped__.__qualname__]
        if isinstance(value, weakref.WeakKeyDictionary):  # functools.singledispatch's cache
            return []
        if isinstance(value, typing.ForwardRef):
            return [value.__forward_arg__]
        return super()._describe_value(value)

    def _describe_function(self, function: FunctionType) -> list[Any]:
        code, closure = function.__code__, _sort_by_name(get_closure(function))
        defaults = function.__defaults__, function.__kwdefaults__
        attributes = _sort_by_name(vars(function))
        if _is_library_function(function):
            self.modules.add(module := function.__globals__.get("__name__", ""))
            # A decorator's wrapper is identified by name. Other closures may share a name.
            is_named = "__wrapped__" in vars(function) or (
                module.partition(".")[0] in sys.stdlib_module_names
            )
            definition = None if is_named else self._sources.get_syntax_tree(code) or code
            return [module, code.co_qualname, definition, defaults, closure, attributes]
        referenced = {
            name: value
            for name, value in self._collect_globals(function).items()
            if name in function.__globals__ and name != "__name__"
        }
        definition = self._sources.get_syntax_tree(code) or code
        return [definition, defaults, closure, _sort_by_name(referenced), attributes]

    def _describe_class(self, cls: type) -> list[Any]:
        members = {key: item for key, item in vars(cls).items() if _is_authored_member(key, item)}
        description: list[Any] = [
            cls.__qualname__,
            type(cls),
            cls.__bases__,
            _sort_by_name(members),
        ]
        if issubclass(cls, enum.Enum):
            description.append({name: item.value for name, item in cls.__members__.items()})
        if options := vars(cls).get("__dataclass_params__"):
            description.append([getattr(options, name) for name in _DATACLASS_OPTIONS])
            for field in vars(cls)["__dataclass_fields__"].values():
                values = {name: getattr(field, name) for name in _FIELD_OPTIONS}
                description += [
                    pair for pair in values.items() if pair[1] is not dataclasses.MISSING
                ]
                description.append(dict(field.metadata))
        return description
