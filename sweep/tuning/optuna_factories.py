"""Factories for Optuna's samplers, pruners and distributions, configured from a `StageConfig`."""

from typing import Any

import optuna
from optuna import pruners, samplers
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

from sweep.hashing import compute_digest
from sweep.spec.distributions import Choice, Distribution, Range
from sweep.spec.stage_config import StageConfig
from sweep.study.trial_codec import to_optuna_distribution

MAX_DISCRETE_RANGE_SIZE = 100_000
"""A larger range is sampled as floats and rounded, since `GPSampler` lists every value."""
Distributions = dict[str, BaseDistribution]


def to_sampling_distribution(distribution: Distribution) -> BaseDistribution:
    """Return the Optuna distribution that samplers draw from, which may not be the stored one."""
    if isinstance(distribution, Range) and distribution.size > MAX_DISCRETE_RANGE_SIZE:
        return FloatDistribution(distribution.low, distribution.high, distribution.log)
    return to_optuna_distribution(distribution)


def suggest_value(trial: optuna.Trial, distribution: Distribution) -> Any:
    """Return the value of `distribution` that the sampler of `trial` proposes."""
    if isinstance(distribution, Choice):
        return trial.suggest_categorical(distribution.name, distribution.values)
    sampled: Any = to_sampling_distribution(distribution)
    suggest: Any = trial.suggest_int if type(sampled) is IntDistribution else trial.suggest_float
    number = suggest(
        distribution.name, sampled.low, sampled.high, step=sampled.step, log=sampled.log
    )
    return distribution.snap(number)


def get_sampling_distributions(config: StageConfig) -> Distributions:
    return {
        name: to_sampling_distribution(distribution)
        for name, distribution in config.space.get_distributions().items()
    }


class _FixedSearchSpaceMixin:
    """Replaces Optuna's inference of the relative search space, which `cases` would mislead."""

    relative_search_space: Distributions

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Distributions:
        return {
            name: distribution
            for name, distribution in self.relative_search_space.items()
            if not distribution.single()
        }


class _CmaEsSampler(_FixedSearchSpaceMixin, samplers.CmaEsSampler):
    pass


class _QmcSampler(_FixedSearchSpaceMixin, samplers.QMCSampler):
    pass


def derive_seed(*parts: object) -> int:
    """Hash `parts` to a 28-bit seed."""
    return int(compute_digest(parts)[:7], 16)


def derive_sequence_seed(sweep_seed: int) -> int:
    """Return the seed of the quasi-random sequence, which stays the same across restarts."""
    return derive_seed(sweep_seed, "sequence")


def create_sampler(config: StageConfig, sweep_seed: int, trial_count: int) -> samplers.BaseSampler:
    """Create the sampler that `config.sampler` names.

    Its seed depends on `trial_count`, the number of existing trials, because with a fixed seed
    each restart would repeat the same draws.
    """
    seed = derive_seed(sweep_seed, trial_count)
    max_trials = config.trials if config.has_trial_limit else config.trial_budget
    startup_count = min(10, max(3, max_trials // 3))
    population_size = min(50, max(4, max_trials // 5))
    # TPE also samples the parameters that GP and CMA-ES cannot model, such as conditional ones.
    tpe = samplers.TPESampler(seed=seed, n_startup_trials=startup_count)
    distributions = get_sampling_distributions(config)
    match config.sampler:
        case "tpe":
            return tpe
        case "gp":
            return samplers.GPSampler(
                seed=seed, n_startup_trials=startup_count, independent_sampler=tpe
            )
        case "cmaes":
            cmaes = _CmaEsSampler(
                seed=seed, independent_sampler=tpe, warn_independent_sampling=False
            )
            cmaes.relative_search_space = {
                name: distributions[name]
                for name in sorted(config.space.get_unconditional_names())
                if not isinstance(distributions[name], CategoricalDistribution)
            }
            return cmaes
        case "qmc":
            qmc = _QmcSampler(seed=derive_sequence_seed(sweep_seed), scramble=True)
            qmc.relative_search_space = dict(sorted(distributions.items()))
            return qmc
        case "nsga2":
            return samplers.NSGAIISampler(seed=seed, population_size=population_size)
        case "nsga3":
            return samplers.NSGAIIISampler(seed=seed, population_size=population_size)
    return samplers.RandomSampler(seed)


def create_pruner(config: StageConfig) -> pruners.BasePruner | None:
    """Create the pruner that `config.pruner` names, or return None for `auto` and `none`."""
    match config.pruner:
        case "halving":
            return pruners.SuccessiveHalvingPruner(config.grace, config.reduction)
        case "hyperband":
            return pruners.HyperbandPruner(config.grace, reduction_factor=config.reduction)
        case "median":
            return pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=config.grace)
    return None
