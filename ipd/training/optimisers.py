"""An optimiser that a CUDA graph can capture.

Its learning rate is a tensor, and all its state is allocated before the first step.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ipd import torch_internals
from ipd.errors import InputError
from ipd.training.muon import apply_muon_step

BETAS = (0.8, 0.99)


def _select_tensors(tensors: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    return [tensors[index] for index in indices]


def _match_strides(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Give `gradient` the memory layout of `parameter`, which fused kernels require."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def resolve_rate_factors(network: nn.Module, factors: Mapping[str, float]) -> dict[Tensor, float]:
    """Return the factor of each parameter of the direct submodules that `factors` names.

    Raises:
        InputError: `network` has no submodule with one of the names.
    """
    submodules = dict(network.named_children())
    if unknown_names := factors.keys() - submodules.keys():
        raise InputError(
            f"optimiser.rate_factors: the network has no submodule {min(unknown_names)}; "
            f"it has {', '.join(submodules) or 'none'}"
        )
    return {
        parameter: factor
        for name, factor in factors.items()
        for parameter in submodules[name].parameters()
    }


class NetworkOptimiser:
    """Adam for every parameter, or with `muon`, Muon for the inner convolutions' kernels."""

    def __init__(
        self,
        network: nn.Module,
        *,
        muon: bool,
        bf16: bool,
        weight_decay: float = 0.0,
        rate_factors: Mapping[Tensor, float] | None = None,
    ) -> None:
        """`rate_factors` multiply the learning rates of some parameters."""
        self.parameters = [
            parameter for parameter in network.parameters() if parameter.requires_grad
        ]
        self._indices_by_factor: defaultdict[float, set[int]] = defaultdict(set)
        for index, parameter in enumerate(self.parameters):
            self._indices_by_factor[(rate_factors or {}).get(parameter, 1)].add(index)
        self.weight_decay = weight_decay
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.kernels: list[Tensor] = [
            parameter for parameter in self.parameters if parameter.ndim > 1
        ]
        wide_conv_indices = [
            index
            for index, parameter in enumerate(self.parameters)
            if parameter.ndim == 4 and min(parameter.shape[:2]) > 3
        ]
        self.muon_indices = wide_conv_indices[1:-1] if muon else []
        self.adam_indices = [i for i in range(len(self.parameters)) if i not in self.muon_indices]
        adam_parameters = _select_tensors(self.parameters, self.adam_indices)
        self.first_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in adam_parameters]
        self.step_counters = [parameter.new_zeros(()) for parameter in adam_parameters]

    def get_state(self) -> list[Tensor]:
        """Return the state tensors. Checkpoints depend on their order."""
        return [*self.first_moments, *self.second_moments, *self.step_counters]

    def step(self, loss: Tensor, learning_rate: Tensor) -> None:
        """Compute the gradients of `loss`, and update the parameters."""
        raw_gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        gradients = list(map(_match_strides, raw_gradients, self.parameters))
        with torch.no_grad():
            for factor, indices in self._indices_by_factor.items():
                self._update_group(indices, gradients, factor * learning_rate)

    def _update_group(self, indices: set[int], gradients: list[Tensor], rate: Tensor) -> None:
        """Update the parameters at `indices`, which share the learning rate `rate`."""
        state_indices = [i for i, index in enumerate(self.adam_indices) if index in indices]
        if adam_indices := [self.adam_indices[i] for i in state_indices]:
            torch_internals.apply_adam_step(
                _select_tensors(self.parameters, adam_indices),
                _select_tensors(gradients, adam_indices),
                means=_select_tensors(self.first_moments, adam_indices),
                squares=_select_tensors(self.second_moments, state_indices),
                steps=_select_tensors(self.step_counters, state_indices),
                betas=BETAS,
                rate=rate,
            )
        kernels = [x for x in _select_tensors(self.parameters, sorted(indices)) if x.ndim > 1]
        if self.weight_decay and kernels:
            torch_internals.scale_tensors_(kernels, 1 - rate * self.weight_decay)
        if muon_indices := [index for index in self.muon_indices if index in indices]:
            apply_muon_step(
                _select_tensors(self.parameters, muon_indices),
                _select_tensors(gradients, muon_indices),
                _select_tensors(self.first_moments, muon_indices),
                rate,
                self.dtype,
            )
