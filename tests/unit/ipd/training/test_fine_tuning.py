"""Tests of the defaults that a recipe takes from its initial model."""

import json
from dataclasses import replace

import pytest

from ipd.errors import InputError
from ipd.inference.model import Model
from ipd.paradigms.shards import check_shard_requirements
from ipd.training.fine_tuning import create_recipe
from ipd.training.settings import Recipe

EARLIER_PARADIGM = {
    "mixture": {"paper": 0, "shapes": 3, "sun": 1, "renders": 4, "custom": 2},
    "shapes": {"count": 7, "surfaces": {"photographed": 0.5}},
    "views": {"count": 900, "tracing": {"furniture": 0.8, "skies": 0.5}},
    "colour": {"spread": 0.03, "prior": "missing.json"},
    "camera": {"noise": 0.01, "blur": 0.7},
    "custom": "missing.py:generate",
    "arguments": {"size": 3},
    "dictionary_size": 50_000,
}
REPLAY_ONLY = {"paradigm": {"mixture": {"paper": 0, "replay": 1}}}


def _create_model(paradigm):
    recipe = json.loads(json.dumps(Recipe.from_dict({"paradigm": paradigm}).to_dict()))
    return replace(Model.load(device="cpu"), metadata={"recipe": recipe})


def test_replay_adds_the_earlier_families_in_proportion():
    settings = {"paradigm": {"mixture": {"paper": 0, "sun": 1, "replay": 2}}}
    recipe = create_recipe(_create_model(EARLIER_PARADIGM), settings)
    assert recipe.paradigm.mixture.get_tile_weights() == {"shapes": 1.5, "sun": 1.5}


def test_replayed_settings_are_defaults_that_the_user_can_override():
    settings = {"paradigm": {**REPLAY_ONLY["paradigm"], "camera": {"blur": 0.2}}}
    paradigm = create_recipe(_create_model(EARLIER_PARADIGM), settings).paradigm
    assert (paradigm.shapes.count, paradigm.camera.noise, paradigm.camera.blur) == (7, 0.01, 0.2)


def test_replay_needs_no_input_files_and_keeps_the_default_sizes():
    recipe, default = create_recipe(_create_model(EARLIER_PARADIGM), REPLAY_ONLY), Recipe().paradigm
    paradigm = recipe.paradigm
    check_shard_requirements(recipe.list_shards(has_stacks=False), [])
    assert (paradigm.custom, paradigm.arguments, paradigm.colour.prior) == (None, {}, None)
    assert (paradigm.dictionary_size, paradigm.views) == (default.dictionary_size, default.views)


def test_stored_settings_reproduce_the_recipe():
    model = Model.load(device="cpu")
    recipe = create_recipe(model, REPLAY_ONLY)
    assert create_recipe(model, recipe.to_dict()) == recipe


def test_paradigm_is_not_inherited_without_replay():
    assert create_recipe(_create_model(EARLIER_PARADIGM), {}).paradigm == Recipe().paradigm


def test_replay_without_an_initial_model_is_rejected():
    with pytest.raises(InputError, match=r"mixture\.replay.*start_from"):
        create_recipe(None, REPLAY_ONLY).list_shards(has_stacks=False)


def test_replay_of_a_model_without_generated_data_is_rejected():
    model = _create_model({"mixture": {"paper": 0, "renders": 1}})
    with pytest.raises(InputError, match="records no generated training data"):
        create_recipe(model, REPLAY_ONLY)
