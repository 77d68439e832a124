"""Random sampling on the device, as a pure function of a seed and the step."""

from collections.abc import Iterable

import torch
from torch import Tensor

_UINT32_MASK = 2**32 - 1


def _hash_uint32(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & _UINT32_MASK
    return (x >> 16) ^ x


def hash_to_uniform(seed: int, step: Tensor, count: int) -> Tensor:
    """Return `count` uniform float64 values in [0, 1).

    They are hashes, so there is no generator state to checkpoint or to capture in a CUDA graph.
    """
    offset = seed * 0x9E3779B1 & _UINT32_MASK
    key = _hash_uint32((_hash_uint32(step & _UINT32_MASK) + offset) & _UINT32_MASK)
    counters = torch.arange(1, count + 1, device=step.device)
    return _hash_uint32(_hash_uint32(counters) ^ key).double() / 2**32


def sample_rows(table: Tensor, uniforms: Tensor) -> Tensor:
    return table.index_select(0, (uniforms * len(table)).long())


def compute_cumulative_bounds(weights: Iterable[float], device: torch.device) -> Tensor:
    """Return the points that divide [0, 1) into intervals proportional to `weights`."""
    values = torch.tensor(list(weights), dtype=torch.float64)
    return (values.cumsum(0) / values.sum())[:-1].to(device)
