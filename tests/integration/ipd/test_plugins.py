"""Custom networks, losses and paradigms: their validation, arguments and source in model files."""

import numpy as np
import pytest
import torch

from ipd import InputError, Model
from ipd.config.nested_dict import unflatten_dict
from ipd.training.plugin_validation import validate_plugins
from ipd.training.settings import Recipe
from ipd.training.trainer import check_initial_model
from ipd.usercode.plugins import Plugins

PLUGIN_SOURCE = """
import pathlib, numpy as np, torch
from torch import nn
import scale

class Net(nn.Module):
    def __init__(self, in_channels, out_channels, width=4):
        super().__init__()
        self.frozen = nn.Conv2d(in_channels, width, 1).requires_grad_(False)
        self.head = nn.Sequential(
            nn.BatchNorm2d(width), nn.Conv2d(width, out_channels, 3, padding=1)
        )

    def load_pretrained(self):
        self.frozen.bias.data.fill_(float(pathlib.Path("weights.txt").read_text()))

    def forward(self, x):
        return scale.SCALE * self.head(self.frozen(x))

class Unpadded(nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3)

class FixedSize(Net):
    def forward(self, x):
        return super().forward(x) + torch.zeros(128, 128)

class UnsavedState(Net):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)
        self.offset = torch.randn(())

    def forward(self, x):
        return super().forward(x) + self.offset

def compute_constant_loss(predicted, true, image, offset):
    return offset + 0 * predicted.albedo.mean()

def compute_per_pixel_loss(predicted, true, image):
    return predicted.albedo

def compute_detached_loss(predicted, true, image):
    return predicted.albedo.mean().detach()

def generate_uniform(rng, count, tile_px, level=200):
    albedo = np.full((count, 3, tile_px, tile_px), level, np.uint8)
    return albedo, rng.integers(1, 256, (count, 1, tile_px, tile_px), np.uint8)

def generate_floats(rng, count):
    return rng.random((count, 3, 128, 128)), rng.random((count, 1, 128, 128))

def generate_unseeded(rng, count):
    return generate_uniform(np.random.default_rng(), count, 128)
"""
ALL_PLUGINS = {
    "network": {"custom": "plugin.py:Net", "arguments": {"width": 6}, "tile_px": 64},
    "loss": {"custom": "plugin.py:compute_constant_loss", "arguments": {"offset": 1000}},
    "paradigm.custom": "plugin.py:generate_uniform",
    "paradigm.arguments.level": 51,
    "paradigm.mixture": {"paper": 0, "custom": 1},
}


@pytest.fixture(autouse=True)
def plugin_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"plugin.py": PLUGIN_SOURCE, "scale.py": "SCALE = 1", "weights.txt": "7"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network.custom": "no.such:thing"}, "cannot import no.such:thing"),
        ({"network.custom": "missing.py:Net"}, "there is no file"),
        ({"network.custom": "plugin.py"}, "must be written as file.py:name"),
        ({"network.custom": "math:pow"}, "must be a subclass"),
        ({"network": {"custom": "plugin.py:Net", "arguments.depth": 2}}, "argument 'depth'"),
        ({"network.custom": "plugin.py:Unpadded"}, "expected an output of shape (2, 7, 128, 128)"),
        ({"network.custom": "plugin.py:FixedSize"}, "must match the size"),
        ({"network.custom": "plugin.py:UnsavedState"}, "the same state_dict"),
        ({"loss.custom": "plugin.py:compute_constant_loss"}, "argument: 'offset'"),
        ({"loss.custom": "plugin.py:compute_per_pixel_loss"}, "a tensor with one element"),
        ({"loss.custom": "plugin.py:compute_detached_loss"}, "no gradient"),
        ({"paradigm.custom": "plugin.py:generate_floats"}, "expected uint8 (2, 1 or 3, 128, 128)"),
        ({"paradigm.custom": "plugin.py:generate_unseeded"}, "from `rng`"),
    ],
)
def test_invalid_plugin_is_rejected_with_the_cause(settings, message):
    with pytest.raises(InputError) as error_info:
        validate_plugins([Recipe.from_dict(unflatten_dict(settings))], Plugins())
    assert message in str(error_info.value)


def test_training_uses_plugin_arguments_tile_size_and_pretrained_weights(make_trainer):
    trainer = make_trainer(ALL_PLUGINS)
    validate_plugins([trainer.recipe], Plugins())
    tiles, true = trainer.batches.draw(trainer.step_counter)
    assert tiles.shape[2:] == (64, 64) and torch.allclose(true.albedo, torch.tensor(0.2))
    assert 1000 < trainer.train_until(2)["loss"] < 1100
    model = trainer.create_model("ema-0.5")
    assert model.decomposer.body.frozen.bias.tolist() == [7] * 6
    assert model.resolved_inference.tile_px == 64


def test_each_model_file_runs_its_embedded_code_only_if_trusted(make_trainer, plugin_directory):
    photo, contents, albedos = np.random.default_rng(0).random((70, 90, 3), np.float32), [], []
    for scale in (1, 3):
        (plugin_directory / "scale.py").write_text(f"SCALE = {scale}")
        model = make_trainer(ALL_PLUGINS).create_model("last")
        contents.append(model.to_bytes())
        albedos.append(model(photo).albedo)
    assert not np.allclose(*albedos, atol=1e-3)
    assert str(plugin_directory).encode() not in contents[0]
    for path in plugin_directory.glob("*.*"):
        path.unlink()
    models = [Model.from_bytes(content, "cpu", trust_code=True) for content in contents]
    for model, expected_albedo, content in zip(models, albedos, contents, strict=True):
        assert np.array_equal(model(photo).albedo, expected_albedo) and model.to_bytes() == content
    with pytest.raises(InputError, match="--trust-code"):
        Model.from_bytes(contents[0], "cpu")


def test_built_in_network_trains_with_another_tile_size(make_trainer):
    overrides = {"network.tile_px": 96, "paradigm.camera.jpeg": 0.05, "paradigm.bars.count": 2}
    trainer = make_trainer(overrides)
    assert np.isfinite(trainer.train_until(2)["loss"])
    reloaded = Model.from_bytes(trainer.create_model("last").to_bytes(), "cpu")
    assert reloaded.resolved_inference.tile_px == 96
    smaller_recipe = make_trainer(overrides | {"network.tile_px": 64}).recipe
    check_initial_model(smaller_recipe, trainer.decomposer)
