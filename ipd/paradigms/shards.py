"""Shards: the units in which a dictionary of training samples is generated and cached.

A shard's samples are a pure function of its `Shard` and of the sources that it requires.
"""

import pkgutil
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipd.config.settings import Settings
from ipd.errors import InputError
from ipd.network_settings import TILE_PX
from ipd.paradigms import paper, photos
from ipd.paradigms.materials import MaterialLibrary, TilePair
from ipd.paradigms.pairs import generate_pair_tiles
from ipd.paradigms.settings import VIEW_FAMILIES, Paradigm
from ipd.paradigms.views.patterns import generate_patterns
from ipd.stacks.dataset import Scene
from ipd.usercode.plugins import Plugins, bind_arguments
from ipd.usercode.signatures import get_parameters

if TYPE_CHECKING:
    from ipd.inference.model import Model

GENERATOR_VERSION = 1
"""Increment this when any generator's output changes, to invalidate the stored shards."""
MATERIAL_GENERATORS = {
    "shapes": "ipd.paradigms.shapes:generate_shape_tiles",
    "sun": "ipd.paradigms.sun:generate_sun_tiles",
    "scenes": "ipd.paradigms.scenes:generate_scene_tiles",
    "outdoors": "ipd.paradigms.outdoors:generate_outdoor_tiles",
    "objects": "ipd.paradigms.objects:generate_object_tiles",
}
"""The generators that take a `MaterialLibrary`. They are imported lazily, as some import torch."""
PATH_TRACED_TILE_FAMILIES = ("scenes", "outdoors", "objects")
PATH_TRACED_FAMILIES = (*PATH_TRACED_TILE_FAMILIES, *VIEW_FAMILIES)
LAYERS_BY_FAMILY = {
    "albedo": ("albedo",),
    "shading": ("shading",),
    "bars": ("bars",),
    "real": ("real",),
    "stacks": ("pairs",),
    "patterns": ("patterns",),
    **dict.fromkeys(VIEW_FAMILIES, ("geometry", "lights", "surfaces")),
    **dict.fromkeys((*MATERIAL_GENERATORS, "relit", "renders", "custom"), ("albedo", "shading")),
}
"""The names of the arrays in each family's shards."""
_SOURCES_BY_FAMILY = {
    "albedo": ("photos",),
    "real": ("photos",),
    "relit": ("photos", "initial_model"),
    "renders": ("renders",),
    "stacks": ("stacks",),
}
_MISSING_SOURCE_MESSAGES = {
    "renders": "--renders (a directory of renders) is not set",
    "textures": "--textures (a directory of albedo textures) is not set",
    "furniture": "--furniture (a directory of furniture libraries) is not set",
    "skies": "--skies (a directory of environment maps) is not set",
    "initial_model": "start_from (the model that predicts the target albedo) is not set",
}
_OPTIONAL_SOURCE_EXAMPLES = {
    "textures": "paradigm.mixture.sun=1 and paradigm.sun.surfaces.photographed=0.6",
    "furniture": "paradigm.mixture.room_views=1 and paradigm.views.tracing.furniture=0.8",
    "skies": "paradigm.mixture.room_views=1 and paradigm.views.tracing.skies=0.8",
}
"""The sources that only a fraction in the settings enables."""


@dataclass(frozen=True)
class ShardSources:
    """The files, model and user code that shards are generated from."""

    photos: tuple[Path, ...] = ()
    renders: tuple[tuple[Path, Path], ...] = ()
    """Pairs of an image and its ground-truth albedo."""
    textures: tuple[Path, ...] = ()
    furniture: tuple[Path, ...] = ()
    """Sweet Home 3D libraries."""
    skies: tuple[Path, ...] = ()
    """Equirectangular environment maps."""
    stacks: tuple[Scene, ...] = ()
    """The scenes to train on."""
    initial_model: "Model | None" = None
    """The model whose weights training starts from."""
    plugins: Plugins = field(default_factory=Plugins)

    def list_available(self) -> list[str]:
        """Return the names of the fields that are not empty."""
        return [name for name, value in vars(self).items() if value]


@dataclass(frozen=True)
class Shard:
    """The specification of `count` samples of one family. `index` is its position in the family."""

    family: str
    settings: Any
    seed: int
    index: int
    count: int
    tile_px: int = TILE_PX

    @property
    def required_sources(self) -> tuple[str, ...]:
        """The fields of `ShardSources` that the samples depend on."""
        return tuple(self.get_source_settings())

    def get_source_settings(self) -> dict[str, str]:
        """Return, for each required source, the key of the paradigm's setting that requires it."""
        family, settings = self.family, self.settings
        if family in MATERIAL_GENERATORS and settings.surfaces.photographed:
            return {"textures": f"{family}.surfaces.photographed"}
        if family == "patterns" and settings:
            return {"textures": "views.patterns.photographed"}
        if family in VIEW_FAMILIES:
            names = [name for name in ("furniture", "skies") if getattr(settings, name)]
            return {name: f"views.tracing.{name}" for name in names}
        return dict.fromkeys(_SOURCES_BY_FAMILY.get(family, ()), f"mixture.{family}")

    def get_identity(self) -> list[Any]:
        """Return what determines the samples, except source files and a custom generator's code.

        Stored shards are keyed by a digest of this value.
        """
        settings = self.settings
        if isinstance(settings, Settings):
            settings = settings.to_identity_dict()
        identity = [GENERATOR_VERSION, self.family, settings, self.seed, self.index, self.count]
        return identity if self.tile_px == TILE_PX else [*identity, self.tile_px]


def plan_shards(
    paradigm: Paradigm, *, real: bool, stacks: bool = False, tile_px: int = TILE_PX
) -> list[Shard]:
    """Return the shards that training with `paradigm` samples from.

    A larger `dictionary_size` reuses the full shards of a smaller one.

    Args:
        paradigm: The settings of the training data.
        real: Include tiles of real photos.
        stacks: Include pairs of tiles from stacks.
        tile_px: The width and height of a tile.

    Raises:
        InputError: `mixture.replay` has not been resolved with an initial model.
    """
    mixture, views = paradigm.mixture, paradigm.views
    if mixture.replay:
        raise InputError(
            "paradigm.mixture.replay is greater than 0, but start_from (the model whose training "
            "data is replayed) is not set"
        )
    view_weights = mixture.get_view_weights()
    total_counts = {"patterns": views.patterns.count, **dict.fromkeys(view_weights, views.count)}
    families = [
        ("albedo", mixture.paper, paradigm.get_albedo_settings(), 1000),
        ("shading", mixture.paper, paradigm.get_shading_settings(), 1000),
        ("shapes", mixture.shapes, paradigm.shapes, 500),
        ("scenes", mixture.scenes, paradigm.scenes, 250),
        ("renders", mixture.renders, None, 500),
        ("custom", mixture.custom, (paradigm.custom, paradigm.arguments), 500),
        ("sun", mixture.sun, paradigm.sun, 500),
        ("relit", mixture.relit, paradigm.relit, 500),
        ("outdoors", mixture.outdoors, paradigm.outdoors, 250),
        ("objects", mixture.objects, paradigm.objects, 250),
        ("bars", paradigm.bars.count, paradigm.bars, 1000),
        ("real", real, None, 500),
        ("stacks", stacks, None, 500),
        ("patterns", bool(view_weights), views.patterns.photographed, 100),
        *((family, True, views.tracing, 10) for family in view_weights),
    ]
    return [
        Shard(family, settings, paradigm.seed, index, min(max_count, total_count - offset), tile_px)
        for family, is_enabled, settings, max_count in families
        if is_enabled
        for total_count in [total_counts.get(family, paradigm.dictionary_size)]
        for index, offset in enumerate(range(0, total_count, max_count))
    ]


def make_shard(shard: Shard, sources: ShardSources) -> dict[str, np.ndarray]:
    """Generate the samples of `shard`.

    Returns:
        uint8 arrays of `shard.count` samples, by the names in `LAYERS_BY_FAMILY`. Tiles are
        gamma-encoded, with the shape (C, tile_px, tile_px).

    Raises:
        InputError: A source file is unreadable, or a custom generator's output is invalid.
    """
    rng = np.random.default_rng([shard.seed, zlib.crc32(shard.family.encode()), shard.index])
    count, settings, tile_px = shard.count, shard.settings, shard.tile_px
    match shard.family:
        case "albedo":
            colours = photos.sample_photo_colours(sources.photos)
            return {"albedo": paper.generate_albedo_tiles(rng, count, settings, colours, tile_px)}
        case "shading":
            return {"shading": paper.generate_shading_tiles(rng, count, settings, tile_px)}
        case "bars":
            return {"bars": paper.generate_bar_tiles(rng, count, settings, tile_px)}
        case "real":
            return {"real": photos.generate_real_tiles(rng, count, sources.photos, tile_px)}
        case "stacks":
            return {"pairs": generate_pair_tiles(rng, count, sources.stacks, tile_px)}
        case "renders":
            return _stack_tiles(photos.generate_render_tiles(rng, count, sources.renders, tile_px))
        case "relit":
            teacher = sources.initial_model
            assert teacher is not None
            return _stack_tiles(
                photos.generate_relit_tiles(rng, count, sources.photos, teacher, settings, tile_px)
            )
        case "patterns":
            return {"patterns": generate_patterns(rng, count, settings, sources.textures)}
        case family if family in VIEW_FAMILIES:
            from ipd.paradigms.views.renderer import AssetSampler, generate_views  # imports torch

            assets = AssetSampler(rng, settings, sources.furniture, sources.skies)
            return generate_views(rng, count, family, assets, settings.samples, tile_px)
        case family if family in MATERIAL_GENERATORS:
            materials = MaterialLibrary(rng, settings.surfaces, sources.textures)
            generator = pkgutil.resolve_name(MATERIAL_GENERATORS[family])
            return _stack_tiles(generator(rng, count, settings, materials, tile_px))
    return _generate_custom_tiles(rng, shard, sources.plugins)


def _stack_tiles(pairs: Iterable[TilePair]) -> dict[str, np.ndarray]:
    albedo, shading = zip(*pairs, strict=True)
    return {"albedo": np.array(albedo, order="C"), "shading": np.array(shading, order="C")}


def _generate_custom_tiles(
    rng: np.random.Generator, shard: Shard, plugins: Plugins
) -> dict[str, np.ndarray]:
    (entry_point, arguments), count, tile_px = shard.settings, shard.count, shard.tile_px
    generator = bind_arguments(plugins.get_bundle(entry_point), arguments)
    size_argument = {"tile_px": tile_px} if "tile_px" in get_parameters(generator) else {}
    output = generator(rng, count, **size_argument)
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise InputError("the generator must return two arrays, albedo and shading")
    tiles = dict(zip(LAYERS_BY_FAMILY["custom"], map(np.ascontiguousarray, output), strict=True))
    valid_shapes = [(count, channel_count, tile_px, tile_px) for channel_count in (1, 3)]
    for name, array in tiles.items():
        if array.dtype != np.uint8 or array.shape not in valid_shapes:
            raise InputError(
                f"the generator returned {name} as {array.dtype} {array.shape}; "
                f"expected uint8 ({count}, 1 or 3, {tile_px}, {tile_px})"
            )
    return tiles


def check_shard_requirements(shards: Collection[Shard], available_sources: Collection[str]) -> None:
    """Check that `shards` can be generated, before any work starts.

    Args:
        shards: The shards to generate.
        available_sources: The names of the fields of `ShardSources` that will be provided.

    Raises:
        InputError: A required source is not available, or Mitsuba is required and not installed.
    """
    for shard in shards:
        for source, setting in shard.get_source_settings().items():
            if source in _MISSING_SOURCE_MESSAGES and source not in available_sources:
                raise InputError(
                    f"paradigm.{setting} is greater than 0, but {_MISSING_SOURCE_MESSAGES[source]}"
                )
    if any(shard.family in PATH_TRACED_FAMILIES for shard in shards):
        from ipd.paradigms.tracing import load_mitsuba  # imports torch

        load_mitsuba()


def check_sources_used(paradigms: Iterable[Paradigm], available_sources: Collection[str]) -> None:
    """Raise InputError if the user provided files that none of `paradigms` uses."""
    shards = (shard for paradigm in paradigms for shard in plan_shards(paradigm, real=False))
    used_sources = {source for shard in shards for source in shard.required_sources}
    for source, example in _OPTIONAL_SOURCE_EXAMPLES.items():
        if source in available_sources and source not in used_sources:
            raise InputError(
                f"--{source} is set, but no paradigm uses {source}. Enable a family in "
                f"paradigm.mixture and set its fraction of {source}, for example {example}."
            )
