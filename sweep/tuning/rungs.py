"""Rungs: the report counts at which the scheduler decides whether a trial continues."""

import statistics
from collections import deque

from sweep.results.records import TrialRecord
from sweep.tuning.trial_lengths import TrialLengths

FIRST_RUNG_FRACTION = 1 / 13
"""The fraction of a full trial's reports that a new trial makes, unless `uses_early_rung`."""
RUNG_GROWTH_FACTOR = 2
MAX_RUNG_FRACTION = 0.7
"""No rung lies beyond this fraction of a trial, since stopping there would save little."""
DEFAULT_TRIAL_LENGTH = 52
"""The number of reports that a full trial is assumed to make until one has completed."""
MIN_FULL_TRIALS = 5
"""The assumed length is shortened so that `total_reports` allows this many full trials."""
LENGTH_HISTORY_SIZE = 25


class Rungs:
    """Estimates the length of a full trial, in reports, and derives the rungs from it."""

    def __init__(
        self, grace: int, fixed_length: int | None, total_reports: int | None = None
    ) -> None:
        """If `fixed_length` is None, the length is estimated from the complete trials."""
        self.trial_lengths = TrialLengths()
        self.uses_early_rung = False
        """Whether the first rung is `early_rung`."""
        self._grace = grace
        self._default_length = DEFAULT_TRIAL_LENGTH
        if total_reports is not None:
            self._default_length = min(DEFAULT_TRIAL_LENGTH, total_reports // MIN_FULL_TRIALS)
        self._has_fixed_length = bool(fixed_length)
        self._recent_lengths = deque(
            [fixed_length] if fixed_length else [], maxlen=LENGTH_HISTORY_SIZE
        )
        self._max_report_count = 0

    def update(self, record: TrialRecord) -> None:
        self._max_report_count = max(self._max_report_count, len(record.reports))
        if record.state == "complete":
            self._recent_lengths.append(len(record.reports))
            if not self._has_fixed_length:
                self.trial_lengths.add_complete(record)

    @property
    def is_length_known(self) -> bool:
        return bool(self._recent_lengths)

    @property
    def typical_length(self) -> int:
        """The median length of the recent complete trials, or an estimate if there are none."""
        if self._recent_lengths:
            return statistics.median_high(self._recent_lengths)
        return max(self._default_length, 2 * self._max_report_count, 2 * self._grace)

    @property
    def max_length(self) -> int:
        return max(self._recent_lengths, default=self.typical_length)

    def _compute_rung(self, fraction: float) -> int:
        length = self.typical_length
        return min(max(self._grace, round(fraction * length)), length)

    @property
    def early_rung(self) -> int:
        """The rung before the default first rung."""
        return self._compute_rung(FIRST_RUNG_FRACTION / RUNG_GROWTH_FACTOR)

    @property
    def first_rung(self) -> int:
        return self.early_rung if self.uses_early_rung else self._compute_rung(FIRST_RUNG_FRACTION)

    def estimate_length(self, record: TrialRecord) -> int:
        """Return the full length of `record` by its settings, or else the typical length."""
        return self.trial_lengths.predict_length(record) or self.typical_length

    def find_next_rung(self, report_count: int, length: int | None = None) -> int | None:
        """Return the first rung after `report_count` in a trial of `length` reports, if any."""
        rung = self.first_rung
        while rung <= report_count:
            rung *= RUNG_GROWTH_FACTOR
        return rung if rung <= MAX_RUNG_FRACTION * (length or self.typical_length) else None

    def list_rungs(self, report_count: int) -> list[int]:
        """Return the rungs that a trial with `report_count` reports has reached."""
        length, rungs = max(report_count, self.typical_length), [0]
        while (rung := self.find_next_rung(rungs[-1], length)) and rung <= report_count:
            rungs.append(rung)
        return rungs[1:]
