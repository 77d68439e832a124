"""Exponential and uniform averages of the decomposer's weights during training."""

import torch
from torch import Tensor

from ipd import torch_internals
from ipd.training.settings import Recipe


class WeightAverages:
    """Running averages of periodic snapshots of a state dict.

    Snapshots are counted backwards from the last step, so the final weights are always included.
    """

    def __init__(self, recipe: Recipe, current_weights: dict[str, Tensor]) -> None:
        self.settings, self.step_count = recipe.averaging, recipe.step_count
        self.current_weights = current_weights
        self.interval_steps = max(1, round(self.settings.every_images / recipe.batch))
        self.averages = {
            name: {key: value.clone() for key, value in current_weights.items()}
            for name in self.settings.list_weight_names()[1:]
        }

    def _compute_snapshot_weights(self, step: int) -> dict[str, float]:
        """Return the interpolation weight of the snapshot at `step` in each average."""
        snapshot_count = (step - 1) // self.interval_steps + 1
        remaining_count = (self.step_count - step) // self.interval_steps
        weights = {
            f"ema-{decay:g}": (1 - decay) / (1 - decay**snapshot_count)
            for decay in self.settings.ema
        }
        for window in self.settings.checkpoints:
            weights[f"mean-{window}"] = 1 / max(1, min(snapshot_count, window - remaining_count))
        return weights

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Add the current weights to the averages if a snapshot is due after `step` steps."""
        if (self.step_count - step) % self.interval_steps:
            return
        keys = [key for key, value in self.current_weights.items() if value.is_floating_point()]
        snapshot = [self.current_weights[key] for key in keys]
        for name, weight in self._compute_snapshot_weights(step).items():
            average = [self.averages[name][key] for key in keys]
            torch_internals.lerp_tensors_(average, snapshot, weight)

    def get_state_dicts(self) -> dict[str, dict[str, Tensor]]:
        """Return each average by name, and the current weights as `last`."""
        return {"last": self.current_weights, **self.averages}
