"""The one writer of tables. It honours or refuses a suffix, and users' text never becomes a formula."""

import csv
import gzip
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from samplewise.errors import UserError, require
from samplewise.formats.outputs import claim
from samplewise.formats.packed import plain_suffix
from samplewise.formats.tables.cells import parse_number

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_TEXT = (*_DELIMITERS, ".jsonl", ".txt", "")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_MOST_EXCEL_ROWS = 1 << 20


def names_a_table(path: Path) -> bool:
    return plain_suffix(path) in (*_DELIMITERS, ".jsonl", ".parquet", ".xlsx")


def check_table_name(path: Path | None) -> None:
    """Refuse a name that `write_table` cannot honour. Call it before the work that fills the table."""
    if path is None:
        return
    suffix = plain_suffix(path) if path.suffix.lower() == ".gz" else path.suffix.lower()
    if path.is_dir() or not (suffix in _TEXT or path.suffix.lower() in (".parquet", ".xlsx")):
        raise UserError(f"{path} is not a file name for a table; end it in .csv, .tsv, .jsonl, .parquet or .xlsx")


def write_table(
    path: Path | None,
    names: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    header: bool = True,
    delimiter: str = ",",
    decimals: int | Mapping[str, int] | None = None,
) -> None:
    """Write the `rows` in the format that the suffix names, or with no `path` to standard output.

    `delimiter` is for standard output, `.txt` and no suffix. Without a `header`, delimited text has no line of `names`.
    Floats are rounded to `decimals`, which may be given by column.
    """
    check_table_name(path)
    suffix = plain_suffix(path) if path else ""
    places = [decimals.get(name) if isinstance(decimals, Mapping) else decimals for name in names]
    values = ([_plain_value(*each) for each in zip(row, places, strict=True)] for row in rows)
    if path is not None:
        claim(path).parent.mkdir(parents=True, exist_ok=True)
    if path is not None and suffix in (".parquet", ".xlsx"):
        (_write_parquet if suffix == ".parquet" else _write_excel)(path, names, values)
        return
    with open_text(path) as out:
        if suffix == ".jsonl":
            for row in values:
                print(json.dumps(dict(zip(names, map(_finite, row), strict=True)), ensure_ascii=False), file=out)
        else:
            writer = csv.writer(out, delimiter=_DELIMITERS.get(suffix, delimiter), lineterminator="\n")
            writer.writerows([map(as_text, names)] if header else [])
            writer.writerows(map(_cell, row, places) for row in values)


def open_text(path: Path | None) -> AbstractContextManager[TextIO]:
    """Open a file for UTF-8 text, gzipped if its name says so, or with no `path` standard output."""
    if path is None:
        return nullcontext(sys.stdout)
    claim(path).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "wt", encoding="utf-8", newline="")
    return path.open("w", encoding="utf-8", newline="")


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would compute.

    >>> [as_text(cell) for cell in ("=1+1", "-1.5", "cat")]
    ["'=1+1", '-1.5', 'cat']
    """
    is_formula = _FORMULA.match(cell) and parse_number(cell, "point") is None and cell not in ("-", "+")
    # Python's writer leaves a carriage return unquoted, and a spreadsheet would begin a new row there.
    return "'" * bool(is_formula) + cell.replace("\r", " ")


def _plain_value(cell: object, decimals: int | None) -> object:
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # the shortest digits of a float32, not those of its float64
    elif isinstance(cell, np.generic):
        cell = cell.item()
    if isinstance(cell, float):
        return cell if decimals is None else round(cell, decimals)
    # A file's name may hold bytes that are no text.
    return cell if cell is None or isinstance(cell, int) else str(cell).encode(errors="backslashreplace").decode()


def _cell(value: object, decimals: int | None) -> object:
    if isinstance(value, float) and decimals is not None:
        return f"{value:.{decimals}f}"
    return as_text(value) if isinstance(value, str) else value


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_parquet(path: Path, names: Sequence[str], rows: Iterator[list[object]]) -> None:
    arrow, parquet = require("pyarrow", extra="tables"), require("pyarrow.parquet", extra="tables")
    columns = list(zip(*rows, strict=True)) or [()] * len(names)
    parquet.write_table(arrow.table([_arrow_column(column) for column in columns], names=list(names)), path)


def _arrow_column(column: Sequence[object]) -> list[object]:
    """A column has one type, so an empty text among numbers is a missing value."""
    return (
        list(column)
        if all(isinstance(each, str) for each in column)
        else [None if each == "" else each for each in column]
    )


def _write_excel(path: Path, names: Sequence[str], rows: Iterator[list[object]]) -> None:
    openpyxl = require("openpyxl", extra="tables")
    table = [names, *rows]
    if len(table) > _MOST_EXCEL_ROWS:
        raise UserError(f"{path}: {len(table):,} rows are more than Excel holds; end the name in .csv or .parquet")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def stored(value: object) -> Any:
        if not isinstance(value, str):
            return _finite(value)
        cell = openpyxl.cell.WriteOnlyCell(sheet, _NOT_IN_XML.sub(" ", value))
        cell.data_type = "s"
        return cell

    for row in table:
        sheet.append([stored(value) for value in row])
    book.save(path)
