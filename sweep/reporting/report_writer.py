"""Writing of a sweep's HTML report and MLflow views, periodically and when the sweep finishes."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ipd.files import write_atomically
from sweep import environment
from sweep.reporting.page_builder import DEFAULT_LIFETIME_S, render_html_report
from sweep.reporting.summary_builder import build_search_groups, build_sweep_summary
from sweep.study.reader import StoredSweep

if TYPE_CHECKING:
    from sweep.tracking.mirror import MlflowMirror

logger = logging.getLogger(__name__)

INITIAL_DELAY_S, MIN_INTERVAL_S = 3, 10
INTERVAL_PER_CPU_SECOND = 100
"""The interval after a refresh is this multiple of its CPU time, which caps the overhead at 1%."""
MAX_INTERVAL_GROWTH, LIFETIME_MARGIN_S = 4, 20
"""These bound the time until the next refresh, so that an open page can detect a killed driver."""
JOIN_TIMEOUT_S = 2


def get_report_path(name: str) -> Path:
    """Return the path of the HTML report of the sweep `name`."""
    return environment.get_sweep_home() / "reports" / f"{name}.html"


def render_report(sweep: StoredSweep, state: str, lifetime_s: float = DEFAULT_LIFETIME_S) -> bytes:
    """Render the HTML report of `sweep` as UTF-8. See `render_html_report` for `lifetime_s`."""
    html = render_html_report(build_sweep_summary(sweep, state), lifetime_s)
    return html.encode(errors="backslashreplace")


class ReportWriter:
    """A context manager that rewrites the HTML report on a background thread until `publish`."""

    def __init__(self, load_sweep: Callable[[], StoredSweep]) -> None:
        self._load_sweep = load_sweep
        self._stop_event, self._write_lock = threading.Event(), threading.Lock()
        self._is_published = False
        self._thread = threading.Thread(target=self._run_refresh_loop, daemon=True, name="report")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop_event.set()
        if not self._is_published:
            self._thread.join(JOIN_TIMEOUT_S)

    def _refresh(self, lifetime_s: float) -> None:
        sweep = self._load_sweep()
        html = render_report(sweep, sweep.header.state, lifetime_s)
        with self._write_lock:
            if not self._is_published:
                write_atomically(get_report_path(sweep.name), html)

    def _run_refresh_loop(self) -> None:
        interval_s, is_stopping = float(INITIAL_DELAY_S), False
        while not is_stopping:
            is_stopping = self._stop_event.wait(interval_s)
            if self._is_published:
                return
            start_cpu_s, max_interval_s = time.thread_time(), MAX_INTERVAL_GROWTH * interval_s
            try:
                self._refresh(max_interval_s + LIFETIME_MARGIN_S)
            except Exception:
                # A failed refresh must not stop the sweep. `publish` raises persistent errors.
                logger.debug("Could not refresh the HTML report", exc_info=True)
            cpu_s = time.thread_time() - start_cpu_s
            interval_s = min(max_interval_s, max(MIN_INTERVAL_S, INTERVAL_PER_CPU_SECOND * cpu_s))

    def publish(self, sweep: StoredSweep, mirror: MlflowMirror) -> None:
        """Write the final HTML report, and log it and the saved views to MLflow."""
        from sweep.reporting import mlflow_export  # `sweep report` does not need to load MLflow

        html = render_report(sweep, "finished")
        with self._write_lock:
            write_atomically(get_report_path(sweep.name), html)
            self._is_published = True
        groups = build_search_groups(sweep, "finished")
        mirror.update_experiment(
            "the ranking", lambda experiment: mlflow_export.log_results(experiment, groups)
        )
        views = mlflow_export.build_saved_views(groups)
        mirror.log_html_report(html, {view.tag_name: view.tag_value for view in views})
