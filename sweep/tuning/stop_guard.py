"""Rules that prevent pausing or pruning a trial that could still be the best."""

import math
from collections.abc import Iterable

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import TrialRecord
from sweep.tuning.rungs import Rungs
from sweep.tuning.trial_lengths import may_be_longer


class StopGuard:
    """Overrides the decisions of both the scheduler and Optuna's pruners."""

    def __init__(self, objective_spec: ObjectiveSpec, rungs: Rungs) -> None:
        self._objective_spec = objective_spec
        self._rungs = rungs
        self._best_trial: TrialRecord | None = None
        """The best complete trial that satisfies the constraints."""
        self._best_cost = math.inf

    def add_complete(self, record: TrialRecord) -> None:
        metrics = record.metrics
        cost = self._compute_cost(metrics)
        if self._objective_spec.is_feasible(metrics) and cost < self._best_cost:
            self._best_trial, self._best_cost = record, cost

    def _compute_cost(self, metrics: dict[str, float]) -> float:
        name = self._objective_spec.primary_metric
        return self._objective_spec.directions[name] * metrics.get(name, math.nan)

    def _violates_constraints(self, metrics: dict[str, float]) -> bool:
        """Return whether a constraint is violated, ignoring metrics that are not yet reported."""
        padded_metrics = dict.fromkeys(self._objective_spec.constraints, math.nan) | metrics
        violations = self._objective_spec.compute_violations(padded_metrics)
        return any(violation > 0 for violation in violations.values())

    def must_finish(self, record: TrialRecord) -> bool:
        """Return whether `record` must be neither paused nor pruned at its latest report.

        This holds if the report may be its last. It also holds for a trial that violates no
        constraint and is longer than every complete trial, whose learning curves then cannot
        predict its result.
        """
        trial_lengths = self._rungs.trial_lengths
        return trial_lengths.may_be_at_end(record) or (
            trial_lengths.is_longest(record) and not self._violates_constraints(record.metrics)
        )

    def _compute_best_cost_at(self, report_count: int) -> float:
        assert self._best_trial is not None
        return self._compute_cost(self._best_trial.get_metrics_at(report_count))

    def beats_best_trial(self, record: TrialRecord) -> bool:
        """Return whether `record` would be the best trial if it were complete.

        It must also not be behind the best trial at the same report, because scores can worsen
        with each report, as a mean over increasingly difficult folds does.
        """
        metrics = record.metrics
        cost = self._compute_cost(metrics)
        return (
            self._best_trial is not None
            and cost < self._best_cost
            and not cost > self._compute_best_cost_at(len(record.reports))
            and not self._violates_constraints(metrics)
        )

    def allows_pruning(self, record: TrialRecord, unfinished_trials: Iterable[TrialRecord]) -> bool:
        """Return whether there is enough evidence to prune `record`, which is irreversible."""
        if self.must_finish(record) or self.beats_best_trial(record):
            return False
        report_count, metrics = len(record.reports), record.metrics
        if not self._rungs.is_length_known and not any(
            len(peer.reports) > report_count and not may_be_longer(record, peer)
            for peer in unfinished_trials
        ):
            # No trial shows yet that `record` has more reports to make, and is not the longest.
            return False
        if self._violates_constraints(metrics):
            return True
        has_constraints = bool(self._objective_spec.constraints)
        if self._best_trial is None:
            # With constraints, all the trials with better scores may turn out to be infeasible.
            return not has_constraints
        cost, best_cost = self._compute_cost(metrics), self._compute_best_cost_at(report_count)
        # Equal costs mean that the settings in which the two trials differ have had no effect yet.
        return not (cost == best_cost or (has_constraints and cost < best_cost))
