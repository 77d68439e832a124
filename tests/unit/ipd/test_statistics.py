import numpy as np
import pytest

from ipd.statistics import bootstrap_mean, simulate_test_sets


@pytest.mark.parametrize(("image_count", "seed_count"), [(16, 1), (100, 1), (48, 3)])
def test_bootstrap_has_few_false_positives_and_high_power(image_count, seed_count):
    rng, false_positive_count, detection_count = np.random.default_rng(0), 0, 0
    for _ in range(300):
        image_effects = rng.gamma(2, 0.08, image_count)
        seed_effects = rng.normal(0, 0.002 * (seed_count > 1), (2, seed_count, 1))
        noise = rng.normal(0, 0.02, (2, seed_count, image_count))
        interval = bootstrap_mean(*(image_effects + seed_effects + noise))
        false_positive_count += interval.high < 0 or interval.low > 0
        detection_count += interval.high < 0.03  # a true difference of 0.03 would be significant
    assert false_positive_count / 300 < 0.08 and detection_count / 300 > 0.9


def test_weighted_bootstrap_estimates_the_mean_of_group_means_with_few_false_positives():
    rng, weights = np.random.default_rng(0), np.repeat([1 / 2, 1 / 3, 1 / 7], [2, 3, 7])
    scores = np.repeat([0.0, 3, 9], [2, 3, 7])
    assert bootstrap_mean(scores, weights=weights).mean == pytest.approx(4)
    intervals = [bootstrap_mean(*rng.normal(size=(2, 12)), weights=weights) for _ in range(400)]
    assert np.mean([interval.high < 0 or interval.low > 0 for interval in intervals]) < 0.08


def test_simulated_test_sets_contain_a_fifth_of_the_images():
    means = simulate_test_sets(np.random.default_rng(1).normal(0.2, 0.1, 5000))
    assert len(means) == 50 and means.std() == pytest.approx(0.1 * (0.8 / 1000) ** 0.5, rel=0.25)
