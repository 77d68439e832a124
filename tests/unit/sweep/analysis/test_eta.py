"""The estimate of a search's remaining time."""

from sweep.analysis.eta import estimate_remaining_seconds
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, SearchResult, TrialRecord


def create_result(trials, **fields):
    """Return a search with a budget of 10 trials, from (state, report count) pairs."""
    report = ReportRecord(1, 1, 0, 10, {})
    records = [
        TrialRecord(number, {}, {}, state=state, reports=[report] * report_count)
        for number, (state, report_count) in enumerate(trials)
    ]
    return SearchResult("f", "f", ObjectiveSpec({}), records, "", 10, **fields)


def test_estimate_requires_a_known_trial_length():
    trials = [("running", 1)]
    assert estimate_remaining_seconds(create_result(trials), 10) is None
    assert estimate_remaining_seconds(create_result(trials, reports_per_trial=4), 10) == 390


def test_estimate_follows_the_rate_so_far_and_the_time_budget():
    trials = [("complete", 6), ("pruned", 2), ("running", 2)]
    assert estimate_remaining_seconds(create_result(trials), 100) == 300
    assert estimate_remaining_seconds(create_result(trials, minutes=2), 100) == 20 + 20
