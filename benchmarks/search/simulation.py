"""Accounting for one simulated search. Concurrent trials advance one step each in turn."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.search.tasks import Training


class Conditions(NamedTuple):
    slots: int = 1
    noise: float = 0
    checkpoints: bool = True


@dataclass(eq=False)
class SimulatedTrial:
    training: Training
    step: int = 0
    losses: list[float] = field(default_factory=list)

    @property
    def loss(self):
        return self.losses[self.step - 1] if self.step else math.inf

    def restart(self):
        """Return to step 0. The trial then repeats its losses."""
        self.step = 0


class Simulation:
    """Counts steps, and tracks the regret of the complete trial with the lowest reported loss."""

    def __init__(self, task, conditions, trainings):
        """The budget is the number of steps in `trainings` complete trainings."""
        self.task, self.conditions, self.trainings = task, conditions, trainings
        self.total_steps = trainings * task.length
        self._start_training = task.create_trainer(conditions.noise)
        self._regrets, self._best_loss = [1.0], math.inf

    @property
    def remaining_steps(self):
        return self.total_steps + 1 - len(self._regrets)

    def start_trial(self, settings):
        return SimulatedTrial(self._start_training(settings))

    def advance_trial(self, trial):
        """Train `trial` for one step, and return whether it is complete."""
        trial.step += 1
        if trial.step > len(trial.losses):
            trial.losses.append(next(trial.training.losses))
        is_complete, regret = trial.step == self.task.length, self._regrets[-1]
        if is_complete and trial.loss < self._best_loss:
            self._best_loss, regret = trial.loss, trial.training.compute_regret(trial.loss)
        self._regrets.append(regret)
        return is_complete

    def get_regret(self, trainings):
        """Return the regret after the steps of `trainings` complete trainings."""
        return self._regrets[min(trainings * self.task.length, len(self._regrets) - 1)]
