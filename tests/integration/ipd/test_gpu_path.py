"""CPU tests of the GPU training path. `make test-bare` runs them with a GPU image's packages."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.paradigms.settings import ViewPatterns
from ipd.paradigms.shards import LAYERS_BY_FAMILY, PATH_TRACED_FAMILIES
from ipd.paradigms.views.encoding import SurfaceClass
from ipd.training.dictionaries import Dictionaries, get_sample_shape
from ipd.training.fine_tuning import create_recipe
from ipd.training.shipped import RECIPE_PATHS, load_shipped_recipes, main
from ipd.training.trainer import Trainer
from tests.helpers.view_assets import write_library, write_sky

ROOT = Path(__file__).parents[3]
MISSING_ON_BARE_IMAGE = (
    *("ray", "optuna", "mlflow", "boto3", "pydantic", "typer", "platformdirs", "mitsuba", "drjit"),
    *("colour", "pooch", "OpenImageIO", "imagecodecs", "rawpy", "pillow_heif", "sweep"),
)


def shrink_recipe(recipe):
    views = replace(recipe.paradigm.views, count=1, patterns=ViewPatterns(count=2))
    paradigm = replace(recipe.paradigm, dictionary_size=8, views=views)
    return replace(recipe, images=60, batch=6, paradigm=paradigm)


def load_presets():
    if path := os.environ.get("IPD_TEST_PRESETS"):
        return json.loads(Path(path).read_bytes())
    from tests.helpers.preset_recipes import collect_preset_settings  # imports `sweep`

    return collect_preset_settings()


@pytest.fixture(scope="module")
def recipes():
    """Return the shipped model's and the presets' recipes, with full networks but few images."""
    recipes = load_shipped_recipes()
    shipped_model = Model.load(device="cpu")
    for preset in load_presets().values():
        initial_model = shipped_model if preset["fine_tunes"] else None
        recipes += [create_recipe(initial_model, values) for values in preset["settings"]]
    return list(dict.fromkeys(map(shrink_recipe, recipes)))


def create_trainer_with_random_tiles(recipe, device, **options):
    rng = np.random.default_rng(0)

    def generate_layer(layer, shard):
        max_value = max(SurfaceClass) if layer == "surfaces" else 255
        shape = (shard.count, *get_sample_shape(layer, shard.tile_px))
        return rng.integers(1, max_value, shape, np.uint8)

    def generate_shard(shard):
        return {layer: generate_layer(layer, shard) for layer in LAYERS_BY_FAMILY[shard.family]}

    shards = recipe.list_shards(has_stacks=True)
    return Trainer(recipe, Dictionaries(shards, generate_shard, torch.device(device)), **options)


def compute_compilation_key(recipe):
    """Return what a compiled step depends on: which features are enabled, but not their weights."""

    def convert_floats_to_flags(value):
        if isinstance(value, dict):
            return {key: convert_floats_to_flags(child) for key, child in value.items()}
        return bool(value) if isinstance(value, float) else value

    settings = convert_floats_to_flags(recipe.to_dict())
    paradigm = settings["paradigm"]
    key = [settings["network"], settings["discriminator"]]
    key += [recipe.loss.adversarial > 0, recipe.real_tile_count, recipe.stack_pair_count]
    key += [bool(recipe.paradigm.mixture.get_view_weights())]
    return json.dumps([*key, paradigm["camera"], paradigm["bars"]["count"] > 0])


@pytest.mark.long
def test_every_preset_recipe_compiles_and_runs_a_step(recipes):
    """On a CPU, Dynamo only traces the step. `make test-bare` also builds the backward graphs."""
    backend = "aot_eager_decomp_partition" if "IPD_TEST_PRESETS" in os.environ else "eager"
    device, compiler = ("cuda", "inductor") if torch.cuda.is_available() else ("cpu", backend)
    recipes_by_key = {compute_compilation_key(recipe): recipe for recipe in recipes}
    assert len(recipes_by_key) >= 8
    for recipe in recipes_by_key.values():
        trainer = create_trainer_with_random_tiles(recipe, device, compiler=compiler)
        assert trainer.train_until(1)["loss"] > 0
        assert trainer.is_compiled, recipe


class CpuOperationRecorder(TorchDispatchMode):
    """Records each operation that receives a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        if any(tensor.is_cpu for tensor in tensors):
            self.operations.add(function.__name__)
        if function.__name__.startswith("_fused_adam_"):  # it has no kernel for `meta`
            return None
        return function(*arguments, **options or {})


def test_step_on_another_device_uses_no_cpu_tensor(recipes, monkeypatch):
    """This uses the device `meta`, which has shapes but no values, and no autocast."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    # The table of materials is built once, from a copy of the patterns on the CPU.
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones_like(tensor, device="cpu"))

    def get_feature_flags(recipe):
        values = (
            recipe.loss.adversarial,
            recipe.stack_pair_count,
            recipe.paradigm.bars.count,
            recipe.paradigm.camera.jpeg,
            recipe.paradigm.mixture.get_view_weights(),
        )
        return recipe.optimiser.kind, recipe.network.albedo, *map(bool, values)

    for recipe in {get_feature_flags(recipe): recipe for recipe in recipes}.values():
        trainer = create_trainer_with_random_tiles(recipe, "meta")
        with CpuOperationRecorder() as recorder:
            trainer._step()
            trainer.averages.update(recipe.step_count)
        assert not recorder.operations, recipe
    # Confirm that the recorder does detect a CPU tensor.
    trainer.step_counter = torch.tensor(0)
    with CpuOperationRecorder() as recorder:
        trainer._compute_learning_rate()
    assert recorder.operations


def test_network_creates_the_location_code_of_any_size_on_its_device(monkeypatch):
    """Compiled code in torch 2.11 takes this branch for tiles too. A copy would prevent capture."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    decomposer = Model.load(device="cpu").decomposer.to("meta")
    tiles = torch.empty(1, 3, 64, 96, device="meta")
    with CpuOperationRecorder() as recorder:
        decomposer(tiles)
    assert not recorder.operations


def test_gpu_commands_and_tests_import_with_the_packages_of_a_bare_image():
    directory = "tests/integration/ipd"
    paths = [f"{directory}/test_{name}.py" for name in ("gpu", "gpu_path", "training", "inference")]
    code = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({MISSING_ON_BARE_IMAGE}))\n"
        "import benchmarks.device, benchmarks.ablations, ipd.training.shipped\n"
        f"sys.exit(pytest.main(['--collect-only', '--confcutdir={directory}', *{paths}]))"
    )
    env_vars = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=env_vars, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_shipped_training_gives_the_same_model_when_moved_and_interrupted(tmp_path, monkeypatch):
    load_model = Model.load

    def load_with_fast_inference(*arguments, **options):
        settings = Inference(working_px=64, tiles=1, scales=1)
        return replace(load_model(*arguments, **options), inference=settings)

    monkeypatch.setattr(Model, "load", load_with_fast_inference)
    original, moved = tmp_path / "original", tmp_path / "moved"
    for name in ("photos", "textures"):
        (original / name).mkdir(parents=True)
        shutil.copy(ROOMS_DIRECTORY / "002.jpg", original / name)
    write_library(original / "furniture/a.sh3f")
    write_sky(original / "skies/a.hdr")
    overrides = {"images": 8, "batch": 4, "network.size": "tiny", "paradigm.dictionary_size": 8}
    overrides |= {f"paradigm.mixture.{family}": 0 for family in PATH_TRACED_FAMILIES}
    overrides["paradigm.mixture.sun"] = 1
    options = [f"--set={key}={value}" for key, value in overrides.items()]
    main([str(original), *options, "--shards-only"])
    shutil.copytree(original, moved)
    main([str(original), *options])

    exit_statuses = []
    while not (moved / "decomposer.safetensors").exists():
        try:
            main([str(moved), *options, "--minutes=0"])
        except SystemExit as exit_error:
            exit_statuses.append(exit_error.code)
            assert len(exit_statuses) < 9
    assert exit_statuses == [75] * len(RECIPE_PATHS)
    expected, actual = (
        (path / "decomposer.safetensors").read_bytes() for path in (original, moved)
    )
    model = Model.from_bytes(actual, "cpu")
    assert actual == expected and model.threshold > 0
    assert model.decomposer.settings.tile_px == 128
    with pytest.raises(SystemExit, match="2"):
        main([str(original), *options, "--longer=2"])
