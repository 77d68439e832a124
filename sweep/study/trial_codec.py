"""Conversion between this package's trial records and Optuna's trials."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ipd.config.nested_dict import flatten_dict
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import Bounds, ReportRecord, State, TrialRecord
from sweep.spec.distributions import Choice, Distribution
from sweep.spec.space import Params
from sweep.study import optuna_internals

OPTUNA_STATES: dict[State, TrialState] = {
    "running": TrialState.RUNNING,
    "paused": TrialState.WAITING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "stopped": TrialState.PRUNED,  # The user attribute `outcome` distinguishes it.
}
_STATE_NAMES = {state: name for name, state in OPTUNA_STATES.items() if name != "stopped"}
SETTINGS_KEY = "sweep:settings"
"""The system attribute that holds a trial's settings."""
_REPORT_KEY_PREFIX = "sweep:report:"
MAX_STEP_INDEX = 1e6
"""Beyond this many steps from 0, the rounding error of a float can exceed Optuna's tolerance."""
MaskFunction = Callable[[Any], Any]
"""Replaces the secrets in nested settings with masks. A study of format 1 stores them unmasked."""


@dataclass(frozen=True)
class StoredTrial:
    """A trial's record, with the data needed to replay the trial into a sampler."""

    record: TrialRecord
    params: Params
    """The sampled values. It is empty for a baseline outside the search space."""
    distributions: dict[str, BaseDistribution]
    sampler_state: dict[str, int] = field(default_factory=dict)
    """The trial's generation or sequence index, for samplers that have one."""


def to_optuna_directions(objective_spec: ObjectiveSpec) -> list[StudyDirection]:
    """Return the study direction of each objective metric."""
    directions = {1: StudyDirection.MINIMIZE, -1: StudyDirection.MAXIMIZE}
    return [directions[sign] for sign in objective_spec.directions.values()]


def to_optuna_distribution(distribution: Distribution) -> BaseDistribution:
    """Convert a distribution of the spec to Optuna's equivalent."""
    if isinstance(distribution, Choice):
        return CategoricalDistribution(distribution.values)
    low, high, step = distribution.low, distribution.high, distribution.step
    # Optuna has no steps on a log scale, and rejects a value whose step index is inexact.
    if distribution.is_integer:
        return IntDistribution(low, high, distribution.log, 1 if distribution.log else step)
    has_step = step and not distribution.log and max(-low, high) <= MAX_STEP_INDEX * step
    return FloatDistribution(low, high, distribution.log, step if has_step else None)


def get_bounds(distributions: dict[str, BaseDistribution]) -> dict[str, Bounds]:
    """Return the bounds of the numeric distributions, by parameter name."""
    return {
        name: Bounds(
            distribution.low,
            distribution.high,
            distribution.log,
            isinstance(distribution, IntDistribution),
            distribution.step,
        )
        for name, distribution in distributions.items()
        if isinstance(distribution, IntDistribution | FloatDistribution)
    }


def get_report_key(index: int) -> str:
    """Return the system attribute that holds a trial's report number `index`."""
    return f"{_REPORT_KEY_PREFIX}{index}"


def get_primary_score(report: ReportRecord, objective_spec: ObjectiveSpec) -> float | None:
    """Return the primary metric of `report`, or None if it is missing or not finite."""
    score = report.metrics.get(objective_spec.primary_metric, math.nan)
    return None if math.isnan(score) else score


def get_outcome_attrs(record: TrialRecord) -> dict[str, Any]:
    """Return the user attributes to add to a trial when it ends."""
    attrs: dict[str, Any] = {"outcome": "stopped"} if record.state == "stopped" else {}
    if record.error:
        attrs |= {"error": record.error, "diverged": record.diverged}
    if record.timeout_minutes:
        attrs["over_minutes"] = record.timeout_minutes
    return attrs


def to_frozen_trial(trial: StoredTrial) -> FrozenTrial:
    """Convert a newly created trial to a running Optuna trial."""
    record = trial.record
    attrs: dict[str, Any] = {}
    if record.label:
        attrs |= {"label": record.label, "changes": record.params}
    if record.rerun_of is not None:
        attrs["rerun_of"] = record.rerun_of
    if record.continued_from is not None:
        attrs["continues"] = record.continued_from
    return optuna.create_trial(
        state=TrialState.RUNNING,
        params=trial.params,
        distributions=trial.distributions,
        user_attrs=attrs,
        system_attrs={**trial.sampler_state, SETTINGS_KEY: record.settings},
    )


def from_frozen_trial(trial: FrozenTrial, mask: MaskFunction) -> StoredTrial:
    """Convert an Optuna trial in any state, applying `mask` to its settings and params."""
    attrs, system_attrs = trial.user_attrs, trial.system_attrs
    reports = [
        ReportRecord.from_json(fields)
        for key, fields in system_attrs.items()
        if key.startswith(_REPORT_KEY_PREFIX) and fields
    ]
    params = mask(trial.params)
    record = TrialRecord(
        number=trial.number,
        settings=mask(system_attrs[SETTINGS_KEY]),
        params=mask(flatten_dict(attrs["changes"])) if "changes" in attrs else params,
        label=attrs.get("label"),
        rerun_of=attrs.get("rerun_of"),
        state="stopped" if attrs.get("outcome") == "stopped" else _STATE_NAMES[trial.state],
        reports=sorted(reports, key=lambda report: report.index),
        error=attrs.get("error"),
        diverged=attrs.get("diverged", False),
        timeout_minutes=attrs.get("over_minutes"),
        continued_from=attrs.get("continues"),
    )
    sampler_state = optuna_internals.get_generation_attrs(system_attrs)
    sampler_state |= optuna_internals.get_sequence_attrs(system_attrs)
    return StoredTrial(record, params, trial.distributions, sampler_state)
