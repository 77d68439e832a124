"""A YAML parser that returns only JSON-compatible values, and limits their size and depth."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import yaml

from ipd.config.nested_dict import MAX_DEPTH
from ipd.errors import InputError

MAX_CHARACTERS = 1_000_000
"""The maximum length of a document after its aliases are expanded."""
_TAG_PREFIX = "tag:yaml.org,2002:"
_SUPPORTED_TAGS = {
    _TAG_PREFIX + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")
}
_INTEGER_PATTERN = r"0|[1-9][0-9_]*|0x[0-9a-fA-F][0-9a-fA-F_]*|0b[01][01_]*"
_FLOAT_PATTERN = r"([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+"


class _NodeSize(NamedTuple):
    character_count: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Parses 1e-3 as a number, and 2024-01-31, 12:30 and 010 as strings (not a date, 750 and 8)."""

    yaml_implicit_resolvers = {  # noqa: RUF012  # as PyYAML declares it
        character: [rule for rule in rules if rule[0].endswith(("null", "bool", "merge"))]
        for character, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        self.flatten_mapping(node)
        for key, _ in node.value:
            key.tag = _TAG_PREFIX + "str"  # a key such as `on` or `10` stays a string
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_TAG_PREFIX + "int", re.compile(rf"[-+]?({_INTEGER_PATTERN})$"), None)
_Loader.add_implicit_resolver(
    _TAG_PREFIX + "float",
    re.compile(rf"([-+]?({_FLOAT_PATTERN}|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$"),
    None,
)


def _create_error(node: yaml.Node, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark)


def _list_children(node: yaml.Node) -> list[yaml.Node]:
    """Return the child nodes, and reject a mapping with duplicate or non-scalar keys."""
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    seen_keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _create_error(key, "a key must be a string, not a list or a mapping")
        if key.value in seen_keys and key.value != "<<":
            raise _create_error(key, f"{key.value} is given twice")
        seen_keys.add(key.value)
    return [child for pair in node.value for child in pair]


def _validate_node(node: yaml.Node, sizes_by_id: dict[int, _NodeSize | None]) -> _NodeSize:
    """Check the tags, length and depth of `node` with its aliases expanded, and return its size.

    `sizes_by_id` holds each visited node's size, or None while its children are being visited.
    """
    if id(node) in sizes_by_id:
        if (size := sizes_by_id[id(node)]) is None:
            raise _create_error(node, "this value contains an alias of itself")
        return size
    if node.tag not in _SUPPORTED_TAGS:
        raise _create_error(node, f"unsupported type {node.tag.removeprefix(_TAG_PREFIX)}")
    sizes_by_id[id(node)] = None
    child_sizes = [_validate_node(child, sizes_by_id) for child in _list_children(node)]
    scalar_length = len(node.value.encode()) if isinstance(node, yaml.ScalarNode) else 0
    character_count = 1 + scalar_length + sum(child.character_count for child in child_sizes)
    depth = 1 + max((child.depth for child in child_sizes), default=0)
    if depth > MAX_DEPTH:
        raise _create_error(node, f"values may nest at most {MAX_DEPTH} deep")
    if character_count > MAX_CHARACTERS:
        limit = f"{MAX_CHARACTERS:,} characters"
        raise _create_error(node, f"with aliases expanded, this value is over the limit of {limit}")
    size = sizes_by_id[id(node)] = _NodeSize(character_count, depth)
    return size


def parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Parse one YAML document. An empty document gives None.

    Args:
        text: The document.
        source_name: The file or option that error messages name.

    Raises:
        InputError: The document is invalid, too long or too deeply nested.
    """
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _validate_node(root, {})
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source_name}{line}: {error.problem}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source_name}: not UTF-8 text ({str(error).splitlines()[0]})") from error
    except RecursionError:
        raise InputError(f"{source_name}: values may nest at most {MAX_DEPTH} deep") from None
    except (ValueError, KeyError) as error:
        raise InputError(f"{source_name}: cannot parse a value ({error})") from error
