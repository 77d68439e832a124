"""The training step, its losses, checkpoints and dictionaries, and `train_model`."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from ipd.decomposer import UNET_SHAPES, Layers
from ipd.errors import InputError
from ipd.inference.model import Model
from ipd.paradigms.settings import Paradigm
from ipd.paradigms.shards import ShardSources, make_shard, plan_shards
from ipd.training.dictionaries import Dictionaries, check_dictionaries_fit
from ipd.training.discriminator import Discriminator
from ipd.training.loop import _compute_training_digest, train_model
from ipd.training.losses import compute_paradigm_terms
from ipd.training.settings import DiscriminatorSettings, Recipe
from tests.helpers.ipd_fixtures import SHIPPED_OVERRIDES, STACK_OVERRIDES

CPU = torch.device("cpu")


def flatten_weights(state_dict):
    return torch.cat([tensor.flatten() for tensor in state_dict.values()])


@pytest.mark.parametrize("patch_px", [10, 11, 22, 29, 48, 77, 127, 128])
def test_discriminator_receptive_field_equals_patch_px(patch_px):
    inputs = torch.randn(4, 4, 128, 128, requires_grad=True)
    scores = Discriminator(DiscriminatorSettings(patch_px, 8))(inputs)
    scores[:, 0, scores.shape[2] // 2, scores.shape[3] // 2].sum().backward()
    pixels = inputs.grad.abs().sum((0, 1)).nonzero()
    assert len(pixels) == patch_px**2
    assert (pixels.amax(0) - pixels.amin(0) + 1).tolist() == [patch_px, patch_px]


def test_power_iteration_converges_to_the_largest_singular_value(make_trainer):
    discriminator = make_trainer().discriminator
    for _ in range(200):
        discriminator.run_power_iteration()
    for conv in discriminator.convs:
        expected = torch.linalg.matrix_norm(conv.weight.flatten(1), 2).item()
        assert (conv.weight * conv.direction).sum().item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "overrides", [{}, STACK_OVERRIDES, {"paradigm.bars.count": 3, "precision": "fp32"}]
)
def test_resumed_training_matches_uninterrupted_training(make_trainer, overrides):
    uninterrupted, interrupted, resumed = (
        make_trainer(overrides | {"batch": 6, "images": 48}, stacks=overrides is STACK_OVERRIDES)
        for _ in range(3)
    )
    uninterrupted.train_until(8)
    interrupted.train_until(3)
    resumed.restore_checkpoint(checkpoint := interrupted.create_checkpoint())
    resumed.train_until(8)
    assert resumed.create_checkpoint() == uninterrupted.create_checkpoint() != checkpoint


def test_weight_averages_match_their_definitions(make_trainer):
    trainer, snapshots = make_trainer(), []
    for step in range(1, 9):
        trainer.train_until(step)
        snapshots.append(flatten_weights(trainer.decomposer.state_dict()))
    snapshots, averages = torch.stack(snapshots), trainer.averages.get_state_dicts()
    for decay in (0.5, 0.9):
        coefficients = decay ** torch.arange(7.0, -1, -1)
        expected = coefficients @ snapshots / coefficients.sum()
        assert torch.allclose(flatten_weights(averages[f"ema-{decay}"]), expected, atol=1e-6)
    assert torch.allclose(flatten_weights(averages["mean-3"]), snapshots[-3:].mean(0), atol=1e-6)


@pytest.mark.parametrize("overrides", [{"paradigm.bars.count": 3}, SHIPPED_OVERRIDES])
def test_training_lowers_the_loss(make_trainer, overrides):
    trainer = make_trainer({"images": 480, "batch": 8, "optimiser.rate": 3e-3, **overrides})
    initial_loss = trainer.train_until(5)["loss"]
    trainer.train_until(50)
    assert trainer.train_until(60)["loss"] < 0.8 * initial_loss


@pytest.mark.parametrize("term", ["albedo", "shading", "colour", "residual", "adversarial"])
def test_each_loss_term_changes_the_weights(make_trainer, term):
    enabled, disabled = make_trainer(), make_trainer({f"loss.{term}": 0})
    assert f"loss/{term}" in enabled.train_until(2).keys() - disabled.train_until(2).keys()
    assert not torch.equal(
        *(flatten_weights(trainer.decomposer.state_dict()) for trainer in (enabled, disabled))
    )


def test_scale_invariant_terms_ignore_a_global_scale_but_not_a_ramp():
    albedo, ones = 0.4 + 0.4 * torch.rand(2, 3, 128, 128), torch.ones(2, 1, 128, 128)
    true = Layers(albedo, ones, ones)
    names = ("scale_invariant", "gradient")
    scale_terms, ramp_terms = (
        compute_paradigm_terms(Layers(albedo * factor, ones, ones), true, names)
        for factor in (0.75, torch.linspace(0.5, 1, 128))
    )
    assert all(scale_terms[name] < ramp_terms[name] / 10 for name in names)


def test_only_the_colour_gradient_term_penalises_a_tinted_shadow():
    albedo, ones = torch.full((1, 3, 128, 128), 0.5), torch.ones(1, 1, 128, 128)
    tinted = albedo.clone()
    tinted[..., 50:] += torch.tensor([-0.1, 0, 0.1])[:, None, None]
    terms = compute_paradigm_terms(
        Layers(tinted, ones, ones), Layers(albedo, ones, ones), ("gradient", "colour_gradient")
    )
    assert terms["gradient"] < 1e-5 and terms["colour_gradient"] > 0.005


@pytest.mark.parametrize("size", UNET_SHAPES)
def test_every_network_size_trains_and_round_trips_through_a_model_file(make_trainer, size):
    trainer = make_trainer({"network.size": size, "batch": 2})
    trainer.train_until(1)
    reloaded = Model.from_bytes(trainer.create_model("last", threshold=0.2).to_bytes(), "cpu")
    assert reloaded.threshold == 0.2
    expected = flatten_weights(trainer.decomposer.state_dict())
    assert torch.equal(flatten_weights(reloaded.decomposer.state_dict()), expected)


class SingleConvNetwork(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3, padding=1)


def test_custom_network_and_loss_are_used(make_trainer):
    trainer = make_trainer(
        {
            "network.custom": "tests.integration.ipd.test_training:SingleConvNetwork",
            "loss.custom": "tests.helpers.functions:compute_offset_loss",
        }
    )
    assert trainer.train_until(2)["loss"] > 1000
    reloaded = Model.from_bytes(trainer.create_model("last").to_bytes(), "cpu")
    assert isinstance(reloaded.decomposer.body, torch.nn.Conv2d)


def test_non_finite_loss_stops_training(make_trainer):
    trainer = make_trainer()
    trainer.decomposer.body.head.bias.data.fill_(float("nan"))
    with pytest.raises(FloatingPointError, match="by image 4"):
        trainer.train_until(1)


def test_compiled_step_matches_eager_mode_and_is_reused_for_other_hyperparameters(make_trainer):
    counter = CompileCounterWithBackend("eager")
    compiled_loss = make_trainer(compiler=counter).train_until(2)["loss"]
    assert counter.frame_count == 3  # one graph each for `compose_images` and the two losses
    assert compiled_loss == pytest.approx(make_trainer().train_until(2)["loss"], rel=1e-5)
    overrides = {
        "optimiser.rate": 1e-4,
        "loss.residual": 0,
        "paradigm.variant": "dark",
        "paradigm.mixture.shapes": 1,
        "seed": 5,
    }
    make_trainer(overrides, compiler=counter).train_until(2)
    assert counter.frame_count == 3


def test_training_accepts_the_maximum_seed(make_trainer):
    overrides = {"seed": 2**32 - 1, "paradigm.seed": 2**32 - 1}
    assert make_trainer(overrides).train_until(2) != make_trainer().train_until(2)


@pytest.mark.parametrize("overrides", [{"paradigm.bars.count": 3}, STACK_OVERRIDES])
def test_step_uses_only_operations_that_a_cuda_graph_can_capture(make_trainer, overrides):
    """A copy to the host, a data-dependent shape or a tensor from host data prevents a capture."""
    operations = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            operations.add(function.__name__.partition(".")[0])
            return function(*arguments, **options or {})

    trainer = make_trainer(overrides | {"batch": 6}, stacks=overrides is STACK_OVERRIDES)
    with OperationRecorder():
        trainer._step()
    assert "convolution_backward" in operations
    assert not operations & {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "lift_fresh",
        "equal",
        "uniform_",
    }


def test_reused_dictionaries_load_only_changed_shards_and_equal_new_ones(sources):
    loaded_families = []

    def load_shard(shard):
        loaded_families.append(shard.family)
        if shard.seed == 9 and shard.family == "shading":
            raise OSError
        return make_shard(shard, sources)

    def list_shards(overrides):
        return plan_shards(Paradigm.from_dict({"dictionary_size": 8} | overrides), real=True)

    dictionaries = Dictionaries(list_shards({}), load_shard, CPU, thread_count=2)
    for overrides, expected_families in [
        ({}, []),
        ({"variant": "dark"}, ["shading"]),
        ({"bars": {"count": 2}}, ["bars", "shading"]),
        ({"mixture": {"shapes": 1}}, ["albedo", "shading", "shapes"]),
        ({"mixture": {"shapes": 1, "paper": 0}}, ["shapes"]),
        ({}, ["albedo", "shading"]),
        ({"seed": 9}, None),  # fails after overwriting the other shards
        ({}, ["albedo", "real", "shading"]),
    ]:
        loaded_families.clear()
        shards = list_shards(overrides)
        if expected_families is None:
            with pytest.raises(OSError):
                dictionaries.load_shards(shards, load_shard)
            continue
        dictionaries.load_shards(shards, load_shard)
        assert sorted(loaded_families) == expected_families
        expected = Dictionaries(shards, load_shard, CPU).tiles
        assert expected.keys() == dictionaries.tiles.keys()
        assert all(torch.equal(dictionaries.tiles[layer], expected[layer]) for layer in expected)


def test_dictionary_too_large_for_the_device_is_rejected():
    shards = plan_shards(Paradigm(dictionary_size=100_000), real=True)
    check_dictionaries_fit(shards, 80e9)
    with pytest.raises(InputError, match=r"dictionary_size needs 14\.7 GB"):
        check_dictionaries_fit(shards, 16e9)


def test_interrupted_train_model_resumes_to_the_same_model(make_trainer, sources, tmp_path):
    recipe, lines = make_trainer().recipe, []
    sources = replace(sources, textures=())

    def interrupt_at_image_20(line):
        if line.startswith("20 of"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(recipe, sources, tmp_path / "a", CPU, log=interrupt_at_image_20)
    train_model(recipe, sources, tmp_path / "a", CPU, log=lines.append)
    train_model(recipe, sources, tmp_path / "b", CPU)
    assert lines[0] == "Resuming at image 16"
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_digest_of_an_unfinished_training_matches_earlier_releases():
    sources = ShardSources((Path("a.jpg"),))
    assert _compute_training_digest(Recipe(), sources) == "65c0ae46"
    initial_model = Model.load(device="cpu")
    for parameter in initial_model.decomposer.parameters():
        parameter.zero_()  # so that retraining the shipped model does not change the digest
    sources = replace(sources, initial_model=Model(initial_model.decomposer))
    assert _compute_training_digest(Recipe(), sources) == "724d544b"


def test_training_inference_and_metrics_import_without_optional_dependencies():
    blocked_modules = (
        "ray optuna mlflow boto3 pydantic yaml typer rich colour skimage matplotlib pooch psutil "
        "OpenImageIO imagecodecs rawpy pillow_heif threadpoolctl platformdirs"
    )
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules.split()})); "
    code += "import ipd.training.loop, ipd.evaluation.protocols, ipd.statistics"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


@pytest.mark.parametrize("kind", ["adam", "muon"])
def test_rate_factors_scale_only_their_submodules_updates(make_trainer, kind):
    def compute_first_update(factors):
        optimiser = {"kind": kind, "weight_decay": 0.1, "rate_factors": factors}
        trainer = make_trainer({"optimiser": optimiser})
        before = {name: value.clone() for name, value in trainer.decomposer.state_dict().items()}
        trainer.train_until(1)
        return {name: x - before[name] for name, x in trainer.decomposer.state_dict().items()}

    factors = {"down": 0.25, "stem": 0}
    full_update, scaled_update = compute_first_update({}), compute_first_update(factors)
    for name, change in full_update.items():
        factor = factors.get(name.split(".")[1], 1)
        assert change.any() and torch.allclose(scaled_update[name], factor * change, atol=1e-6)


@pytest.mark.parametrize(
    "factor, message", [("encoder=0.1", "no submodule encoder; it has stem"), ("stem=-1", ">= 0")]
)
def test_invalid_rate_factor_is_rejected_before_any_work(ipd, tmp_path, factor, message):
    options = ["--out=model.safetensors", f"--set=optimiser.rate_factors.{factor}"]
    assert message in ipd("train", *options, status=2)
    assert not list(tmp_path.glob("model*"))
