"""The JSON Schema of spec files and the settings reference, generated from the settings classes."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, cast

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from sweep.spec.model import Spec
from sweep.spec.stage_config import StageConfig
from sweep.stages import get_stage_types

Schema = dict[str, Any]
_RANGE_SCHEMA = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
_RANGE_KINDS = {"number": ("uniform", "log"), "integer": ("int",)}
_NO_UNKNOWN_KEYS = {"patternProperties": {r"\.": {}}, "additionalProperties": False}
"""Rejects undeclared keys, except for dotted paths."""
_CASES_SCHEMA = {
    "type": "object",
    "description": "Conditional search spaces: each sampled label enables its own settings.",
}


def _inline_references(node: Any, definitions: Schema) -> Any:
    """Replace each `$ref` in `node` with its definition, and drop the generated titles."""
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    definition = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
    schema = definition | node
    if isinstance(defaults := schema.get("default"), dict) and "properties" in schema:
        # The default of a field overrides the defaults that its class declares.
        schema["properties"] = {
            name: setting | ({"default": defaults[name]} if name in defaults else {})
            for name, setting in schema["properties"].items()
        }
    return {
        key: _inline_references(value, definitions)
        for key, value in schema.items()
        if key not in ("$ref", "$defs", "title")
    }


class _SchemaGenerator(GenerateJsonSchema):
    def encode_default(self, dft: Any) -> Any:
        return super().encode_default(dict(dft) if isinstance(dft, dict) else dft)

    def dataclass_schema(self, schema: Any) -> Schema:
        """Add the docstrings of inherited dataclass fields, which pydantic omits."""
        generated = super().dataclass_schema(schema)
        properties = generated["properties"]
        for base in schema["cls"].__bases__:
            if dataclasses.is_dataclass(base) and dataclasses.fields(base):
                for name, inherited in build_inlined_schema(cast(type, base))["properties"].items():
                    if "properties" not in inherited:
                        properties[name] = inherited | properties[name]
        return generated


def build_inlined_schema(settings_type: type) -> Schema:
    """Return the JSON Schema of a pydantic model or a dataclass, without references."""
    schema = pydantic.TypeAdapter(settings_type).json_schema(schema_generator=_SchemaGenerator)
    return _inline_references(schema, schema.get("$defs", {}))


def _create_distribution_schema(kind: str, items: Schema, **options: Schema) -> Schema:
    return {
        "type": "object",
        "properties": options | {kind: items},
        "required": [kind],
        "additionalProperties": False,
    }


def _allow_distributions(setting: Schema) -> Schema:
    """Extend a setting, or every setting of a group, to accept a distribution as its value."""
    if "properties" in setting:
        properties = {
            name: _allow_distributions(child) for name, child in setting["properties"].items()
        }
        return {"type": "object", "properties": properties, **_NO_UNKNOWN_KEYS}
    annotations = {key: item for key, item in setting.items() if key in ("description", "default")}
    value_schema = {key: item for key, item in setting.items() if key not in annotations}
    choice_schema = {"type": "array", "items": value_schema, "minItems": 1}
    alternatives = [value_schema, _create_distribution_schema("choice", choice_schema)]
    for kind in _RANGE_KINDS.get(value_type := value_schema.get("type", ""), ()):
        step_schema = {"type": value_type, "exclusiveMinimum": 0}
        options = {"log": {"type": "boolean"}, "step": step_schema}
        alternatives.append(_create_distribution_schema(kind, _RANGE_SCHEMA, **options))
    return annotations | {"anyOf": alternatives}


def _get_searchable_settings() -> dict[str, Schema]:
    """Return the schema of each built-in stage's searchable settings, by stage name."""
    return {
        stage: build_inlined_schema(settings_type)
        for stage_type in get_stage_types()
        for stage, settings_type in stage_type.SETTINGS_TYPES.items()
    }


def build_spec_schema() -> Schema:
    """Return the JSON Schema of a spec file."""
    schema: Schema = build_inlined_schema(Spec) | _NO_UNKNOWN_KEYS
    for stage, settings in _get_searchable_settings().items():
        stage_schema = schema["properties"][stage]["anyOf"][0]
        stage_schema["properties"] |= _allow_distributions(settings)["properties"]
        stage_schema["properties"]["cases"] = _CASES_SCHEMA
        stage_schema |= _NO_UNKNOWN_KEYS
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "ipd-sweep spec",
        **schema,
    }


def _format_setting_rows(properties: Schema, prefix: str = "") -> Iterator[str]:
    for name, setting in properties.items():
        if "properties" in setting:
            yield from _format_setting_rows(setting["properties"], f"{prefix}{name}.")
            continue
        allowed = ", ".join(map(str, setting.get("enum", ())))
        if {"minimum", "maximum"} <= setting.keys():
            allowed = f"{setting['minimum']:.10g} to {setting['maximum']:.10g}"
        default = f"`{json.dumps(setting['default'])}`" if "default" in setting else "required"
        description = " ".join(setting.get("description", "").split())
        yield f"| `{prefix}{name}` | {default} | {allowed} | {description} |"


def _group_settings() -> dict[str, Schema]:
    """Return the properties of each table in the settings reference, by heading."""
    top_level = build_inlined_schema(Spec)["properties"]
    common = build_inlined_schema(StageConfig)["properties"]
    searchable = _get_searchable_settings()
    stages = {stage: top_level[stage]["anyOf"][0]["properties"] for stage in searchable}
    stages["custom.NAME"] = top_level["custom"]["additionalProperties"]["properties"]
    groups = {"Top level": top_level, "In every stage": common}
    for stage, properties in stages.items():
        groups[f"`{stage}`: the search"] = {
            name: setting for name, setting in properties.items() if name not in common
        }
        if stage in searchable:
            groups[f"`{stage}`: searchable settings"] = searchable[stage]["properties"]
    return {heading: properties for heading, properties in groups.items() if properties}


def render_settings_reference() -> str:
    """Return a Markdown page with every setting's default, allowed values and description."""
    lines = [
        "# Settings",
        "",
        "Generated by `sweep schema --markdown`. [Specs](specs.md) explains how to write them.",
    ]
    for heading, properties in _group_settings().items():
        lines += [
            "",
            f"## {heading}",
            "",
            "| Setting | Default | Allowed | Description |",
            "| --- | --- | --- | --- |",
            *_format_setting_rows(properties),
        ]
    return "\n".join(lines) + "\n"
