"""Loading a spec from a preset or a YAML file, with its `extends` chain and `--set` overrides."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from ipd.config.nested_dict import KeyPath, NestedDict, merge_dicts, split_at_dot, unflatten_dict
from ipd.config.overrides import parse_overrides
from ipd.config.yaml_loader import MAX_CHARACTERS, parse_yaml
from ipd.errors import InputError
from sweep import environment
from sweep.naming import format_suggestion
from sweep.redaction import mask_secrets, register_secrets_from_settings
from sweep.spec.distributions import is_group
from sweep.spec.model import BUNDLED_DATASETS, Spec

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
MAX_EXTENDS_DEPTH = 20
_PATH_KEYS = (
    *("photos", "benchmark", "renders", "textures", "furniture", "skies", "stacks", "scenes"),
    *("code", "store"),
)
_EXPECTED_VALUES = {
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "string": "a string",
    "list": "a list",
    "dict": "a mapping",
    "model": "a mapping of settings",
}
"""By the first word of the type of a pydantic error, such as `int_parsing`."""


def list_preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))


def split_key(parent_path: KeyPath, key: str) -> tuple[str, str]:
    """Split a dotted `key` of the mapping at `parent_path` into its first component and the rest.

    A dot inside a metric name, or in a label such as v1.0, is not a separator.
    """
    path_in_stage = parent_path[2:] if parent_path[:1] == ("custom",) else parent_path[1:]
    if path_in_stage == ("constraints",):
        metric, _, bound = key.rpartition(".")
        return (metric, bound) if metric and bound in ("min", "max") else (key, "")
    is_label = (
        parent_path in (("custom",), ("further",))
        or path_in_stage == ("baselines",)
        or path_in_stage[-2:-1] == ("cases",)
    )
    if is_label:
        label, *rest = re.split(r"\.(?!\d)", key, maxsplit=1)
        return label, "".join(rest)
    return split_at_dot(parent_path, key)


def _join_path(directory: Path, path: str) -> str:
    # Path.expanduser raises an error for an unknown user, as in ~nobody.
    return str(directory / os.path.expanduser(path))  # noqa: PTH111


def _get_custom_stages(settings: NestedDict) -> dict[str, NestedDict]:
    stages = settings["custom"] if isinstance(settings.get("custom"), dict) else {}
    return {name: stage for name, stage in stages.items() if isinstance(stage, dict)}


def _resolve_storage_path(storage: str, directory: Path) -> str:
    """Resolve an Optuna storage against `directory`, if it is a SQLite URL or a journal file."""
    if path := environment.parse_sqlite_path(storage):
        return environment.to_sqlite_url(Path(_join_path(directory, str(path))))
    return storage if "://" in storage else _join_path(directory, storage)


def _resolve_paths(settings: NestedDict, directory: Path) -> None:
    """Resolve the paths in `settings` against the spec file's `directory`, in place."""
    for key in _PATH_KEYS:
        value = settings.get(key)
        is_path = isinstance(value, str) and "://" not in value
        if is_path and value not in BUNDLED_DATASETS.get(key, ()):
            settings[key] = _join_path(directory, settings[key])
    if isinstance(source := settings.get("learn_from"), dict) and "storage" in source:
        source["storage"] = _resolve_storage_path(str(source["storage"]), directory)
    for stage in _get_custom_stages(settings).values():
        if ".py:" in str(stage.get("function")):
            stage["function"] = _join_path(directory, str(stage["function"]))
    if "code" not in settings and "custom" in str(settings.get("train")):
        settings["code"] = str(directory)


def _resolve_command_directories(
    merged_settings: NestedDict, file_settings: NestedDict, directory: Path
) -> None:
    """Set `folder` in the command stages of `merged_settings` that the spec file defines.

    This runs after merging, because an extended file may give a stage its `function`.
    """
    for name, file_stage in _get_custom_stages(file_settings).items():
        stage = merged_settings["custom"][name]
        if stage.get("function") is None and ("folder" in file_stage or "folder" not in stage):
            stage["folder"] = _join_path(directory, str(file_stage.get("folder", "")))


def _find_spec_file(source: str, directory: Path) -> Path:
    preset_names = list_preset_names()
    if source in preset_names:
        return PRESET_DIRECTORY / f"{source}.yaml"
    path = Path(_join_path(directory, source))
    if not path.is_file():
        raise InputError(
            f"{source} is neither a file nor a preset ({', '.join(preset_names)})."
            + format_suggestion(source, preset_names)
        )
    return path.resolve()


def read_yaml_file(path: Path, source: str) -> Any:
    """Parse the file at `path`, which error messages call `source`."""
    if path.stat().st_size > MAX_CHARACTERS:
        raise InputError(f"{source} exceeds the limit of {MAX_CHARACTERS:,} bytes for a spec")
    return parse_yaml(path.read_bytes(), source)


def is_wandb_sweep(document: Any) -> bool:
    """Return whether a parsed file has the top-level keys of a W&B sweep, which no spec has."""
    return (
        isinstance(document, dict)
        and "parameters" in document
        and not document.keys().isdisjoint({"method", "program", "metric", "command"})
    )


def _read_spec_file(source: str, extending_files: tuple[Path, ...] = ()) -> NestedDict:
    """Return the settings of `source`, merged over those of the files that it extends."""
    path = _find_spec_file(source, extending_files[-1].parent if extending_files else Path.cwd())
    if path in extending_files:
        raise InputError(f"{source} extends itself")
    if len(extending_files) == MAX_EXTENDS_DEPTH:
        raise InputError(f"{source}: an `extends` chain may have at most {MAX_EXTENDS_DEPTH} files")
    document = read_yaml_file(path, source)
    if not isinstance(document, dict):
        raise InputError(f"{source}: expected a mapping of settings, such as `extends: quick`")
    if is_wandb_sweep(document):
        raise InputError(
            f"{source} is a W&B sweep file, not a spec. Convert it with: "
            f"sweep import {shlex.quote(source)} --out spec.yaml"
        )
    try:
        settings = unflatten_dict(document, split_key)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    _resolve_paths(settings, path.parent)
    base_settings = {}
    if settings.get("extends"):
        base_settings = _read_spec_file(str(settings["extends"]), (*extending_files, path))
    merged_settings = merge_dicts(base_settings, settings, is_group=is_group)
    _resolve_command_directories(merged_settings, settings, path.parent)
    return merged_settings


def _format_validation_error(error: Mapping[str, Any]) -> str:
    # Pydantic's location also names the member of a union that it tried.
    path = ".".join(
        str(key)
        for key in error["loc"]
        if not re.search(r"[\[(]|constrained|^(str|OptunaSource)$", str(key))
    )
    match error["type"]:
        case "extra_forbidden":
            return f"{path}: unknown setting.{format_suggestion(path, Spec.model_fields)}"
        case "missing":
            return f"{path} is required"
        case "no_objective":
            return f"{path} {error['msg']}"
    value = mask_secrets({path: error["input"]})[path]
    actual = json.dumps(value) if value is None or isinstance(value, bool) else repr(value)
    expected = _EXPECTED_VALUES.get(error["type"].partition("_")[0])
    if expected is None:
        expected = error["msg"].removeprefix("Input should be ")
        if error["type"].startswith(("greater_than", "less_than")):
            expected = f"a value {expected}"
    return f"{path}: expected {expected}, got {actual}"


def validate_model[M: pydantic.BaseModel](model: type[M], settings: NestedDict, source: str) -> M:
    """Create `model` from `settings`, and register their secrets for redaction.

    Raises:
        InputError: A setting is invalid. The message starts with `source`.
    """
    register_secrets_from_settings(settings)
    try:
        return model.model_validate(settings)
    except pydantic.ValidationError as error:
        raise InputError(f"{source}: {_format_validation_error(error.errors()[0])}") from None


def load_spec(source: str, overrides: Iterable[str] | None = (), **options: str | None) -> Spec:
    """Load the preset or spec file `source`. The other arguments are those of `build_spec`."""
    return build_spec(_read_spec_file(source), source, overrides, **options)


def build_spec(
    settings: NestedDict, source: str, overrides: Iterable[str] | None = (), **options: str | None
) -> Spec:
    """Apply the command line to `settings`, and validate the result.

    Args:
        settings: The nested settings of a spec.
        source: The spec's name, for error messages.
        overrides: The `KEY=VALUE` arguments of `--set`.
        **options: Top-level settings that have a dedicated option, such as `name`. None is ignored.

    Raises:
        InputError: A setting is invalid, or an option conflicts with `--set`.
    """
    option_values = {key: value for key, value in options.items() if value is not None}
    parsed_overrides = parse_overrides(overrides, split_key)
    for key, value in (item for override in parsed_overrides for item in override.items()):
        if key == "extends":
            raise InputError(f"--set cannot change `extends`. Run {value} as the spec instead.")
        if option_values.get(key, value) != value:
            raise InputError(f"--{key} and --set {key} have different values; use only one")
    settings = merge_dicts(settings, *parsed_overrides, option_values, is_group=is_group)
    if settings.get("stacks") == "pools" and (settings.get("benchmark") or settings.get("metric")):
        del settings["stacks"]  # the user's benchmark or metric overrides a preset's demo dataset
    return validate_model(Spec, settings, source)
