"""Tests of a decomposer's comparison with one reference model on the gate split."""

import numpy as np
import pandas as pd
import pytest

from sweep.stages.decomposition.comparison import Comparison, summarise_comparisons
from sweep.stages.decomposition.promotion import check_gate_comparison
from sweep.stages.decomposition.scores import SampleScores

MARGIN = 0.1


def create_scores(level, seed, **metrics):
    """Return 16 WHDR scores: `level`, plus a difficulty that all models share, plus noise."""
    difficulty = np.random.default_rng(0).uniform(0, 0.2, 16)
    noise = np.random.default_rng(seed).normal(0, 0.01, 16)
    columns = {"whdr_unequal": 0.3, "chroma": 0.9, "residual": 0.01, "seconds": 1} | metrics
    table = pd.DataFrame({"whdr_ratio": level + difficulty + noise, **columns})
    return SampleScores("whdr_ratio", 0.2, table)


def create_stack_scores(level, seed):
    table = create_scores(level, seed).table.rename(columns={"whdr_ratio": "stack_error"})
    return SampleScores("stack_error", None, table.assign(group=["a"] * 12 + ["b"] * 4))


def compare_on_benchmark(candidate, reference):
    return Comparison(candidate, reference, candidate, reference, MARGIN)


PHOTO_SCORES = create_scores(0.2, 3, whdr_unequal=0.4)


@pytest.mark.parametrize(
    ("level", "metrics", "should_promote", "reason"),
    [
        (0.07, {}, True, "better"),
        (0.10, {}, False, "not distinguishable"),
        (0.13, {}, False, "worse"),
        (0.07, {"whdr_unequal": 0.6}, False, "whdr_unequal rose"),
        (0.07, {"chroma": 0.3}, False, "chroma fell"),
        (0.07, {"residual": 0.2}, False, "residual rose"),
    ],
)
def test_promotion_requires_a_significant_gain_without_flattening(
    level, metrics, should_promote, reason
):
    comparison = compare_on_benchmark(create_scores(level, 1, **metrics), create_scores(0.10, 2))
    decision = check_gate_comparison(comparison, "version 1", PHOTO_SCORES)
    assert decision.should_promote is should_promote and reason in decision.reason


def test_the_summary_names_only_the_unbeaten_reference_in_at_most_two_lines():
    candidate = create_scores(0.10, 1)
    comparisons = {
        "the initial model": compare_on_benchmark(candidate, create_scores(0.07, 3)),
        "the shipped model": compare_on_benchmark(candidate, create_scores(0.15, 2)),
    }
    result = summarise_comparisons("train-0", comparisons, "test")
    assert not result.improved
    assert [evidence["won"] for evidence in result.evidence.values()] == [False, True]
    assert result.text.startswith("No trial beat the initial model: train-0 is not significantly")
    assert len(result.text) <= 2 * 80


@pytest.mark.parametrize(("benchmark_level", "is_improvement"), [(0.11, True), (0.14, False)])
def test_a_gain_on_stacks_counts_only_within_the_benchmark_margin(benchmark_level, is_improvement):
    comparison = Comparison(
        create_stack_scores(0.5, 1),
        create_stack_scores(0.7, 2),
        create_scores(benchmark_level, 3),
        create_scores(0.10, 4),
        MARGIN,
    )
    result = summarise_comparisons("train-0", {"the initial model": comparison}, "test")
    decision = check_gate_comparison(comparison, "the initial model", PHOTO_SCORES)
    assert decision.should_promote is result.improved is is_improvement
    assert result.text.startswith(
        "The best trial, train-0, beat the initial model"
        if is_improvement
        else "No trial beat the initial model: train-0 exceeds benchmark_margin"
    )
