"""Nested dictionaries of settings, in which a dotted key is a path."""

from collections.abc import Callable, Mapping
from typing import Any

from ipd.errors import InputError

MAX_DEPTH = 40
NestedDict = dict[str, Any]
KeyPath = tuple[str, ...]
"""The keys from the root to a nested group of settings."""
GroupPredicate = Callable[[Any], bool]
"""Returns True for a group of settings, and False for a leaf value."""
KeySplitter = Callable[[KeyPath, str], tuple[str, str]]
"""Splits a key of the group at a path into its first component and the remainder."""


def is_nonempty_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value)


def split_at_dot(key_path: KeyPath, key: str) -> tuple[str, str]:
    head, _, tail = key.partition(".")
    return head, tail


def unflatten_dict(
    values: Mapping[str, Any], split_key: KeySplitter = split_at_dot, key_path: KeyPath = ()
) -> NestedDict:
    """Expand every dotted key in `values` into nested dictionaries.

    Args:
        values: A mapping, which may already be partly nested.
        split_key: The function that splits a key into its first component and the remainder.
        key_path: The location of `values` in the root dictionary.

    Raises:
        InputError: A setting is defined twice, or the nesting exceeds MAX_DEPTH.
    """
    if len(key_path) > MAX_DEPTH:
        raise InputError(f"{'.'.join(key_path[:5])}…: settings may nest at most {MAX_DEPTH} deep")
    result: NestedDict = {}
    for dotted_key, value in values.items():
        head, tail = split_key(key_path, str(dotted_key))
        if tail:
            value = {tail: value}
        if isinstance(value, Mapping):
            value = unflatten_dict(value, split_key, (*key_path, head))
        _insert_value(result, head, value, key_path)
    return result


def _insert_value(group: NestedDict, key: str, value: Any, key_path: KeyPath) -> None:
    if key not in group:
        group[key] = value
    elif isinstance(group[key], dict) and isinstance(value, dict):
        for child_key, child_value in value.items():
            _insert_value(group[key], child_key, child_value, (*key_path, key))
    else:
        dotted_key = ".".join((*key_path, key))
        raise InputError(
            f"{dotted_key} is given twice, as {group[key]!r} and as {value!r}; remove one"
        )


def merge_dicts(
    base: Mapping[str, Any], *overrides: NestedDict, is_group: GroupPredicate = is_nonempty_mapping
) -> NestedDict:
    """Return `base` with `overrides` applied in order. No argument is modified.

    Groups are merged recursively, and any other value replaces the previous one.
    """
    result = dict(base)
    for override in overrides:
        for key, value in override.items():
            if is_group(value) and is_group(result.get(key)):
                value = merge_dicts(result[key], value, is_group=is_group)
            result[key] = value
    return result


def flatten_dict(
    values: Mapping[str, Any], is_group: GroupPredicate = is_nonempty_mapping
) -> NestedDict:
    """Return the leaves of `values`, keyed by their dotted paths."""
    leaves: NestedDict = {}
    for key, value in values.items():
        if is_group(value):
            children = flatten_dict(value, is_group)
            leaves |= {f"{key}.{path}": leaf for path, leaf in children.items()}
        else:
            leaves[key] = value
    return leaves
