"""Conversion of the arguments of `sweep.search` to a request for the driver process."""

import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipd.config.nested_dict import NestedDict, unflatten_dict
from ipd.errors import InputError
from ipd.usercode.discovery import bundle_modules
from ipd.usercode.importer import SourceBundle, is_installed
from sweep.api.function_digest import FunctionHasher
from sweep.api.hashing import ObjectHasher
from sweep.api.legacy_digest import LegacyFunctionHasher
from sweep.api.pickling import pickle_function
from sweep.errors import format_error
from sweep.naming import format_suggestion
from sweep.objectives.function.case_labels import add_case_labels, collect_setting_names
from sweep.objectives.function.factory import PreparedFunction
from sweep.objectives.function.signature import CallSignature
from sweep.objectives.function.user_function import UserFunction
from sweep.spec.code_digest import compute_code_digests, qualify_digests
from sweep.spec.custom_config import (
    ADDED_KEYS,
    COMMAND_ONLY_KEYS,
    CustomStageConfig,
    create_key_model,
)
from sweep.spec.loader import split_key, validate_model
from sweep.spec.model import Spec
from sweep.spec.stage_config import MAX_TRIALS

MAX_PICKLE_BYTES = 10**9
"""The size limit of the function together with the data that it refers to."""
_FUNCTION_DIGEST_KEY = "the function or its data"
"""A stored key of `SweepIdentity.code`."""
_SPEC_OPTIONS = ("name", "seed", "store", "learn_from")
_STAGE_OPTIONS = [
    key
    for key in CustomStageConfig.model_fields
    if key not in ("function", "settings", *COMMAND_ONLY_KEYS)
]
_ALL_OPTIONS = [*_SPEC_OPTIONS, *_STAGE_OPTIONS, "cases", "further", "accept_code_change"]


@dataclass(frozen=True)
class SearchRequest:
    """A validated call of `sweep.search`, which can be pickled."""

    spec: Spec
    stage: str
    """The name of the spec's only stage."""
    accept_code_change: bool
    legacy_code: dict[str, str]
    """`SweepIdentity.code` as releases with a bytecode digest computed it."""


def _to_json_types(value: Any, path: str) -> Any:
    """Convert `value` to the types that a YAML spec has. A study can store no others."""
    if hasattr(value, "tolist"):  # NumPy and torch scalars and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_types(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, range) and len(value) <= MAX_TRIALS):
        return [_to_json_types(item, path) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise InputError(
        f"{path}: expected a number, a string, a boolean, None, or a list or dict of those, "
        f"got {value!r}. Search over names, and look up the object in your function."
    )


def _get_stage_name(function: Any) -> str:
    wrapped = getattr(function, "func", function)  # of a functools.partial
    name = getattr(wrapped, "__name__", type(wrapped).__name__)
    return re.sub(r"[^A-Za-z0-9_]", "", name).strip("_")[:60] or "function"


def _bundle_local_modules(hasher: ObjectHasher) -> SourceBundle:
    """Return the local modules that the hashed function needs."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    directory = Path(script).absolute().parent if script else Path.cwd()
    if is_installed(directory) or directory.name == "bin":  # such as pytest, or a notebook's kernel
        directory = Path.cwd()
    return bundle_modules(hasher.modules - {"__main__"}, directory)


def _prepare_function(function: Callable[..., Any], signature: CallSignature) -> PreparedFunction:
    """Pickle and hash `function`, and bundle its local modules."""
    try:
        pickled = pickle_function(function)
    except (NameError, TypeError, ValueError, RuntimeError, pickle.PickleError) as error:
        raise InputError(
            "the function refers to an object that cannot be sent to a worker "
            f"({format_error(error)}). Create that object inside the function."
        ) from error
    if len(pickled) > MAX_PICKLE_BYTES:
        raise InputError(
            f"the function refers to {len(pickled) / 1e9:.1f} GB of data, which exceeds the limit "
            f"of {MAX_PICKLE_BYTES / 1e9:g} GB. Load the data inside the function."
        )
    hasher = FunctionHasher(function)
    code = _bundle_local_modules(hasher)
    digests = compute_code_digests(code) | {_FUNCTION_DIGEST_KEY: hasher.digest}
    return PreparedFunction(
        UserFunction(code, pickled, frozenset(hasher.modules)), signature, digests
    )


def _compute_legacy_digests(function: Callable[..., Any], stage: str) -> dict[str, str]:
    hasher = LegacyFunctionHasher(function)
    digests = compute_code_digests(_bundle_local_modules(hasher))
    return qualify_digests(digests | {_FUNCTION_DIGEST_KEY: hasher.digest}, stage)


def _create_stage_config(stage: str, space: Any, options: NestedDict) -> CustomStageConfig:
    settings = _to_json_types(space, "space")
    if "cases" in options:
        settings["cases"] = options["cases"]
    section = {key: options[key] for key in _STAGE_OPTIONS if key in options}
    section.update(function=stage, settings=unflatten_dict(settings, split_key, ("custom", stage)))
    for key in section.keys() & ADDED_KEYS:  # A spec would pass an invalid value on as a setting.
        validate_model(create_key_model(key), {key: section[key]}, "sweep.search")
    config = validate_model(CustomStageConfig, section, "sweep.search")
    config.check("space")
    return config


def create_request(
    function: Callable[..., Any], space: Any, options: Mapping[str, Any]
) -> SearchRequest:
    """Validate the arguments of `sweep.search`, and convert them to a spec with one stage.

    Raises:
        InputError: An argument is invalid, or `function` cannot be called with the settings.
    """
    if not isinstance(space, Mapping):
        raise InputError(
            f"space: expected a dict such as {{'x': {{'uniform': [-3, 3]}}}}, "
            f"got {type(space).__name__}"
        )
    options = {
        key: _to_json_types(value, key) for key, value in options.items() if value is not None
    }
    for key in options.keys() - _ALL_OPTIONS:
        hint = format_suggestion(key, _ALL_OPTIONS) or " Put your function's settings in `space`."
        raise InputError(f"sweep.search has no option {key}.{hint}")
    stage = _get_stage_name(function)
    config = _create_stage_config(stage, space, options)
    try:
        probes = list(config.iter_probe_settings())
        signature = CallSignature.from_function(function, collect_setting_names(config, probes))
        for settings in add_case_labels(config, signature, probes):
            signature.check_settings(settings, has_seeds=config.seeds > 1)
    except InputError as error:
        raise InputError(f"{stage}: {error}") from None
    config.attach_python_function(_prepare_function(function, signature))
    spec_settings = {key: options[key] for key in _SPEC_OPTIONS if key in options}
    spec_settings["custom"] = {stage: config}
    if further := options.get("further"):
        if isinstance(further, dict):
            further = {
                f"{stage}-{key}" if key.isdecimal() else key: overrides
                for key, overrides in further.items()
            }
        spec_settings["further"] = further
    return SearchRequest(
        validate_model(Spec, spec_settings, "sweep.search"),
        stage,
        bool(options.get("accept_code_change")),
        _compute_legacy_digests(function, stage),
    )
