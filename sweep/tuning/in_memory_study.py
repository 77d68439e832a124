"""An in-memory Optuna study for a sampler or a pruner, rebuilt from the stored study at each start.

It spares them the latency of the database, and a rejected proposal consumes no stored trial.
"""

import copy
import math
import warnings
from collections.abc import Iterable

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, GPSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from sweep.results.objective_spec import MAX_ABSOLUTE_VALUE, ObjectiveSpec, clip_value
from sweep.results.records import TrialRecord
from sweep.study import optuna_internals
from sweep.study.trial_codec import OPTUNA_STATES, to_optuna_directions

RECENT_TRIAL_COUNT = 500
"""At twice this many finished trials, the study is truncated to the recent and the best trials."""
BEST_TRIAL_COUNT = 25
"""The maximum size of the group of good trials that TPE models."""
STUDY_NAME = "copy"
"""Optuna's Hyperband pruner hashes this name to assign trials to brackets."""
_PENALTY_KEY = "sweep:penalized"
"""The user attribute that holds the search's number of a trial that `penalize_trial` ended."""

# Optuna warns its caller about experimental features, and about constraints that a sampler ignores.
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"sweep\.(study|tuning)\.")
warnings.filterwarnings("ignore", "Clip non-finite values")  # `penalize_trial` relies on that.


class InMemoryStudy:
    """Its Optuna trials have their own numbers. A `number` parameter is always the search's."""

    def __init__(
        self,
        objective_spec: ObjectiveSpec,
        sampler: BaseSampler,
        pruner: BasePruner | None = None,
        *,
        can_truncate: bool = True,
    ) -> None:
        self.running_trials: dict[int, optuna.Trial] = {}
        """The unfinished trials, by the search's trial number."""
        self._objective_spec = objective_spec
        self._can_truncate = can_truncate
        self._finished_count = 0
        self._withdrawn_numbers: set[int] = set()
        self._create_study(sampler, pruner or optuna.pruners.NopPruner())

    def _create_study(self, sampler: BaseSampler, pruner: BasePruner) -> None:
        self.storage = optuna.storages.InMemoryStorage()
        self.optuna_study = optuna.create_study(
            storage=self.storage,
            study_name=STUDY_NAME,
            directions=to_optuna_directions(self._objective_spec),
            sampler=sampler,
            pruner=pruner,
        )
        self._study_id = self.storage.get_study_id_from_name(STUDY_NAME)

    def get_trials(self) -> list[FrozenTrial]:
        return self.optuna_study.get_trials(deepcopy=False)

    def get_trial_id(self, trial: optuna.Trial) -> int:
        return self.storage.get_trial_id_from_study_id_trial_number(self._study_id, trial.number)

    def get_qmc_state(self) -> dict[str, int]:
        """Return the system attributes that hold the QMC sampler's index in its sequence."""
        attrs = self.storage.get_study_system_attrs(self._study_id)
        return optuna_internals.get_sequence_attrs(attrs)

    def set_qmc_state(self, sampler_state: dict[str, int]) -> None:
        for key, index in optuna_internals.get_sequence_attrs(sampler_state).items():
            self.storage.set_study_system_attr(self._study_id, key, index)

    def start_trial(self, number: int, template: FrozenTrial | None = None) -> optuna.Trial:
        trial_id = self.storage.create_new_trial(self._study_id, template)
        self.running_trials[number] = optuna.Trial(self.optuna_study, trial_id)
        return self.running_trials[number]

    def finish_trial(self, record: TrialRecord) -> None:
        trial, values = self.running_trials.pop(record.number), None
        if record.state == "complete":
            metrics = record.metrics
            values = [clip_value(value) for value in self._objective_spec.get_values(metrics)]
            for name, violation in self._objective_spec.compute_violations(metrics).items():
                trial.set_constraint(name, clip_value(violation))
        self.optuna_study.tell(trial, values, OPTUNA_STATES[record.state])
        self._finished_count += 1

    def penalize_trial(self, number: int) -> None:
        """End a failed trial as worse than any other, since samplers ignore Optuna's FAIL state."""
        trial, spec = self.running_trials.pop(number), self._objective_spec
        trial.set_user_attr(_PENALTY_KEY, number)
        for name in spec.compute_violations(dict.fromkeys(spec.constraints, 0)):
            trial.set_constraint(name, math.inf)
        sampler = self.optuna_study.sampler
        if isinstance(sampler, TPESampler):
            # TPE ranks any complete trial above the pruned ones, and one without a score last.
            self.optuna_study.tell(trial, state=TrialState.PRUNED)
        else:  # GPSampler replaces infinity with the worst finite value. The others use ranks.
            cost = math.inf if isinstance(sampler, GPSampler) else MAX_ABSOLUTE_VALUE
            self.optuna_study.tell(trial, [sign * cost for sign in spec.directions.values()])
        self._finished_count += 1

    def withdraw_penalty(self, number: int) -> None:
        """Undo `penalize_trial` at the next `apply_withdrawals`, because a rerun has succeeded."""
        self._withdrawn_numbers.add(number)

    def apply_withdrawals(self) -> None:
        if not self._withdrawn_numbers:
            return
        trials = list(map(copy.copy, self.get_trials()))
        for trial in trials:
            if trial.user_attrs.get(_PENALTY_KEY) in self._withdrawn_numbers:
                trial.state, trial.values = TrialState.FAIL, None
        self._withdrawn_numbers.clear()
        self.rebuild(trials, self.optuna_study.sampler)

    def discard_trial(self, number: int) -> None:
        self.optuna_study.tell(self.running_trials.pop(number), state=TrialState.FAIL)

    @property
    def needs_truncation(self) -> bool:
        """Whether to call `truncate`. Otherwise sampling time would grow with the trial count."""
        return self._can_truncate and self._finished_count >= 2 * RECENT_TRIAL_COUNT

    def truncate(self, sampler: BaseSampler) -> None:
        """Retain only the running, recent and best trials. `sampler` must be a new instance."""
        trials = self.get_trials()
        scored_states = (TrialState.COMPLETE, TrialState.PRUNED)
        recent = [trial for trial in trials if trial.state in scored_states][-RECENT_TRIAL_COUNT:]
        retained_numbers = {trial.number for trial in [*self._list_best_trials(), *recent]}
        retained_numbers |= {trial.number for trial in self.running_trials.values()}
        self.rebuild((trial for trial in trials if trial.number in retained_numbers), sampler)
        self._finished_count = RECENT_TRIAL_COUNT

    def _list_best_trials(self) -> list[FrozenTrial]:
        directions = self._objective_spec.directions
        sign = directions[self._objective_spec.primary_metric]

        def get_sort_key(trial: FrozenTrial) -> tuple[bool, float]:
            is_infeasible = any(violation > 0 for violation in trial.constraints.values())
            return is_infeasible, sign * trial.values[0]

        complete = [trial for trial in self.get_trials() if trial.state == TrialState.COMPLETE]
        best_trials = sorted(complete, key=get_sort_key)[:BEST_TRIAL_COUNT]
        if len(directions) > 1:
            best_trials += self.optuna_study.best_trials[-RECENT_TRIAL_COUNT // 2 :]
        return best_trials

    def rebuild(self, trials: Iterable[FrozenTrial], sampler: BaseSampler) -> None:
        """Recreate the study with a subset of its trials, which must include the running ones."""
        qmc_state = self.get_qmc_state()
        old_numbers = {number: trial.number for number, trial in self.running_trials.items()}
        self._create_study(sampler, self.optuna_study.pruner)
        self.set_qmc_state(qmc_state)
        new_ids = {
            trial.number: self.storage.create_new_trial(self._study_id, trial) for trial in trials
        }
        for number, old_number in old_numbers.items():
            self.running_trials[number] = optuna.Trial(self.optuna_study, new_ids[old_number])
