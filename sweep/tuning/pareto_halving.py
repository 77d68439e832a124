"""Successive halving for several objectives, which Optuna's pruners do not support."""

import itertools
from collections import defaultdict

import numpy as np

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord

MAX_PEER_COUNT = 200
"""A trial is compared with this many of the latest trials that reached the same rung."""


class ParetoHalving:
    """Ranks the trials at each rung by how many others dominate them there.

    A trial that no other dominates is never pruned. Neither is one that has not yet reported every
    objective, since the missing one may put it on the Pareto front.
    """

    def __init__(self, objective_spec: ObjectiveSpec, grace: int, reduction: int) -> None:
        self._objective_spec = objective_spec
        self._grace, self._reduction = grace, reduction
        self._costs: defaultdict[int, dict[int, list[float]]] = defaultdict(dict)
        """The costs of each trial that violates no constraint, by rung and by trial number."""

    def _is_rung(self, report_count: int) -> bool:
        rungs = (self._grace * self._reduction**exponent for exponent in itertools.count())
        return next(rung for rung in rungs if rung >= report_count) == report_count

    def should_prune(self, record: TrialRecord, report: ReportRecord) -> bool:
        """Record `report`, and return whether it is outside the best 1/`reduction` of its rung."""
        if not self._is_rung(report.index):
            return False
        spec, metrics = self._objective_spec, record.get_metrics_at(report.index)
        if not spec.directions.keys() <= metrics.keys():
            return False
        costs, peers = spec.compute_costs(metrics), self._costs[report.index]
        all_costs = np.array([*peers.values(), costs])
        if spec.constraints.keys() <= metrics.keys() and spec.is_feasible(metrics):
            peers[record.number] = costs
            if len(peers) > MAX_PEER_COUNT:
                del peers[next(iter(peers))]
        differences = all_costs[:, None] - all_costs
        is_dominated_by = (differences >= 0).all(axis=2) & (differences > 0).any(axis=2)
        dominator_counts = is_dominated_by.sum(axis=1)
        better_count = np.count_nonzero(dominator_counts < dominator_counts[-1])
        return bool(better_count >= max(1, len(all_costs) // self._reduction))

    def forget_trial(self, number: int) -> None:
        for peers in self._costs.values():
            peers.pop(number, None)
