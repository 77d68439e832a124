"""The searches that `auto` is compared with. Each function runs one `Simulation` to its end."""

import itertools
import logging
import random
from datetime import datetime

import numpy as np
import optuna

optuna.logging.set_verbosity(optuna.logging.ERROR)
logging.getLogger("syne_tune").setLevel(logging.ERROR)


def _iter_ranges(space):
    for name, distribution in space.items():
        ((kind, (low, high)),) = distribution.items()
        yield name, kind, low, high


def _run_with_stopping(simulation, start_trial):
    """Keep every slot busy. `start_trial` returns settings and `should_stop(trial)` for them."""
    active = {}
    while simulation.remaining_steps > 0:
        while len(active) < simulation.conditions.slots:
            settings, should_stop = start_trial()
            active[simulation.start_trial(settings)] = should_stop
        for trial, should_stop in list(active.items()):
            simulation.advance_trial(trial)
            if should_stop(trial):
                del active[trial]


def _run_optuna(simulation, sampler, pruner):
    study = optuna.create_study(sampler=sampler, pruner=pruner)

    def start_trial():
        optuna_trial = study.ask()
        for name, kind, low, high in _iter_ranges(simulation.task.space):
            if kind == "int":
                optuna_trial.suggest_int(name, low, high)
            else:
                optuna_trial.suggest_float(name, low, high, log=kind == "log")

        def should_stop(trial):
            optuna_trial.report(trial.loss, trial.step)
            if trial.step == simulation.task.length:
                study.tell(optuna_trial, trial.loss)
            elif optuna_trial.should_prune():
                study.tell(optuna_trial, state=optuna.trial.TrialState.PRUNED)
            else:
                return False
            return True

        return optuna_trial.params, should_stop

    _run_with_stopping(simulation, start_trial)


def run_optuna_gp(simulation, seed):
    sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=3)
    _run_optuna(simulation, sampler, optuna.pruners.NopPruner())


def run_tpe_halving(simulation, seed):
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=2)
    _run_optuna(simulation, optuna.samplers.TPESampler(seed=seed), pruner)


def _run_syne_tune(simulation, seed, scheduler_name):
    from syne_tune import config_space
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer import baselines

    np.random.seed(seed)  # ASHA-CQR also draws from the global generator.
    domains = {
        "int": config_space.randint,
        "log": config_space.loguniform,
        "uniform": config_space.uniform,
    }
    task, trial_ids = simulation.task, itertools.count()
    space = {name: domains[kind](low, high) for name, kind, low, high in _iter_ranges(task.space)}
    scheduler = getattr(baselines, scheduler_name)(
        space, metric="loss", time_attr="step", max_t=task.length, random_seed=seed
    )

    def start_trial():
        syne_trial = Trial(next(trial_ids), scheduler.suggest().config, datetime.min)
        scheduler.on_trial_add(syne_trial)

        def should_stop(trial):
            result = {"loss": trial.loss, "step": trial.step}
            return scheduler.on_trial_result(syne_trial, result) == "STOP"

        return syne_trial.config, should_stop

    _run_with_stopping(simulation, start_trial)


def run_asha(simulation, seed):
    _run_syne_tune(simulation, seed, "ASHA")


def run_asha_cqr(simulation, seed):
    _run_syne_tune(simulation, seed, "ASHACQR")


def _run_random_bracket(simulation, seed, promotions):
    """Run synchronous halving, with as many random trials as the budget leaves room for.

    The first rung is at 1/13 of a training. `promotions` maps each later rung to its trial count.
    """
    from sweep.spec.space import SearchSpace

    rng, space = random.Random(seed), SearchSpace(simulation.task.space)
    first_rung = max(1, round(simulation.task.length / 13))
    promoted_steps = sum(
        promotions[rung] * (rung - previous_rung)
        for previous_rung, rung in itertools.pairwise([first_rung, *promotions])
    )
    trial_count = (simulation.total_steps - promoted_steps) // first_rung
    trials = [
        simulation.start_trial(space.sample_params(lambda distribution: distribution.sample(rng)))
        for _ in range(trial_count)
    ]
    for rung, count in {first_rung: trial_count, **promotions}.items():
        trials = sorted(trials, key=lambda trial: trial.loss)[:count]
        for trial in trials:
            while trial.step < rung:
                simulation.advance_trial(trial)


def run_random_halving(simulation, seed):
    length, trainings = simulation.task.length, simulation.trainings
    promotions = {round(length / 3): round(0.9 * trainings), length: round(0.3 * trainings)}
    _run_random_bracket(simulation, seed, promotions)


def run_random_top_three(simulation, seed):
    _run_random_bracket(simulation, seed, {simulation.task.length: 3})
