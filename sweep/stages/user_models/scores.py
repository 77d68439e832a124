"""The scores that are stored with a registered version, for comparing it with later challengers."""

import math
from typing import Self

from pydantic import BaseModel, ConfigDict

from sweep.objectives.function.signature import SEED_KEY
from sweep.results.records import TrialRecord
from sweep.stages.seed_replication import find_complete_replicas, get_seed_search_name
from sweep.storage.distributions import DistributionStore, Samples
from sweep.study.trial_lookup import TrialHandle

MEAN_TOLERANCE = 1e-3
"""The relative difference within which a distribution's mean counts as equal to a metric."""


class RunScore(BaseModel):
    """One objective's value in one run of a trial's settings."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    value: float
    samples: list[float] = []
    """The objective's value for each sample, such as a validation image, if it was reported."""


class ModelScores(BaseModel):
    """A trial's scores. The field names are stored keys."""

    directions: dict[str, int]
    runs: dict[str, dict[str, RunScore]]
    """The score of each objective, by the run's label, such as `seed_1` or `fold_0`."""
    trial_count: int
    """The number of trials that this one was selected from."""

    @classmethod
    def from_trial(cls, trial: TrialHandle) -> Self:
        sweep, result, record = trial.sweep, trial.result, trial.record
        directions, metrics = result.objective_spec.directions, record.metrics
        trial_count = sum(bool(record.reports) for record in result.records)
        runs = {_get_seed_label(record): _load_run_scores(trial)}
        if result.run_labels:
            runs = {
                label: {name: RunScore(value=metrics[f"{name}/{label}"]) for name in directions}
                for label in result.run_labels
            }
        elif seed_result := sweep.searches.get(get_seed_search_name(result.name)):
            for replica in find_complete_replicas(sweep.header, result, record, seed_result):
                handle = TrialHandle(sweep, seed_result, replica)
                runs[_get_seed_label(replica)] = _load_run_scores(handle)
        return cls(directions=directions, runs=runs, trial_count=trial_count)


def _get_seed_label(record: TrialRecord) -> str:
    return f"{SEED_KEY}_{record.settings.get(SEED_KEY, 0)}"


def select_samples(distributions: Samples, metric: str, value: float) -> list[float]:
    """Return the distribution that is named `metric`, or else one whose mean is `value`.

    Any other distribution may be unrelated to the metric, such as the norms of the gradients.
    """
    if metric in distributions:
        return list(distributions[metric])
    for samples in distributions.values():
        finite = list(filter(math.isfinite, samples))
        if finite and math.isclose(math.fsum(finite) / len(finite), value, rel_tol=MEAN_TOLERANCE):
            return list(samples)
    return []


def _load_run_scores(run: TrialHandle) -> dict[str, RunScore]:
    metrics = run.record.metrics
    distributions = DistributionStore(run.sweep.store, run.prefix).load_scored(run.record)
    return {
        name: RunScore(
            value=metrics[name], samples=select_samples(distributions, name, metrics[name])
        )
        for name in run.result.objective_spec.directions
    }
