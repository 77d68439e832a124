"""Detection of user settings that look like a misspelled stage key or distribution."""

from collections.abc import Iterator, Mapping
from typing import Any

from ipd.config.nested_dict import flatten_dict, unflatten_dict
from sweep.naming import find_closest_match
from sweep.spec.custom_config import ADDED_KEYS, CustomStageConfig
from sweep.spec.distributions import DISTRIBUTION_KINDS, is_distribution

MIN_SIMILARITY = 0.75
_KIND_SYNONYMS = {
    **{kind: kind for kind in DISTRIBUTION_KINDS},
    **dict.fromkeys(("values", "categorical", "options", "grid", "grid_search"), "choice"),
    **dict.fromkeys(("loguniform", "log_uniform", "log_uniform_values", "qloguniform"), "log"),
    **dict.fromkeys(("randint", "qrandint", "lograndint", "int_uniform", "integer"), "int"),
    **dict.fromkeys(("range", "float", "quniform", "q_uniform"), "uniform"),
}
"""The names that this and other tuning libraries use for each kind of distribution."""
_BOUND_KEYS = ({"min", "max"}, {"low", "high"}, {"lower", "upper"})
_OPTION_KEYS = {"log", "step", "q", "scale", "distribution", "type", "probabilities", "weights"}
"""The options that distributions have in this and other tuning libraries."""


def _guess_kind_of_key(key: str) -> str | None:
    # `int` and `log` are so short that real names resemble them, such as `init` and `logs`.
    long_names = [name for name in _KIND_SYNONYMS if len(name) > len("range")]
    anagram = next((name for name in _KIND_SYNONYMS if sorted(name) == sorted(key)), None)
    return _KIND_SYNONYMS.get(anagram or find_closest_match(key, long_names, 0.8) or "")


def _guess_distribution_kind(group: Mapping[str, Any]) -> str | None:
    """Return the kind of distribution that `group` resembles, unless it also has other settings."""
    keys = group.keys() - _OPTION_KEYS
    if keys in _BOUND_KEYS:
        return "uniform"
    for key, value in group.items():
        kind = _guess_kind_of_key(str(key).lower()) if isinstance(value, list) else None
        if kind and (keys <= {key} or key == "choice"):
            return kind
    return None


def _iter_malformed_values(
    path: str, value: Any, *, is_in_list: bool = False
) -> Iterator[tuple[Any, str]]:
    if isinstance(value, list):
        for item in value:
            yield from _iter_malformed_values(path, item, is_in_list=True)
    elif is_distribution(value):
        if not is_in_list:
            yield from _iter_malformed_values(path, value.get("choice"))
        elif any(isinstance(item, list) for item in value.values()):
            yield value, f"{path}: a distribution inside a list is not searched. Use `cases`."
    elif isinstance(value, Mapping):
        if not is_in_list and (kind := _guess_distribution_kind(value)):
            message = (
                f"{path}: a mapping of {' and '.join(value)} is not a distribution. Did you mean "
                f"{{{kind}: [...]}}? To pass it to your code as it is, write {{choice: [MAPPING]}}."
            )
            yield value, message
        else:
            for key, item in value.items():
                yield from _iter_malformed_values(f"{path}.{key}", item, is_in_list=is_in_list)


def _iter_sections(path: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path and the unconditional settings of `settings` and of each label in it."""
    yield path, {key: value for key, value in settings.items() if key != "cases"}
    for name, options in (settings.get("cases") or {}).items():
        for label, case_settings in options.items():
            yield from _iter_sections(f"{path}.cases.{name}.{label}", case_settings or {})


def iter_malformed_distributions(
    stage_path: str, config: CustomStageConfig
) -> Iterator[tuple[Any, str]]:
    """Yield each mapping that looks like a distribution but is not searched, with a message."""
    for path, settings in _iter_sections(stage_path, config.user_settings):
        for key, value in settings.items():
            yield from _iter_malformed_values(f"{path}.{key}", value)


def _iter_name_hints(stage_path: str, config: CustomStageConfig) -> Iterator[str]:
    inline_settings = config.model_extra or {}
    stage_keys = [key for key in config.stage_keys if key not in inline_settings] + ["cases"]
    for path, settings in _iter_sections(stage_path, inline_settings):
        for key in settings:
            if key == "seed" or key in ADDED_KEYS:
                continue
            match = find_closest_match(key, stage_keys, MIN_SIMILARITY)
            message = f"{path}.{key} is passed to your function as a setting."
            if match == key:
                yield f"{message} It configures the search only at the top level of the stage."
            elif match:
                yield f"{message} Did you mean {match}?"


def _iter_baseline_hints(stage_path: str, config: CustomStageConfig) -> Iterator[str]:
    spaces = [config.space, *config.space.iter_subspaces()]
    paths = {path for space in spaces for path in space.fixed | space.sampled}
    for label, settings in config.baselines.items():
        for path in flatten_dict(unflatten_dict(settings or {})):
            if path not in paths and (match := find_closest_match(path, paths, MIN_SIMILARITY)):
                yield (
                    f"{stage_path}.baselines.{label}.{path} is not in the search space. "
                    f"Did you mean {match}?"
                )


def _iter_list_hints(stage_path: str, config: CustomStageConfig) -> Iterator[str]:
    if not (config.space.get_distributions() or config.baselines):
        for path, value in config.space.fixed.items():
            if isinstance(value, list):
                yield (
                    f"{stage_path} has no distribution to search. To try each value of {path}, "
                    f"write {{choice: {value}}}."
                )


def find_typo_hints(
    stage_path: str, config: CustomStageConfig, *, check_names: bool = True
) -> list[str]:
    """Return warnings about the settings of a custom stage, which may have any name.

    Args:
        stage_path: The stage's path in the spec.
        config: The stage's config, which must have passed `check`.
        check_names: Whether to also warn about names that resemble a stage key.
    """
    warnings = [
        *(_iter_name_hints(stage_path, config) if check_names else ()),
        *_iter_baseline_hints(stage_path, config),
    ]
    return warnings or list(_iter_list_hints(stage_path, config))
