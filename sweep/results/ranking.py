"""The order in which trials are presented, with one objective or with several."""

import functools
from dataclasses import fields
from typing import Self

from sweep.results.records import SearchResult, TrialRecord


class SearchSnapshot(SearchResult):
    """A search whose trials no longer change, so that its ranking is computed only once."""

    @classmethod
    def from_result(cls, result: SearchResult) -> Self:
        return cls(**{field.name: getattr(result, field.name) for field in fields(result)})

    @functools.cached_property
    def _ranked_trials(self) -> list[TrialRecord]:
        return super().rank_trials()

    @functools.cached_property
    def _pareto_front(self) -> list[TrialRecord]:
        return super().compute_pareto_front()

    def rank_trials(self) -> list[TrialRecord]:
        return list(self._ranked_trials)

    def compute_pareto_front(self) -> list[TrialRecord]:
        return list(self._pareto_front)


def has_pareto_front(result: SearchResult) -> bool:
    """Return whether the search has several objectives."""
    return len(result.objective_spec.directions) > 1


def list_leading_trials(result: SearchResult) -> list[TrialRecord]:
    """Return the Pareto front of several objectives, or else a list of the best trial, if any."""
    return result.compute_pareto_front() if has_pareto_front(result) else result.rank_trials()[:1]


def rank_leading_first(result: SearchResult) -> list[TrialRecord]:
    """Return the complete, feasible trials, with the Pareto front first if there is one."""
    front = result.compute_pareto_front() if has_pareto_front(result) else []
    return list({record.number: record for record in [*front, *result.rank_trials()]}.values())


def get_seed_mean(result: SearchResult, record: TrialRecord, metric: str) -> float | None:
    """Return a finalist's mean of `metric` over its seeds, or None if it has none."""
    return result.finalist_metrics.get(record.number, {}).get(f"{metric}/mean")


def has_unmet_target(result: SearchResult) -> bool:
    """Return whether the search has a `target` that no complete, feasible trial has reached."""
    if result.target is None:
        return False
    direction = result.objective_spec.directions[result.objective_spec.primary_metric]
    costs = (result.compute_costs(record)[0] for record in result.rank_trials())
    return not any(cost <= direction * result.target for cost in costs)
