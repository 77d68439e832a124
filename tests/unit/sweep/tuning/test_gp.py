"""The Gaussian process surrogate of the `auto` sampler."""

import math
import random

import numpy as np
import pytest

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord
from sweep.spec.space import SearchSpace
from sweep.tuning.gp.encoding import Encoding
from sweep.tuning.gp.kernel import CurveKernel, Observations
from sweep.tuning.gp.learning_curves import extrapolate_values
from sweep.tuning.gp.model import BEST_TRIAL_COUNT, COST_PRIOR_MEAN, RECENT_TRIAL_COUNT, Surrogate
from sweep.tuning.gp.regression import CurveRegressor
from sweep.tuning.rungs import Rungs

MIXED_SPACE = SearchSpace(
    {
        "rate": {"log": [1e-5, 1]},
        "depth": {"int": [-2, 9]},
        "width": {"choice": [64, 8, 512]},
        "kind": {"choice": ["a", None, True]},
        "cases": {"loss": {"plain": {}, "weighted": {"weight": {"uniform": [2, 3]}}}},
    }
)


def test_kernel_gradient_matches_finite_differences_and_matrix_is_positive_definite():
    rng, is_ordered = np.random.default_rng(0), np.array([True, False, True])
    rows = np.column_stack([rng.random(9), rng.integers(3, size=9), rng.random(9)])
    observations = Observations(rows, np.arange(9) // 2, rng.choice([0.3, 1], 9))
    log_values, weights = rng.normal(size=9), rng.normal(size=(9, 9))
    kernel = CurveKernel(is_ordered, log_values)
    matrix = kernel.compute_noisy_covariance(observations)
    shifted_matrices = [
        CurveKernel(is_ordered, log_values + step).compute_noisy_covariance(observations)
        for step in 1e-6 * np.eye(9)
    ]
    expected = [(weights * (shifted - matrix)).sum() / 1e-6 for shifted in shifted_matrices]
    assert kernel.compute_gradient(observations, weights) == pytest.approx(expected, abs=1e-3)
    assert np.linalg.eigvalsh(matrix).min() > 0


def test_posterior_matches_the_textbook_equations():
    rng = np.random.default_rng(0)
    points = Observations(rng.random((12, 2)), np.arange(12) // 2, rng.random(12))
    known, unknown = points.select(slice(8)), points.select(slice(8, 12))
    regressor, values = CurveRegressor(np.array([True, True]), 0.5), rng.normal(size=8)
    regressor.fit(known, values, should_tune=True)
    kernel = regressor.kernel
    cross_covariance = kernel.compute_covariance(known, unknown)
    weights = np.linalg.solve(kernel.compute_noisy_covariance(known), cross_covariance)
    covariance = kernel.compute_covariance(unknown, unknown) - cross_covariance.T @ weights
    means, stds = regressor.predict(unknown)
    assert means == pytest.approx(0.5 + (regressor.warp(values) - 0.5) @ weights)
    assert stds**2 == pytest.approx(covariance.diagonal())


def estimate_first_rung_correlation(compute_loss):
    space, rng = SearchSpace({"x": {"uniform": [0, 1]}}), random.Random(0)
    surrogate = Surrogate(space, ObjectiveSpec({"loss": 1}), Rungs(2, 52))
    for number in range(16):
        x = rng.random()
        reports = [
            ReportRecord(epoch, epoch, 0, 0, {"loss": compute_loss(x, epoch, rng)})
            for epoch in range(1, 53)
        ]
        surrogate.add_trial(
            TrialRecord(number, {}, {}, state="complete", reports=reports), {"x": x}
        )
    return surrogate.estimate_correlation(4)


def test_correlation_is_high_if_ranks_are_steady_and_low_if_curves_cross():
    assert estimate_first_rung_correlation(lambda x, epoch, rng: x + 0.3 / epoch) > 0.75
    crossing = estimate_first_rung_correlation(
        lambda x, epoch, rng: math.exp(-x * epoch / 4) + x / 3
    )
    assert crossing < 0.65


def test_noise_on_a_plateau_does_not_lower_the_correlation():
    def compute_loss(x, epoch, rng):
        return (3 if x > 0.7 else 0.693) + rng.gauss(0, 1e-4)

    assert estimate_first_rung_correlation(compute_loss) > 0.99


def test_steep_recovery_from_a_high_loss_is_not_extrapolated_past_the_good_trials():
    values, changes = np.array([0.5, 0.6, 0.7, 9.0, math.inf]), np.array([0, -0.1, 0, -30, 0])
    extrapolated = extrapolate_values(values, changes)
    assert extrapolated[[0, 2, 4]].tolist() == [0.5, 0.7, math.inf]
    assert 0.55 < extrapolated[1] < 0.6 and extrapolated[3] > 1


def test_encode_and_decode_are_inverses():
    encoding, rng = Encoding(MIXED_SPACE), random.Random(0)
    for _ in range(50):
        params = MIXED_SPACE.sample_params(lambda distribution: distribution.sample(rng))
        assert encoding.decode(encoding.encode(params)) == pytest.approx(params)
    rows = np.random.default_rng(0).uniform(-1, 2, (50, encoding.column_count))
    for row in encoding.project(rows):
        assert encoding.encode(encoding.decode(row)) == pytest.approx(row)


def test_surrogate_retains_only_the_recent_and_the_best_trials():
    space = SearchSpace({"x": {"uniform": [0, 1]}})
    surrogate, records = Surrogate(space, ObjectiveSpec({"loss": 1}), Rungs(2, 1)), []
    for number in range(400):
        report = ReportRecord(1, 1, 0, 0, {"loss": number}, final=True)
        records.append(TrialRecord(number, {}, {}, state="complete", reports=[report]))
        surrogate.add_trial(records[-1], {"x": number / 400})
    retained = [record.number for record in records if record in surrogate]
    assert retained == [*range(BEST_TRIAL_COUNT), *range(400 - RECENT_TRIAL_COUNT, 400)]


def test_range_bounds_are_decoded_exactly():
    encoding = Encoding(SearchSpace({"rate": {"log": [1e-3, 0.3]}}))
    assert [encoding.decode(np.array([bound]))["rate"] for bound in (0.0, 1.0)] == [1e-3, 0.3]


def test_params_far_from_every_trial_have_a_high_predicted_cost():
    regressor = CurveRegressor(np.array([True]), COST_PRIOR_MEAN)
    observations = Observations(np.array([[0.0], [0.1], [0.2]]), np.arange(3), np.ones(3))
    regressor.fit(observations, np.array([3.0, 1.0, 2.0]), should_tune=False)
    candidates = Observations(np.array([[0.1], [9.0]]), np.full(2, -1), np.ones(2))
    (near_cost, far_cost), _ = regressor.predict(candidates)
    assert near_cost < 0 < 0.5 < far_cost


def test_correlation_is_low_if_the_order_reverses_only_at_the_end():
    def compute_loss(x, epoch, rng):
        return 0.3 - 0.01 * x + (0.3 + 0.2 * x) * (1 - epoch / 52) ** 0.7

    assert estimate_first_rung_correlation(compute_loss) < 0.5
