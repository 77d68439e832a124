"""The live page of a sweep: its HTML report, with a toolbar."""

from dataclasses import replace

from dashboards.live_pages import ActionButton, Link, Toolbar, render_live_page
from dashboards.page_model import Block, Page
from ipd.errors import InputError
from sweep.analysis.eta import format_remaining_time
from sweep.errors import SweepFailed, format_error
from sweep.reporting import sections
from sweep.reporting.page_builder import build_page
from sweep.reporting.summary_builder import build_sweep_summary
from sweep.reporting.trial_table import build_trial_table
from sweep.results.formatting import format_trial_counts
from sweep.results.records import SearchResult
from sweep.study.reader import StoredSweep
from sweep.web.home_page import HOME_LINK, get_current_search
from sweep.web.urls import get_sweep_path, get_trial_prefix_path


def _build_toolbar(sweep: StoredSweep, state: str) -> Toolbar:
    path = get_sweep_path(sweep.name)
    confirmation = f"Stop the sweep {sweep.name}? Its original command resumes it."
    button = ActionButton("Stop sweep", f"{path}/stop", confirmation, is_destructive=True)
    return Toolbar(
        [HOME_LINK, Link(sweep.name, path)],
        [Link("MLflow", f"{path}/mlflow")],
        [button] if state == "running" else [],
    )


def _build_page_without_store(sweep: StoredSweep, state: str, error: Exception) -> Page:
    """Return a page with only the views that need nothing but the study."""
    blocks = [
        block
        for result in sweep.stages.values()
        for block in sections.build_search_blocks(result, "", is_sweep_running=state == "running")
    ]
    summary = (f"The sweep's store cannot be read from this machine: {format_error(error)}",)
    header = sweep.header
    return Page(
        sweep.name, state, header.release, summary, "", blocks, header.spec, has_image_terms=False
    )


def _build_running_block(result: SearchResult) -> Block | None:
    if not (records := result.filter_by_state("running")):
        return None
    return Block("running", table=build_trial_table(result, records, "", is_sweep_running=True))


def render_sweep_page(sweep: StoredSweep, state: str) -> bytes:
    """Render the report of `sweep` in the state `state`, with its progress and running trials."""
    try:
        page = build_page(build_sweep_summary(sweep, state, include_logs=False))
    except (InputError, SweepFailed) as error:
        page = _build_page_without_store(sweep, state, error)
    if state == "running" and (current := get_current_search(sweep)):
        remaining_time = format_remaining_time(current, current.seconds)
        status = " · ".join(filter(None, [state, format_trial_counts(current), remaining_time]))
        blocks = list(filter(None, [_build_running_block(current), *page.blocks]))
        page = replace(page, state=status, blocks=blocks)
    toolbar = _build_toolbar(sweep, state)
    return render_live_page("sweep", page, toolbar, get_trial_prefix_path(sweep.name))
