"""Every use of torch's private API in this project.

pyproject.toml bounds torch's version because of this module, and the tests compare each function
with public operations. As in torch, a trailing underscore marks an in-place operation.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


def has_cpu_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def allow_compiled_variants(max_count: int) -> None:
    """Let torch compile up to `max_count` variants of each function."""
    torch._dynamo.config.recompile_limit = max_count


def mark_batch_dynamic(batch: Tensor) -> None:
    """Make the code that is compiled for `batch` accept any size of its first dimension."""
    torch._dynamo.maybe_mark_dynamic(batch, 0)


def get_compiler_error_cause(error: Exception) -> str:
    """Return the first line of the exception that the compiler's `error` wraps."""
    return str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]


def copy_tensors_(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def scale_tensors_(targets: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(targets, factor)


def lerp_tensors_(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(targets, ends, weight)


def lerp_tensors(starts: list[Tensor], ends: list[Tensor], weight: float) -> Sequence[Tensor]:
    return torch._foreach_lerp(starts, ends, weight)


def apply_adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    *,
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    betas: tuple[float, float],
    rate: Tensor,
) -> None:
    """Apply the fused step of `torch.optim.Adam` in place, with state that the caller stores.

    Args:
        parameters: The tensors to update.
        gradients: Their gradients, with the same strides.
        means: The moving averages of the gradients.
        squares: The moving averages of the squared gradients.
        steps: A scalar step counter for each parameter.
        betas: The decay rates of `means` and `squares`.
        rate: The learning rate.
    """
    adam(
        parameters,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=True,
        capturable=rate.is_cuda,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate,
        weight_decay=0.0,
        eps=1e-8,
        maximize=False,
    )
