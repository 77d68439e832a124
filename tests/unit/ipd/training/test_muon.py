import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ipd.training.muon import orthogonalise_kernels

KERNEL_SHAPES = st.tuples(st.integers(2, 12), st.integers(2, 12), st.sampled_from([1, 3]))


@given(st.lists(KERNEL_SHAPES, min_size=2, max_size=4))
def test_padded_batch_matches_orthogonalising_each_kernel_separately(shapes):
    torch.manual_seed(0)
    kernels = [
        torch.randn(out_channels, in_channels, size, size)
        for out_channels, in_channels, size in shapes
    ]
    for kernel, actual in zip(kernels, orthogonalise_kernels(kernels, torch.float64), strict=True):
        (expected,) = orthogonalise_kernels([kernel], torch.float64)
        assert actual.shape == kernel.shape
        assert torch.allclose(actual, expected, atol=1e-9)


def test_update_keeps_its_singular_vectors_and_has_singular_values_near_one():
    torch.manual_seed(0)
    kernel = torch.randn(8, 6, 3, 3) * torch.logspace(-1, 0, 8)[:, None, None, None]
    (update,) = orthogonalise_kernels([kernel], torch.float32)
    left, _, right = torch.linalg.svd(kernel.flatten(1), full_matrices=False)
    projection = left.T @ update.flatten(1) @ right.T
    assert torch.allclose(projection, projection.diag().diag(), atol=1e-4)
    assert projection.diag().tolist() == pytest.approx([1] * 8, abs=0.35)
