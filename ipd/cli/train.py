"""The `ipd train` and `ipd paradigms` commands."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ipd.cli.decompose import DeviceOption, OverridesOption, TrustCodeOption
from ipd.cli.stacks import open_stacks_with_warnings
from ipd.config.nested_dict import merge_dicts
from ipd.config.overrides import parse_overrides
from ipd.errors import InputError
from ipd.files import check_suffix, replace_atomically, write_atomically

if TYPE_CHECKING:
    from ipd.inference.model import Model
    from ipd.paradigms.shards import ShardSources
    from ipd.training.settings import Recipe

SettingsArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[SETTINGS]", help="A trial's settings.json. The default is the paper's recipe."
    ),
]
PhotosOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Photos for real tiles and the colour palette.")
]
RendersOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Renders with true albedo.")
]
TexturesOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Albedo textures for generated surfaces.")
]
FurnitureOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Sweet Home 3D libraries for rendered views.")
]
SkiesOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Environment maps for rendered views.")
]
StartFromOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|shipped", help="The initial model, which also sets the network's settings."
    ),
]


def _load_recipe(
    path: Path | None, overrides: list[str] | None, initial_model: "Model | None"
) -> "Recipe":
    from ipd.training.fine_tuning import create_recipe

    try:
        settings = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read the file as JSON ({error})") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected a JSON object of settings")
    return create_recipe(initial_model, merge_dicts(settings, *parse_overrides(overrides)))


def _load_initial_model(start_from: str | None, trust_code: bool) -> "Model | None":
    from ipd.inference.model import Model

    if not start_from:
        return None
    return Model.load(None if start_from == "shipped" else start_from, "cpu", trust_code=trust_code)


def _collect_sources(
    photos: Path | None,
    renders: Path | None,
    textures: Path | None,
    furniture: Path | None,
    skies: Path | None,
    initial_model: "Model | None",
    stacks: Path | None = None,
) -> "ShardSources":
    from ipd.evaluation.benchmark import find_render_pairs
    from ipd.paradigms.photos import find_photos
    from ipd.paradigms.shards import ShardSources
    from ipd.paradigms.views.furniture import find_libraries
    from ipd.paradigms.views.skies import find_skies

    return ShardSources(
        photos=tuple(find_photos(photos)),
        renders=find_render_pairs(renders) if renders else (),
        textures=tuple(find_photos(textures)) if textures else (),
        furniture=tuple(find_libraries(furniture)) if furniture else (),
        skies=tuple(find_skies(skies)) if skies else (),
        stacks=open_stacks_with_warnings(stacks).scenes if stacks else (),
        initial_model=initial_model,
    )


def _compute_source_fingerprints(sources: "ShardSources") -> list[str]:
    """Return the fingerprints of every training image, including those of the initial model."""
    from ipd.evaluation.holdout import get_training_fingerprints
    from ipd.images.fingerprints import fingerprint_files

    paths = [*sources.photos, *sources.textures, *(image for image, _ in sources.renders)]
    paths += [frame for scene in sources.stacks for frame in scene.frames]
    return [*fingerprint_files(paths).values(), *get_training_fingerprints(sources.initial_model)]


def train(
    output_path: Annotated[Path, typer.Option("--out", help="The model file to write.")],
    settings: SettingsArgument = None,
    overrides: OverridesOption = None,
    photos: PhotosOption = None,
    renders: RendersOption = None,
    textures: TexturesOption = None,
    furniture: FurnitureOption = None,
    skies: SkiesOption = None,
    stacks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Stacks to train on. No scene is held out.")
    ] = None,
    start_from: StartFromOption = None,
    minutes: Annotated[
        float | None,
        typer.Option(min=0, help="Stop after about this many minutes, with exit status 75."),
    ] = None,
    device: DeviceOption = "auto",
    trust_code: TrustCodeOption = False,
) -> None:
    """Train one model, without Ray or MLflow. Repeat the command to resume it."""
    check_suffix(output_path, ".safetensors")
    initial_model = _load_initial_model(start_from, trust_code)
    recipe = _load_recipe(settings, overrides, initial_model)
    if output_path.exists():
        raise InputError(f"{output_path} already exists; delete it, or choose another --out")
    from ipd.devices import choose_device
    from ipd.evaluation.holdout import record_training
    from ipd.training.loop import compute_deadline, exit_at_deadline, train_model

    try:
        sources = _collect_sources(
            photos, renders, textures, furniture, skies, initial_model, stacks
        )
        model = train_model(
            recipe, sources, output_path, choose_device(device), deadline=compute_deadline(minutes)
        )
    except FloatingPointError as error:
        raise SystemExit(f"Training failed: {error}. Try a lower optimiser.rate.") from error
    if model is None:
        exit_at_deadline()
    model = record_training(model, _compute_source_fingerprints(sources))
    write_atomically(output_path, model.to_bytes())
    print(output_path)


def draw_paradigms(
    output_path: Annotated[Path, typer.Option("--out", help="The PNG file to write.")],
    settings: SettingsArgument = None,
    sample_count: Annotated[
        int, typer.Option("--count", min=2, max=64, help="The number of samples.")
    ] = 8,
    overrides: OverridesOption = None,
    photos: PhotosOption = None,
    renders: RendersOption = None,
    textures: TexturesOption = None,
    furniture: FurnitureOption = None,
    skies: SkiesOption = None,
    start_from: StartFromOption = None,
    trust_code: TrustCodeOption = False,
) -> None:
    """Draw a training batch, with one row each for the image, albedo, shading and any bars."""
    initial_model = _load_initial_model(start_from, trust_code)
    recipe = _load_recipe(settings, overrides, initial_model)
    if output_path.suffix.lower() != ".png":
        raise InputError(f"{output_path}: --out must end in .png")
    import torch
    from PIL import Image

    from ipd.contact_sheet import make_contact_sheet
    from ipd.paradigms.shards import PATH_TRACED_TILE_FAMILIES, check_shard_requirements, make_shard
    from ipd.training.batches import BatchSampler
    from ipd.training.dictionaries import Dictionaries

    path_traced_settings = {
        family: replace(getattr(recipe.paradigm, family), tiles_per_scene=2)
        for family in PATH_TRACED_TILE_FAMILIES
    }
    dictionary_size = max(8, 2 * sample_count)
    views = recipe.paradigm.views
    views = replace(
        views,
        count=max(2, sample_count // 2),
        patterns=replace(views.patterns, count=min(views.patterns.count, 100)),
    )
    paradigm = replace(
        recipe.paradigm, dictionary_size=dictionary_size, views=views, **path_traced_settings
    )
    sources = _collect_sources(photos, renders, textures, furniture, skies, initial_model)
    loss = replace(recipe.loss, adversarial=0)
    recipe = replace(recipe, paradigm=paradigm, batch=sample_count, real_share=0, loss=loss)
    shards = recipe.list_shards(has_stacks=False)
    check_shard_requirements(shards, sources.list_available())
    dictionaries = Dictionaries(
        shards, lambda shard: make_shard(shard, sources), torch.device("cpu")
    )
    image, true = BatchSampler(recipe, dictionaries).draw(torch.tensor(0))
    light = true.shading * true.colour
    layers = [image, true.albedo, light / light.amax((1, 2, 3), keepdim=True), true.bars]
    rows = [
        list((layer.expand_as(image).clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).numpy())
        for layer in layers
        if layer is not None
    ]
    with replace_atomically(output_path) as temporary_path:
        Image.fromarray(make_contact_sheet(rows)).save(temporary_path)
    print(output_path)
