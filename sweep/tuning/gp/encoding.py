"""Encoding of params as rows in the unit hypercube, with one column for each parameter."""

from typing import Any

import numpy as np

from sweep.spec.distributions import Choice, Distribution, Range
from sweep.spec.space import Params, SearchSpace

INACTIVE_VALUE = 0.5
"""The encoding of a conditional parameter whose case is not selected."""


def _is_ordered(distribution: Distribution) -> bool:
    if isinstance(distribution, Range):
        return True
    return all(type(value) in (int, float) for value in distribution.values)


def _list_choice_values(choice: Choice) -> list[Any]:
    return sorted(choice.values) if _is_ordered(choice) else list(choice.values)


def _encode_value(distribution: Distribution, value: Any) -> float:
    """Map `value` to [0, 1]. A discrete value maps to the centre of its bin."""
    if isinstance(distribution, Range):
        return distribution.to_unit(value)
    return (_list_choice_values(distribution).index(value) + 0.5) / distribution.size


def _decode_value(distribution: Distribution, position: float) -> Any:
    if isinstance(distribution, Range):
        return distribution.from_unit(position)
    index = min(int(position * distribution.size), distribution.size - 1)
    return _list_choice_values(distribution)[index]


def _snap_log_positions(distribution: Range, positions: np.ndarray) -> np.ndarray:
    """Apply `from_unit` and then `to_unit` of a discrete log range to an array."""
    (start, end), low, step = distribution.scaled_edges, distribution.low, distribution.step
    indices = np.rint((np.exp(start + positions * (end - start)) - low) / step)
    values = low + step * indices.clip(0, float(distribution.size - 1))
    return (np.log(values) - start) / (end - start)


class Encoding:
    """Converts between the params of a search space and rows of floats in [0, 1]."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._distributions = space.get_distributions()
        self._columns = {name: column for column, name in enumerate(self._distributions)}
        distributions = self._distributions.values()
        self.column_count = len(distributions)
        self.is_ordered = np.array([_is_ordered(distribution) for distribution in distributions])
        """For each column, False if its parameter is categorical."""
        sizes = np.array([float(distribution.size) for distribution in distributions])
        self._discrete_log_ranges = {
            column: distribution
            for column, distribution in enumerate(distributions)
            if isinstance(distribution, Range) and distribution.log and distribution.step
        }
        self._has_equal_bins = np.isfinite(sizes)
        self._has_equal_bins[list(self._discrete_log_ranges)] = False
        self._bin_counts = sizes[self._has_equal_bins]
        self._case_columns = [
            self._columns[case.choice.name]
            for subspace in (space, *space.iter_subspaces())
            for case in subspace.cases
        ]

    def encode(self, params: Params) -> np.ndarray:
        row = np.full(self.column_count, INACTIVE_VALUE)
        for name, value in params.items():
            row[self._columns[name]] = _encode_value(self._distributions[name], value)
        return row

    def decode(self, row: np.ndarray) -> Params:
        def decode_column(distribution: Distribution) -> Any:
            return _decode_value(distribution, float(row[self._columns[distribution.name]]))

        return self._space.sample_params(decode_column)

    def project(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each of `rows`, the nearest row that `encode` can produce."""
        rows = rows.clip(0, 1)
        bins = np.floor(rows[:, self._has_equal_bins] * self._bin_counts)
        bins = np.minimum(bins, self._bin_counts - 1)
        rows[:, self._has_equal_bins] = (bins + 0.5) / self._bin_counts
        for column, distribution in self._discrete_log_ranges.items():
            rows[:, column] = _snap_log_positions(distribution, rows[:, column])
        if self._case_columns:
            _, first_indices, group_indices = np.unique(
                rows[:, self._case_columns], axis=0, return_index=True, return_inverse=True
            )
            group_params = [self.decode(rows[index]) for index in first_indices]
            is_active = np.array(
                [[name in params for name in self._columns] for params in group_params]
            )
            rows[~is_active[group_indices]] = INACTIVE_VALUE
        return rows
