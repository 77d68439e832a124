"""Settings of a custom stage that could also be read as a stage key or as a distribution.

A spec that release 0.2 ran keeps its meaning if there is evidence of that meaning: in the user's
code, or in a stored sweep. Otherwise the user is told how the spec is read.
"""

import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

from ipd.config.nested_dict import NestedDict, unflatten_dict
from ipd.errors import InputError
from sweep.spec.custom_config import ADDED_KEYS, CustomStageConfig, create_key_model
from sweep.spec.distributions import is_distribution
from sweep.spec.loader import validate_model
from sweep.spec.typo_hints import iter_malformed_distributions

logger = logging.getLogger(__name__)


def _iter_stored_settings(stage_path: str) -> Iterator[NestedDict]:
    """Yield the identity settings of each stored sweep's custom stage with this path."""
    from sweep.study.storage import StudyStorage  # Validating a spec does not need Optuna.

    if not StudyStorage.exists():
        return
    storage, stage = StudyStorage(), stage_path.removeprefix("custom.")
    for name in storage.list_sweep_names():
        if header := storage.load_header(name):
            yield header.identity.settings.get("custom", {}).get(stage) or {}


def _serialize(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def check_distributions(stage_path: str, config: CustomStageConfig) -> None:
    """Raise InputError for a mapping that only resembles a distribution.

    A stored sweep that passed the same mapping to its code can still be resumed.
    """
    for mapping, message in iter_malformed_distributions(stage_path, config):
        stored_texts = map(_serialize, _iter_stored_settings(stage_path))
        if not any(_serialize(mapping) in text for text in stored_texts):
            raise InputError(message)


def _is_stored_setting(stage_path: str, key: str, value: Any) -> bool:
    return any(
        key in settings and _serialize(settings[key]) == _serialize(value)
        for settings in _iter_stored_settings(stage_path)
    )


def resolve_added_keys(
    stage_path: str,
    config: CustomStageConfig,
    probes: list[NestedDict],
    find_evidence: Callable[[str], str | None],
    accepts_setting: Callable[[str], bool],
) -> list[NestedDict]:
    """Convert the stage's `ADDED_KEYS` to settings where they are meant as such, in place.

    Args:
        stage_path: The stage's path in the spec.
        config: The stage's config.
        probes: Settings that together cover every value that a trial may have.
        find_evidence: Returns a clause that says how the code is known to take a setting, if it is.
        accepts_setting: Returns whether the code could be passed a setting.

    Returns:
        `probes`, with the converted settings.

    Raises:
        InputError: A value is valid neither for the stage key nor as a setting of the code.
    """
    for key in config.stage_keys:
        if key in ADDED_KEYS and key in (config.model_extra or {}) and not find_evidence(key):
            _check_invalid_value(stage_path, config, key, is_accepted=accepts_setting(key))
    for key in filter(accepts_setting, config.list_ambiguous_keys()):
        value, evidence = config.get_written_value(key), find_evidence(key)
        if not evidence and any(key in settings for settings in probes):
            evidence = "a case or a baseline also sets it"
        if not evidence and _is_stored_setting(stage_path, key, value):
            evidence = "a stored sweep has that setting"
        if evidence:
            logger.warning(
                f"Warning: {stage_path}.{key} is passed to your code, since {evidence}. Move it "
                f"under `settings:` to confirm that, and to use the stage key {key}."
            )
            run_keys = {name for run in config.list_runs() for name in unflatten_dict(run)}
            config.convert_to_setting(key)
            stale_keys = run_keys if key == "repeat" else set()
            probes = [
                {key: value} | {name: probe[name] for name in probe if name not in stale_keys}
                for probe in probes
            ]
        elif config.model_extra or not config.settings:
            logger.warning(
                f"Warning: {stage_path}.{key} configures the search, and is not passed to your "
                "code. To tell settings from stage keys, put all settings under `settings:`."
            )
    return probes


def _check_invalid_value(
    stage_path: str, config: CustomStageConfig, key: str, *, is_accepted: bool
) -> None:
    """Explain why `key` is a setting: in a warning if the code accepts it, or else in an error."""
    value = config.get_written_value(key)
    try:
        validate_model(create_key_model(key), {key: value}, stage_path)
    except InputError as error:
        if not is_accepted:
            raise
        if not is_distribution(value):
            logger.warning(f"Warning: {error}. It is therefore passed to your code as a setting.")
