"""Estimates of a search's remaining time."""

import statistics

from sweep.results.formatting import format_duration
from sweep.results.records import SearchResult, TrialRecord

MAX_RUNNING_PROGRESS = 0.9
"""The maximum fraction of a running trial that counts as done."""


def estimate_remaining_seconds(result: SearchResult, elapsed_s: float) -> float | None:
    """Extrapolate the remaining time from the throughput so far.

    The throughput includes the effects of pruning, shard generation and other overheads.

    Args:
        result: The search's trials and budgets.
        elapsed_s: The search's wall-clock time so far.

    Returns:
        The seconds until the first budget is exhausted, or None if no trial has made progress.
    """
    inactive = [record for record in result.records if record.state != "running"]
    mean_trial_s = statistics.fmean(record.seconds for record in inactive) if inactive else 0

    def estimate_progress(record: TrialRecord) -> float:
        if mean_trial_s:
            return record.seconds / mean_trial_s
        return len(record.reports) / result.reports_per_trial if result.reports_per_trial else 0

    running_fractions = [
        min(MAX_RUNNING_PROGRESS, estimate_progress(record))
        for record in result.filter_by_state("running")
    ]
    done_count = len(inactive) + sum(running_fractions)
    if not done_count:
        return None
    remaining_s = max(0, result.budget - done_count) * elapsed_s / done_count
    if result.total_reports and (report_count := result.report_count):
        remaining_reports = max(0, result.total_reports - report_count)
        remaining_s = min(remaining_s, remaining_reports * elapsed_s / report_count)
    if result.minutes is None:
        return remaining_s
    # Trials that are running when the time budget expires are allowed to finish.
    drain_s = (len(running_fractions) - sum(running_fractions)) * elapsed_s / done_count
    return min(remaining_s, max(0, 60 * result.minutes - elapsed_s) + drain_s)


def format_remaining_time(result: SearchResult, elapsed_s: float) -> str:
    """Return a phrase such as "about 5 min left", or "" if there is no estimate."""
    seconds = estimate_remaining_seconds(result, elapsed_s)
    return f"about {format_duration(max(1, seconds))} left" if seconds else ""
