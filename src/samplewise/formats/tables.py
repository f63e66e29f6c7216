"""Tables of numbers, as spreadsheets, R, pandas and NumPy write them.

The delimiter, the header and the decimal mark are worked out from the file. Whatever is left out is noted,
and a file that can be read in two ways is refused.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from samplewise.errors import UserError, suggest
from samplewise.formats.text import read_lines

Decimal = Literal["point", "comma"]

_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE_ROWS = 500
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "-", "--", "."}
_ROW_NAMES = {"unnamed: 0", "rownames", "row.names", "row", "index", "id", "#", "no", "no.", "nr", "nr."}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_MARKS: dict[Decimal, str] = {"point": ".", "comma": ","}
_GROUPERS = " '\u2019\u00a0\u2009\u202f"
_NUMBER = {
    decimal: re.compile(
        rf"[-+\u2212]?(?=[{mark}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{other}{_GROUPERS}][0-9]{{3}})+)"
        rf"([{mark}][0-9]*)?([eE][-+\u2212]?[0-9]+)?"
    )
    for decimal, mark, other in (("point", ".", ","), ("comma", ",", "."))
}
_TO_PYTHON = {
    decimal: str.maketrans(dict.fromkeys(".," + _GROUPERS, "") | {mark: ".", "\u2212": "-"})
    for decimal, mark in _MARKS.items()
}
# A number with something attached, but no date: "$5", "<0.1", "(3.5)", "12%", "3.6 min".
_QUANTITY = re.compile(r"\W{0,3}(\d+([.,]\d{3})*([.,]\d+)?\D{0,10}|inf|infinity)", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    names: list[str]
    values: np.ndarray
    """[rows, columns], float64 and finite."""
    notes: list[str]
    """What was left out or assumed, for the user to read."""


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(
    path: Path,
    *,
    columns: Sequence[str] = (),
    decimal: Decimal | None = None,
    header_line: int | None = None,
    drop_incomplete: bool = False,
) -> Table:
    """Read the `columns` given by name or by number from 1, or else all that hold numbers and are no row names.

    `header_line` is the line of the column names, or 0 for none. Rows that lack a value are refused,
    unless `drop_incomplete`.
    """
    lines = list(read_lines(path))
    delimiter = _delimiter(lines, decimal)
    try:
        rows = [row for row in _split(lines, delimiter, strict=True) if any(row.cells)]
        notes: list[str] = []
        header, body = _header_and_body(rows, header_line, notes)
        if delimiter == "," and decimal is None and header is None and header_line is None:
            _check_not_one_column(rows[0], body)
        names = _names(header, body)
        chosen = _named_columns(columns, names, header) if columns else _numeric_columns(names, body, notes)
        body = [_Row(line, [cells[index] for index in chosen.values()]) for line, cells in body]
        body = _complete_rows(body, list(chosen), drop_incomplete, notes)
        values = _values(body, list(chosen), decimal or _decimal(body, delimiter))
    except UserError as error:
        raise UserError(f"{path}{',' if str(error).startswith('line') else ':'} {error}") from None
    return Table(list(chosen), values, [f"{path}: {note}" for note in notes])


def _parse(cell: str, decimal: Decimal) -> float | None:
    return float(cell.translate(_TO_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(cell) else None


def _is_number(cell: str) -> bool:
    return bool(_NUMBER["point"].fullmatch(cell) or _NUMBER["comma"].fullmatch(cell))


def _is_numeric(cell: str) -> bool:
    """Say whether the cell is meant as a number, even if it is no clean one."""
    return _is_number(cell) or bool(_QUANTITY.fullmatch(cell))


def _is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _split(lines: Sequence[str], delimiter: str, *, strict: bool) -> Iterator[_Row]:
    padding = " \t" if delimiter == " " else " "
    reader = csv.reader(
        (f"{line.strip(padding)}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    start = 1
    try:
        for cells in reader:
            if not lines[start - 1].lower().lstrip('"').startswith("sep="):
                yield _Row(start, [cell.strip() for cell in cells])
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"line {start}: the row cannot be split into cells ({error}); check its quotes") from error


def _delimiter(lines: Sequence[str], decimal: Decimal | None) -> str:
    """Return the delimiter that divides most rows, and leaves the most digits in cells that are numbers."""
    head = [line for line in lines[:_SAMPLE_ROWS] if not line.startswith("# ")]
    sample = [line for line in head if re.search("[0-9]", line)]

    def digits(delimiter: str) -> int:
        rows = [row.cells for row in _split(sample, delimiter, strict=False)]
        if 2 * sum(len(cells) > 1 for cells in rows) < len(rows):
            return -1
        return sum(sum(map(str.isdigit, cell)) for cells in rows for cell in cells if _is_numeric(cell))

    def has_header(delimiter: str) -> bool:
        rows = list(_split(head, delimiter, strict=False))
        wordy = (row.cells for row in rows if not any(map(_is_numeric, row.cells)))
        return bool(rows) and _usual_width(rows) in map(len, wordy)

    # Commas can be both delimiters and decimal marks only where the numbers are quoted.
    splits_numbers = decimal == "comma" and not any('"' in line for line in sample)
    ranked = sorted((each for each in _DELIMITERS if not (each == "," and splits_numbers)), key=digits, reverse=True)
    # Spaces also lie between the numbers inside a text, such as an address.
    if ranked[0] == " " and digits(ranked[1]) > 0 and has_header(ranked[1]) and not has_header(" "):
        return ranked[1]
    return ranked[0]


def _usual_width(rows: Sequence[_Row]) -> int:
    # Reversed, so that the data win a tie with the title.
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _header_and_body(rows: list[_Row], header_line: int | None, notes: list[str]) -> tuple[_Row | None, list[_Row]]:
    if header_line is None:
        header, start = _find_header(rows)
    else:
        header = next((row for row in rows if row.line == header_line), None)
        if header is None and header_line:
            raise UserError(f"line {header_line}: there are no column names; check --header-line")
        start = rows.index(header) + 1 if header else 0
    body = [row for row in rows[start:] if not _is_comment(row) and not (header and row.cells == header.cells)]
    while len(body) > 1 and _is_caption(body[-1]) and not _is_caption(body[0]) and len(body[0].cells) > 1:
        body.pop()
    if not body:
        raise UserError("there are no rows of numbers; check how the file was written")
    if body[-1].cells[0].lower().rstrip(":") in _SUMMARIES:
        raise UserError(f"line {body[-1].line}: {body[-1].cells[0]!r} is a summary of the other rows; remove it")
    kept = {row.line for row in body} | {header.line if header else 0}
    if left_out := [row.line for row in rows if row.line not in kept]:
        notes.append(f"left out as titles, comments or repeated headers: {_lines(left_out)}")
    if header is None and header_line is None:
        notes.append(f"line {body[0].line} is read as data; if it holds the column names, give --header-line")
    return header, body


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("# ") or (row.cells[0].startswith("#") and len(row.cells) == 1 and _is_caption(row))


def _is_caption(row: _Row) -> bool:
    return not (any(row.cells[1:]) or _is_numeric(row.cells[0]) or _is_missing(row.cells[0]))


def _find_header(rows: list[_Row]) -> tuple[_Row | None, int]:
    """Return the row of names, if there is one, and the index at which the data begin."""
    with_numbers = (row for row in rows if not _is_comment(row) and any(map(_is_numeric, row.cells)))
    sample = list(islice(with_numbers, _SAMPLE_ROWS))
    if not sample:
        return None, len(rows)
    width = _usual_width(sample)
    full = [row for row in sample if len(row.cells) == width]
    numeric = [index for index in range(width) if 2 * sum(_is_numeric(row.cells[index]) for row in full) >= len(full)]

    def is_data(row: _Row) -> bool:
        return all(_is_numeric(row.cells[index]) or _is_missing(row.cells[index]) for index in numeric)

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
    if len(above) > 1 and len(above[-2].cells) == len(header.cells) and _are_units(header):
        header = above[-2]
    if _is_comment(header):  # NumPy writes its header as one
        header = _Row(header.line, [header.cells[0][1:].strip(), *header.cells[1:]])
    elif header.cells[0] == "#" and len(header.cells) == width + 1:
        header = _Row(header.line, header.cells[1:])
    return (None if _is_comment(above[-1]) and len(header.cells) != width else header), start


def _may_be_data(row: _Row, numeric: list[int]) -> bool:
    cells = [row.cells[index] for index in numeric if index < len(row.cells)]
    return any(map(_is_numeric, cells)) or (any(cells) and all(map(_is_missing, cells)))


def _is_numbered_header(row: _Row, below: list[_Row]) -> bool:
    """Recognise the names 0, 1, 2 that pandas gives to the columns of an array."""
    names = row.cells[1:] if row.cells[0] == "" else row.cells
    if not below or names != [str(number) for number in range(len(names))]:
        return False
    if row.cells[0] == "":
        return below[0].cells[0] == "0"
    # Among whole numbers, or numbers written as short as possible, it may as well be a row of data.
    return len(below) > 1 and not any(cell.lstrip("-").isdigit() for each in below for cell in each.cells)


def _are_units(row: _Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    return len(set(cells)) < len(cells) or all(cell[0] in "([" for cell in cells)


def _check_not_one_column(first: _Row, body: list[_Row]) -> None:
    if first.line < body[0].line and all(re.fullmatch(r"[-+]?\d+(,\d+)?", ",".join(row.cells)) for row in body):
        raise UserError(
            f"line {body[0].line}: {','.join(body[0].cells)!r} may be one number or two, under the single name "
            f"{first.cells[0]!r}; say which with --decimal comma or --decimal point"
        )


def _names(header: _Row | None, body: list[_Row]) -> list[str]:
    """Return a name or "" for each column, and check that the rows have as many cells."""
    names = header.cells if header else [""] * _usual_width(body)
    if header and all(len(row.cells) == len(names) + 1 and row.cells[-1] for row in body):
        labels = [row.cells[0] for row in body]
        if labels == [str(number + 1) for number in range(len(body))] or not any(map(_is_number, labels)):
            names = ["", *names]  # R gives its row names no cell in the header
    for line, cells in body:
        if any(cells[len(names) :]) or any(names[len(cells) :]) or (not header and len(cells) < len(names)):
            others = f"the header on line {header.line} has" if header else "most rows have"
            raise UserError(
                f"line {line}: the row has {len(cells)} cells, and {others} {len(names)}; "
                "complete or remove it, and put quotes around cells that hold the delimiter"
            )
        cells.extend([""] * (len(names) - len(cells)))
    return names


def _numeric_columns(names: list[str], body: list[_Row], notes: list[str]) -> dict[str, int]:
    chosen: dict[str, int] = {}
    for index, given in enumerate(names):
        name, cells = given or f"column {index + 1}", [row.cells[index] for row in body]
        if not (any(map(_is_number, cells)) or all(map(_is_numeric, cells))):
            if given or any(cells):
                notes.append(f"left out {name!r}, which holds no numbers")
        elif index == 0 and _are_row_names(names, cells):
            notes.append(f"left out {name!r}, which numbers the rows")
        elif chosen.setdefault(name, index) != index:
            raise UserError(f"columns {chosen[name] + 1} and {index + 1} are both called {name!r}; rename one")
    if not chosen:
        raise UserError(f"line {body[0].line}: no column holds numbers, in rows like {body[0].cells}; check the file")
    return chosen


def _are_row_names(names: list[str], cells: list[str]) -> bool:
    if not any(names[1:]) or not all(map(str.isdigit, cells)):
        return False
    return names[0] == "" or (names[0].lower() in _ROW_NAMES and len(set(cells)) == len(cells))


def _named_columns(wanted: Sequence[str], names: list[str], header: _Row | None) -> dict[str, int]:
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
            raise UserError(f"there are {len(names)} columns without names, and no {name!r}; add a header line")
        if not found:
            raise UserError(f"there is no column {name!r}; {suggest(name, filter(None, names))}")
        if found[0] in chosen.values():
            raise UserError(f"column {found[0] + 1} is asked for twice; give it once")
        chosen[names[found[0]] or f"column {found[0] + 1}"] = found[0]
    return chosen


def _complete_rows(body: list[_Row], names: list[str], drop_incomplete: bool, notes: list[str]) -> list[_Row]:
    complete = [row for row in body if not any(map(_is_missing, row.cells))]
    if len(complete) == len(body):
        return body
    gaps = [row for row in body if any(map(_is_missing, row.cells))]
    if not drop_incomplete:
        name = next(name for name, cell in zip(names, gaps[0].cells, strict=True) if _is_missing(cell))
        raise UserError(
            f"line {gaps[0].line}: the value of {name!r} is missing; fill it in, or leave out "
            f"the incomplete rows ({len(gaps):,} of {len(body):,}) with --drop-incomplete"
        )
    if not complete:
        raise UserError("every row lacks a value; choose the columns that are filled in with --columns")
    notes.append(f"left out for a missing value: {_lines([row.line for row in gaps])}")
    return complete


def _decimal(body: list[_Row], delimiter: str) -> Decimal:
    """Return the decimal mark that the numbers show. One like 1,234 shows none, since it may be 1234."""
    shown: dict[Decimal, tuple[int, str]] = {}
    fractional: set[int] = set()
    grouped: set[int] = set()
    doubtful: dict[tuple[int, str], tuple[int, str]] = {}
    for line, cells in body:
        for column, cell in enumerate(cells):
            if "." not in cell and "," not in cell:
                continue
            fitting = [decimal for decimal in _MARKS if _NUMBER[decimal].fullmatch(cell)]
            if len(fitting) == 2:
                doubtful.setdefault((column, "." if "." in cell else ","), (line, cell))
            elif fitting:
                shown.setdefault(fitting[0], (line, cell))
                (grouped if cell.count(".") + cell.count(",") > 1 else fractional).add(column)
    if len(shown) == 2:
        (first, (first_line, first_cell)), (second, (line, cell)) = shown.items()
        raise UserError(
            f"line {line}: {cell!r} has a decimal {second}, and {first_cell!r} on line {first_line} "
            f"a decimal {first}; write all numbers in one way"
        )
    decimal: Decimal = next(iter(shown), "point")
    for (column, mark), (line, cell) in doubtful.items():
        if shown:
            is_unclear = mark != _MARKS[decimal] and column in fractional - grouped
        else:  # semicolons come from countries where a point groups thousands
            is_unclear = mark == "," or delimiter == ";"
        if is_unclear:
            raise UserError(
                f"line {line}: {cell!r} may be {cell.replace(',', '.')} or {cell.replace(mark, '')}; "
                "name the decimal mark with --decimal point or --decimal comma"
            )
    return decimal


def _values(body: list[_Row], names: list[str], decimal: Decimal) -> np.ndarray:
    values = np.empty((len(body), len(names)))
    for index, (line, cells) in enumerate(body):
        for column, cell in enumerate(cells):
            value = _parse(cell, decimal)
            if value is None or not math.isfinite(value):
                cure = "check --decimal" if value is None and _is_number(cell) else "write the number alone"
                other = "if this line is the header, give --header-line" if index == 0 else "or choose other --columns"
                raise UserError(
                    f"line {line}: {cell!r:.40} in {names[column]!r} is no finite number "
                    f"with a decimal {decimal}; {cure}, {other}"
                )
            values[index, column] = value
    return values


def _lines(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"
