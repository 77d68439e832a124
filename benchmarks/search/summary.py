"""Mean regrets and compute fractions, with bootstrap intervals."""

import zlib
from collections import Counter

import numpy as np

RESAMPLE_COUNT = 1000


def compute_mean_regrets(regrets, families):
    """Return the mean regret at each budget, with equal weight for each family of tasks.

    Args:
        regrets: An array indexed by task, seed and budget.
        families: The family of each task.

    Returns:
        An array indexed by resample and budget. Row 0 is the mean of the data. In each other row,
        the seeds of every task are resampled, so intervals are for these tasks.
    """
    task_count, seed_count, _ = regrets.shape
    family_sizes = Counter(families)
    weights = np.array([1 / family_sizes[family] for family in families]) / len(family_sizes)
    rng = np.random.default_rng(zlib.crc32(regrets.tobytes()))  # Independent for each search.
    seed_indices = rng.integers(seed_count, size=(RESAMPLE_COUNT + 1, task_count, seed_count))
    seed_indices[0] = np.arange(seed_count)
    task_indices = np.arange(task_count)[None, :, None].repeat(RESAMPLE_COUNT + 1, axis=0)
    if seed_count == 1:  # Only the tasks can be resampled.
        task_indices[1:] = rng.integers(task_count, size=task_indices[1:].shape)
    resampled_weights = weights[task_indices]
    task_means = regrets[task_indices, seed_indices].mean(axis=2)
    return (resampled_weights * task_means).sum(axis=1) / resampled_weights.sum(axis=1)


def _interpolate_budget(budgets, regrets, level):
    """Return the budget at which `regrets` first reach `level`, or infinity if they never do.

    It is linear in the log of the budget, and no less than the smallest budget.
    """
    (reached,) = np.nonzero(regrets <= level)
    if len(reached) == 0:
        return np.inf
    if (index := reached[0]) == 0:
        return budgets[0]
    fraction = (regrets[index - 1] - level) / (regrets[index - 1] - regrets[index])
    return budgets[index - 1] * (budgets[index] / budgets[index - 1]) ** fraction


def compute_budget_fraction(budgets, candidate, rivals, budget):
    """Return the fraction of `budget` that `candidate` needs to match the best of `rivals` there.

    If it never does, return `budget` divided by what the fastest rival needs to match it.
    """
    index = budgets.index(budget)
    required = _interpolate_budget(budgets, candidate, min(rival[index] for rival in rivals))
    if required < np.inf:
        return required / budget
    return budget / min(_interpolate_budget(budgets, rival, candidate[index]) for rival in rivals)


def format_estimate(values, digits=2):
    """Format `values[0]` with the 95% interval of the resampled `values[1:]`."""
    low, high = np.quantile(values[1:], [0.025, 0.975], method="nearest")
    return f"{values[0]:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
