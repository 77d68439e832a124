"""Parameter importances, on searches with known effects."""

import math

import numpy as np
import pytest

from sweep.analysis.importance import compute_importances
from tests.helpers.synthetic_results import (
    create_random_trials,
    create_search_result,
    create_trial,
)


def test_known_effects_are_recovered_despite_an_outlier_and_a_diverged_trial():
    trials = create_random_trials(lambda a, b, c, d: 6 * (a - 0.4) ** 2 - 0.9 * b + 0.6 * c, 120)
    trials[3] = create_trial(trials[3].params, 1e300)
    trials[4] = create_trial(trials[4].params, math.nan, state="failed", diverged=True)
    analysis = compute_importances(create_search_result(trials))
    a, b, c, d = analysis.importances
    assert [param.name for param in analysis.importances] == list("abcd") and not analysis.warning
    assert (a.optimum, b.optimum, c.optimum, d.is_important) == ("middle", "high", "low", False)
    assert a.best_value == pytest.approx(0.4, abs=0.1)
    assert sum(param.importance for param in analysis.importances) == pytest.approx(1)


def test_categorical_and_conditional_parameters_have_importances():
    rng = np.random.default_rng(0)
    trials = [create_trial({"kind": "sgd", "sgd/m": m}, 2 - m) for m in rng.random(20).tolist()]
    trials += [create_trial({"kind": "adam"}, loss) for loss in (0.1 * rng.random(20)).tolist()]
    kind, momentum = compute_importances(create_search_result(trials)).importances
    assert (kind.describe_trend(), momentum.optimum) == ("best value: adam", "high")


def test_final_cost_of_a_paused_trial_is_extrapolated():
    trials = [
        create_trial({"x": 1}, 9.0, 5.0),
        create_trial({"x": 2}, 8.0, 4.0),
        create_trial({"x": 3}, 7.0, state="paused"),
    ]
    analysis = compute_importances(create_search_result(trials))
    assert [cost for _, cost in analysis.costs] == [5, 4, 3]
    assert analysis.importances[0].optimum == "high" and "too few" in analysis.warning


def test_importances_of_pure_noise_almost_always_have_a_warning():
    rng = np.random.default_rng(0)
    searches = (create_random_trials(lambda *_: rng.normal(), 30, seed=seed) for seed in range(40))
    warnings = [compute_importances(create_search_result(trials)).warning for trials in searches]
    assert warnings.count("") <= 2
