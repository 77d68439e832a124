"""The objectives and constraints of a search."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Metrics = Mapping[str, float]
Aggregate = Literal["last", "best"]
MAX_ABSOLUTE_VALUE = 1e50
"""Samplers see metric values clipped to this, so that their variances do not overflow."""


def clip_value(value: float) -> float:
    return min(max(value, -MAX_ABSOLUTE_VALUE), MAX_ABSOLUTE_VALUE)


class MetricBound(NamedTuple):
    """One side of a constraint on a metric."""

    metric: str
    kind: str
    """`min` or `max`."""
    value: float

    @property
    def operator(self) -> str:
        """The comparison that a feasible metric value satisfies."""
        return "<=" if self.kind == "max" else ">="

    def compute_violation(self, metrics: Metrics) -> float:
        """Return the amount by which `metrics` exceeds the bound, or <= 0 if it is satisfied."""
        actual = metrics[self.metric]
        return actual - self.value if self.kind == "max" else self.value - actual


@dataclass(frozen=True)
class ObjectiveSpec:
    """The metrics that a search optimises and the constraints that a trial must satisfy."""

    directions: dict[str, int]
    """1 for each metric to minimise and -1 for each to maximise, in order of priority."""
    constraints: dict[str, dict[str, float]] = field(default_factory=dict)
    """A `min`, a `max` or both, by metric name."""
    aggregate: Aggregate = "last"
    """The step that scores a trial."""

    @property
    def primary_metric(self) -> str:
        """The first objective, which selects the best trial."""
        return next(iter(self.directions))

    @property
    def bounds(self) -> list[MetricBound]:
        """Every `min` and `max` in `constraints`."""
        return [
            MetricBound(metric, kind, value)
            for metric, constraint in self.constraints.items()
            for kind, value in constraint.items()
        ]

    def get_values(self, metrics: Metrics) -> list[float]:
        """Return the objective values in `metrics`, in order of priority."""
        return [metrics[name] for name in self.directions]

    def compute_costs(self, metrics: Metrics) -> list[float]:
        """Return the objective values, negated where necessary so that lower is better."""
        return [direction * metrics[name] for name, direction in self.directions.items()]

    def compute_violations(self, metrics: Metrics) -> dict[str, float]:
        """Return each bound's violation, keyed like "loss max". It is <= 0 if satisfied."""
        return {
            f"{bound.metric} {bound.kind}": bound.compute_violation(metrics)
            for bound in self.bounds
        }

    def find_violated_bounds(self, metrics: Metrics) -> list[MetricBound]:
        """Return the bounds that `metrics` violates. NaN violates every bound."""
        return [bound for bound in self.bounds if not bound.compute_violation(metrics) <= 0]

    def is_feasible(self, metrics: Metrics) -> bool:
        """Return True if `metrics` satisfies every constraint."""
        return not self.find_violated_bounds(metrics)

    def get_sort_key(self, metrics: Metrics) -> tuple[bool, list[float]]:
        """Return a key that sorts the best trials first and infeasible trials last."""
        return not self.is_feasible(metrics), self.compute_costs(metrics)
