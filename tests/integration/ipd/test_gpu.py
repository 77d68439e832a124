"""The tests of the acceptance run. They use a GPU if one is available, and some require it."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from ipd.devices import choose_device
from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.images import read_image, resize_image
from ipd.inference.model import Model, decompose
from ipd.inference.settings import Inference
from tests.helpers.ipd_fixtures import STACK_OVERRIDES
from tests.integration.ipd.test_fallbacks import count_fallback_warnings

DEVICE = choose_device().type
requires_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="requires a GPU")
pytestmark = pytest.mark.filterwarnings("error:.*runs without it")
PLUGIN_MODULE = "tests.integration.ipd.test_fallbacks"


def flatten_weights(trainer):
    tensors = [tensor for network in trainer.networks for tensor in network.state_dict().values()]
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu()


@requires_gpu
@pytest.mark.parametrize("overrides", [{}, STACK_OVERRIDES], ids=["paper", "stacks"])
def test_gpu_training_matches_cpu_training_and_resumes(make_trainer, overrides):
    on_cpu, on_gpu, resumed = (
        make_trainer(overrides | {"batch": 6, "images": 48}, device, stacks=bool(overrides))
        for device in ("cpu", "cuda", "cuda")
    )
    assert on_gpu.train_until(4) == pytest.approx(on_cpu.train_until(4), rel=0.05, abs=0.01)
    assert on_gpu.is_captured and not on_gpu.is_compiled
    resumed.restore_checkpoint(on_gpu.create_checkpoint())
    assert resumed.train_until(8)["loss"] == pytest.approx(on_gpu.train_until(8)["loss"], rel=0.01)


@requires_gpu
def test_replayed_steps_give_the_weights_of_uncaptured_steps(make_trainer):
    overrides = {"precision": "fp32", "images": 80}
    captured = make_trainer(overrides, "cuda")
    uncaptured = make_trainer(overrides, "cpu")
    initial_weights = flatten_weights(captured)
    for trainer in (captured, uncaptured):
        trainer.train_until(20)
    expected = flatten_weights(uncaptured)
    assert (flatten_weights(captured) - expected).norm() < 0.1 * (initial_weights - expected).norm()


@requires_gpu
def test_failed_cuda_graph_capture_falls_back_and_leaves_the_gpu_usable(make_trainer):
    trainer, expected = (make_trainer({}, "cuda") for _ in range(2))
    draw = trainer.batches.draw
    trainer.batches.draw = lambda step: (step.item(), draw(step))[1]
    with pytest.warns(UserWarning, match="CUDA graph capture failed") as records:
        losses = trainer.train_until(4)
    assert count_fallback_warnings(records) == 1 and not trainer.is_captured
    assert torch.rand(4, device="cuda").sum() > 0
    assert losses == pytest.approx(expected.train_until(4), rel=0.02, abs=0.002)
    assert expected.is_captured


def test_custom_loss_with_a_boolean_mask_trains(make_trainer):
    overrides = {"loss.custom": f"{PLUGIN_MODULE}:compute_masked_loss"}
    losses = make_trainer(overrides, DEVICE).train_until(4)
    assert losses == pytest.approx(make_trainer(overrides).train_until(4), rel=0.05, abs=0.01)
    assert losses["loss"] > make_trainer().train_until(4)["loss"] + 0.05


@pytest.mark.usefixtures("compiler")
def test_compiled_step_gives_the_batch_and_gradients_of_eager_mode(make_trainer):
    overrides = STACK_OVERRIDES | {"paradigm.bars.count": 3, "network.size": "small", "batch": 6}
    eager = make_trainer(overrides, stacks=True)
    compiled = make_trainer(overrides, DEVICE, stacks=True, compiler="inductor")
    compiled.prepare()
    tiles = [trainer.batches.draw(trainer.step_counter)[0].cpu() for trainer in (eager, compiled)]
    assert (tiles[0] - tiles[1]).abs().mean() < 1e-3
    assert compiled.is_compiled and compiled.gradient_error < 0.25


@pytest.mark.skipif(
    DEVICE != "cuda" and "IPD_TEST_INDUCTOR" not in os.environ, reason="requires Inductor"
)
@pytest.mark.usefixtures("compiler")
def test_compiled_network_with_dropout_passes_the_gradient_check(make_trainer):
    overrides = {
        "network.custom": f"{PLUGIN_MODULE}:DropoutNetwork",
        "loss.adversarial": 0,
    }
    trainer = make_trainer(overrides, DEVICE, compiler="inductor")
    trainer.train_until(2)
    assert trainer.is_compiled and trainer.gradient_error < 0.1


@pytest.mark.usefixtures("compiler")
def test_compiled_inference_gives_the_layers_of_eager_mode():
    settings = Inference(working_px=200, tiles=2)
    eager = replace(Model.load(device="cpu"), inference=settings)
    compiled = replace(Model.from_bytes(eager.to_bytes(), DEVICE), compile=True)
    photo = read_image(ROOMS_DIRECTORY / "002.jpg")
    expected = eager(photo).albedo
    assert np.abs(compiled(photo).albedo - expected).mean() < 0.01 * expected.mean()


@requires_gpu
def test_fp32_inference_on_a_gpu_matches_the_cpu_beyond_the_precision_of_tf32():
    photo = resize_image(read_image(ROOMS_DIRECTORY / "002.jpg"), 171, 256)
    on_cpu, on_gpu = (
        replace(model, inference=replace(model.inference, precision="fp32"))(photo).albedo
        for model in (Model.load(device="cpu"), Model.load(device="cuda"))
    )
    assert np.abs(on_gpu - on_cpu).mean() < 1e-5
    assert torch.backends.cudnn.allow_tf32


@requires_gpu
def test_layers_of_a_tensor_are_on_its_device():
    photo = torch.from_numpy(read_image(ROOMS_DIRECTORY / "002.jpg")).permute(2, 0, 1)
    model, options = Model.load(device="cpu"), {"encoding": "linear", "precision": "fp32"}
    on_gpu = decompose(photo.cuda(), model, **options).albedo
    on_cpu = decompose(photo, model, device="cuda", **options).albedo
    assert on_gpu.is_cuda and on_cpu.is_cpu and model.device.type == "cpu"
    assert torch.allclose(on_cpu, on_gpu.cpu(), atol=5e-3)
