"""Sampling of valid, unique trial settings with one of Optuna's samplers or the surrogate model."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import random
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import optuna
from optuna.samplers import BaseGASampler, BaseSampler
from optuna.trial import TrialState

from ipd.config.nested_dict import NestedDict, flatten_dict, unflatten_dict
from sweep.hashing import compute_digest
from sweep.results.objective_spec import ObjectiveSpec, clip_value
from sweep.results.records import TrialRecord
from sweep.spec.distributions import Distribution
from sweep.spec.space import MAX_CONDITION_CHECKS, Params
from sweep.spec.stage_config import MAX_TRIALS, SettingsValidator, StageConfig
from sweep.study import optuna_internals
from sweep.study.trial_codec import StoredTrial, get_primary_score, to_optuna_distribution
from sweep.tuning import optuna_factories
from sweep.tuning.condition_repair import iter_neighbors
from sweep.tuning.failure_regions import FailureModel, FailureRegion
from sweep.tuning.in_memory_study import InMemoryStudy

if TYPE_CHECKING:
    from sweep.tuning.gp.model import Surrogate

MAX_SAMPLER_DRAWS = 2
"""After this many duplicate or invalid proposals from the sampler, params are drawn at random."""
MAX_QMC_DRAWS = 32
"""Replaces `MAX_SAMPLER_DRAWS` for QMC if part of the space is excluded, since skipping to the next
point of its sequence is cheap and keeps the coverage even."""
MAX_RANDOM_DRAWS = 100
MAX_RANDOM_DRAWS_IF_FINITE = 6
"""After this many rejected random draws, a finite search space is enumerated in order."""
MAX_RANDOM_DRAWS_WITH_CONDITIONS = 10 * MAX_CONDITION_CHECKS


class TrialSampler:
    """Creates the trials of a search, and passes their results to the underlying sampler."""

    def __init__(
        self,
        config: StageConfig,
        objective_spec: ObjectiveSpec,
        validate: SettingsValidator,
        seed: int,
        surrogate: Surrogate | None = None,
    ) -> None:
        self._config = config
        self._space = config.space
        self._objective_spec = objective_spec
        self._validate = validate
        self._seed = seed
        self._surrogate = surrogate
        self._distributions = self._space.get_distributions()
        self._stored_distributions = {
            name: to_optuna_distribution(distribution)
            for name, distribution in self._distributions.items()
        }
        self._is_finite = self._space.is_finite
        self._grid = self._space.iter_grid() if self._is_finite else iter(())
        self._trial_count = 0
        self._used_digests: set[str] = set()
        self._warm_start_params: Params | None = None
        """The best params of the warm start, which are tried first."""
        self._generation_attrs: dict[str, int] = {}
        self._failure_model = FailureModel(self._space)
        self._avoided_regions: list[FailureRegion] = []
        """The failure regions that the trial being sampled must lie outside."""
        self.expected_failures: set[int] = set()
        """The trials that were sampled inside a known failure region."""
        self._first_failures: dict[int | None, int] = {}
        """For each failed trial, the number of the first one in its chain of reruns."""
        # NSGA traces each generation back to the first, so it needs every trial.
        can_truncate = not config.sampler.startswith("nsga")
        self.study = InMemoryStudy(
            objective_spec, self._create_sampler(), can_truncate=can_truncate
        )

    def _create_sampler(self) -> BaseSampler:
        """Create the Optuna sampler and reseed the fallback generator, from the trial count."""
        self._rng = random.Random(optuna_factories.derive_seed(self._seed, self._trial_count))
        if self._surrogate is None:
            return optuna_factories.create_sampler(self._config, self._seed, self._trial_count)
        from sweep.tuning.gp.sampler import SurrogateSampler  # SciPy is slow to import.

        return SurrogateSampler(
            self._surrogate, self._config, self._is_available, self._seed, self._trial_count
        )

    def reseed(self) -> None:
        """Replace the Optuna sampler. Call after all stored trials have been added."""
        self.study.optuna_study.sampler = self._create_sampler()

    def warm_start(self, trials: Iterable[StoredTrial]) -> int:
        """Learn from the complete `trials` of another sweep, which are sorted best first.

        Returns:
            The number of trials that lie in this search space and have every constrained metric.
        """
        usable_trials = []
        for trial in trials:
            params, metrics = self._space.extract_params(trial.params), trial.record.metrics
            if params and all(
                math.isfinite(metrics.get(name, math.nan))
                for name in self._objective_spec.constraints
            ):
                usable_trials.append((trial.record, params))
        for record, params in reversed(usable_trials):
            self._start_optuna_trial(record.number, params)
            self._finish_optuna_trial(record)
            self._add_to_surrogate(record, params, is_warm_start=True)
        self._warm_start_params = usable_trials[0][1] if usable_trials else None
        return len(usable_trials)

    def add_trial(self, trial: StoredTrial) -> None:
        """Add a trial that `sample_trial` did not create: a stored trial, baseline or rerun."""
        record = trial.record
        self._trial_count += 1
        # A newer release may reject settings that an older release ran.
        with contextlib.suppress(ValueError):
            self._used_digests.add(self._hash_settings(record.settings))
        params = None if record.label else self._space.extract_params(trial.params)
        # A baseline has no params, and a trial from before the space was widened may lack some.
        params = params or self._infer_params(record.settings)
        if not params or record.continued_from is not None:
            return
        self._restore_sampler_state(trial, params)
        self._add_to_surrogate(record, params)
        self._failure_model.add_trial(record, params)
        if record.has_ended:
            self._finish_optuna_trial(record)

    def create_baseline(self, number: int, label: str) -> StoredTrial:
        settings = self._config.get_baseline_settings(label)
        overrides = flatten_dict(unflatten_dict(self._config.baselines[label] or {}))
        record = TrialRecord(number, settings, overrides, label)
        return self._to_stored_trial(record, self._infer_params(settings) or {})

    def create_rerun(self, number: int, failed_trial: StoredTrial) -> StoredTrial:
        failed = failed_trial.record
        record = TrialRecord(
            number,
            failed.settings,
            failed.params,
            failed.label,
            rerun_of=failed.number,
            continued_from=failed.continued_from,
        )
        params = self._space.extract_params(failed_trial.params)
        return self._to_stored_trial(record, params or self._infer_params(failed.settings) or {})

    def sample_trial(self, number: int) -> StoredTrial | None:
        """Create a trial with valid, unused settings. Return None if the space is exhausted."""
        regions = [] if self._config.sampler == "grid" else self._failure_model.find_regions()
        # A region stays open with its probability of success, so that a false one is refuted.
        threshold = self._rng.random() if regions else 0
        self._avoided_regions = [
            region for region in regions if region.success_probability < threshold
        ]
        params = self._choose_params(number)
        if params is None:
            return None
        self._trial_count += 1
        record = TrialRecord(number, self._space.to_settings(params), params)
        self._add_to_surrogate(record, params)
        self._failure_model.add_trial(record, params)
        if self._is_inside(params, regions):
            self.expected_failures.add(number)
        return self._to_stored_trial(record, params)

    def finish_trial(self, record: TrialRecord) -> None:
        """Pass on the result of `record`. A baseline outside the search space is ignored."""
        if self._surrogate is not None:
            self._surrogate.update_trial(record)
        if record.number in self.study.running_trials:
            self._finish_optuna_trial(record)

    def find_widened_distributions(self, trial: StoredTrial) -> dict[str, Distribution]:
        """Return the current distribution of each parameter that was widened after `trial`."""
        return {
            name: self._distributions[name]
            for name, distribution in trial.distributions.items()
            if self._stored_distributions.get(name, distribution) != distribution
        }

    def _add_to_surrogate(
        self, record: TrialRecord, params: Params, *, is_warm_start: bool = False
    ) -> None:
        if self._surrogate is not None:
            self._surrogate.add_trial(record, params, is_warm_start=is_warm_start)

    def _restore_sampler_state(self, trial: StoredTrial, params: Params) -> None:
        """Start `trial` in memory, with the state that the sampler had when it sampled it."""
        record = trial.record
        self.study.set_qmc_state(trial.sampler_state)
        attrs = optuna_internals.get_generation_attrs(trial.sampler_state)
        if record.label and self._config.sampler == "cmaes":
            attrs = optuna_internals.CMAES_FIRST_GENERATION
        optuna_trial = self._start_optuna_trial(record.number, params, attrs)
        if attrs and attrs != self._generation_attrs and record.state in ("complete", "failed"):
            # Sampling makes the sampler recompute this generation from the previous one. Its
            # internal state is a pickle, which is never stored.
            self._generation_attrs = attrs
            _ = optuna_trial.relative_params
            trial_id = self.study.get_trial_id(optuna_trial)
            for key, value in attrs.items():
                self.study.storage.set_trial_system_attr(trial_id, key, value)

    def _infer_params(self, settings: NestedDict) -> Params | None:
        """Return the params that are equivalent to `settings` and their defaults, if any."""
        with contextlib.suppress(ValueError):
            validated, digest = self._validate(settings), self._hash_settings(settings)
            if dataclasses.is_dataclass(validated) and not isinstance(validated, type):
                settings = json.loads(json.dumps(dataclasses.asdict(validated)))
            for params in self._space.iter_matching_params(settings):
                if self._hash_params(params) == digest:
                    return params
        return None

    def _hash_settings(self, settings: NestedDict) -> str:
        """Return a digest that is equal for equivalent settings."""
        validated = self._validate(settings)
        return compute_digest(settings if validated is None else repr(validated))

    def _hash_params(self, params: Params) -> str | None:
        """Return the digest of the settings for `params`, or None if the combination is invalid."""
        try:
            if self._space.find_violated_conditions(params):
                return None
            return self._hash_settings(self._space.to_settings(params))
        except ValueError:
            return None

    def _is_available(self, params: Params) -> bool:
        """Return whether `params` are valid, unused and outside the avoided regions."""
        digest = self._hash_params(params)
        if digest is None or digest in self._used_digests:
            return False
        return not self._is_inside(params, self._avoided_regions)

    def _is_inside(self, params: Params, regions: list[FailureRegion]) -> bool:
        if not regions:
            return False
        features = self._failure_model.encode(params)
        return any(region.contains(features) for region in regions)

    def _try_reserve(self, params: Params) -> bool:
        """Mark `params` as used, and return whether they were available."""
        digest = self._hash_params(params)
        if digest is None or digest in self._used_digests:
            return False
        if self._is_inside(params, self._avoided_regions):
            return False
        self._used_digests.add(digest)
        return True

    def _choose_params(self, number: int) -> Params | None:
        """Start trial `number` with params from the first source that has available ones."""
        params = None
        if self._warm_start_params:
            params = self._start_first_available(number, [self._warm_start_params])
            self._warm_start_params = None
        if params is None and self._config.sampler != "grid":
            params = self._sample_params(number)
            if params is None and self._avoided_regions:
                draws = self._iter_random_params(MAX_RANDOM_DRAWS)
                params = self._start_first_available(number, draws)
            self._avoided_regions = []
            if params is None:
                draws = self._iter_random_params(self._count_random_draws())
                params = self._start_first_available(number, draws)
        if params is None:
            grid = itertools.islice(self._grid, 2 * MAX_TRIALS)
            params = self._start_first_available(number, grid)
        return params

    def _sample_params(self, number: int) -> Params | None:
        """Start trial `number` with a proposal of the sampler, unless all are unavailable."""
        self.study.apply_withdrawals()
        is_restricted = self._space.conditions or self._avoided_regions
        is_qmc = self._config.sampler == "qmc"
        for _ in range(MAX_QMC_DRAWS if is_qmc and is_restricted else MAX_SAMPLER_DRAWS):
            trial = self.study.start_trial(number)
            params = self._space.sample_params(
                functools.partial(optuna_factories.suggest_value, trial)
            )
            if self._try_reserve(params):
                return params
            self.study.discard_trial(number)
        # A repair would crowd the points of a uniform sampler at the conditions' boundaries.
        if is_qmc or self._config.sampler == "random" or not self._space.conditions:
            return None
        # The attributes hold the generation of CMA-ES and NSGA, which the repaired trial joins.
        attrs = self.study.storage.get_trial_system_attrs(self.study.get_trial_id(trial))
        neighbors = iter_neighbors(self._space, params, self._rng)
        return self._start_first_available(number, neighbors, attrs)

    def _count_random_draws(self) -> int:
        if self._space.conditions:
            return self._space.count_grid_points(MAX_RANDOM_DRAWS_WITH_CONDITIONS)
        return MAX_RANDOM_DRAWS_IF_FINITE if self._is_finite else MAX_RANDOM_DRAWS

    def _iter_random_params(self, count: int) -> Iterator[Params]:
        return (self._space.draw_params(self._rng) for _ in range(count))

    def _start_first_available(
        self, number: int, candidates: Iterable[Params], system_attrs: dict[str, Any] | None = None
    ) -> Params | None:
        """Start trial `number` with the first available of `candidates`, and return that one."""
        params = next(filter(self._try_reserve, candidates), None)
        if params is not None:
            self._start_optuna_trial(number, params, system_attrs)
        return params

    def _start_optuna_trial(
        self, number: int, params: Params, system_attrs: dict[str, Any] | None = None
    ) -> optuna.Trial:
        distributions = {
            name: optuna_factories.to_sampling_distribution(self._distributions[name])
            for name in params
        }
        template = optuna.create_trial(
            state=TrialState.RUNNING,
            params=params,
            distributions=distributions,
            system_attrs=system_attrs,
        )
        optuna_trial = self.study.start_trial(number, template)
        sampler = self.study.optuna_study.sampler
        if isinstance(sampler, BaseGASampler):  # Assign the trial to the current generation.
            frozen_trial = self.study.storage.get_trial(self.study.get_trial_id(optuna_trial))
            sampler.get_trial_generation(self.study.optuna_study, frozen_trial)
        return optuna_trial

    def _finish_optuna_trial(self, record: TrialRecord) -> None:
        # TPE ranks a pruned trial by its last step and score.
        has_one_objective = len(self._objective_spec.directions) == 1
        if record.state in ("pruned", "stopped") and record.reports and has_one_objective:
            last_report = record.reports[-1]
            scored_report = record.scored_report or last_report
            if (score := get_primary_score(scored_report, self._objective_spec)) is not None:
                optuna_trial = self.study.running_trials[record.number]
                optuna_trial.report(clip_value(score), last_report.index)
        self._failure_model.finish_trial(record)
        first_failure = self._first_failures.get(record.rerun_of, record.number)
        if record.state == "failed":
            self._first_failures[record.number] = first_failure
        elif first_failure != record.number:
            self.study.withdraw_penalty(first_failure)
        if record.state == "failed" and first_failure == record.number:
            self.study.penalize_trial(record.number)
        else:
            self.study.finish_trial(record)
        if self.study.needs_truncation:
            self.study.truncate(self._create_sampler())

    def _to_stored_trial(self, record: TrialRecord, params: Params) -> StoredTrial:
        sampler_state = self.study.get_qmc_state()
        if optuna_trial := self.study.running_trials.get(record.number):
            attrs = self.study.storage.get_trial_system_attrs(self.study.get_trial_id(optuna_trial))
            sampler_state |= optuna_internals.get_generation_attrs(attrs)
        distributions = {name: self._stored_distributions[name] for name in params}
        return StoredTrial(record, params, distributions, sampler_state)
