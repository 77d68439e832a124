"""CSV and Markdown tables, escaped so that user text is not interpreted as formulas or markup."""

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sweep.results.formatting import format_value

if TYPE_CHECKING:
    import pandas

_CELL_PADDING = "\N{NO-BREAK SPACE}\N{EM SPACE}\N{WORD JOINER}"
"""MLflow renders Markdown tables without padding and strips styles, so each cell ends with these
characters. The word joiner prevents the spaces from being trimmed."""


def collect_columns(rows: Iterable[dict[str, Any]]) -> list[str]:
    """Return the union of the rows' keys, in order of first appearance."""
    return list(dict.fromkeys(name for row in rows for name in row))


def _escape_csv_cell(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def rows_to_csv(rows: list[dict[str, Any]]) -> bytes:
    """Encode `rows` as UTF-8 CSV. A key that a row lacks gives an empty cell."""
    columns = collect_columns(rows)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_csv_cell, columns))
    writer.writerows([_escape_csv_cell(row.get(name)) for name in columns] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def frame_to_csv(frame: pandas.DataFrame) -> bytes:
    """Encode `frame` as UTF-8 CSV without its index. Missing values give empty cells."""
    nullable_frame = frame.astype(object).where(frame.notna(), None)
    return rows_to_csv(nullable_frame.to_dict("records"))


def _format_markdown_row(cells: Iterable[Any], padding: str = _CELL_PADDING) -> str:
    escaped = (re.sub(r"([\\`*_\[\]<>|])", r"\\\1", format_value(cell)) for cell in cells)
    return "| " + f"{padding} | ".join(escaped).replace("\n", " ") + " |"


def format_markdown_table(rows: list[dict[str, Any]]) -> str:
    """Format `rows` as a left-aligned Markdown table for an MLflow description."""
    columns = collect_columns(rows)
    separator = _format_markdown_row([":--"] * len(columns), padding="")
    lines = (_format_markdown_row(map(row.get, columns)) for row in rows)
    return "\n".join([_format_markdown_row(columns), separator, *lines])
