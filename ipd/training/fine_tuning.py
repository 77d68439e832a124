"""The recipe of a training that starts from a model: its network, and a replay of its data."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ipd.config.nested_dict import NestedDict, flatten_dict, merge_dicts, unflatten_dict
from ipd.errors import InputError
from ipd.paradigms.settings import Mixture
from ipd.training.settings import Recipe

if TYPE_CHECKING:
    from ipd.inference.model import Model

_EXTERNAL_FAMILIES = ("renders", "custom")
"""The families that cannot be generated without the files or code of the earlier training."""
_EXTERNAL_SETTINGS = (".photographed", ".furniture", ".skies", "colour.prior", "custom")
_SIZE_SETTINGS = ("dictionary_size", "views.count", "views.patterns.count")


def _get_replay_settings(model: "Model", mixture: Mixture) -> tuple[NestedDict, dict[str, float]]:
    """Return the model's reusable `paradigm` settings, and `mixture` with `replay` distributed."""
    paradigm = dict(model.metadata.get("recipe", {}).get("paradigm", {}))
    replayed_weights = {
        family: weight
        for family, weight in paradigm.pop("mixture", {}).items()
        if weight and family not in _EXTERNAL_FAMILIES
    }
    if not replayed_weights:
        raise InputError(
            f"paradigm.mixture.replay is {mixture.replay:g}, but the initial model records no "
            "generated training data. Set it to 0."
        )
    weights = {**mixture.to_dict(), "replay": 0}
    for family, weight in replayed_weights.items():
        weights[family] += mixture.replay * weight / sum(replayed_weights.values())
    paradigm.pop("arguments", None)
    defaults = {
        key: value
        for key, value in flatten_dict(paradigm).items()
        if not key.endswith(_EXTERNAL_SETTINGS) and key not in _SIZE_SETTINGS
    }
    return unflatten_dict(defaults), weights


def create_recipe(initial_model: "Model | None", settings: Mapping[str, Any]) -> Recipe:
    """Create a recipe from `settings`, with the defaults that `initial_model` supplies.

    These are its network and, with `paradigm.mixture.replay`, the paradigms that it was trained on.

    Raises:
        InputError: A setting is unknown or invalid, or there is nothing to replay.
    """
    network = initial_model.decomposer.settings if initial_model else None
    recipe = Recipe.from_initial_network(network, settings)
    if not (initial_model and recipe.paradigm.mixture.replay):
        return recipe
    defaults, weights = _get_replay_settings(initial_model, recipe.paradigm.mixture)
    paradigm = merge_dicts(defaults, dict(settings["paradigm"]), {"mixture": weights})
    return Recipe.from_initial_network(network, {**settings, "paradigm": paradigm})
