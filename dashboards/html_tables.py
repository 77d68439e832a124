"""The HTML of table rows. It is built in Python, since a template is too slow for 5,000 rows."""

import re
from html import escape

from markupsafe import Markup

from dashboards.page_model import Cell, Table

MAX_UNWRAPPED_CELL_LENGTH = 32
MAX_WORD_LENGTH = 48
"""A longer word, such as a URL, may be broken across lines."""
CHARACTER_WIDTH_EM, CELL_PADDING_EM, WRAPPED_CELL_WIDTH_EM = 0.66, 0.8, 13
"""An upper estimate for digits and lower-case text, and two print dimensions from report.css."""
_COLUMN_NAME_BREAK = re.compile(r"(?<=[_./ ])")
_LONG_WORD_PART = re.compile(rf"(\S{{{MAX_WORD_LENGTH}}})")


def _render_cell(cell: Cell, link_prefix: str) -> str:
    is_long = len(cell.text) > MAX_UNWRAPPED_CELL_LENGTH
    parts = _LONG_WORD_PART.split(cell.text) if is_long else [cell.text]
    content = "<wbr>".join(map(escape, filter(None, parts)))
    if cell.link:
        content = f'<a href="{escape(link_prefix + cell.link)}">{content}</a>'
    if cell.sort_value is None:
        return f"<td{' class=long' if is_long else ''}>{content}</td>"
    if cell.has_bar:
        bar = f'<span class="bar"><span style="width: {cell.sort_value:.0%}"></span></span>'
        content = f"{bar} {content}"
    return f'<td data-value="{float(cell.sort_value)!r}">{content}</td>'


def render_rows(table: Table, link_prefix: str) -> Markup:
    """Return the table's escaped `<tr>` elements. Those after `visible_row_count` are hidden."""
    lines = []
    for index, row in enumerate(table.rows):
        cells = "".join([_render_cell(cell, link_prefix) for cell in row])
        lines.append(f"<tr{' hidden' if index >= table.visible_row_count else ''}>{cells}</tr>")
    return Markup("\n".join(lines))


def render_column_name(name: str) -> Markup:
    """Escape `name`, and allow it to wrap between its parts, as in `optimiser.` and `rate`."""
    return Markup("<wbr>").join(_COLUMN_NAME_BREAK.split(name))


def estimate_min_width_em(table: Table) -> int:
    """Estimate the printed width of `table` if only text outside links wraps, between words."""
    width_em = 0.0
    for index, name in enumerate(table.columns):
        texts = {row[index].text for row in table.rows}
        words = _COLUMN_NAME_BREAK.split(name) + " ".join(texts).split()
        links = (row[index] for row in table.rows if row[index].link)
        words += [cell.text[:MAX_UNWRAPPED_CELL_LENGTH] for cell in links]
        word_width_em = CHARACTER_WIDTH_EM * min(MAX_WORD_LENGTH, max(map(len, words)))
        is_wrapped = any(len(text) > MAX_UNWRAPPED_CELL_LENGTH for text in texts)
        width_em += max(word_width_em, WRAPPED_CELL_WIDTH_EM * is_wrapped) + CELL_PADDING_EM
    return round(width_em)
