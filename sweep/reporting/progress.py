"""Progress output: a live table on a terminal, and plain log lines elsewhere."""

import time
from collections.abc import Collection, Iterable
from typing import Any, Protocol

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table

from sweep.analysis.eta import format_remaining_time
from sweep.results.formatting import (
    build_trial_rows,
    format_params,
    format_progress,
    format_scores,
    format_trial_counts,
    format_value,
)
from sweep.results.ranking import rank_leading_first
from sweep.results.records import SearchResult, TrialRecord

REFRESH_INTERVAL_S = 0.5
REFRESH_INTERVAL_PER_TRIAL_S = 1e-4
"""A refresh iterates over all trials, so the interval grows with their number."""
HEARTBEAT_INTERVAL_S = 20
"""Without a live table, the search's status is logged after this long without other output."""
SMALL_SEARCH_TRIALS = 20
"""Every trial of a search up to this size is logged. Larger searches are rate-limited."""
TRIAL_LOG_INTERVAL_S, TASK_LOG_INTERVAL_S = 2, 5
MAX_BEST_ROWS, MAX_RUNNING_ROWS, MAX_LOGGED_STEPS = 5, 10, 4
NON_TERMINAL_WIDTH = 160


def create_console(*, stderr: bool = False) -> Console:
    """Create a console that prints user text literally, without markup or highlighting."""
    console = Console(
        stderr=stderr, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    if not console.is_terminal:
        console.width = NON_TERMINAL_WIDTH
    return console


def build_table(rows: Iterable[dict[str, Any]]) -> Table:
    """Build a terminal table whose columns are the keys of the first row."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        if not table.columns:
            for name in row:
                table.add_column(name, overflow="fold")
        table.add_row(*map(format_value, row.values()))
    return table


class ProgressDisplay(Protocol):
    """A destination for progress output."""

    is_live: bool
    """Whether the display can redraw a table in place."""

    def log(self, line: str) -> None:
        """Print a permanent line."""

    def draw(self, title: str, rows: list[dict[str, Any]]) -> None:
        """Replace the live table."""

    def clear(self) -> None:
        """Remove the live table."""


class TerminalDisplay:
    """A `ProgressDisplay` that writes to standard error."""

    def __init__(self) -> None:
        self._console = create_console(stderr=True)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self.is_live = self._console.is_terminal

    def log(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def draw(self, title: str, rows: list[dict[str, Any]]) -> None:
        table = build_table(rows)
        table.title, table.title_justify = title, "left"
        self._live.start()
        self._live.update(table if rows else title, refresh=True)

    def clear(self) -> None:
        self._live.stop()


class ProgressReporter:
    """Formats a sweep's progress and sends it to a display at a limited rate."""

    def __init__(self, display: ProgressDisplay) -> None:
        self._display = display
        self._last_refresh_time = self._last_log_time = 0.0
        self._last_wait_reason = self._remaining_time = self._last_task_line = ""

    def _get_seconds_since_log(self) -> float:
        return time.monotonic() - self._last_log_time

    def log(self, line: str) -> None:
        """Print a permanent line."""
        self._display.log(line)
        self._last_log_time = time.monotonic()

    def show_search(
        self,
        result: SearchResult,
        active: Collection[int],
        wait_reason: str,
        pending_count: int,
        elapsed_s: float,
    ) -> None:
        """Refresh a search's progress, unless it was refreshed recently.

        Args:
            result: The search's trials so far.
            active: The numbers of the trials that are running on a worker.
            wait_reason: What the search is waiting for, or "".
            pending_count: The number of items that it is waiting for, or 0 if not applicable.
            elapsed_s: The search's wall-clock time so far.
        """
        interval_s = max(REFRESH_INTERVAL_S, len(result.records) * REFRESH_INTERVAL_PER_TRIAL_S)
        if time.monotonic() - self._last_refresh_time < interval_s:
            return
        self._last_refresh_time = time.monotonic()
        self._remaining_time = format_remaining_time(result, elapsed_s)
        running = [result.records[number] for number in sorted(active)]
        wait_status = f"{wait_reason}, {pending_count} remaining" if pending_count else wait_reason
        parts = [format_trial_counts(result), self._remaining_time, wait_status]
        title = "; ".join(filter(None, parts))
        if self._display.is_live:
            records = rank_leading_first(result)[:MAX_BEST_ROWS] + running[:MAX_RUNNING_ROWS]
            self._display.draw(title, build_trial_rows(result, records))
            return
        if wait_reason and wait_reason != self._last_wait_reason:
            self.log(f"{result.short_name}: {wait_status}")
        elif self._get_seconds_since_log() > HEARTBEAT_INTERVAL_S:
            steps = [
                f"{result.format_trial_name(record)} at step {record.reports[-1].step}"
                for record in running
                if record.reports
            ]
            self.log("; ".join([title, *steps[:MAX_LOGGED_STEPS]]))
        self._last_wait_reason = wait_reason

    def show_tasks(self, title: str, done_count: int, total_count: int) -> None:
        """Show the progress of work outside a search, such as final scoring."""
        line = f"{title}: {done_count:,} of {total_count:,}" if total_count else title
        if self._display.is_live:
            self._display.draw(line, [])
        elif line != self._last_task_line and self._get_seconds_since_log() > TASK_LOG_INTERVAL_S:
            self._last_task_line = line
            self.log(line)

    def log_finished_trial(self, result: SearchResult, record: TrialRecord) -> None:
        """Log a trial's error, or its scores if there is no live table."""
        prefix = f"{result.format_trial_name(record)} {record.state}"
        is_small_search = result.budget <= SMALL_SEARCH_TRIALS
        is_due = is_small_search or self._get_seconds_since_log() > TRIAL_LOG_INTERVAL_S
        if record.error:
            self.log(f"{prefix}: {record.error}")
        elif is_due and not self._display.is_live:
            suffix = f"  ({self._remaining_time})" if self._remaining_time else ""
            scores = format_scores(result, record) if record.scored_report else "no score"
            if record.scored_report and result.objective_spec.aggregate == "best":
                scores += f" {format_progress(result, record)}"
            self.log(f"{prefix}: {scores}  {format_params(record)}{suffix}")

    def clear(self) -> None:
        """Remove the live table and discard the time estimate."""
        self._remaining_time = ""
        self._display.clear()
