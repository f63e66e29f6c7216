"""Tables of numbers, as spreadsheets, R, pandas and NumPy write them.

The delimiter, the header and the decimal mark are worked out from the file. Whatever is left out is noted,
and a file that can be read in two ways is refused.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from samplewise.errors import UserError, suggest
from samplewise.formats.arrays import mapped_rows
from samplewise.formats.bad_items import BadItems
from samplewise.formats.summary import listed
from samplewise.formats.tables.cells import (
    Cells,
    Decimal,
    Row,
    find_decimal,
    is_missing,
    is_number,
    is_numeric,
    name_lines,
    named_cells,
    parse_number,
    plain,
)
from samplewise.formats.tables.layout import (
    Body,
    check_not_one_column,
    column_names,
    fitted,
)
from samplewise.formats.tables.rows import Rows, open_table

_ROW_NAMES = {"unnamed: 0", "rownames", "row.names", "row", "index", "id", "#", "no", "no.", "nr", "nr."}
_JUDGED_CELLS = 1000
_BLOCK = 4096


@dataclass(frozen=True)
class Table:
    names: list[str]
    values: np.ndarray
    """[rows, columns], float64 and finite, and mapped from a temporary file."""
    notes: list[str]
    """What was left out or assumed, for the user to read."""
    units: dict[str, str] = field(default_factory=dict)
    """By column, from a line of units below the header."""
    whole_rows: Callable[[], Iterable[Cells]] = tuple
    """Reads the file again, for all the cells of each row of `values`."""


def read_table(
    path: Path,
    *,
    columns: Sequence[str] = (),
    decimal: Decimal | None = None,
    header_line: int | None = None,
    without: str | None = None,
) -> Table:
    """Read the `columns` given by name or by number from 1, or else all that hold numbers and are no row names.

    `header_line` is the line of the column names, or 0 for none. Rows that lack a number are bad items.
    The column `without` is never among those that are found.
    """
    table = open_table(path, numbers=True, decimal=decimal)
    body, notes = Body(table, header_line), list[str]()
    if table.delimiter == "," and decimal is None and body.is_guessed:
        check_not_one_column(path, body.top, body.sample)
    names = column_names(body.header, body.sample)
    judged = [] if columns else _first_cells(body, len(names))
    judged = [
        [""] if without and plain(name) == plain(without) else each for name, each in zip(names, judged, strict=False)
    ]
    try:
        chosen = _named_columns(columns, names, body.header) if columns else _numeric_columns(names, judged, notes)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None

    def rows(bad: BadItems) -> Iterator[Row]:
        for line, cells in body:
            try:
                cells = fitted(cells, names, body.header)
            except UserError as error:
                bad.add(f"{table.place(line)}: {error}")
            else:
                yield Row(line, [cells[index] for index in chosen.values()])

    mark = decimal or find_decimal(rows(BadItems("rows")), table.delimiter, path)
    bad = BadItems("rows")
    numbers = bad.settled(_numbers(rows(bad), list(chosen), mark, table, bad))
    values = mapped_rows(map(np.array, iter(lambda: list(islice(numbers, _BLOCK)), [])), np.float64, [len(chosen)])
    if body.is_guessed:
        notes.insert(0, f"line {body.sample[0].line} is read as data; if it holds the column names, give --header-line")
    if body.left_out:
        notes.insert(0, f"left out as titles, comments or repeated headers: {name_lines(body.left_out)}")

    def whole_rows() -> Iterator[Cells]:
        for line, cells in body:
            with suppress(UserError):
                cells = fitted(cells, names, body.header)
                if any(
                    _numbers(
                        [Row(line, [cells[at] for at in chosen.values()])], list(chosen), mark, table, BadItems("")
                    )
                ):
                    yield named_cells(names, cells)

    stated = [""] * (len(names) - len(body.header.cells)) + body.units if body.header and body.units else []
    units = {name: stated[index].strip("()[] ") for name, index in chosen.items() if any(stated[index : index + 1])}
    return Table(list(chosen), values, [f"{path}: {note}" for note in notes], units, whole_rows)


def _first_cells(body: Body, width: int) -> list[list[str]]:
    """Return the cells that each column is judged by: its first ones, with at most one that is missing."""
    columns: list[list[str]] = [[] for _ in range(width)]
    wanting, gapped = list(range(width)), set()
    for _, cells in body:
        for index in wanting:
            if index < len(cells) and not is_missing(cells[index]):
                columns[index].append(cells[index])
            else:
                gapped.add(index)
        if not (wanting := [index for index in wanting if len(columns[index]) < _JUDGED_CELLS]):
            break
    return [cells + [""] * (index in gapped) for index, cells in enumerate(columns)]


def _numeric_columns(names: list[str], judged: list[list[str]], notes: list[str]) -> dict[str, int]:
    chosen: dict[str, int] = {}
    for index, (given, cells) in enumerate(zip(names, judged, strict=True)):
        name, has_numbers, numeric = (
            given or f"column {index + 1}",
            any(map(is_number, cells)),
            sum(map(is_numeric, cells)),
        )
        # A code such as 0E0 may look like a number by chance, and a column of numbers may have a few slips.
        if numeric < (sum(map(bool, cells)) / 2 if has_numbers else len(cells)):
            if given or any(cells):
                notes.append(f"left out {name!r}, which holds {'mostly text' if has_numbers else 'no numbers'}")
        elif index == 0 and _are_row_names(names, cells):
            notes.append(f"left out {name!r}, which numbers the rows")
        elif chosen.setdefault(name, index) != index:
            raise UserError(f"columns {chosen[name] + 1} and {index + 1} are both called {name!r}; rename one")
    if not chosen:
        examples = listed(cells[0] for cells in judged)
        raise UserError(f"no column holds numbers, in cells like {examples:.200}; check the file")
    return chosen


def _are_row_names(names: list[str], cells: list[str]) -> bool:
    if not any(names[1:]) or not all(map(str.isdigit, cells)):
        return False
    return names[0] == "" or (names[0].lower() in _ROW_NAMES and len(set(cells)) == len(cells))


def _named_columns(wanted: Sequence[str], names: list[str], header: Row | None) -> dict[str, int]:
    chosen: dict[str, int] = {}
    for name in wanted:
        found = [index for index, each in enumerate(names) if each == name]
        found = found or [index for index, each in enumerate(names) if each.casefold() == name.casefold()]
        number = re.fullmatch(r"(?:column )?([1-9][0-9]*)", name)
        if not found and number and int(number[1]) <= len(names):
            found = [int(number[1]) - 1]
        if len(found) > 1:
            raise UserError(f"columns {found[0] + 1} and {found[1] + 1} are both called {name!r}; rename one")
        if not found and header is None:
            if len(wanted) == len(names):
                return {name: index for index, name in enumerate(wanted)}
            raise UserError(
                f"there are {len(names)} columns without names, so none is called {name!r}; add a header line"
            )
        if not found:
            raise UserError(f"there is no column {name!r}; {suggest(name, filter(None, names))}")
        if found[0] in chosen.values():
            raise UserError(f"column {found[0] + 1} is asked for twice; give it once")
        chosen[names[found[0]] or f"column {found[0] + 1}"] = found[0]
    return chosen


def _numbers(
    rows: Iterable[Row], names: list[str], decimal: Decimal, table: Rows, bad: BadItems
) -> Iterator[list[float | None]]:
    for index, (line, cells) in enumerate(rows):
        values = [parse_number(cell, decimal) for cell in cells]
        column = next((column for column, value in enumerate(values) if value is None or math.isinf(value)), None)
        if column is None:
            yield values
        elif is_missing(cell := cells[column]):
            bad.add(f"{table.place(line)}: the value of {names[column]!r} is missing; fill it in")
        else:
            cure = "check --decimal" if values[column] is None and is_number(cell) else "write the number alone"
            other = "if this line is the header, give --header-line" if index == 0 else "or choose other --columns"
            bad.add(
                f"{table.place(line)}: {cell!r:.40} in {names[column]!r} is not a finite number "
                f"with a decimal {decimal}; {cure}, {other}"
            )
