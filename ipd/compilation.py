"""`torch.compile` for training and inference, and the warning for a fallback to eager mode."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipd import torch_internals

COMPILED_DEVICE_TYPE = "cuda"
"""A CPU gains little: convolutions dominate, and compiled code calls the same kernels for them."""
MAX_COMPILED_VARIANTS = 64
"""The limit per function and process. Further variants run in eager mode."""
INDUCTOR_OPTIONS = {
    # Inductor would use channels-first everywhere because of the discriminator's narrow layer.
    "force_layout_optimization": True,
    # Dropout then draws the masks that eager mode draws, so that the two can be compared.
    "fallback_random": True,
}


@functools.cache
def compile_function(function: Callable[..., Any], backend: Any = "inductor") -> Callable[..., Any]:
    """Wrap `function` once per process, so that trials with equal shapes share compiled code."""
    torch_internals.allow_compiled_variants(MAX_COMPILED_VARIANTS)
    options: Any = INDUCTOR_OPTIONS if backend == "inductor" else None
    return torch.compile(function, dynamic=False, backend=backend, options=options)


def describe_failure(error: Exception) -> str:
    """Return "failed (CAUSE)", with the first line of the error that the compiler wrapped."""
    return f"failed ({torch_internals.get_compiler_error_cause(error) or type(error).__name__})"


def warn_about_fallback(optimisation: str, problem: str, workload: str) -> None:
    """Warn that `workload` continues without `optimisation`, because of `problem`."""
    warnings.warn(f"{optimisation} {problem}, so {workload} runs without it.", stacklevel=2)


def compute_max_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest error of any tensor in `actual`, relative to its norm in `expected`.

    Rounding to bf16 gives a few hundredths, a tensor of zeros gives 1, and NaN gives NaN.
    """
    norms = torch.stack([tensor.norm() for tensor in expected])
    errors = torch.stack([(a - b).norm() for a, b in zip(actual, expected, strict=True)])
    return float((errors / (norms + 1e-4 * norms.max() + 1e-30)).max())
