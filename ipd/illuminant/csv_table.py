"""A tolerant reader for tables exported by spreadsheets, with errors by file, line and column."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ipd.errors import InputError

MAX_FILE_BYTES = 50_000_000
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 20
_MAX_REPORTED_ERRORS = 12
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
"""Matches a number whose comma can be either a decimal or a thousands separator."""


def normalise_column_name(heading: str) -> str:
    """Convert a heading such as `Setting u′`, `setting-u` or `SETTING_U` to `setting_u`."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


@dataclass
class CsvTable:
    """A table of strings. Its readers collect cell errors, and `raise_for_errors` reports them."""

    path: Path
    columns: dict[str, list[str]]
    """The cells, by normalised column name."""
    line_numbers: list[int]
    """The line of the file that each row comes from."""
    errors: list[tuple[int, str]] = field(default_factory=list)
    """Pairs of a line number and a message."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    def has_columns(self, *names: str) -> bool:
        """Return whether all of `names` exist, and raise InputError if only some of them do."""
        missing = [name for name in names if name not in self.columns]
        if 0 < len(missing) < len(names):
            raise InputError(
                f"{self.path}: the columns {', '.join(names)} must be used together. "
                f"Add {', '.join(missing)}."
            )
        return not missing

    def require_columns(self, *names: str, purpose: str) -> None:
        """Raise InputError if a column is missing. `purpose` is a noun phrase for the message."""
        if missing := [name for name in names if name not in self.columns]:
            raise InputError(
                f"{self.path}: missing columns for {purpose}: {', '.join(missing)}. "
                f"Found columns: {', '.join(self.columns)}."
            )

    def add_error(self, rows: Iterable[int], message: str) -> None:
        self.errors += [(self.line_numbers[row], message) for row in rows]

    def read_strings(self, name: str) -> list[str]:
        """Return the column `name`, and record an error for each empty cell."""
        cells = self.columns[name]
        self.add_error((row for row, cell in enumerate(cells) if not cell), f"{name} is empty")
        return cells

    def read_numbers(
        self, *names: str, low: float = -math.inf, high: float = math.inf
    ) -> np.ndarray:
        """Return the columns `names` as an array of shape (rows, names).

        A cell that is not a number from `low` to `high` becomes NaN and is recorded as an error.
        """
        return np.stack([self._parse_column(name, low, high) for name in names], axis=1)

    def _parse_column(self, name: str, low: float, high: float) -> np.ndarray:
        cells = self.read_strings(name)
        uses_decimal_commas = any(
            "," in cell and not _AMBIGUOUS_COMMA_PATTERN.fullmatch(cell) for cell in cells
        )
        values = np.full(len(cells), np.nan)
        for row, cell in enumerate(cells):
            if not cell:
                continue
            try:
                value = float(cell.replace(",", ".").replace("−", "-"))
            except ValueError:
                value = math.nan
            if not math.isfinite(value):
                self.add_error([row], f"{name}: expected a number, got {cell!r}")
            elif "," in cell and not uses_decimal_commas:
                self.add_error(
                    [row],
                    f"{name}: the comma in {cell!r} can be a decimal or a thousands separator. "
                    "Write the number without a comma",
                )
            elif not low <= value <= high:
                self.add_error([row], f"{name}: expected {low:g} to {high:g}, got {cell}")
            else:
                values[row] = value
        return values

    def raise_for_errors(self) -> None:
        """Raise one InputError that lists the recorded errors, if there are any."""
        errors = sorted(set(self.errors))
        lines = [
            f"{self.path}, line {line_number}: {message}"
            for line_number, message in errors[:_MAX_REPORTED_ERRORS]
        ]
        if len(errors) > len(lines):
            lines.append(f"… and {len(errors) - len(lines)} more errors in {self.path.name}")
        if lines:
            raise InputError("\n".join(lines))


def _find_header(path: Path, lines: list[str], key_columns: Collection[str]) -> tuple[int, str]:
    """Return the index and delimiter of the first line with several cells and a key column."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in map(normalise_column_name, cells) if name]
            if len(names) > 1 and any(name in key_columns for name in names):
                return index, delimiter
    raise InputError(
        f"{path}: no header found. One of the first {_MAX_HEADER_LINE} lines must list the column "
        f"names, including {' or '.join(key_columns)}, separated by commas, semicolons or tabs."
    )


def read_table(path: Path, key_columns: Collection[str]) -> CsvTable:
    """Read a delimited UTF-8 table, skipping titles, empty rows and repeated headers.

    Args:
        path: The file.
        key_columns: Column names that identify the header, which must contain at least one.

    Raises:
        InputError: If the file is unreadable, too large or malformed.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: the table exceeds the size limit of {MAX_FILE_BYTES // 10**6} MB."
            )
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
        header_index, delimiter = _find_header(path, lines, key_columns)
        reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
        rows = [
            (header_index + reader.line_num, [cell.strip() for cell in cells]) for cells in reader
        ]
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error) as error:
        raise InputError(f"{path}: cannot read the table ({error})") from error

    (_, header), *rows = rows
    names = [normalise_column_name(heading) for heading in header]
    if duplicates := sorted({name for name in names if name and names.count(name) > 1}):
        raise InputError(f"{path}: duplicate columns: {', '.join(duplicates)}.")
    rows = [(line_number, cells) for line_number, cells in rows if any(cells) and cells != header]
    if not rows:
        raise InputError(f"{path}: the table has no rows below the header.")
    columns = {
        name: [cells[index] if index < len(cells) else "" for _, cells in rows]
        for index, name in enumerate(names)
        if name
    }
    table = CsvTable(path, columns, [line_number for line_number, _ in rows])
    overlong_rows = (row for row, (_, cells) in enumerate(rows) if any(cells[len(names) :]))
    table.add_error(
        overlong_rows, f"the row has more cells than the header, which has {len(names)}"
    )
    table.raise_for_errors()
    return table
