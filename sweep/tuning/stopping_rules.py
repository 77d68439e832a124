"""The rules that end a search before its budget is used: `target` and `plateau`."""

from collections.abc import Iterator

from sweep.results.formatting import format_count
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import TrialRecord
from sweep.spec.stage_config import StageConfig


class StoppingRules:
    """Decides from the stored trials alone, so that a resumed search reaches the same decision."""

    def __init__(
        self, config: StageConfig, objective_spec: ObjectiveSpec, records: list[TrialRecord]
    ) -> None:
        """`records` is the search's growing list of trials."""
        self._target, self._plateau = config.target, config.plateau
        self._objective_spec, self._records = objective_spec, records
        self._costs: dict[int, list[float]] = {}
        """The costs of each complete, feasible trial, by trial number."""
        self._improving_numbers: list[int] = []
        """The trials that improved on all earlier items of this list, in trial order."""
        self.is_target_reached = False

    def reaches_target(self, record: TrialRecord) -> bool:
        """Return whether the current score of `record` is at least as good as `target`."""
        metric = self._objective_spec.primary_metric
        if self._target is None or (score := record.metrics.get(metric)) is None:
            return False
        return self._objective_spec.directions[metric] * (score - self._target) <= 0

    def update_trial(self, record: TrialRecord) -> None:
        """Account for a stored trial, or for one that has just ended."""
        if record.state != "complete" or not self._objective_spec.is_feasible(record.metrics):
            return
        self.is_target_reached |= self.reaches_target(record)
        if self._plateau is None or record.continued_from is not None:
            return
        self._costs[record.number] = self._objective_spec.compute_costs(record.metrics)
        earlier = [number for number in self._improving_numbers if number < record.number]
        if self._is_improvement(record.number, earlier):
            # Trials finish out of order, so later trials may no longer count as improvements.
            self._improving_numbers = earlier
            for number in range(record.number, len(self._records)):
                if number in self._costs and self._is_improvement(number, self._improving_numbers):
                    self._improving_numbers.append(number)

    def _is_improvement(self, number: int, references: list[int]) -> bool:
        """Return whether trial `number` beats each reference in an objective, by `min_delta`."""
        assert self._plateau is not None
        min_delta, costs = self._plateau.min_delta, self._costs[number]
        return all(
            any(
                new < old - min_delta
                for new, old in zip(costs, self._costs[reference], strict=True)
            )
            for reference in references
        )

    def _iter_trials_since_improvement(self) -> Iterator[TrialRecord]:
        for record in self._records[self._improving_numbers[-1] + 1 :]:
            if record.label is None and record.state in ("complete", "pruned", "paused"):
                yield record

    @property
    def has_plateaued(self) -> bool:
        if self._plateau is None or not self._improving_numbers:
            return False
        return len(list(self._iter_trials_since_improvement())) >= self._plateau.trials

    def describe_reason(self) -> str:
        """Return a clause that says which rule applies, or "" if none does."""
        if self.is_target_reached:
            return f"{self._objective_spec.primary_metric} reached the target {self._target:g}"
        if self._plateau and self.has_plateaued:
            trials = format_count(self._plateau.trials, "trial")
            margin = f" above {self._plateau.min_delta:g}" if self._plateau.min_delta else ""
            return f"{trials} in a row brought no improvement{margin}"
        return ""
