"""Validation of a custom network, loss or paradigm on a few tiles, before training starts."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ipd.decomposer import INPUT_CHANNELS, Decomposer, Layers
from ipd.errors import InputError
from ipd.network_settings import Network
from ipd.paradigms.shards import Shard, ShardSources, make_shard
from ipd.training.optimisers import resolve_rate_factors
from ipd.training.settings import Loss, Recipe
from ipd.usercode.plugins import Plugins, bind_arguments


@contextlib.contextmanager
def _wrap_plugin_errors(group: str, entry: str | None, arguments: dict) -> Iterator[None]:
    """Convert any exception to an InputError that names the plugin. Torch's RNG is restored."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        argument_text = f" with {arguments}" if arguments else ""
        raise InputError(f"{group}.custom: {entry}{argument_text}: {cause}") from error


def _describe_output(output: object) -> str:
    return f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__


def _run_network(decomposer: Decomposer, features: Tensor) -> Tensor:
    """Return the custom network's output, after checking its shape and that it is finite."""
    output = decomposer.body(features)
    expected_shape = (len(features), sum(decomposer.output_channels), *features.shape[2:])
    if not isinstance(output, Tensor) or output.shape != expected_shape:
        raise InputError(
            f"for an input of shape {tuple(features.shape)}, expected an output of shape "
            f"{expected_shape}, got {_describe_output(output)}"
        )
    if not output.isfinite().all():
        raise InputError("the output contains NaN or infinity")
    return output


def _validate_network(network: Network, bars: bool, plugins: Plugins) -> None:
    code, tile_px = plugins.get_bundle(str(network.custom)), network.tile_px
    original, reloaded = (Decomposer(network, bars=bars, code=code) for _ in range(2))
    original.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not _run_network(original, torch.randn(2, INPUT_CHANNELS, tile_px, tile_px)).requires_grad:
        raise InputError("the output depends on no trainable parameter")
    weights = {name: tensor.contiguous() for name, tensor in original.state_dict().items()}
    reloaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(weights)))
    with torch.no_grad():
        features = torch.randn(1, INPUT_CHANNELS, 96, 160)  # inference also uses non-square inputs
        expected, actual = (_run_network(copy.eval(), features) for copy in (original, reloaded))
    if not torch.allclose(expected, actual, rtol=1e-3, atol=1e-3):
        raise InputError(
            "a second instance with the same state_dict gives a different output in eval mode, so "
            "a saved model would too. Store every tensor in a parameter or a buffer."
        )


def _validate_loss(loss: Loss, tile_px: int, plugins: Plugins) -> None:
    def sample_layers() -> Layers:
        shapes = [(2, channels, tile_px, tile_px) for channels in (3, 1, 3)]
        return Layers(*(0.1 + 0.8 * torch.rand(shape) for shape in shapes))

    predicted = Layers(*(layer.requires_grad_() for layer in sample_layers()[:3]))
    true = sample_layers()
    function = bind_arguments(plugins.get_bundle(str(loss.custom)), loss.arguments)
    value = function(predicted, true, true.product())
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise InputError(f"expected a tensor with one element, got {_describe_output(value)}")
    if not value.requires_grad:
        raise InputError("the loss has no gradient with respect to `predicted`")
    if not value.isfinite():
        raise InputError("the loss is NaN or infinite")


def _validate_paradigm(shard: Shard, plugins: Plugins) -> None:
    first, second = (make_shard(shard, ShardSources(plugins=plugins)) for _ in range(2))
    if not all(np.array_equal(first[layer], second[layer]) for layer in first):
        raise InputError("all random numbers must come from `rng`, so that shards are reproducible")


def validate_plugins(recipes: Iterable[Recipe], plugins: Plugins) -> None:
    """Run each distinct custom network, loss and paradigm in `recipes` once, on the CPU.

    Raises:
        InputError: A plugin raises an exception or violates its interface, or a network lacks a
            submodule that `optimiser.rate_factors` names.
    """
    validated_keys: set[tuple[object, ...]] = set()

    def needs_validation(entry: str | None, *configuration: object) -> bool:
        key = (entry, *configuration)
        if not entry or key in validated_keys:
            return False
        validated_keys.add(key)
        return True

    for recipe in recipes:
        network, loss, paradigm = recipe.network, recipe.loss, recipe.paradigm
        tile_px, bars = network.tile_px, paradigm.bars.count > 0
        if needs_validation(network.custom, network, bars):
            with _wrap_plugin_errors("network", network.custom, network.arguments):
                _validate_network(network, bars, plugins)
        factors = recipe.optimiser.rate_factors
        if needs_validation(",".join(factors), network):
            code = plugins.get_bundle(network.custom) if network.custom else None
            resolve_rate_factors(Decomposer(network, code=code).body, factors)
        if needs_validation(loss.custom, loss.arguments, tile_px):
            with _wrap_plugin_errors("loss", loss.custom, loss.arguments):
                _validate_loss(loss, tile_px, plugins)
        if needs_validation(paradigm.custom, paradigm.arguments, tile_px):
            with _wrap_plugin_errors("paradigm", paradigm.custom, paradigm.arguments):
                generator = paradigm.custom, paradigm.arguments
                _validate_paradigm(Shard("custom", generator, 0, 0, 2, tile_px), plugins)
