"""Parsing of the `--set KEY=VALUE` option."""

from collections.abc import Iterable

from ipd.config.nested_dict import KeySplitter, NestedDict, split_at_dot, unflatten_dict
from ipd.config.yaml_loader import parse_yaml
from ipd.errors import InputError


def parse_overrides(
    overrides: Iterable[str] | None, split_key: KeySplitter = split_at_dot
) -> list[NestedDict]:
    """Return a nested dictionary for each override, to be merged in order.

    Args:
        overrides: Strings of the form KEY=VALUE, where KEY is a dotted path and VALUE is YAML.
        split_key: The function that splits a key into its first component and the remainder.

    Raises:
        InputError: An override has no key or no `=`, or its value is invalid YAML.
    """
    parsed_overrides = []
    for override in overrides or ():
        key, separator, text = override.partition("=")
        key = key.strip()
        if not (separator and key):
            raise InputError(f"--set: expected KEY=VALUE, got {override!r}")
        parsed_overrides.append(unflatten_dict({key: parse_yaml(text, f"--set {key}")}, split_key))
    return parsed_overrides
