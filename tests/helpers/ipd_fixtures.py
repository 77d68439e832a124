"""Fixtures and recipes that the unit and integration tests of `ipd` share."""

import os
import sys

import pytest
import torch

from ipd.config.nested_dict import merge_dicts, unflatten_dict
from ipd.paradigms.photos import find_photos
from ipd.paradigms.shards import ShardSources, make_shard
from ipd.stacks.dataset import find_scenes
from ipd.training.dictionaries import Dictionaries
from ipd.training.settings import Recipe
from ipd.training.trainer import Trainer
from tests.helpers.stacks import write_stacks

TINY_RECIPE = {
    "images": 32,
    "batch": 4,
    "network": {"size": "tiny"},
    "discriminator": {"patch_px": 22, "width": 8},
    "paradigm": {"dictionary_size": 8},
    "averaging": {"ema": [0.5, 0.9], "checkpoints": [3], "every_images": 4},
}
SHIPPED_OVERRIDES = {
    "network": {"albedo": "quotient", "colour": "local"},
    "optimiser": {"kind": "muon", "weight_decay": 0.1},
    "loss": {"gradient": 1, "scale_invariant": 1},
    "paradigm.camera": {"blur": 0.5, "noise": 0.02, "tone": 0.3, "exposure": 0.3, "jpeg": 0.05},
}
"""The kinds of setting in which the shipped model's recipe differs from the paper's."""
STACK_OVERRIDES = SHIPPED_OVERRIDES | {"loss.colour_gradient": 1, "paradigm.camera.in_albedo": True}


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    scenes = find_scenes(write_stacks(tmp_path_factory.mktemp("stacks"), a=2))
    photos = tuple(find_photos(None))
    return ShardSources(photos, textures=photos, stacks=scenes)


@pytest.fixture
def compiler(tmp_path):
    """Make `torch.compile` use Inductor on a GPU or under `make test-inductor`.

    Otherwise the same decomposed and partitioned graphs run without Inductor, whose C++ takes
    minutes to compile.
    """
    from torch._inductor import config as inductor_config

    if not (torch.cuda.is_available() or os.environ.get("IPD_TEST_INDUCTOR")):
        with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
            yield
        return
    cxx_wrapper = tmp_path / "g++"  # optimising the C++ would double the time
    cxx_wrapper.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    cxx_wrapper.chmod(0o755)
    with inductor_config.patch({"cpp.cxx": (str(cxx_wrapper),)}):
        yield


@pytest.fixture
def ipd(monkeypatch, capsys, tmp_path):
    """Return a function that runs the `ipd` command in this process, in `tmp_path`.

    The function asserts the exit `status`. It returns stdout if that is 0, and stderr otherwise.
    """
    from ipd.cli import main  # a bare GPU image may lack Typer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path / ".home"))

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ipd", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output
        return output.err if status else output.out

    return run_command


@pytest.fixture(scope="session")
def make_trainer(sources):
    """Return a function that creates a trainer for TINY_RECIPE with dotted-path overrides."""

    def create_trainer(overrides=None, device="cpu", stacks=False, **options):
        recipe = Recipe.from_dict(merge_dicts(TINY_RECIPE, unflatten_dict(overrides or {})))
        dictionaries = Dictionaries(
            recipe.list_shards(has_stacks=stacks),
            lambda shard: make_shard(shard, sources),
            torch.device(device),
        )
        return Trainer(recipe, dictionaries, **options)

    return create_trainer
