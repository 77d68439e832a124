"""The paper's simulated test sets, and the paired bootstrap that compares two models."""

from typing import NamedTuple

import numpy as np
from scipy import special

RESAMPLE_COUNT = 2000


class ConfidenceInterval(NamedTuple):
    mean: float
    low: float
    high: float


def simulate_test_sets(
    scores: np.ndarray, set_count: int = 50, fraction: float = 0.2
) -> np.ndarray:
    """Return the mean of the per-image `scores` on each of `set_count` random test sets.

    A set includes each image with probability `fraction`, and is never empty. The sets are the same
    for every method, so differences are paired. They overlap, so their spread describes the choice
    of test set, and is not a significance test.
    """
    scores = scores[~np.isnan(scores)]
    draws = np.random.default_rng(0).random((set_count, len(scores)))
    is_included = (draws < fraction) | (draws == draws.min(axis=1, keepdims=True))
    return is_included @ scores / is_included.sum(axis=1)


def bootstrap_mean(
    scores: np.ndarray,
    reference_scores: np.ndarray | None = None,
    level: float = 0.95,
    weights: np.ndarray | None = None,
) -> ConfidenceInterval:
    """Estimate the mean of `scores` or of `scores − reference_scores`, with a confidence interval.

    Plain percentile intervals are too narrow for a dozen images, so they are expanded with
    Student's t (Hesterberg 2015).

    Args:
        scores: An (images,) or (seeds, images) array. Both images and seeds are resampled, and an
            image with a NaN score is ignored.
        reference_scores: Another method's scores on the same images, in either shape.
        level: The confidence level.
        weights: Each image's weight. Unequal weights reduce Kish's effective sample size.

    Returns:
        The mean and its bounds, which are infinite for fewer than two images.
    """
    terms = [np.atleast_2d(scores)]
    if reference_scores is not None:
        terms.append(np.atleast_2d(-reference_scores))
    is_scored = ~np.isnan(np.concatenate(terms)).any(axis=0)
    image_count = int(is_scored.sum())
    weights = np.ones(image_count) if weights is None else weights[is_scored]
    mean = float(sum(term[:, is_scored].mean(axis=0) @ weights for term in terms) / weights.sum())
    if image_count < 2:
        return ConfidenceInterval(mean, -np.inf, np.inf)
    rng = np.random.default_rng(0)

    def draw_counts(size: int) -> np.ndarray:
        return rng.multinomial(size, np.full(size, 1 / size), RESAMPLE_COUNT)

    image_weights = draw_counts(image_count) * weights
    image_weights /= image_weights.sum(axis=1, keepdims=True)
    means = np.zeros(RESAMPLE_COUNT)
    for term in terms:
        seed_weights = draw_counts(len(term)) / len(term)
        means += ((image_weights @ term[:, is_scored].T) * seed_weights).sum(axis=1)
    effective_size = weights.sum() ** 2 / (weights @ weights)
    t_quantile = special.stdtrit(effective_size - 1, (1 + level) / 2)
    tail = special.ndtr(-((effective_size / (effective_size - 1)) ** 0.5) * t_quantile)
    return ConfidenceInterval(mean, *np.quantile(means, [tail, 1 - tail]).tolist())
