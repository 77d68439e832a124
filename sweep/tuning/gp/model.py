"""The surrogate model, which predicts the final scores of unfinished trials and of candidates.

A *cost* is the primary metric, negated if it is maximised. The cost and each constraint have a
separate Gaussian process, over the params and the progress of a trial.
"""

import functools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr

from sweep.results.objective_spec import ObjectiveSpec, clip_value
from sweep.results.records import TrialRecord
from sweep.spec.space import Params, SearchSpace
from sweep.tuning.gp.encoding import Encoding
from sweep.tuning.gp.kernel import Observations
from sweep.tuning.gp.learning_curves import (
    CurveSegment,
    extrapolate_values,
    fit_segment,
)
from sweep.tuning.gp.regression import CurveRegressor, use_single_thread
from sweep.tuning.rungs import Rungs

RECENT_TRIAL_COUNT = 60
BEST_TRIAL_COUNT = 30
"""Only the recent and the best finished trials are modelled, which bounds the time of a fit."""
RETUNING_GROWTH_FACTOR = 1.4
"""The kernel's hyperparameters are tuned again when the update count has grown by this factor."""
EXPLORATION_FACTOR = 3
"""Multiplies the uncertainty of a candidate's cost at the first rung, which is cheap to resolve."""
COST_PRIOR_MEAN = 1.2
"""Unexplored params are expected to cost this many standard deviations more than the observed
trials, which were selected for their low cost. See De Ath, Fieldsend and Everson (2020)."""
PLATEAU_TOLERANCE = 0.1
"""Curves are flat if they change by less than this fraction of the spread between trials."""
CANDIDATE_ID = -1
"""The trial id of a candidate. Warm-start trials have lower ids, and the rest their numbers."""
COST = "cost"
TargetFunction = Callable[[Mapping[str, float]], float]
"""Computes a modelled value from a report's metrics. Returns NaN if its metric is missing."""


class Forecast(NamedTuple):
    """The predicted final cost of a trial, on the warped scale."""

    mean: float
    """Includes a penalty of -log(probability that the trial satisfies the constraints)."""
    std: float


@dataclass
class _ModelledTrial:
    record: TrialRecord
    row: np.ndarray
    """The encoded params."""
    segments: dict[str, list[CurveSegment]] = field(default_factory=dict)
    """The learning curve of each target."""


def _compute_log_expected_improvement(z_scores: np.ndarray, stds: np.ndarray) -> np.ndarray:
    z_scores = z_scores.clip(min=-30)
    density = np.exp(-0.5 * z_scores**2) / math.sqrt(2 * math.pi)
    return np.log(stds * (z_scores * ndtr(z_scores) + density))


def _compute_log_feasibility(
    regressors: dict[str, CurveRegressor], observations: Observations
) -> np.ndarray:
    """Return the log probability that each of `observations` satisfies every constraint."""
    log_probability = np.zeros(len(observations.rows))
    for target, regressor in regressors.items():
        if target != COST:
            means, stds = regressor.predict(observations)
            log_probability += log_ndtr((regressor.warp(0.0) - means) / stds)
    return log_probability


def _create_target_functions(objective_spec: ObjectiveSpec) -> dict[str, TargetFunction]:
    """Return the functions that compute the cost and the violation of each constraint."""
    primary_metric = objective_spec.primary_metric
    sign = objective_spec.directions[primary_metric]

    def compute_cost(metrics: Mapping[str, float]) -> float:
        return sign * metrics.get(primary_metric, math.nan)

    def compute_violations(metrics: Mapping[str, float]) -> dict[str, float]:
        padded_metrics = {name: metrics.get(name, math.nan) for name in objective_spec.constraints}
        return objective_spec.compute_violations(padded_metrics)

    def compute_violation(constraint: str, metrics: Mapping[str, float]) -> float:
        return compute_violations(metrics)[constraint]

    return {
        COST: compute_cost,
        **{name: functools.partial(compute_violation, name) for name in compute_violations({})},
    }


class Surrogate:
    """Models the learning curves of a search's trials. It refits lazily, after each update."""

    def __init__(self, space: SearchSpace, objective_spec: ObjectiveSpec, rungs: Rungs) -> None:
        self.encoding = Encoding(space)
        self.objective_spec = objective_spec
        self._rungs = rungs
        self._target_functions = _create_target_functions(objective_spec)
        self._regressors = {
            target: CurveRegressor(
                self.encoding.is_ordered, COST_PRIOR_MEAN if target == COST else 0
            )
            for target in self._target_functions
        }
        self._trials: dict[int, _ModelledTrial] = {}
        self._fitted_regressors: dict[str, CurveRegressor] | None = None
        self._forecasts: dict[int, Forecast] = {}
        """The forecast of each trial that has a score, by trial id, as of the last fit."""
        self._curve_change = 1.0
        self._update_count = 0
        self._retuning_count: float = 3
        """The update count at which the hyperparameters are next tuned."""

    def __len__(self) -> int:
        return len(self._trials)

    def __contains__(self, record: TrialRecord) -> bool:
        return record.number in self._trials

    def add_trial(
        self, record: TrialRecord, params: Params, *, is_warm_start: bool = False
    ) -> None:
        """Add a trial. A warm-start trial informs the model, but is never the incumbent."""
        trial_id = CANDIDATE_ID - 1 - record.number if is_warm_start else record.number
        if record.rerun_of is not None:
            self._trials.pop(record.rerun_of, None)
        self._trials[trial_id] = _ModelledTrial(record, self.encoding.encode(params))
        if record.reports or record.state != "running":
            self._update_segments(self._trials[trial_id])

    def update_trial(self, record: TrialRecord) -> None:
        """Read the latest reports and the state of `record`, if it is modelled."""
        if record in self:
            self._update_segments(self._trials[record.number])

    def _fit_segments(self, record: TrialRecord, target: str) -> list[CurveSegment]:
        """Return a segment for each rung that `record` has passed, and one for its latest state."""
        compute_target = self._target_functions[target]
        if record.state == "failed" and target == COST:
            return [CurveSegment(math.inf, math.inf)]
        curve = [compute_target(report.metrics) for report in record.reports]
        if target == COST and self.objective_spec.aggregate == "best":
            curve = np.fmin.accumulate(curve).tolist()
        report_counts = self._rungs.list_rungs(len(curve))
        if record.state == "complete":
            latest = CurveSegment(math.inf, clip_value(compute_target(record.metrics)))
            segments = [*(fit_segment(curve, count) for count in report_counts), latest]
        else:  # The latest segment replaces that of the last rung, which it mostly overlaps.
            segments = [fit_segment(curve, count) for count in [*report_counts[:-1], len(curve)]]
        return [segment for segment in segments if segment and not math.isnan(segment.value)]

    def _update_segments(self, trial: _ModelledTrial) -> None:
        segments = {target: self._fit_segments(trial.record, target) for target in self._regressors}
        # A paused trial that is pruned adds no information.
        if not (trial.record.state == "pruned" and segments == trial.segments):
            trial.segments, self._fitted_regressors = segments, None
            self._update_count += 1
        self._drop_old_trials()

    def _drop_old_trials(self) -> None:
        finished = {
            trial_id: trial for trial_id, trial in self._trials.items() if trial.record.has_ended
        }
        if len(finished) <= RECENT_TRIAL_COUNT + BEST_TRIAL_COUNT:
            return

        def get_sort_key(trial_id: int) -> tuple[bool, bool, float]:
            """Order the complete trials by their results, and then the others by their curves."""
            record, segments = finished[trial_id].record, finished[trial_id].segments[COST]
            is_complete = record.state == "complete"
            is_feasible = is_complete and (
                not self.objective_spec.constraints
                or self.objective_spec.is_feasible(record.metrics)
            )
            return not is_feasible, not is_complete, segments[-1].value if segments else math.inf

        old_ids = list(finished)[:-RECENT_TRIAL_COUNT]
        for trial_id in sorted(old_ids, key=get_sort_key)[BEST_TRIAL_COUNT:]:
            del self._trials[trial_id]

    def _build_training_data(self, target: str) -> tuple[Observations, np.ndarray] | None:
        """Return the segments of `target` and their values, or None if no value is finite.

        Each value is extrapolated to the end of its trial, so the process models only the residual.
        """
        rows, entries = [], []
        for trial_id, trial in self._trials.items():
            log_length = math.log(max(2, self._rungs.estimate_length(trial.record)))
            for segment in trial.segments.get(target, ()):
                rows.append(trial.row)
                entries.append((trial_id, log_length, *segment))
        trial_ids, log_lengths, log_indices, values, slopes = np.reshape(entries, (-1, 5)).T
        if not np.isfinite(values).any():
            return None
        log_indices = np.minimum(log_indices, log_lengths)
        observations = Observations(np.array(rows), trial_ids, log_indices / log_lengths)
        return observations, extrapolate_values(values, slopes * (log_lengths - log_indices))

    def _fit_regressors(self) -> dict[str, CurveRegressor]:
        """Refit if necessary, and return the regressors of the targets that have finite data."""
        if self._fitted_regressors is not None:
            return self._fitted_regressors
        self._fitted_regressors, self._forecasts = {}, {}
        should_tune = self._update_count >= self._retuning_count
        if should_tune:
            self._retuning_count = min(
                RETUNING_GROWTH_FACTOR * self._update_count, self._update_count + RECENT_TRIAL_COUNT
            )
        with use_single_thread():
            for target, regressor in self._regressors.items():
                if training_data := self._build_training_data(target):
                    regressor.fit(*training_data, should_tune=should_tune)
                    self._fitted_regressors[target] = regressor
            if COST in self._fitted_regressors:
                self._forecasts = self._compute_forecasts(self._fitted_regressors)
                self._curve_change = self._measure_curve_change()
        return self._fitted_regressors

    def _compute_forecasts(self, regressors: dict[str, CurveRegressor]) -> dict[int, Forecast]:
        trial_ids = [key for key, trial in self._trials.items() if trial.segments.get(COST)]
        observations = self._build_final_observations(trial_ids)
        means, stds = regressors[COST].predict(observations)
        means -= _compute_log_feasibility(regressors, observations)
        rows = zip(trial_ids, means.tolist(), stds.tolist(), strict=True)
        return {trial_id: Forecast(mean, std) for trial_id, mean, std in rows}

    def _build_final_observations(self, trial_ids: list[int]) -> Observations:
        """Return the point that represents the final report of each trial."""
        rows = np.array([self._trials[trial_id].row for trial_id in trial_ids])
        return Observations(rows, np.array(trial_ids), np.ones(len(rows)))

    def has_score(self, record: TrialRecord) -> bool:
        return record in self and bool(self._trials[record.number].segments.get(COST))

    @property
    def is_ready(self) -> bool:
        """Whether at least one finite cost has been observed."""
        return COST in self._fit_regressors()

    def predict_final_cost(self, record: TrialRecord) -> Forecast:
        """Forecast `record`. If it has no score, the forecast is an infinite cost."""
        self._fit_regressors()
        return self._forecasts.get(record.number, Forecast(math.inf, 0))

    def predict_complete_costs(self) -> list[float]:
        """Return the cost of each feasible complete trial, as the model estimates it.

        The estimate is used because the observed cost is noisy.
        """
        self._fit_regressors()
        spec = self.objective_spec
        return [
            self._forecasts[trial_id].mean
            for trial_id, trial in self._trials.items()
            if trial_id > CANDIDATE_ID and trial.record.state == "complete"
            if not spec.constraints or spec.is_feasible(trial.record.metrics)
        ]

    def _compute_time(self, report_count: int) -> float:
        """Return the time of the segment that ends at `report_count`, in a typical trial."""
        segment = fit_segment([0] * report_count, report_count)
        assert segment is not None
        return min(1, segment.log_index / math.log(max(2, self._rungs.typical_length)))

    def estimate_correlation(self, report_count: int) -> float:
        """Return the correlation between a trial's cost after `report_count` reports and its last.

        It is measured on the curves so far, through the fitted length scale of time. Ranks on a
        plateau, such as chance level, are noise, so it approaches 1 if the curves hardly change.
        """
        self._fit_regressors()
        time = self._compute_time(report_count)
        kernel = self._regressors[COST].kernel
        correlation = kernel.compute_time_correlation(np.array([time]), np.ones(1)).item()
        return math.sqrt(1 - (1 - correlation**2) * self._curve_change)

    def _measure_curve_change(self) -> float:
        """Return the median change within a curve, in units of the plateau tolerance, up to 1."""
        curves = [trial.segments.get(COST) for trial in self._trials.values()]
        first_values = sorted(
            curve[0].value for curve in curves if curve and curve[0].value < math.inf
        )
        changes = [abs(curve[-1].value - curve[0].value) for curve in curves if curve and curve[1:]]
        spread = first_values[9 * len(first_values) // 10] - first_values[0]
        tolerance = PLATEAU_TOLERANCE * spread
        return min(1, statistics.median(changes) / tolerance) if changes and tolerance else 1

    def get_best_rows(self, count: int) -> np.ndarray:
        """Return the encoded params of the `count` trials with the lowest predicted costs."""
        self._fit_regressors()
        trial_ids = sorted(self._forecasts.keys() & self._trials, key=self._forecasts.__getitem__)
        return self._build_final_observations(trial_ids[:count]).rows

    def create_acquisition_function(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from encoded candidates to constrained log expected improvement."""
        can_stop_early = self._rungs.find_next_rung(0) is not None
        regressors = dict(self._fit_regressors())
        first_rung_time = self._compute_time(self._rungs.first_rung)
        best_cost = min(self._forecasts.values()).mean
        running_ids = [
            trial_id for trial_id, trial in self._trials.items() if trial.record.state == "running"
        ]
        if running_ids:
            pending = self._build_final_observations(running_ids)
            regressors[COST] = regressors[COST].condition_on_pending(pending)

        def score_candidates(rows: np.ndarray) -> np.ndarray:
            observations = Observations(rows, np.full(len(rows), CANDIDATE_ID), np.ones(len(rows)))
            means, stds = regressors[COST].predict(observations)
            if can_stop_early:
                at_first_rung = observations._replace(times=np.full(len(rows), first_rung_time))
                _, first_rung_stds = regressors[COST].predict(at_first_rung)
                stds = np.hypot(stds, EXPLORATION_FACTOR * first_rung_stds)
            scores = _compute_log_expected_improvement((best_cost - means) / stds, stds)
            return scores + _compute_log_feasibility(regressors, observations)

        return score_candidates
