"""The input of the HTML report's template: a page, its blocks, tables and image viewers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Chart = dict[str, Any]
"""The `data` and `layout` of a plotly.js chart."""
DEFAULT_VISIBLE_ROWS = 16


class Cell(NamedTuple):
    """A table cell."""

    text: str
    sort_value: float | None = None
    """The number to sort and filter by, if `text` is a rounded or formatted number."""
    has_bar: bool = False
    """Whether to draw `sort_value`, a fraction in [0, 1], as a bar."""
    link: str = ""
    """The URL that `text` links to, after the page's prefix. A trial's is `SEARCH/NUMBER`."""


@dataclass(frozen=True)
class Table:
    """A sortable, filterable table."""

    columns: list[str]
    rows: list[list[Cell]]
    visible_row_count: int = DEFAULT_VISIBLE_ROWS
    """The number of rows that are displayed until the reader clicks "Show more"."""


class ViewerSample(NamedTuple):
    """One selectable input of an `ImageViewer`."""

    name: str
    label: str
    images: list[list[bytes]]
    """PNG or JPEG files, indexed by model and then by layer."""
    captions: list[str]
    """One caption per model."""


@dataclass(frozen=True)
class ImageViewer:
    """A widget that shows up to three models' images of one sample side by side."""

    models: list[str]
    layers: list[str]
    samples: list[ViewerSample]


@dataclass(frozen=True)
class Block:
    """A titled part of the page. Its non-empty fields are rendered in this order."""

    topic: str
    """A key of `html_report.HEADINGS`."""
    title: str = ""
    text: str = ""
    """Plain text, in which backticks mark code."""
    warning: str = ""
    table: Table | None = None
    charts: list[Chart] = field(default_factory=list)
    image: bytes = b""
    """A PNG or JPEG file."""
    viewer: ImageViewer | None = None

    @property
    def visible_text(self) -> str:
        """The text that is searched for glossary terms."""
        parts = [self.title, self.text]
        if table := self.table:
            parts += table.columns + [row[0].text for row in table.rows[: table.visible_row_count]]
        if self.viewer:
            parts += self.viewer.layers + self.viewer.models
        return " \n ".join(parts)


@dataclass(frozen=True)
class Page:
    """A sweep's HTML report."""

    title: str
    state: str
    """The sweep's state. The page reloads itself while it is `running`."""
    release: str
    summary: tuple[str, ...]
    """The sentences at the top of the page."""
    summary_style: str
    """The CSS class that sets their colour."""
    blocks: list[Block]
    spec: dict[str, Any]
    has_image_terms: bool
    """Whether the glossary includes the terms of the built-in image stages."""
    logs: dict[str, str] = field(default_factory=dict)
    """The end of each embedded log, by `Cell.link`."""
