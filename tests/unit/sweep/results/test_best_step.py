import pytest

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord


def create_record(*reports):
    """Each of `reports` is a dict of metrics, whose `epoch` is also its step."""
    records = [
        ReportRecord(index, metrics.get("epoch", index), 0, 0, metrics)
        for index, metrics in enumerate(reports, 1)
    ]
    spec = ObjectiveSpec({"gain": -1}, aggregate="best")
    return TrialRecord(0, {}, {}, reports=records, objective_spec=spec)


@pytest.mark.parametrize("has_epoch", [False, True])
@pytest.mark.parametrize("names", [("gain", "size"), ("size", "gain")])
def test_metrics_in_separate_reports_are_taken_from_the_same_step(names, has_epoch):
    steps = [{"gain": 1, "size": 10}, {"gain": 3, "size": 20}, {"gain": 2, "size": 30}]
    reports = [
        {name: step[name]} | ({"epoch": epoch} if has_epoch else {})
        for epoch, step in enumerate(steps)
        for name in names
    ]
    assert steps[1].items() <= create_record(*reports).metrics.items()


def test_the_first_of_equal_scores_wins_and_a_later_metric_is_kept():
    record = create_record({"gain": 3, "size": 1}, {"gain": 3, "size": 2}, {"seconds": 9})
    assert record.metrics == {"gain": 3, "size": 1, "seconds": 9}
    assert record.scored_report.index == 1
