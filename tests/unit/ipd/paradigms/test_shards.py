"""Tests of the identity of shards, which determines when a stored shard is reused."""

from dataclasses import fields, replace

import numpy as np
import pytest

from ipd.paradigms.settings import (
    AlbedoParadigm,
    Mixture,
    Paradigm,
    ScenesParadigm,
    ShadingParadigm,
)
from ipd.paradigms.shards import Shard, make_shard, plan_shards
from sweep.hashing import compute_digest


def change_value(value):
    if isinstance(value, tuple):
        return value[::-1]
    return value // 3 if isinstance(value, int) else value / 2


@pytest.mark.parametrize(
    ("family", "name"),
    [("albedo", field.name) for field in fields(AlbedoParadigm)]
    + [("shading", field.name) for field in fields(ShadingParadigm)],
)
def test_every_setting_changes_the_samples_and_the_shard_identity(sources, family, name):
    defaults = getattr(Paradigm(), family)
    changed = replace(defaults, **{name: change_value(getattr(defaults, name))})
    shards = [Shard(family, settings, 0, 0, 16) for settings in (defaults, changed)]
    assert shards[0].get_identity() != shards[1].get_identity()
    assert not np.array_equal(*(make_shard(shard, sources)[family] for shard in shards))


def test_shards_are_reused_across_dictionary_sizes_and_batch_settings():
    small = Paradigm(mixture=Mixture(1, 1, 1), dictionary_size=2000)
    batch_settings = {
        "colour": {"spread": 0.1},
        "camera": {"blur": 1},
        "mixture": {"shapes": 9, "scenes": 2},
    }
    large = Paradigm.from_dict({"dictionary_size": 4000, **batch_settings})
    large_shards = set(plan_shards(large, real=True))
    assert set(plan_shards(small, real=True)) < large_shards
    single_bounce = replace(small, scenes=ScenesParadigm(bounces=1))
    assert set(plan_shards(single_bounce, real=True)) - large_shards


def test_shard_identities_match_those_of_format_1():
    shards = plan_shards(Paradigm(mixture=Mixture(1, 1, 1), dictionary_size=8), real=True)
    identities = [shard.get_identity() for shard in shards]
    assert compute_digest(identities) == "464777fb7bcb6ab49068004e58a2f030"
