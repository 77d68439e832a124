"""Conversion of a `SweepSummary` to the HTML report."""

import time
from collections.abc import Iterator

from dashboards.html_report import render_page
from dashboards.page_model import Block, ImageViewer, Page, ViewerSample
from sweep.analysis.improvement import summarize_outcome
from sweep.reporting import sections
from sweep.reporting.trial_table import create_table
from sweep.results.gallery import Gallery
from sweep.results.stage_summary import ReportSection
from sweep.results.sweep_summary import SweepSummary
from sweep.results.tables import collect_columns

DEFAULT_LIFETIME_S = 600


def _convert_gallery(gallery: Gallery) -> Block:
    samples = [
        ViewerSample(sample.name, sample.label, sample.images, sample.captions)
        for sample in gallery.samples
    ]
    viewer = ImageViewer(gallery.models, gallery.layers, samples)
    return Block("pictures", gallery.title, gallery.text, viewer=viewer)


def _convert_section(section: ReportSection) -> Block:
    columns = collect_columns(section.table)
    rows = [map(row.get, columns) for row in section.table]
    table = create_table(columns, rows) if rows else None
    return Block(section.topic, section.title, section.text, table=table, image=section.image)


def _build_blocks(summary: SweepSummary) -> Iterator[Block]:
    for index, group in enumerate(summary.search_groups):
        if index:  # the first group's outcome is at the top of the page
            text = " ".join(summarize_outcome(group, summary.state).sentences)
            yield Block("winner", f"Result of {group.name}", text)
        yield from sections.build_best_settings_blocks(group)
        if group.comparison:
            yield Block("evidence", "Overall result", group.comparison.text)
    yield from map(_convert_gallery, summary.galleries)
    yield from map(_convert_section, summary.sections)
    for group in summary.search_groups:
        for result in group.searches:
            yield from sections.build_search_blocks(
                result, group.split, is_sweep_running=summary.state == "running"
            )
    yield sections.build_cost_block(summary.searches)
    if summary.device_usage:
        yield sections.build_usage_block(summary.device_usage)


def build_page(summary: SweepSummary) -> Page:
    """Convert `summary` to the input of the report's templates."""
    groups = summary.search_groups
    outcome = summarize_outcome(groups[0], summary.state) if groups else None
    return Page(
        title=summary.name,
        state=summary.state,
        release=summary.release,
        summary=outcome.sentences if outcome else ("No search has started yet.",),
        summary_style=outcome.significance if outcome else "",
        blocks=list(_build_blocks(summary)),
        spec=summary.spec,
        has_image_terms=summary.has_builtin_stages,
        logs=summary.logs,
    )


def render_html_report(summary: SweepSummary, lifetime_s: float = DEFAULT_LIFETIME_S) -> str:
    """Render `summary` as a self-contained HTML page.

    Args:
        summary: The sweep's snapshot.
        lifetime_s: If the sweep is running, the page shows it as stopped after this time.
    """
    return render_page(build_page(summary), expiry_time=round(time.time() + lifetime_s))
