"""Tables whose cells have types: JSONL, JSON, Parquet and Excel."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samplewise.errors import UserError, require
from samplewise.formats import kinds
from samplewise.formats.bad_items import BadItems
from samplewise.formats.limits import check_unpacked, parse_json
from samplewise.formats.packed import head_of, unpacked
from samplewise.formats.summary import listed, note
from samplewise.formats.text import first_lines, lines_or_errors, read_text

_PARQUET_BATCH = 1024


def read_objects(path: Path, bad: BadItems | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rows of a JSONL, JSON or Parquet file with their nested values, each after its line or number.

    A line that is no JSON object goes to `bad`. Without one, such lines are settled after the last row.
    """
    is_parquet = kinds.kind_of(head_of(path, kinds.HEAD)) == kinds.PARQUET
    yield from parquet_objects(path) if is_parquet else json_objects(path, bad)


def json_objects(path: Path, bad: BadItems | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    if bad is None:
        bad = BadItems("rows")
        yield from bad.settled(json_objects(path, bad))
        return
    first = next(filter(None, map(str.strip, first_lines(path, 20, kinds.HEAD))), "")
    if first.startswith("[") or first == "{":
        yield from _indented_objects(path) if first == "{" else _json_array(path)
        return
    for number, line in enumerate(lines_or_errors(path, normalize=False), 1):
        with bad.catching():
            if isinstance(line, UserError):
                raise line
            if line.strip():
                yield number, _object(parse_json(line, f"{path}, line {number}"), f"{path}, line {number}")


def _object(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f'{place}: this is not a JSON object; write each row as in {{"text": "a"}}')
    return value


def _indented_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Read one object that spans many lines, or several in a row, as jq writes them."""
    line = 1
    for text in re.split(r"(?<=\n\})(?=\s*\n\{)", read_text(path, normalize=False)):
        start = line + text.partition("{")[0].count("\n")
        yield start, _object(parse_json(text, f"{path}, from line {line}"), f"{path}, line {start}")
        line += text.count("\n")


def _json_array(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, value in enumerate(parse_json(read_text(path, normalize=False), path), 1):
        yield number, _object(value, f"{path}, item {number}")


def parquet_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    arrow, parquet = require("pyarrow", extra="tables"), require("pyarrow.parquet", extra="tables")
    with unpacked(path) as file:
        try:
            table = parquet.ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            # A column of one value packs into a few bytes, however many rows it has.
            check_unpacked(path, sum(max(each.total_byte_size, each.num_rows * each.num_columns) for each in groups))
            batches = table.iter_batches(_PARQUET_BATCH, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except (arrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
            raise UserError(f"{path} is a damaged Parquet table ({error}); write or download it again") from error


def excel_rows(path: Path) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the rows of the visible sheet with the most values. A formula gives the value that was saved with it."""
    openpyxl = require("openpyxl", extra="tables")
    with unpacked(path) as file:
        try:
            check_unpacked(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # some writers claim too few rows
            if len(sheets) > 1:
                sizes = {sheet: sum(cell is not None for row in sheet.values for cell in row) for sheet in sheets}
                sheets = sorted(filter(sizes.get, sheets), key=lambda sheet: -sizes[sheet])
            if len(sheets) > 1:
                note(f"{path}: read the sheet {sheets[0].title!r}, and not {listed(each.title for each in sheets[1:])}")
            yield from enumerate(sheets[0].values if sheets else (), 1)
        except UserError:
            raise
        except Exception as error:  # openpyxl passes on whatever its ZIP and XML parsers raise
            raise UserError(
                f"{path} is a ZIP archive, but not a complete Excel workbook ({error}); "
                "unpack it, or save it again as .xlsx"
            ) from error
