"""Prediction of a trial's length, in reports, from its settings and the complete trials.

A *length setting* is an integer setting, such as `epochs`, that matches the length of every
complete trial.
"""

from ipd.config.nested_dict import flatten_dict
from sweep.results.records import TrialRecord

MAX_REPORTS_PER_UNIT = 3
"""A length setting is recognised if each unit of it produces at most this many reports."""


def count_scored_reports(record: TrialRecord) -> int:
    """Count the reports of `record`, excluding a last report that has no metrics."""
    return len(record.reports) - bool(record.reports and not record.reports[-1].metrics)


def _count_intermediate_reports(record: TrialRecord) -> int:
    return len(record.reports) - bool(record.reports and record.reports[-1].final)


def _get_integer_settings(record: TrialRecord) -> dict[str, float]:
    return {
        name: value
        for name, value in flatten_dict(record.settings).items()
        if type(value) in (int, float) and value >= 1 and value % 1 == 0
    }


def _matches_length(value: float, record: TrialRecord) -> bool:
    """Return whether `value` matches the report count or the last step of `record`."""
    count = count_scored_reports(record)
    if any(abs(count - factor * value) <= 1 for factor in range(1, MAX_REPORTS_PER_UNIT + 1)):
        return True
    return any(value - report.step in (0, 1) for report in record.reports[-2:])


def find_length_settings(record: TrialRecord) -> dict[str, float]:
    """Return the integer settings of complete `record` that match its length, such as `epochs`."""
    values = _get_integer_settings(record)
    return {name: value for name, value in values.items() if _matches_length(value, record)}


def may_be_longer(record: TrialRecord, peer: TrialRecord) -> bool:
    """Return whether a possible length setting of unfinished `peer` is larger in `record`."""
    values = _get_integer_settings(record)
    return any(
        values.get(name, 0) > peer_value and MAX_REPORTS_PER_UNIT * peer_value >= len(peer.reports)
        for name, peer_value in _get_integer_settings(peer).items()
    )


class TrialLengths:
    """Learns the length settings of a search, and predicts trial lengths from them."""

    def __init__(self) -> None:
        self._reference: TrialRecord | None = None
        """The latest complete trial."""
        self._max_values: dict[str, float] = {}
        """For each length setting, its largest value in a complete trial."""
        self._end_counts: set[int] = set()
        self._scored_counts: set[int] = set()
        self._max_intermediate_count = 0

    def add_complete(self, record: TrialRecord) -> None:
        values = find_length_settings(record)
        candidates = values if self._reference is None else self._max_values
        self._max_values = {
            name: max(max_value, values[name])
            for name, max_value in candidates.items()
            if name in values
        }
        self._reference = record
        intermediate_count = _count_intermediate_reports(record)
        self._scored_counts.add(count_scored_reports(record))
        self._end_counts |= {count_scored_reports(record), intermediate_count}
        self._max_intermediate_count = max(self._max_intermediate_count, intermediate_count)

    @property
    def is_known(self) -> bool:
        """Whether at least one trial has completed."""
        return self._reference is not None

    def _compute_differences(self, record: TrialRecord) -> list[int]:
        """Return, per length setting, how many more reports `record` makes than the reference."""
        if self._reference is None or not self._max_values:
            return []
        values, reference_values = map(_get_integer_settings, (record, self._reference))
        differences = []
        for name in self._max_values.keys() & values.keys():
            slope = count_scored_reports(self._reference) / reference_values[name]
            reports_per_unit = round(slope) or slope
            differences.append(round(reports_per_unit * (values[name] - reference_values[name])))
        return differences

    def predict_length(self, record: TrialRecord) -> int | None:
        """Return the full length of `record`, or None if it has no length setting."""
        if not (differences := self._compute_differences(record)):
            return None
        assert self._reference is not None
        return max(1, len(self._reference.reports) + max(differences, key=abs))

    def list_plausible_lengths(self, record: TrialRecord, reached_count: int) -> set[int]:
        """Return the values of `count_scored_reports` that `record` can be expected to end with.

        The set is empty if no trial has completed, or if no complete trial made as many
        intermediate reports as `reached_count`, which `record` is known to have made.
        """
        if differences := self._compute_differences(record):
            assert self._reference is not None
            reference_count = count_scored_reports(self._reference)
            return {reference_count + difference for difference in differences}
        return self._scored_counts if reached_count <= self._max_intermediate_count else set()

    def may_be_at_end(self, record: TrialRecord) -> bool:
        """Return whether the latest report of `record` may be its last."""
        if not (differences := self._compute_differences(record)):
            return len(record.reports) in self._end_counts
        assert self._reference is not None
        end_count = _count_intermediate_reports(self._reference) + max(differences, key=abs)
        return len(record.reports) >= end_count

    def is_longest(self, record: TrialRecord) -> bool:
        """Return whether `record` is longer than every complete trial."""
        values = _get_integer_settings(record) if self._max_values else {}
        return any(values.get(name, 0) > value for name, value in self._max_values.items())
