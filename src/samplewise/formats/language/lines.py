"""The lines of a corpus, from text files or from a column of tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import UserError, suggest
from samplewise.formats.bad_items import BadItems
from samplewise.formats.summary import listed, note
from samplewise.formats.tables.cells import Cells, Row
from samplewise.formats.tables.records import Header, find_header, records_below
from samplewise.formats.tables.rows import Rows, format_of, is_table, open_table
from samplewise.formats.text import lines_or_errors

TEXT_NAMES = ("text", "sentence", "content", "document", "body", "lyrics")
WHOLE_LINES = "0"
"""The column that stands for whole lines, as in awk."""


class Line(NamedTuple):
    file: Path | str
    number: int
    text: str
    cells: Cells = ()
    """Its whole row, if it comes from a table."""


def text_lines(
    files: Iterable[Path], bad: BadItems, *, column: str | None = None, keep_blank: bool = False
) -> Iterator[Line]:
    """Yield the lines that are not blank, or with `keep_blank` all between the first and the last of a file.

    A table gives the lines in the cells of one `column`, by its header or its number from 1.
    """
    for file in files:
        started, known = False, bad.count
        blank: list[Line] = []
        for line in all_lines(file, bad, column):
            if line.text and not line.text.isspace():
                yield from blank
                yield line
                started, blank = True, []
            elif started and keep_blank:
                blank.append(line)
        if not started and bad.count == known:
            bad.add(f"{file} holds no text; fill it, or remove it")


def all_lines(file: Path, bad: BadItems, column: str | None, names: Sequence[str] = TEXT_NAMES) -> Iterator[Line]:
    """Yield one file's lines, with a blank for a bad one. With no `column`, a table's text has one of the `names`."""
    if column == WHOLE_LINES and format_of(file) in ("parquet", "excel"):
        column = None
    if column == WHOLE_LINES or not is_table(file):
        yield from _prose(file, bad)
        return
    table = open_table(file, names=[column] if column else names, prose=True)
    if (header := _text_header(table, column, names)) is None:
        note(f"{file} has one column, and is read as plain lines; if the first is a header, give it as --text-column")
        yield from _prose(file, bad)
        return
    empty = 0
    for record in records_below(header, table, bad):
        empty += not record.values["text"]
        for text in re.split(r"\r\n|\r|\n", record.values["text"]):
            yield Line(file, record.line, text, record.cells)
    if empty:
        note(f"{file}: there is no text in {empty:,} of its rows")


def _prose(file: Path, bad: BadItems) -> Iterator[Line]:
    for number, text in enumerate(lines_or_errors(file), 1):
        if isinstance(text, UserError):
            bad.add(str(text))
            yield Line(file, number, "")
        else:
            yield Line(file, number, text)


def _text_header(table: Rows, column: str | None, names: Sequence[str]) -> Header | None:
    """Return where the text lies, or None for a file that has a table's suffix and only plain lines."""
    first = next(iter(table), None)
    if first is None:
        return Header(Row(0, []), {})
    if column is not None and re.fullmatch("[1-9][0-9]{0,3}", column):
        if int(column) > len(first.cells):
            raise UserError(f"{table.path} has {len(first.cells)} columns, and no column {column}; check --text-column")
        if not table.has_names:
            note(f"{table.place(first.line)} is read as text; if it is a header, give --text-column its name")
        return Header(Row(0, first.cells if table.has_names else [""] * len(first.cells)), {"text": int(column) - 1})
    # Further down, a name might be a word of the text, unless it has other names beside it.
    header = find_header(table, {"text": [column] if column else names}, ["text"])
    if header and (header.row == first or sum(map(bool, header.row.cells)) > sum(map(bool, first.cells))):
        return header
    if column is not None:
        raise UserError(f"{table.path} has no column {column!r}; {suggest(column, first.cells):.300}")
    if len(first.cells) > 1:
        raise UserError(
            f"{table.path} is a table with no column called {names[0]}, and begins with {listed(first.cells):.200}; "
            f"give --text-column the text's header or number, or {WHOLE_LINES} for whole lines"
        )
    return None if table.format == "text" else Header(Row(0, first.cells if table.has_names else [""]), {"text": 0})
