"""The three-sentence outcome summary, on searches with known results."""

import json
from dataclasses import replace

import pytest
from scipy import stats

from sweep.analysis.improvement import summarize_outcome
from sweep.reporting.page_builder import render_html_report
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.stage_summary import ComparisonResult, Improvement
from sweep.stages.seed_replication import compute_gain_over_seeds
from sweep.study.migrations import parse_stage_summary
from tests.helpers.synthetic_results import (
    create_1d_search,
    create_search_group,
    create_search_result,
    create_sweep_summary,
    create_trial,
)


def summarize(result, state="finished", **details):
    return summarize_outcome(create_search_group(result, **details), state)


def load_legacy_improvement(score, reference_name, reference_score):
    """Return the improvement in a stage summary that release 0.1 stored."""
    gain = {"score": score, "start": reference_name, "start_score": reference_score}
    gain |= {"basis": "", "interval": None, "level": 0.95, "objection": ""}
    winner = {"gain": gain, "command": "", "caution": "", "training": "", "training_settings": {}}
    stored = {"findings": [], "metrics": {}, "stage": None, "winner": winner}
    return parse_stage_summary(json.dumps(stored).encode()).best_trial.improvement


def test_improvement_is_measured_from_the_best_baseline_in_the_objectives_direction():
    trials = [
        create_trial({"x": 0}, 0.5, label="weak"),
        create_trial({"x": 1}, 0.8, label="default"),
        create_trial({"x": 2}, 0.9),
    ]
    outcome = summarize(create_search_result(trials, direction=-1))
    assert outcome.best_trial == "The best of 3 trials is f-2, with x=2."
    assert "0.9, versus 0.8 for the baseline (f-1 default): 12% higher" in outcome.comparison
    assert "may be noise" in outcome.comparison and outcome.significance == "untested"


@pytest.mark.parametrize("losses", [(1, 2, 3), (900, 1, 3), (1, 1, 1), (1,)])
@pytest.mark.parametrize("is_legacy", [False, True])
def test_no_improvement_is_claimed_without_a_baseline(losses, is_legacy):
    result = create_search_result([create_trial({"x": x}, loss) for x, loss in enumerate(losses)])
    improvement = load_legacy_improvement(1, "the first result (f-0)", 900) if is_legacy else None
    outcome = summarize(result, improvement=improvement)
    assert outcome.best_trial.startswith("The best of")
    assert f"is f-{losses.index(1)}" in outcome.best_trial
    assert outcome.comparison == "Its loss is 1; there is no baseline to compare with."
    assert outcome.recommendation.startswith("Use this trial")
    assert outcome.significance == "no_reference"
    assert "first result" not in render_html_report(create_sweep_summary(result))


def test_failed_baseline_is_not_replaced_by_the_first_complete_trial():
    trials = [
        create_trial({"x": 0}, state="failed", label="default"),
        create_trial({"x": 1}, 9.0),
        create_trial({"x": 2}, 1.0),
    ]
    outcome = summarize(create_search_result(trials))
    assert outcome.comparison == "Its loss is 1; no baseline has a usable result to compare with."


@pytest.mark.parametrize("sampled_loss", [1.0, 1.5])
@pytest.mark.parametrize("is_legacy", [False, True])
def test_unbeaten_baseline_is_reported_with_its_default_settings(sampled_loss, is_legacy):
    trials = [
        create_trial({}, 1.0, label="default"),
        create_trial({"x": 2}, sampled_loss),
        create_trial({"x": 3}, 9.0),
    ]
    stored = load_legacy_improvement(sampled_loss, "the baseline (f-0 default)", 1.0)
    result = create_search_result(trials, defaults={"x": 7})
    outcome = summarize(result, improvement=stored if is_legacy else None)
    assert outcome.best_trial == (
        "No trial beat the baseline, so the best of 3 trials is f-0 default, with x=7."
    )
    assert f"he runner-up's loss is {sampled_loss:g}, versus 1" in outcome.comparison
    assert ("No gain" if sampled_loss == 1 else "there is no improvement") in outcome.comparison
    assert outcome.recommendation.startswith("Keep the baseline")


@pytest.mark.parametrize(
    ("interval", "expected_opening", "expected_significance"),
    [
        ([-0.3, -0.1], "The best", "significant"),
        ([-0.5, 0.1], "No trial significantly beat", "not significant"),
    ],
)
def test_improvement_is_significant_only_if_its_interval_excludes_zero(
    interval, expected_opening, expected_significance
):
    improvement = Improvement(0.8, "the old model", 1.0, interval=interval)
    outcome = summarize(create_1d_search([1, 2], float), improvement=improvement)
    assert outcome.best_trial.startswith(expected_opening)
    assert f"20% lower, which is {expected_significance}" in outcome.comparison


def test_best_trial_must_beat_every_reference_within_the_benchmark_margin():
    evidence = {"won": True, "difference": [-1, -2, -0.5], "score": 1, "rival_score": 2}
    evidence_by_model = {
        "model A": evidence | {"past_margin": False},
        "model B": evidence | {"won": False, "past_margin": True},
    }
    comparison = ComparisonResult(False, "", "loss", "test", evidence_by_model)
    group = replace(create_search_group(create_1d_search([1], float)), comparison=comparison)
    outcome = summarize_outcome(group, "finished")
    assert outcome.best_trial.startswith("No trial beat model B")
    assert "exceeds benchmark_margin" in outcome.comparison


def test_violated_constraint_is_named_if_no_trial_is_feasible():
    outcome = summarize(create_1d_search([1, 2], float, constraints={"loss": {"max": 0.5}}))
    assert outcome.best_trial == "Every complete trial violates a constraint (loss <= 0.5)."


def test_best_trial_of_a_running_sweep_is_provisional():
    assert "so far" in summarize(create_1d_search([2, 1], float), "running").best_trial


def test_interval_over_seeds_matches_students_t_test():
    baseline_losses, candidate_losses = [2.0, 2.4, 2.3], [1.0, 1.5, 1.1]
    baseline_runs = [create_trial({"x": 0}, loss) for loss in baseline_losses]
    candidate_runs = [create_trial({"x": 1}, loss) for loss in candidate_losses]
    result = create_search_result([baseline_runs[0], candidate_runs[0]], finalists=(1, 0))
    assert compute_gain_over_seeds(result, [candidate_runs, baseline_runs]) is None
    baseline_runs[0].label = "default"
    improvement = compute_gain_over_seeds(result, [candidate_runs, baseline_runs])
    expected = stats.ttest_ind(candidate_losses, baseline_losses).confidence_interval()
    assert improvement.interval == pytest.approx(list(expected))
    assert "(f-0 default)" in improvement.reference_name and improvement.reference_is_baseline
    assert "which is significant" in summarize(result, improvement=improvement).comparison


@pytest.mark.parametrize("sampled_loss", [0.25, 0.25 - 1e-9])
def test_tie_with_the_baseline_is_no_gain_even_if_an_external_reference_is_beaten(sampled_loss):
    trials = [create_trial({}, 0.25, label="default"), create_trial({"x": 2}, sampled_loss)]
    result = create_search_result(trials)
    outcome = summarize(result)
    assert outcome.comparison.startswith("No gain: ") and "%" not in outcome.comparison
    assert outcome.recommendation.startswith("Keep the baseline")
    improvement = Improvement(0.3, "the old model", 2.5, interval=[-3, -1])
    assert summarize(result, improvement=improvement).best_trial.startswith("No gain over the")


def test_scores_of_a_built_in_stage_name_their_splits():
    evidence = {"won": True, "difference": [-1, -2, -0.5], "score": 0.636, "rival_score": 2}
    against = {"the model": evidence | {"past_margin": False}}
    comparison = ComparisonResult(True, "", "loss", "test", against, "12 test scenes")
    result = create_1d_search([0.608], float)
    group = replace(create_search_group(result), comparison=comparison, split="select")
    outcome = summarize_outcome(group, "finished")
    assert "loss 0.608 on the select split" in outcome.best_trial
    assert outcome.comparison.startswith("On 12 test scenes (held out), its loss is 0.636, ")


def test_winner_without_a_baseline_is_described_by_its_mean_over_seeds():
    means = {1: {"loss/mean": 2.5}, 0: {"loss/mean": 4.0}}
    outcome = summarize(create_1d_search([1, 2], float, finalists=(1, 0), finalist_metrics=means))
    assert "is f-1" in outcome.best_trial
    assert outcome.comparison.startswith("Its loss is 2.5, averaged over its seeds")


@pytest.mark.parametrize(
    ("sizes", "split", "expected"),
    [
        ((2, 1), "", "No single trial is best: 2 of 2 trials"),
        ((1, 2), "", "The best of 2 trials is f-0"),
        ((2, 1), "select", "The best of 2 trials is f-0"),
    ],
)
def test_two_objectives_have_a_winner_only_if_it_dominates_or_is_registered(sizes, split, expected):
    result = create_1d_search([1, 2], float)
    for record, size in zip(result.records, sizes, strict=True):
        record.reports[0].metrics["size"] = size
    result = replace(result, objective_spec=ObjectiveSpec({"loss": 1, "size": 1}))
    group = replace(create_search_group(result), split=split)
    assert summarize_outcome(group, "finished").best_trial.startswith(expected)
