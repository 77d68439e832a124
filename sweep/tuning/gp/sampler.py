"""The Optuna sampler that proposes params from the surrogate model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from sweep.spec.space import Params
from sweep.spec.stage_config import StageConfig
from sweep.tuning import optuna_factories
from sweep.tuning.gp import acquisition
from sweep.tuning.gp.model import Surrogate
from sweep.tuning.optuna_factories import Distributions


class SurrogateSampler(optuna.samplers.BaseSampler):
    """Reads trials from `surrogate`, which includes unfinished ones, and not from the study."""

    def __init__(
        self,
        surrogate: Surrogate,
        config: StageConfig,
        is_available: Callable[[Params], bool],
        sweep_seed: int,
        trial_count: int,
    ) -> None:
        """Only params for which `is_available` returns True are proposed."""
        self._surrogate = surrogate
        self._config = config
        self._is_available = is_available
        seed = optuna_factories.derive_seed(sweep_seed, trial_count)
        self._rng = np.random.default_rng(seed)
        self._random_sampler = optuna.samplers.RandomSampler(seed)
        self._sequence_seed = optuna_factories.derive_sequence_seed(sweep_seed)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Distributions:
        return optuna_factories.get_sampling_distributions(self._config)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Distributions
    ) -> Params:
        surrogate = self._surrogate
        if len(surrogate) < self._config.startup_trial_count or not surrogate.is_ready:
            params = acquisition.sample_sobol(
                surrogate.encoding, self._sequence_seed, len(surrogate)
            )
            return params if self._is_available(params) else {}
        candidates = acquisition.propose_candidates(surrogate, self._rng)
        return next(filter(self._is_available, candidates), {})

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        return self._random_sampler.sample_independent(study, trial, name, distribution)
