"""Accounting for a search's `total_reports` and `minutes` budgets."""

import math
from collections.abc import Callable

from sweep.results.records import TrialRecord
from sweep.spec.stage_config import StageConfig


class Budget:
    """Tracks the reports and the time that a search has consumed."""

    def __init__(self, config: StageConfig, get_elapsed_seconds: Callable[[], float]) -> None:
        self.total_reports = config.total_reports or math.inf
        self.unfinished_trials: dict[int, TrialRecord] = {}
        """The running and paused trials, by trial number."""
        self.discarded_report_count = 0
        """The number of reports from attempts that resumption verification discarded."""
        self._total_seconds = 60 * (config.minutes or math.inf)
        self._get_elapsed_seconds = get_elapsed_seconds
        self._finished_report_count = 0
        self._finished_seconds = 0.0

    def update(self, record: TrialRecord) -> None:
        """Account for `record`. Call when the trial is added, and exactly once when it ends."""
        self.unfinished_trials[record.number] = record
        if record.has_ended:
            del self.unfinished_trials[record.number]
            self._finished_report_count += len(record.reports)
            self._finished_seconds += record.seconds

    @property
    def report_count(self) -> int:
        """The number of reports consumed so far, including discarded ones."""
        unfinished_count = sum(len(record.reports) for record in self.unfinished_trials.values())
        return self._finished_report_count + self.discarded_report_count + unfinished_count

    @property
    def spent_fraction(self) -> float:
        """The larger of the consumed fractions of `total_reports` and of `minutes`."""
        time_fraction = self._get_elapsed_seconds() / self._total_seconds
        return max(self.report_count / self.total_reports, time_fraction)

    def has_time_for(self, report_count: int) -> bool:
        """Return whether one trial can make `report_count` more reports at the mean rate so far."""
        if self._total_seconds == math.inf:
            return True
        unfinished_seconds = sum(record.seconds for record in self.unfinished_trials.values())
        trial_seconds = self._finished_seconds + unfinished_seconds
        required_seconds = report_count * trial_seconds / max(1, self.report_count)
        return self._get_elapsed_seconds() + required_seconds < self._total_seconds
