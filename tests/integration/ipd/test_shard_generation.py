"""Tests that the shards of every family, including the path-traced ones, are reproducible."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from ipd.errors import InputError
from ipd.paradigms.settings import Paradigm, ScenesParadigm
from ipd.paradigms.shards import (
    MATERIAL_GENERATORS,
    PATH_TRACED_TILE_FAMILIES,
    Shard,
    make_shard,
    plan_shards,
)
from ipd.paradigms.tracing import load_mitsuba
from ipd.training.loop import write_shards
from tests.helpers.harness import skip_unless


def require_mitsuba():
    try:
        load_mitsuba()
    except InputError:
        skip_unless(False, "Mitsuba with LLVM 19")


@pytest.mark.parametrize(
    "family", ["albedo", "shading", "bars", "real", "stacks", *MATERIAL_GENERATORS]
)
def test_shard_is_determined_by_its_seed_and_index(sources, family):
    paradigm = Paradigm.from_dict(
        {
            "mixture": dict.fromkeys(MATERIAL_GENERATORS, 1),
            "bars": {"count": 4},
            "dictionary_size": 8,
            "sun": {"surfaces": {"photographed": 0.02}},
            **{name: {"samples": 1} for name in PATH_TRACED_TILE_FAMILIES},
        }
    )
    if family in PATH_TRACED_TILE_FAMILIES:
        require_mitsuba()
    shards = plan_shards(paradigm, real=True, stacks=True)
    (shard,) = (shard for shard in shards if shard.family == family)
    layers, repeated_layers = make_shard(shard, sources), make_shard(shard, sources)
    next_layers = make_shard(replace(shard, index=1), sources)
    for name, tiles in layers.items():
        assert tiles.dtype == np.uint8 and tiles.shape[::2] == (8, 128) and tiles.std() > 5
        assert np.array_equal(tiles, repeated_layers[name])
        assert not np.array_equal(tiles, next_layers[name])
    for tile_px in (64, 160):
        resized = replace(shard, tile_px=tile_px, count=2)
        assert resized.get_identity() != replace(shard, count=2).get_identity()
        sizes = {tiles.shape[2:] for tiles in make_shard(resized, sources).values()}
        assert sizes == {(tile_px, tile_px)}


def test_parallel_generation_matches_serial_generation(sources, tmp_path):
    require_mitsuba()
    settings = ScenesParadigm(objects=4, samples=1, bounces=1)
    shards = [Shard("scenes", settings, 0, index, 2, 64) for index in range(4)]
    write_shards(shards, sources, tmp_path, log=print)
    for shard in shards:
        written = safetensors.numpy.load_file(tmp_path / f"scenes-{shard.index}")
        for layer, expected in make_shard(shard, sources).items():
            assert np.abs(written[layer].astype(int) - expected).mean() < 0.01
