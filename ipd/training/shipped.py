"""Retrain the shipped decomposer in time-limited runs: python -m ipd.training.shipped DIRECTORY

DIRECTORY must contain `textures/`, `photos/`, `furniture/` and `skies/`. It receives the shards,
the checkpoints and finally `decomposer.safetensors`, and may be moved to another machine between
runs. Only `ipd`'s core dependencies are needed, and the `render` extra if DIRECTORY lacks a
path-traced shard.
"""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ipd.config.nested_dict import merge_dicts
from ipd.config.overrides import parse_overrides
from ipd.devices import choose_device
from ipd.errors import InputError
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark
from ipd.evaluation.scoring import create_method_predictor, score_items
from ipd.files import write_atomically
from ipd.inference.model import SHIPPED_MODEL_PATH, Model
from ipd.network_settings import TILE_PX
from ipd.paradigms.photos import find_photos
from ipd.paradigms.shards import Shard, ShardSources, check_shard_requirements
from ipd.paradigms.views.furniture import find_libraries
from ipd.paradigms.views.skies import find_skies
from ipd.training.loop import (
    compute_deadline,
    exit_at_deadline,
    find_missing_shards,
    train_model,
    write_shards,
)
from ipd.training.settings import Recipe

RECIPE_PATHS = sorted(SHIPPED_MODEL_PATH.parent.glob("recipe-*.json"))
BLENDED_PHASE, BLENDED_FRACTION = 3, 0.08
"""The final weights are interpolated from the last phase's toward this phase's, by this fraction.
That lowers the stack error on real objects and the WHDR on detailed interiors."""
_METRIC = "whdr_ratio"
_FILE_FINDERS = {
    "photos": find_photos,
    "textures": find_photos,
    "furniture": find_libraries,
    "skies": find_skies,
}


@dataclass(frozen=True)
class _Phase:
    """One training in the sequence. Each starts from the previous phase's weights."""

    recipe: Recipe
    work_directory: Path

    @property
    def model_path(self) -> Path:
        return self.work_directory.with_suffix(".safetensors")

    def list_shards(self) -> list[Shard]:
        return self.recipe.list_shards(has_stacks=False)


def load_shipped_recipes(
    length_factor: float = 1, overrides: list[str] | None = None
) -> list[Recipe]:
    """Return each phase's recipe, with `overrides` and `length_factor` times as many images."""
    recipes: list[Recipe] = []
    for path in RECIPE_PATHS:
        settings = merge_dicts(json.loads(path.read_bytes()), *parse_overrides(overrides))
        recipe = Recipe.from_initial_network(recipes[0].network if recipes else None, settings)
        recipes.append(replace(recipe, images=round(length_factor * recipe.images)))
    return recipes


def _pin_recipes(directory: Path, recipes: list[Recipe]) -> None:
    """Record `recipes`, and reject a change, which would invalidate the shards and checkpoints."""
    path = directory / "recipes.json"
    text = json.dumps([recipe.to_identity_dict() for recipe in recipes])
    if path.exists() and path.read_text() != text:
        raise InputError(
            f"{directory}: this training started with a different --longer or --set. "
            "Use the original options."
        )
    write_atomically(path, text.encode())


def _finalise_model(blended_model: Model, last_model: Model) -> Model:
    """Interpolate the two models' weights, and fit the threshold on the `select` rooms.

    The result has the shipped inference settings. It also has the default `network.tile_px`, which
    fine-tunings inherit.
    """
    decomposer, blended_weights = last_model.decomposer, blended_model.decomposer.state_dict()
    weights = {
        name: tensor.lerp(blended_weights[name], BLENDED_FRACTION)
        for name, tensor in decomposer.state_dict().items()
    }
    model = Model.from_weights(
        replace(decomposer.settings, tile_px=TILE_PX),
        weights,
        bars=decomposer.bars,
        device=last_model.device,
        inference=Model.load(device="cpu").inference,
        metadata=last_model.metadata,
    )
    items = Benchmark.open(ROOMS_DIRECTORY).get_split("select")
    scores = score_items(create_method_predictor(model), items)
    threshold = scores.find_best_threshold(_METRIC)
    print(f"WHDR on the select rooms: {scores.to_table(_METRIC, threshold)[_METRIC].mean():.1%}")
    return replace(model, threshold=threshold, metadata={**model.metadata, "metric": _METRIC})


def _run_phases(
    directory: Path, recipes: list[Recipe], deadline: float, *, shards_only: bool
) -> bool:
    """Run the unfinished phases. Return True if every phase finished before `deadline`."""
    files: dict[str, Any] = {
        name: tuple(find_files(directory / name)) for name, find_files in _FILE_FINDERS.items()
    }
    phases = [_Phase(recipe, directory / f"part-{n}") for n, recipe in enumerate(recipes, 1)]
    pending = [(i, phase) for i, phase in enumerate(phases) if not phase.model_path.exists()]
    for _, phase in pending:
        missing_shards = find_missing_shards(phase.list_shards(), phase.work_directory)
        check_shard_requirements(missing_shards, [*files, "initial_model"])
    _pin_recipes(directory, recipes)

    for index, phase in pending:
        print(f"Phase {index + 1} of {len(phases)}")
        shards = phase.list_shards()
        used_names = {name for shard in shards for name in shard.required_sources}
        sources = ShardSources(**{name: files[name] for name in used_names & files.keys()})
        if shards_only:
            # Relit photos need the previous phase's model to estimate their albedo.
            shards = [shard for shard in shards if "initial_model" not in shard.required_sources]
            is_finished = write_shards(shards, sources, phase.work_directory, print, deadline)
        else:
            initial_model = Model.load(phases[index - 1].model_path, "cpu") if index else None
            model = train_model(
                phase.recipe,
                replace(sources, initial_model=initial_model),
                phase.model_path,
                choose_device(),
                deadline=deadline,
                work_directory=phase.work_directory,
            )
            is_finished = model is not None
        if not is_finished:
            return False
    if not shards_only:
        output_path = directory / SHIPPED_MODEL_PATH.name
        blended_path, last_path = phases[BLENDED_PHASE - 1].model_path, phases[-1].model_path
        model = _finalise_model(Model.load(blended_path), Model.load(last_path))
        write_atomically(output_path, model.to_bytes())
        print(output_path)
    return True


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--minutes", type=float, default=8, help="time limit per run (default: 8)")
    parser.add_argument("--longer", type=float, default=1, help="multiply the number of images")
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="override a setting in every phase"
    )
    parser.add_argument(
        "--shards-only", action="store_true", help="only generate shards, for another machine"
    )
    arguments = parser.parse_args(argv)
    deadline = compute_deadline(arguments.minutes)
    try:
        recipes = load_shipped_recipes(arguments.longer, arguments.set)
        if not _run_phases(
            arguments.directory, recipes, deadline, shards_only=arguments.shards_only
        ):
            exit_at_deadline()
    except InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
