"""The Muon optimiser (Jordan et al. 2024), which orthogonalises each kernel's momentum."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ipd import torch_internals

MOMENTUM = 0.9
GPU_PADDING = (256, 2304)
"""On a GPU, matrices are padded by up to this many rows and columns, to form fewer batches."""


def _get_matrix_shape(kernel: Tensor) -> tuple[int, int]:
    return len(kernel), kernel[0].numel()


def _group_by_shape(kernels: Sequence[Tensor]) -> list[list[int]]:
    """Return the indices of each group of kernels that are orthogonalised in one batch."""
    groups = defaultdict(list)
    for index, kernel in enumerate(kernels):
        padding = GPU_PADDING if kernel.is_cuda else (1, 1)
        dimensions = zip(_get_matrix_shape(kernel), padding, strict=True)
        groups[tuple(math.ceil(size / step) for size, step in dimensions)].append(index)
    return list(groups.values())


def _run_newton_schulz(matrices: Tensor) -> Tensor:
    """Bring the singular values near 1 by Newton–Schulz iterations with Muon's coefficients."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, factor, x, beta=3.4445)
    return x


def orthogonalise_kernels(kernels: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Orthogonalise kernels of any shapes as one batch. Zero padding does not affect the result."""
    rows, columns = (max(sizes) for sizes in zip(*map(_get_matrix_shape, kernels), strict=True))
    batch = kernels[0].new_zeros((len(kernels), rows, columns), dtype=dtype)

    def get_kernel_views(matrices: Tensor) -> list[Tensor]:
        views = []
        for matrix, kernel in zip(matrices, kernels, strict=True):
            out_channels, in_channels, height, width = kernel.shape
            block = matrix[:out_channels, : in_channels * height * width]
            views.append(block.view(out_channels, height, width, in_channels).permute(0, 3, 1, 2))
        return views

    torch_internals.copy_tensors_(get_kernel_views(batch), list(kernels))
    return get_kernel_views(_run_newton_schulz(batch))


def apply_muon_step(
    kernels: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    learning_rate: Tensor,
    dtype: torch.dtype,
) -> None:
    """Update `kernels` and `momenta` in place. The orthogonalisation runs in `dtype`."""
    torch_internals.lerp_tensors_(momenta, gradients, 1 - MOMENTUM)
    nesterov_momenta = torch_internals.lerp_tensors(gradients, momenta, MOMENTUM)
    for indices in _group_by_shape(kernels):
        updates = orthogonalise_kernels([nesterov_momenta[index] for index in indices], dtype)
        for index, update in zip(indices, updates, strict=True):
            # Match the magnitude of a typical Adam update, so that both can share a learning rate.
            scale = 0.3 * max(_get_matrix_shape(update)) ** 0.5
            kernels[index].addcmul_(update, learning_rate, value=-scale)
