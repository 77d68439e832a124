"""Running the network on a batch of tiles, with compiled code where it is requested and works."""

import functools

from torch import Tensor

from ipd import torch_internals
from ipd.compilation import (
    compile_function,
    compute_max_error,
    describe_failure,
    warn_about_fallback,
)
from ipd.decomposer import Decomposer
from ipd.inference.averaging import stack_layers

MAX_OUTPUT_ERROR = 0.05
"""The largest accepted difference between compiled and eager layers, relative to their norm."""


def predict_layers(decomposer: Decomposer, tiles: Tensor, bf16: bool) -> Tensor:
    """Return the stacked layers of (B, 3, H, W) `tiles`."""
    return stack_layers(decomposer(tiles, bf16))


class _CompiledPredictor:
    """Compiled code for one architecture and tile size. Its first output is verified."""

    def __init__(self) -> None:
        self._is_verified = self._has_failed = False

    def __call__(self, decomposer: Decomposer, tiles: Tensor, bf16: bool) -> Tensor:
        if self._has_failed:
            return predict_layers(decomposer, tiles, bf16)
        try:
            torch_internals.mark_batch_dynamic(tiles)
            layers = compile_function(predict_layers)(decomposer, tiles, bf16)
        except Exception as error:
            # An error that eager mode raises too is not the compiler's, and propagates from here.
            expected = predict_layers(decomposer, tiles, bf16)
            self._disable(describe_failure(error))
            return expected
        if not self._is_verified:
            expected = predict_layers(decomposer, tiles, bf16)
            if not compute_max_error([layers], [expected]) <= MAX_OUTPUT_ERROR:
                self._disable("changed the output")
                return expected
            self._is_verified = True
        return layers

    def _disable(self, problem: str) -> None:
        self._has_failed = True
        warn_about_fallback("torch.compile", problem, "inference")


@functools.cache
def _get_predictor(*key: object) -> _CompiledPredictor:
    return _CompiledPredictor()


def predict_layers_compiled(decomposer: Decomposer, tiles: Tensor, bf16: bool) -> Tensor:
    """Like `predict_layers`, but compiled once for each tile size. The batch size may vary.

    If compilation fails or changes the output, this warns once and uses eager mode from then on.
    """
    architecture: tuple = (type(decomposer.body), decomposer.settings, decomposer.bars)
    predictor = _get_predictor(*architecture, tiles.shape[1:], tiles.device, bf16)
    return predictor(decomposer, tiles, bf16)
