"""The order of a search's trials: baselines, reruns, continuations, then paused and new trials."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ipd.config.nested_dict import NestedDict, flatten_dict, merge_dicts
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import TrialRecord
from sweep.spec.distributions import Distribution
from sweep.spec.stage_config import StageConfig
from sweep.study.storage import SearchStudy
from sweep.study.trial_codec import StoredTrial
from sweep.tuning.budget import Budget
from sweep.tuning.pruner import TrialPruner
from sweep.tuning.rungs import Rungs
from sweep.tuning.sampler import TrialSampler
from sweep.tuning.scheduler import Scheduler
from sweep.tuning.search_definition import SearchDefinition
from sweep.tuning.stop_guard import StopGuard
from sweep.tuning.stopping_rules import StoppingRules

if TYPE_CHECKING:
    from sweep.tuning.gp.model import Surrogate


def _create_surrogate(
    config: StageConfig, objective_spec: ObjectiveSpec, rungs: Rungs
) -> Surrogate | None:
    if config.sampler != "auto":
        return None
    from sweep.tuning.gp.model import Surrogate  # Only `auto` needs the slow SciPy import.

    return Surrogate(config.space, objective_spec, rungs)


class TrialQueue:
    """Supplies the next trial of a search.

    It holds no state that the study lacks: each driver rebuilds it by replaying the stored trials
    into a sampler, a pruner and a scheduler.
    """

    def __init__(
        self,
        search: SearchDefinition,
        study: SearchStudy,
        seed: int,
        warm_start_trials: Sequence[StoredTrial],
        get_elapsed_seconds: Callable[[], float],
    ) -> None:
        """`warm_start_trials` are the complete trials of another sweep, best first."""
        self._search, self._study = search, study
        objective_spec = search.objective_spec
        config, self.secrets = search.config.mask_secrets()
        self.method = config.select_method(objective_spec, search.method)
        config = config.resolve_auto(self.method)
        rungs = Rungs(config.grace, search.expected_report_count, config.total_reports)
        self.surrogate = _create_surrogate(config, objective_spec, rungs)
        self.may_pause = self.surrogate is not None and config.pruner == "auto"
        self.pruner = TrialPruner(config, objective_spec)
        self.sampler = TrialSampler(config, objective_spec, self._validate, seed, self.surrogate)
        self.budget_tracker = Budget(config, get_elapsed_seconds)
        self.scheduler = Scheduler(
            config,
            rungs,
            self.budget_tracker,
            self.surrogate,
            search.finalist_count,
            self._has_trials_left,
            StopGuard(objective_spec, rungs),
        )

        self.warm_start_count = self.sampler.warm_start(warm_start_trials)
        self.records: list[TrialRecord] = []
        self.stopping_rules = StoppingRules(config, objective_spec, self.records)
        failures = self._replay_study()
        self._pending_reruns = deque([] if self.stopping_rules.is_target_reached else failures)
        self.sampler.reseed()
        labels = {record.label for record in self.records}
        self._pending_baselines = deque(label for label in config.baselines if label not in labels)
        self._pending_continuations = deque(self._iter_pending_continuations())
        self._is_space_exhausted = False
        self.trial_budget = self._compute_trial_budget(config)
        """The total number of trials, including reruns and continuations."""
        # A finished search stays finished, although a refitted surrogate might resume a trial.
        self._is_finished = (
            study.load_end_state() == self.get_end_state() and not self._has_mandatory_trial
        )

    def _compute_trial_budget(self, config: StageConfig) -> int:
        extra_count = sum(
            record.rerun_of is not None or record.continued_from is not None
            for record in self.records
        )
        regular_count = len(self.records) - extra_count + len(self._pending_baselines)
        pending_count = len(self._pending_reruns) + len(self._pending_continuations)
        return max(config.trial_budget, regular_count) + extra_count + pending_count

    def get_end_state(self) -> list[Any]:
        """Return the budgets and the report count, which are stored when the search finishes."""
        config = self._search.config
        rules = [config.target, config.plateau and config.plateau.model_dump()]
        return [
            self.trial_budget,
            config.total_reports,
            config.minutes,
            self._search.finalist_count,
            sum(len(record.reports) for record in self.records),
            *(rule for rule in rules if rule is not None),
        ]

    def _validate(self, masked_settings: NestedDict) -> Any:
        return self._search.validate(self.secrets.unmask(masked_settings))

    def _replay_study(self) -> list[StoredTrial]:
        """Load the stored trials, and return the retryable failures that have no rerun yet."""
        failures: dict[int | None, StoredTrial] = {}
        widened_distributions: dict[str, Distribution] = {}
        for trial in self._study.iter_trials(self.secrets.mask):
            record = trial.record
            self.sampler.add_trial(trial)
            self._register(record)
            failures.pop(record.rerun_of, None)
            if record.state == "failed" and self._is_retryable(record):
                failures[record.number] = trial
            widened_distributions |= self.sampler.find_widened_distributions(trial)
        for distribution in widened_distributions.values():
            self._study.widen_distribution(distribution, self.secrets.mask)
        return list(failures.values())

    def _register(self, record: TrialRecord) -> None:
        self.records.append(record)
        self.pruner.add_trial(record)
        self.scheduler.add_trial(record)
        self.stopping_rules.update_trial(record)

    def _is_retryable(self, record: TrialRecord) -> bool:
        """Return False for a divergence, and for a timeout unless `trial_minutes` was raised."""
        trial_minutes = self._search.config.trial_minutes or math.inf
        return not record.diverged and trial_minutes > (record.timeout_minutes or 0)

    def _iter_pending_continuations(self) -> Iterator[TrialRecord]:
        """Yield the continuations that have not started, with -1 in place of a trial number."""
        started = [
            (record.continued_from, record.settings)
            for record in self.records
            if record.continued_from is not None
        ]
        for number, overrides in self._search.continuations.items():
            parent = self.records[number]
            settings = merge_dicts(parent.settings, overrides)
            if (number, settings) not in started:
                label = f"from {self._search.name}-{number}"
                params = parent.params | flatten_dict(overrides)
                yield TrialRecord(-1, settings, params, label, continued_from=number)

    def is_continuation_pending(self, number: int) -> bool:
        """Return whether the continuation of trial `number` has yet to start."""
        return any(record.continued_from == number for record in self._pending_continuations)

    def _has_trials_left(self) -> bool:
        has_budget = not self._is_space_exhausted and len(self.records) < self.trial_budget
        return has_budget and not self.stopping_rules.has_plateaued

    def is_obsolete(self, record: TrialRecord) -> bool:
        """Return whether another trial has reached `target`, so that `record` need not finish."""
        rules = self.stopping_rules
        return rules.is_target_reached and record.label is None and not rules.reaches_target(record)

    @property
    def _has_mandatory_trial(self) -> bool:
        """Baselines, reruns, continuations and the first trial run regardless of the budgets."""
        has_pending = self._pending_baselines or self._pending_reruns or self._pending_continuations
        return bool(has_pending) or not self.records

    def has_next_trial(self) -> bool:
        if self._is_finished or (self._is_space_exhausted and not self.records):
            return False
        if self.stopping_rules.is_target_reached:
            return self._has_mandatory_trial
        return (
            self._has_mandatory_trial
            or self.scheduler.can_start_trial()
            or self.scheduler.select_trial_to_resume() is not None
        )

    def get_next_trial(self) -> TrialRecord | None:
        """Resume or create a trial and persist it. Return None if the search space is exhausted."""
        record = None if self._has_mandatory_trial else self.scheduler.select_trial_to_resume()
        if record is None:
            return self._create_trial()
        self.resume_trial(record)
        return record

    def resume_trial(self, record: TrialRecord) -> None:
        self._study.set_paused(record.number, False)
        record.state = "running"

    def finish_trial(self, record: TrialRecord) -> None:
        """Pass the final state of `record` to the sampler, the pruner and the scheduler."""
        self.sampler.finish_trial(record)
        self.pruner.finish_trial(record)
        self.scheduler.update_trial(record)
        self.stopping_rules.update_trial(record)
        if self.stopping_rules.is_target_reached:
            self._pending_reruns.clear()

    def _create_trial(self) -> TrialRecord | None:
        number = len(self.records)
        trial = self._pop_mandatory_trial(number)
        if trial:
            self.sampler.add_trial(trial)
        else:
            trial = self.sampler.sample_trial(number)
        if trial is None:
            self._is_space_exhausted = True
            return None
        trial.record.objective_spec = self._search.objective_spec
        self._study.add_trial(trial)
        self._register(trial.record)
        return trial.record

    def _pop_mandatory_trial(self, number: int) -> StoredTrial | None:
        if self._pending_baselines:
            return self.sampler.create_baseline(number, self._pending_baselines.popleft())
        if self._pending_reruns:
            return self.sampler.create_rerun(number, self._pending_reruns.popleft())
        if self._pending_continuations:
            record = replace(self._pending_continuations.popleft(), number=number)
            return StoredTrial(record, {}, {})
        return None
