"""The one reader of tables: CSV, TSV, JSONL, Parquet and Excel, packed or not, as rows of text."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from samplewise.errors import UserError
from samplewise.formats import kinds
from samplewise.formats.bad_items import BadItems
from samplewise.formats.packed import head_of, plain_suffix
from samplewise.formats.tables import delimited, objects
from samplewise.formats.tables.cells import Decimal, Row, plain
from samplewise.formats.text import first_lines, read_lines

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
Format = Literal["text", "json", "parquet", "excel"]
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')


@dataclass(frozen=True)
class Rows:
    """A table's rows that are not empty. Each iteration reads the file again, and holds one row at a time.

    JSONL and Parquet give their names as a first row, whose line is 0. A nested name is written `translation.en`.
    """

    path: Path
    format: Format
    delimiter: str
    """Empty, unless the format is "text"."""
    normalize: bool
    prose: bool
    verbatim: bool

    def __iter__(self) -> Iterator[Row]:
        try:
            yield from (row for row in self._all_rows() if any(row.cells) or self.has_names)
        except delimited.BrokenRow as error:
            raise UserError(f"{self.path}, {error}") from error

    @property
    def has_names(self) -> bool:
        """Say whether the format itself names the columns, so that the first row is certainly a header."""
        return self.format in ("json", "parquet")

    def place(self, line: int) -> str:
        unit = "line" if self.format in ("text", "json") else "row"
        return f"{self.path}, {unit} {line}" if line else str(self.path)

    def _all_rows(self) -> Iterator[Row]:
        if self.has_names:
            return self._named_rows()
        if self.format == "excel":
            return self._sheet_rows()
        has_cells = not (self.prose and self.delimiter == "\t")
        lines = read_lines(self.path, normalize=self.normalize, has_cells=has_cells)
        if not has_cells:
            all_quoted = delimited.are_all_quoted(read_lines(self.path))
            return delimited.split_prose(lines, all_quoted=all_quoted, verbatim=self.verbatim)
        return delimited.split_rows(lines, self.delimiter, verbatim=self.verbatim)

    def _named_rows(self) -> Iterator[Row]:
        # Any row may bring a new name. Bad lines are settled by the second pass.
        names = list({name: None for _, row in objects.read_objects(self.path, BadItems("")) for name in flat(row)})
        yield Row(0, [self._text(name) for name in names])
        for line, row in objects.read_objects(self.path):
            values = flat(row)
            yield Row(line, [self._text(values.get(name)) for name in names])

    def _sheet_rows(self) -> Iterator[Row]:
        """A sheet stores no empty cells at the end of a row, where its CSV file would."""
        width = max((len(values) for _, values in objects.excel_rows(self.path)), default=0)
        for line, values in objects.excel_rows(self.path):
            yield Row(line, [*map(self._text, values), *[""] * (width - len(values))])

    def _text(self, value: object) -> str:
        if isinstance(value, bytes):
            value = value.decode(errors="backslashreplace")
        elif isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False, default=str)
        # JSON can spell half of a surrogate pair, which no file could hold later.
        text = "" if value is None else str(value).encode(errors="backslashreplace").decode()
        text = text if self.verbatim else text.rstrip("\0").strip()  # fixed-width fields are filled up with NUL
        return unicodedata.normalize("NFC", text) if self.normalize else text


def open_table(
    path: Path,
    *,
    names: Collection[str] = (),
    numbers: bool = False,
    decimal: Decimal | None = None,
    prose: bool = False,
    normalize: bool = True,
    verbatim: bool = False,
) -> Rows:
    """Work out a table's format from its contents, and its delimiter from what it should hold.

    That is some of the column `names`, or `numbers` with a `decimal` mark, or `prose`, which spaces do not delimit.
    `normalize` is that of `read_lines`. `verbatim` keeps the white space around cells.
    """
    form, delimiter = format_of(path), ""
    if form == "text":
        head = first_lines(path, delimited.SAMPLE_LINES, has_cells=True)
        usual, wanted = "," if plain_suffix(path) == ".csv" else "\t", set(map(plain, names))
        delimiter = delimited.find_delimiter(head, usual, names=wanted, numbers=numbers, decimal=decimal, prose=prose)
    return Rows(path, form, delimiter, normalize, prose, verbatim)


def is_table(path: Path) -> bool:
    """Say whether a file is a table, by its name or its contents, and so must not be read as prose."""
    return plain_suffix(path) in SUFFIXES or format_of(path) != "text"


def format_of(path: Path) -> Format:
    kind = kinds.kind_of(head_of(path, kinds.HEAD))
    if kind == kinds.WEB_PAGE and plain_suffix(path) in SUFFIXES:
        raise UserError(f"{path} is {kind}, not a table; download the file itself")
    if kind == kinds.PARQUET:
        return "parquet"
    if kind == kinds.EXCEL or (kind == kinds.ZIP and plain_suffix(path) == ".xlsx"):
        return "excel"
    if plain_suffix(path) in (".jsonl", ".ndjson", ".json"):
        return "json"
    return "json" if _JSON_OBJECT.match("".join(first_lines(path, delimited.HEADER_LINES, kinds.HEAD))) else "text"


def flat(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name each nested value by its path, as in `translation.en`."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        cells |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return cells
