"""The GPU's fast paths and their fallbacks, exercised on a CPU."""

import logging
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ipd import compilation, devices
from ipd.errors import InputError
from ipd.inference import prediction
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.training import trainer as trainer_module

pytestmark = pytest.mark.filterwarnings("error:.*runs without it")
MODULE = "tests.integration.ipd.test_fallbacks"


class DropoutNetwork(torch.nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__(
            torch.nn.Conv2d(in_channels, 8, 3, padding=1),
            torch.nn.BatchNorm2d(8),
            torch.nn.Dropout2d(0.5),
            torch.nn.Dropout(0.5),
            torch.nn.Conv2d(8, out_channels, 1),
        )


def count_fallback_warnings(records):
    """Ignore unrelated warnings, such as those of objects that are garbage-collected meanwhile."""
    return sum("runs without it" in str(record.message) for record in records)


def compute_masked_loss(predicted, true, image):
    return (predicted.albedo - true.albedo).abs()[true.albedo > 0.5].mean()


def raise_compiler_error(graph, inputs):
    raise RuntimeError("no C compiler was found")


def modify_normalisations(modify):
    """Return a compiler that applies `modify` to the output of each normalisation."""

    def compile_graph(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.nn.functional.group_norm:
                node.target = lambda *args: modify(torch.nn.functional.group_norm(*args))
        graph.recompile()
        return graph

    return compile_graph


def capture_by_running(step):
    """Like a real capture, this runs the step. Its replay is the step itself."""
    step()
    return step


def fail_to_capture(step):
    step()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compiler": modify_normalisations(torch.detach)}, "changed the gradients"),
        ({"compiler": modify_normalisations(lambda x: x * torch.nan)}, "changed the gradients"),
        ({"compiler": raise_compiler_error}, "failed.*no C compiler was found"),
        ({"capture": fail_to_capture}, "capture failed.*not permitted"),
    ],
    ids=["lost gradient", "NaN", "compiler error", "capture error"],
)
def test_failed_fast_path_warns_once_and_trains_like_eager_mode(make_trainer, options, message):
    trainer, expected = make_trainer(**options), make_trainer()
    with pytest.warns(UserWarning, match=message) as records:
        trainer.train_until(3)
        trainer.train_until(5)
    expected.train_until(5)
    assert count_fallback_warnings(records) == 1
    assert trainer.create_checkpoint() == expected.create_checkpoint()


def test_capturing_leaves_a_resumed_training_unchanged(make_trainer):
    resumed, expected = make_trainer(capture=capture_by_running), make_trainer()
    expected.train_until(3)
    resumed.restore_checkpoint(expected.create_checkpoint())
    assert resumed.train_until(8) == expected.train_until(8)
    assert resumed.is_captured and resumed.create_checkpoint() == expected.create_checkpoint()


@pytest.mark.parametrize(
    "overrides",
    [
        {"loss.custom": f"{MODULE}:compute_masked_loss"},
        {"network.custom": f"{MODULE}:DropoutNetwork"},
    ],
)
def test_user_code_is_never_captured(make_trainer, overrides):
    trainer = make_trainer(overrides, capture=capture_by_running)
    trainer.train_until(2)
    assert not trainer.is_captured


def test_custom_loss_with_varying_shapes_causes_no_recompilation(make_trainer):
    counter = CompileCounterWithBackend("eager")
    overrides = {"loss.custom": f"{MODULE}:compute_masked_loss"}
    losses = make_trainer(overrides, compiler=counter).train_until(6)
    assert counter.frame_count == 3
    assert losses == pytest.approx(make_trainer(overrides).train_until(6), rel=1e-4)


def test_network_with_dropout_is_compiled_and_resumes_exactly(make_trainer):
    overrides = {"network.custom": f"{MODULE}:DropoutNetwork"}
    uninterrupted, interrupted, resumed = (
        make_trainer(overrides, compiler="eager") for _ in range(3)
    )
    initial_state = interrupted.create_checkpoint()
    interrupted.prepare()
    assert interrupted.is_compiled and interrupted.create_checkpoint() == initial_state
    uninterrupted.train_until(6)
    interrupted.train_until(2)
    resumed.restore_checkpoint(interrupted.create_checkpoint())
    resumed.train_until(6)
    assert resumed.create_checkpoint() == uninterrupted.create_checkpoint()


@pytest.mark.parametrize(("step_count", "is_compiled"), [(8, False), (300, False), (10**8, True)])
def test_only_a_long_training_is_compiled(make_trainer, monkeypatch, step_count, is_compiled):
    monkeypatch.setattr(trainer_module, "COMPILED_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(trainer_module, "MIN_COMPILED_SECONDS", 3600)
    trainer = make_trainer({"images": 4 * step_count}, capture=capture_by_running)
    initial_state = trainer.create_checkpoint()
    with torch.compiler.set_stance(force_backend="eager"):
        trainer.prepare()
    assert (trainer.is_compiled, trainer.is_captured) == (is_compiled, True)
    assert trainer.create_checkpoint() == initial_state


@pytest.fixture
def use_inference_backend(monkeypatch):
    def use_backend(backend):
        compiled = compilation.compile_function(prediction.predict_layers, backend)
        monkeypatch.setattr(prediction, "compile_function", lambda function: compiled)

    prediction._get_predictor.cache_clear()
    yield use_backend
    prediction._get_predictor.cache_clear()


@pytest.fixture
def model(make_trainer):
    return make_trainer().create_model(
        "last", inference=Inference(working_px=256, tiles=2, scales=2)
    )


def create_photo(height, width):
    return np.random.default_rng(0).random((height, width, 3), np.float32)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (raise_compiler_error, "failed.*no C compiler was found"),
        (modify_normalisations(lambda x: x * torch.nan), "changed the output"),
    ],
    ids=["compiler error", "NaN"],
)
def test_failed_inference_compilation_warns_once_and_gives_the_eager_result(
    model, use_inference_backend, backend, message
):
    use_inference_backend(backend)
    photo = create_photo(60, 80)
    with pytest.warns(UserWarning, match=message) as records:
        for _ in range(2):
            reloaded = replace(Model.from_bytes(model.to_bytes(), "cpu"), compile=True)
            assert np.array_equal(reloaded(photo).albedo, model(photo).albedo)
    assert count_fallback_warnings(records) == 1


def test_one_compilation_handles_photos_of_any_size(model, use_inference_backend):
    use_inference_backend(counter := CompileCounterWithBackend("eager"))
    for height, width in np.random.default_rng(0).integers(8, 300, (8, 2)):
        for tile_px in (0, 768):
            eager = replace(model, inference=replace(model.inference, tile_px=tile_px))
            photo = create_photo(height, width)
            actual = replace(eager, compile=True)(photo).albedo
            assert np.allclose(actual, eager(photo).albedo, atol=1e-4)
    assert counter.frame_count == 1


def test_inference_is_compiled_only_for_many_photos_on_a_gpu(model, monkeypatch):
    model = replace(model, inference=Inference(working_px=512, tiles=15, scales=5, flips="image"))
    assert not model.optimise_for(5000).compile
    monkeypatch.setattr("ipd.inference.model.COMPILED_DEVICE_TYPE", "cpu")
    assert model.optimise_for(5000).compile and not model.optimise_for(48).compile


@pytest.mark.parametrize(("precision", "allows_tf32"), [("auto", True), ("fp32", False)])
def test_fp32_disables_tf32_only_while_the_network_runs(make_trainer, precision, allows_tf32):
    flags = set()

    def record_flag(*args):
        flags.add(torch.backends.cudnn.allow_tf32)

    trainer = make_trainer({"precision": precision})
    model = trainer.create_model("last", inference=Inference(64, precision=precision))
    for decomposer in (trainer.decomposer, model.decomposer):
        decomposer.register_forward_hook(record_flag)
    trainer.decomposer.body.head.weight.register_hook(record_flag)
    trainer.train_until(1)
    model(create_photo(20, 30))
    assert flags == {allows_tf32} and torch.backends.cudnn.allow_tf32


@pytest.fixture
def clear_gpu_probe():
    for function in (devices.find_gpu_error, devices._log_cpu_fallback):
        function.cache_clear()
    yield
    devices.find_gpu_error.cache_clear()


@pytest.mark.usefixtures("clear_gpu_probe")
@pytest.mark.parametrize(
    ("backend", "reason"), [(torch.backends.mps, "MPS"), (torch.cuda, "no kernel image")]
)
def test_unusable_gpu_falls_back_to_the_cpu_with_one_warning(monkeypatch, caplog, backend, reason):
    def raise_cuda_error(*args, **options):
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nSearch for it")

    monkeypatch.setattr(backend, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with caplog.at_level(logging.WARNING), warnings.catch_warnings(action="error"):
        assert {devices.choose_device().type for _ in range(2)} == {"cpu"}
    (line,) = caplog.messages
    assert reason in line and "\n" not in line
    with pytest.raises(InputError, match=reason):
        devices.choose_device("cuda")
