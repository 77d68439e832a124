"""Candidate params for a new trial: Sobol samples, and maximisation of expected improvement."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import qmc

from sweep.spec.space import Params
from sweep.tuning.gp.encoding import Encoding
from sweep.tuning.gp.model import Surrogate
from sweep.tuning.gp.regression import use_single_thread

BOUNDARY_MARGIN = 0.35
"""Uniform samples extend this far outside [0, 1] and are clipped, so that the bounds are tried."""
PARENT_COUNT = 4
SAMPLES_PER_ROUND = 60
MUTATION_SCALES = (0.3, 0.15, 0.07, 0.02)
"""The standard deviation of the mutations in each round of the local search."""
MEAN_MUTATED_COLUMNS = 8
"""In a space with more parameters than this, a mutation changes this many on average."""


def sample_sobol(encoding: Encoding, seed: int, index: int) -> Params:
    """Return element `index` of a scrambled Sobol sequence, for a startup trial."""
    sequence = qmc.Sobol(encoding.column_count, seed=seed)
    return encoding.decode(sequence.random_base2(index.bit_length())[index])


def _mutate_rows(
    encoding: Encoding, parents: np.ndarray, scale: float, rng: np.random.Generator
) -> np.ndarray:
    """Perturb the ordered columns of random `parents`, and resample some categorical columns."""
    rows = parents[rng.integers(len(parents), size=SAMPLES_PER_ROUND)]
    is_mutated = rng.random(rows.shape) < MEAN_MUTATED_COLUMNS / encoding.column_count
    perturbed = rows + scale * is_mutated * rng.normal(size=rows.shape)
    is_resampled = is_mutated & (rng.random(rows.shape) < scale)
    resampled = np.where(is_resampled, rng.random(rows.shape), rows)
    return np.where(encoding.is_ordered, perturbed, resampled)


def propose_candidates(surrogate: Surrogate, rng: np.random.Generator) -> Iterator[Params]:
    """Return the candidates of a random local search, by decreasing expected improvement."""
    encoding = surrogate.encoding
    with use_single_thread():
        acquisition_function = surrogate.create_acquisition_function()
        margins = BOUNDARY_MARGIN * encoding.is_ordered
        shape = (2 * SAMPLES_PER_ROUND, encoding.column_count)
        uniform_rows = rng.uniform(-margins, 1 + margins, shape)
        best_rows = surrogate.get_best_rows(PARENT_COUNT)
        local_rows = _mutate_rows(encoding, best_rows, MUTATION_SCALES[0], rng)
        rows = encoding.project(np.concatenate([uniform_rows, local_rows]))
        scores = acquisition_function(rows)
        for scale in MUTATION_SCALES:
            parents = rows[np.argsort(-scores, kind="stable")[:PARENT_COUNT]]
            children = encoding.project(_mutate_rows(encoding, parents, scale, rng))
            rows = np.concatenate([rows, children])
            scores = np.concatenate([scores, acquisition_function(children)])
    return map(encoding.decode, rows[np.argsort(-scores, kind="stable")])
