"""Finding the header and the rows of data in a table of numbers."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from samplewise.errors import UserError
from samplewise.formats.tables.cells import (
    Row,
    is_missing,
    is_number,
    is_numeric,
)
from samplewise.formats.tables.delimited import usual_width
from samplewise.formats.tables.rows import Rows
from samplewise.formats.units import is_unit

_SAMPLE_ROWS = 500
_HEAD_ROWS = 2000
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


class Body:
    """The rows of data below the header, which are read anew on each iteration."""

    def __init__(self, table: Rows, header_line: int | None) -> None:
        self._table = table
        head = list(islice(table, _HEAD_ROWS + (header_line or 0)))
        self.header, start = (head[0], 1) if table.has_names else _chosen_header(table, head, header_line)
        below = head[start - 1] if start and self.header and head[start - 1].line > self.header.line else None
        self.units = below.cells if below and _are_units(below) else []
        """The cells of a line of units between the header and the data."""
        self.is_guessed = self.header is None and header_line is None
        self.left_out: list[int] = []
        """The lines of titles, comments and repeated headers, once all rows have been read."""
        self._first_line = head[start].line if start < len(head) else math.inf
        self.sample = list(islice(self, _SAMPLE_ROWS))
        if not self.sample:
            raise UserError(f"{table.path}: there are no rows of numbers; check how the file was written")
        self.top = head[0]

    def __iter__(self) -> Iterator[Row]:
        left_out: list[int] = []
        captions: list[Row] = []  # which are data only if more data follow
        first = last = None
        for row in self._table:
            if self.header and row.line == self.header.line:
                continue
            if self._table.has_names:
                yield row
            elif row.line < self._first_line or _is_comment(row) or (self.header and row.cells == self.header.cells):
                left_out.append(row.line)
            elif first and len(first.cells) > 1 and _is_caption(row) and not _is_caption(first):
                captions.append(row)
            else:
                yield from (*captions, row)
                first, last, captions = first or row, row, []
        if last and last.cells[0].lower().rstrip(":") in _SUMMARIES:
            raise UserError(
                f"{self._table.place(last.line)}: {last.cells[0]!r} is a summary of the other rows; remove it"
            )
        self.left_out = sorted(left_out + [row.line for row in captions])


def _chosen_header(table: Rows, rows: list[Row], header_line: int | None) -> tuple[Row | None, int]:
    if header_line is None:
        return _find_header(table, rows)
    header = next((row for row in rows if row.line == header_line), None)
    if header is None and header_line:
        raise UserError(f"{table.place(header_line)}: there are no column names; check --header-line")
    start = rows.index(header) + 1 if header else 0
    has_units = header and any(
        _are_units(row) and not any(map(is_numeric, row.cells)) for row in rows[start : start + 1]
    )
    return header, start + bool(has_units)


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("# ") or (row.cells[0].startswith("#") and len(row.cells) == 1 and _is_caption(row))


def _is_caption(row: Row) -> bool:
    return not (any(row.cells[1:]) or is_numeric(row.cells[0]) or is_missing(row.cells[0]))


def _find_header(table: Rows, rows: list[Row]) -> tuple[Row | None, int]:
    """Return the row of names, if there is one, and the index at which the data begin."""
    with_numbers = (row for row in rows if not _is_comment(row) and any(map(is_numeric, row.cells)))
    sample = list(islice(with_numbers, _SAMPLE_ROWS))
    if not sample:
        return None, len(rows)
    width = usual_width(sample)
    full = [row for row in sample if len(row.cells) == width]
    numeric = [index for index in range(width) if 2 * sum(is_numeric(row.cells[index]) for row in full) >= len(full)]

    def is_data(row: Row) -> bool:
        return all(is_numeric(row.cells[index]) or is_missing(row.cells[index]) for index in numeric)

    first = rows.index(next(filter(is_data, full), full[0]))
    if _is_numbered_header(rows[first], rows[first + 1 : first + _SAMPLE_ROWS]):
        return rows[first], first + 1
    # Rows just above with a number in them are damaged data, which must be reported and not taken for titles.
    start = first
    while start and not _is_comment(rows[start - 1]) and _may_be_data(rows[start - 1], numeric):
        start -= 1
    above = [row for row in rows[:start] if width == 1 or any(row.cells[1:])]
    if not above:
        return None, start
    header = above[-1]
    if len(above) > 1 and len(above[-2].cells) == len(header.cells):
        if _are_units(header):
            header = above[-2]
        elif width > 1 and above[-2].line + 1 == header.line and _may_be_names(above[-2]):
            raise UserError(
                f"{table.place(header.line)}: this line or the one above may hold the column names; "
                "say which with --header-line, and remove the other if it lies below"
            )
    if _is_comment(header):  # NumPy writes its header as one
        header = Row(header.line, [header.cells[0][1:].strip(), *header.cells[1:]])
    elif header.cells[0] == "#" and len(header.cells) == width + 1:
        header = Row(header.line, header.cells[1:])
    return (None if _is_comment(above[-1]) and len(header.cells) != width else header), start


def _may_be_names(row: Row) -> bool:
    return all(row.cells) and not _is_comment(row) and not any(map(is_numeric, row.cells))


def _may_be_data(row: Row, numeric: list[int]) -> bool:
    cells = [row.cells[index] for index in numeric if index < len(row.cells)]
    return any(map(is_numeric, cells)) or (any(cells) and all(map(is_missing, cells)))


def _is_numbered_header(row: Row, below: list[Row]) -> bool:
    """Recognise the names 0, 1, 2 that pandas gives to the columns of an array."""
    names = row.cells[1:] if row.cells[0] == "" else row.cells
    if not below or names != [str(number) for number in range(len(names))]:
        return False
    if row.cells[0] == "":
        return below[0].cells[0] == "0"
    # Among whole numbers, or numbers written as short as possible, it may as well be a row of data.
    return len(below) > 1 and not any(cell.lstrip("-").isdigit() for each in below for cell in each.cells)


def _are_units(row: Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    return len(set(cells)) < len(cells) or all(cell[0] in "([" or is_unit(cell) for cell in cells)


def check_not_one_column(path: Path, first: Row, body: list[Row]) -> None:
    if first.line < body[0].line and all(re.fullmatch(r"[-+]?\d+(,\d+)?", ",".join(row.cells)) for row in body):
        raise UserError(
            f"{path}, line {body[0].line}: {','.join(body[0].cells)!r} may be one number or two, under the single name "
            f"{first.cells[0]!r}; say which with --decimal comma or --decimal point"
        )


def column_names(header: Row | None, body: list[Row]) -> list[str]:
    """Return a name or "" for each column."""
    names = header.cells if header else [""] * usual_width(body)
    if header and all(len(row.cells) == len(names) + 1 and row.cells[-1] for row in body):
        labels = [row.cells[0] for row in body]
        if labels == [str(number + 1) for number in range(len(body))] or not any(map(is_number, labels)):
            names = ["", *names]  # R gives its row names no cell in the header
    return names


def fitted(cells: list[str], names: list[str], header: Row | None) -> list[str]:
    """Return a cell for each name, or refuse a row of another width."""
    if any(cells[len(names) :]) or any(names[len(cells) :]) or (not header and len(cells) < len(names)):
        others = f"the header on line {header.line} has" if header else "most rows have"
        raise UserError(
            f"the row has {len(cells)} cells, and {others} {len(names)}; "
            "complete or remove it, and put quotes around cells that hold the delimiter"
        )
    return cells + [""] * (len(names) - len(cells))
