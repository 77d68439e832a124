import math

import numpy as np
import pytest
from scipy import stats

from sweep.stages.promotion_policy import ReferenceModel
from sweep.stages.user_models.comparison import compare_scores
from sweep.stages.user_models.scores import ModelScores, RunScore, select_samples


def create_scores(values, samples=(), direction=1, trial_count=1):
    """Return the scores of a model that has one of `values` for each seed."""
    return ModelScores(
        directions={"loss": direction},
        runs={
            f"seed_{seed}": {"loss": RunScore(value=value, samples=list(samples))}
            for seed, value in enumerate(values)
        },
        trial_count=trial_count,
    )


def create_sample_scores(samples, **options):
    return create_scores([np.nanmean(samples)], samples, **options)


def compare(challenger, champion):
    reference = ReferenceModel("version 1", champion.model_dump_json().encode())
    return compare_scores(challenger.model_dump_json().encode(), reference)


def get_interval(decision):
    (interval,) = decision.evidence["loss"]["intervals"]
    return interval["low"], interval["high"]


@pytest.mark.parametrize(
    ("score", "direction", "should_promote"),
    [(1, 1, True), (2, 1, False), (3, 1, False), (3, -1, True), (1, -1, False)],
)
def test_single_scores_are_compared_without_claiming_significance(score, direction, should_promote):
    decision = compare(*(create_scores([value], direction=direction) for value in (score, 2)))
    assert decision.should_promote is should_promote
    assert "may be noise" in decision.reason and "CI" not in decision.reason


@pytest.mark.parametrize("create", [create_scores, create_sample_scores])
@pytest.mark.parametrize("trial_count", [1, 10])
def test_paired_interval_is_that_of_scipy(create, trial_count):
    challenger, champion = [1.0, 5.1, 8.9, 3.0], [1.5, 5.5, 9.6, 3.4]
    decision = compare(create(challenger, trial_count=trial_count), create(champion))
    expected = stats.ttest_rel(challenger, champion).confidence_interval(1 - 0.05 / trial_count)
    assert get_interval(decision) == pytest.approx(expected)
    assert decision.should_promote is bool(expected.high < 0)


def test_one_lucky_score_does_not_beat_a_champion_with_several_seeds():
    decision = compare(create_scores([1.8]), create_scores([1, 2, 3]))
    expected = stats.ttest_ind([1.8], [1, 2, 3]).confidence_interval()
    assert get_interval(decision) == pytest.approx(expected) and not decision.should_promote


def test_seeds_must_agree_with_the_samples():
    challenger, champion = create_scores([1, 2.9], [1, 2, 3]), create_scores([3, 3], [2, 3, 4])
    assert not compare(challenger, champion).should_promote


@pytest.mark.parametrize(
    ("challenger", "expected_reason"),
    [
        (create_sample_scores([0, 0]), "different data, with 2 and 3 samples"),
        (create_sample_scores([0, 0, math.nan]), "finite value for 1 sample"),
        (create_sample_scores([9, 9, 9], direction=-1), "the champion minimises loss"),
    ],
)
def test_scores_that_were_measured_differently_are_not_compared(challenger, expected_reason):
    decision = compare(challenger, create_sample_scores([1, 2, 3]))
    assert not decision.should_promote and expected_reason in decision.reason


@pytest.mark.parametrize(
    ("loss", "speed", "should_promote"), [(1, 5, True), (1, 4, False), (2, 5, False)]
)
def test_with_two_objectives_the_challenger_must_dominate(loss, speed, should_promote):
    def create(**values):
        run = {name: RunScore(value=value) for name, value in values.items()}
        fields = {"directions": {"loss": 1, "speed": -1}, "runs": {"seed_0": run}}
        return create_scores([0]).model_copy(update=fields)

    decision = compare(create(loss=loss, speed=speed), create(loss=2, speed=5))
    assert decision.should_promote is should_promote


def test_best_of_many_equal_models_is_rarely_promoted():
    rng, trial_count, repetition_count = np.random.default_rng(0), 30, 300
    by_samples = by_seeds = 0
    for _ in range(repetition_count):
        champion, *trials = rng.normal(size=(trial_count + 1, 40))
        winner = create_sample_scores(min(trials, key=np.mean), trial_count=trial_count)
        by_samples += compare(winner, create_sample_scores(champion)).should_promote
        finalists = sorted((scores[:3] for scores in trials), key=lambda scores: scores[0])[:2]
        winner = create_scores(min(finalists, key=np.mean), trial_count=trial_count)
        by_seeds += compare(winner, create_scores(champion[:3])).should_promote
    assert max(by_samples, by_seeds) < 0.025 * repetition_count


def test_only_a_distribution_of_the_objective_is_paired():
    distributions = {"gradient norm": [5, 7], "error": [1, 3, math.nan]}
    assert select_samples(distributions, "loss", 2)[:2] == [1, 3]
    assert select_samples(distributions, "loss", 2.1) == []
    assert select_samples(distributions | {"loss": [0, 9]}, "loss", 2) == [0, 9]
