"""The base class of all settings: a frozen dataclass that validates its types and ranges."""

import contextlib
import dataclasses
import difflib
import functools
import json
import math
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, Union, get_args, get_origin, get_type_hints

from ipd.errors import InputError, UnknownSettingError

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
_get_type_hints: Callable[..., dict[str, Any]] = functools.cache(get_type_hints)


def bounded_field[T](default: T, low: float, high: float, *, added: bool = False) -> T:
    """Declare a field whose value, or each item of a tuple, is from `low` to `high` inclusive.

    With `added`, the field also behaves as an `added_field`.
    """
    bounds = {"items": (low, high)} if isinstance(default, tuple) else {"ge": low, "le": high}
    return dataclasses.field(default=default, kw_only=added, metadata={**bounds, "added": added})


def added_field[T](default: T) -> T:
    """Declare a field that is newer than version 1 of the stored formats.

    `Settings.to_identity_dict` omits it while it has its default value.
    """
    return dataclasses.field(default=default, kw_only=True, metadata={"added": True})


class Arguments(dict[str, Any]):
    """Keyword arguments for user code. They are hashable, so they must not be modified."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(sorted(self)))


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings.

    Each error message starts with the field's name, so that callers can prefix the group's path.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid", "use_attribute_docstrings": True}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            annotation = _get_type_hints(type(self))[field.name]
            value = _convert_value(getattr(self, field.name), annotation, field.name, field.default)
            object.__setattr__(self, field.name, value)
            _check_bounds(field, value)
        self.check()

    def check(self) -> None:
        """Raise InputError if the fields are inconsistent. Subclasses override this."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Create the settings from a nested mapping. Omitted fields take their defaults.

        Raises:
            UnknownSettingError: A key is not a field.
            InputError: A value has the wrong type, is out of range or contradicts another.
        """
        field_names = [field.name for field in dataclasses.fields(cls)]
        for key in values:
            if key not in field_names:
                matches = difflib.get_close_matches(str(key), field_names, n=1)
                raise UnknownSettingError(str(key), matches[0] if matches else None)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_identity_dict(self) -> dict[str, Any]:
        """Return `to_dict()` without the added fields that have their default values.

        Digests use this form, so that adding a setting changes no sweep name or shard key.
        """
        values = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not (field.metadata.get("added") and value == field.default):
                is_group = isinstance(value, Settings)
                values[field.name] = value.to_identity_dict() if is_group else value
        return values


def check_arguments(custom: str | None, arguments: Mapping[str, Any]) -> None:
    """Raise InputError if there are `arguments`, but no `custom` code to receive them."""
    if arguments and not custom:
        raise InputError("arguments: these are passed to custom code, but `custom` is not set")


def _create_value_error(name: str, expected: str, value: Any) -> InputError:
    is_keyword = value is None or isinstance(value, bool)  # spelled as in YAML
    actual = json.dumps(value) if is_keyword else repr(value)
    return InputError(f"{name}: expected {expected}, got {actual}")


def _check_bounds(field: dataclasses.Field, value: Any) -> None:
    if value is None or not field.metadata.keys() & {"items", "ge"}:
        return
    low, high = field.metadata.get("items") or (field.metadata["ge"], field.metadata["le"])
    for item in value if isinstance(value, tuple) else [value]:
        if not low <= item <= high:
            raise _create_value_error(field.name, f"a value from {low:.10g} to {high:.10g}", item)


def _parse_finite_number(value: Any) -> float | None:
    """Return `value` as a finite number, parsing it if it is a string. Return None on failure."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value) if isinstance(value, str) else value
        if isinstance(number, int | float) and not isinstance(number, bool):
            return number if math.isfinite(number) else None
    return None


def _convert_value(value: Any, annotation: Any, name: str, default: Any = None) -> Any:
    """Convert `value` to the type `annotation`, or raise InputError for the setting `name`."""
    origin, type_args = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return None if value is None else _convert_value(value, type_args[0], name)
    if origin is Literal:
        if value in type_args:
            return value
        raise _create_value_error(name, f"one of {', '.join(map(str, type_args))}", value)
    if origin is tuple:
        is_variadic = type_args[-1] is ...
        if isinstance(value, list | tuple) and (is_variadic or len(value) == len(type_args)):
            return tuple(_convert_value(item, type_args[0], name) for item in value)
        expected = "a list" if is_variadic else f"a list of {len(type_args)} items"
        raise _create_value_error(name, expected, value)
    if origin is dict:
        if isinstance(value, Mapping):
            return Arguments(json.loads(json.dumps(value, sort_keys=True)))
        raise _create_value_error(name, "a mapping", value)
    if issubclass(annotation, Settings) and isinstance(value, Mapping):
        try:
            # Omitted keys come from this field's default, which may differ from the class's.
            return annotation.from_dict({**vars(default), **value})
        except UnknownSettingError as error:
            raise UnknownSettingError(f"{name}.{error.key}", error.suggestion) from None
        except InputError as error:
            raise InputError(f"{name}.{error}") from None
    if annotation in (int, float):
        number = _parse_finite_number(value)
        if number is not None and annotation(number) == number:
            return annotation(number)
    elif isinstance(value, annotation):
        return value
    raise _create_value_error(name, _TYPE_DESCRIPTIONS.get(annotation, "a mapping"), value)
