"""The page that lists all sweeps."""

import time
from urllib.parse import quote

from dashboards.live_pages import Link, Toolbar, render_live_page
from dashboards.page_model import Block, Cell, Page, Table
from ipd.errors import InputError
from sweep.analysis.eta import estimate_remaining_seconds
from sweep.reporting.summary_builder import get_compared_stages
from sweep.results.formatting import (
    format_best_scores,
    format_count,
    format_duration,
    format_trial_counts,
)
from sweep.results.records import SearchResult
from sweep.study.reader import StoredSweep, require_header
from sweep.web.sweep_cache import SweepCache
from sweep.web.urls import SWEEP_PREFIX

HOME_LINK = Link("All sweeps", "/")
COLUMNS = ["sweep", "state", "time left", "progress", "best", "last started"]
VISIBLE_ROW_COUNT = 50
LOAD_TIMEOUT_S = 1
"""After this time, a request leaves the trials of further inactive sweeps to the next request."""


def get_current_search(sweep: StoredSweep) -> SearchResult | None:
    """Return the first search that has a running trial, or else the search that started last."""
    searches = list(sweep.searches.values())
    running = (result for result in searches if result.filter_by_state("running"))
    return next(running, searches[-1] if searches else None)


def _build_result_cells(sweep: StoredSweep, state: str) -> list[Cell]:
    """Return the cells `time left`, `progress` and `best`."""
    if (current := get_current_search(sweep)) is None:
        return [Cell("")] * 3
    seconds = estimate_remaining_seconds(current, current.seconds) if state == "running" else None
    stages = get_compared_stages(sweep)
    best_scores = (
        f"{stage}: {format_best_scores(result)}" if len(stages) > 1 else format_best_scores(result)
        for stage, result in stages.items()
        if result.get_best_trial()
    )
    return [
        Cell(format_duration(max(1, seconds)), seconds) if seconds else Cell(""),
        Cell(format_trial_counts(current)),
        Cell("; ".join(best_scores)),
    ]


class HomePage:
    """Renders the list of sweeps. It reads the trials of a sweep that is not running only once."""

    def __init__(self, cache: SweepCache) -> None:
        self._cache, self._storage = cache, cache.storage
        self._inactive_cells: dict[tuple[str, float], list[Cell]] = {}
        """The result cells by sweep name and start time."""

    def _build_row(self, name: str, deadline: float) -> list[Cell]:
        header = require_header(self._storage, name)
        state, key = StoredSweep(name, self._storage, header, {}).state, (name, header.start_time)
        if state == "running":
            self._inactive_cells.pop(key, None)
            cells = _build_result_cells(self._cache.load(name), state)
        else:
            if key not in self._inactive_cells and time.monotonic() < deadline:
                sweep = StoredSweep.open(name, self._storage)
                self._inactive_cells[key] = _build_result_cells(sweep, state)
            cells = self._inactive_cells.get(key, [Cell(""), Cell("loading…"), Cell("")])
        start_text = time.strftime("%Y-%m-%d %H:%M", time.localtime(header.start_time))
        name_cell, state_cell = Cell(name, link=quote(name)), Cell(state.partition(":")[0])
        return [name_cell, state_cell, *cells, Cell(start_text, header.start_time)]

    def render(self) -> bytes:
        """Return the page, with the running sweeps first and then the most recent."""
        rows, deadline = [], time.monotonic() + LOAD_TIMEOUT_S
        for name in reversed(self._storage.list_sweep_names()):
            try:
                rows.append(self._build_row(name, deadline))
            except InputError as error:  # It has a newer format, or has just been deleted.
                texts = (name, "unreadable", "", str(error), "", "")
                rows.append(list(map(Cell, texts)))
        rows.sort(key=lambda row: row[1].text != "running")
        running_count = sum(row[1].text == "running" for row in rows)
        summary = (
            f"{format_count(len(rows), 'sweep')}, {running_count} running. "
            "The time left and the progress are those of a sweep's current stage."
            if rows
            else "There is no sweep yet. Start one with `sweep run`, and it will appear here."
        )
        blocks = [Block("trials", table=Table(COLUMNS, rows, VISIBLE_ROW_COUNT))] if rows else []
        page = Page("Sweeps", "", "", (summary,), "", blocks, {}, has_image_terms=False)
        toolbar = Toolbar([HOME_LINK], [Link("MLflow", "/mlflow")])
        return render_live_page("home", page, toolbar, SWEEP_PREFIX)
