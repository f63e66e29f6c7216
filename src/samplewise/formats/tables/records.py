"""The rows of a table by the roles of its columns, such as a path and a label."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import UserError, suggest
from samplewise.formats import policy
from samplewise.formats.bad_items import BadItems
from samplewise.formats.paths import PART_NAMES, part_named
from samplewise.formats.summary import listed, note
from samplewise.formats.tables.cells import Cells, Row, named_cells, plain
from samplewise.formats.tables.delimited import HEADER_LINES
from samplewise.formats.tables.objects import read_objects
from samplewise.formats.tables.rows import Rows, format_of, is_table, open_table

Roles = Mapping[str, Sequence[str]]
"""For each role, the names that its column may have, the best first."""
_NAMED_BY_FLAGS = ("path", "label", "text")


class Record(NamedTuple):
    place: str
    """The file and the line, to begin a message with."""
    line: int
    values: dict[str, str]
    """By role. A role that the table has no column for is absent."""
    cells: Cells = ()


class Header(NamedTuple):
    row: Row
    columns: dict[str, int]


def read_records(
    path: Path, roles: Roles, *, required: Collection[str], bad: BadItems, unnamed: Sequence[str] = ()
) -> Iterator[Record]:
    """Yield the rows below the header that names the `required` roles, without comments and repeated headers.

    A table with no such header has the roles `unnamed`, in order, if it is as wide. Rows that are too wide go to `bad`.
    Accents are left as they are written, since a cell may be a path. The user's `--ROLE-column` decides a role's name.
    """
    chosen = {role: name for role, name in policy.current().columns.items() if role in roles}
    roles = {role: [chosen[role]] if role in chosen else names for role, names in roles.items()}
    table = open_table(path, names=[name for names in roles.values() for name in names], normalize=False)
    header = find_header(table, roles, required)
    if header is None and "label" in required and "label" not in chosen:
        header = _with_last_column_as_label(table, roles, required)
    if header is None:
        first = next((row for row in table if not is_comment(row)), Row(0, []))
        if table.has_names or not unnamed or len(first.cells) < len(unnamed) or any(first.cells[len(unnamed) :]):
            flags = " and ".join(f"--{role}-column" for role in required if role in _NAMED_BY_FLAGS)
            raise UserError(
                f"{path} has no columns called {' and '.join(roles[role][0] for role in required)}, "
                f"but begins with {listed(first.cells) or 'nothing':.200}; "
                f"give it a header such as {','.join(names[0] for names in roles.values() if names)}"
                + f", or name them with {flags}"
                * bool(flags)
            )
        header = Header(Row(0, [""] * len(unnamed)), {role: index for index, role in enumerate(unnamed)})
    yield from records_below(header, table, bad)


def _with_last_column_as_label(table: Rows, roles: Roles, required: Collection[str]) -> Header | None:
    """If every other column has a role, the one that is left can only be the label."""
    if (header := find_header(table, roles, {*required} - {"label"})) is None:
        return None
    left = [index for index, name in enumerate(header.row.cells) if name and index not in header.columns.values()]
    if len(left) != 1:
        return None
    note(f"{table.path}: the labels are in the column {header.row.cells[left[0]]!r}")
    return Header(header.row, header.columns | {"label": left[0]})


def records_below(header: Header, table: Rows, bad: BadItems) -> Iterator[Record]:
    """In prose, a row that begins with `# ` is text, and no comment."""
    rows = (row for row in table if table.has_names or table.prose or not is_comment(row))
    for line, cells in rows:
        if line <= header.row.line or (cells == header.row.cells and not table.has_names):
            continue
        if any(cells[len(header.row.cells) :]):
            bad.add(
                f"{table.place(line)}: the row has {len(cells)} cells, not {len(header.row.cells)}; "
                f"quote the cells that hold {table.delimiter or ','!r}"
            )
        else:
            values = {role: cells[index] if index < len(cells) else "" for role, index in header.columns.items()}
            yield Record(table.place(line), line, values, named_cells(header.row.cells, cells))


def find_header(table: Rows, roles: Roles, required: Collection[str], within: int = HEADER_LINES) -> Header | None:
    """Return the first row near the top that names all the `required` roles, in any letter case."""
    for row in islice(table, 1 if table.has_names else within):
        # A nested name answers to its last part too.
        spellings = [{plain(cell), plain(cell.rpartition(".")[2] if table.has_names else cell)} for cell in row.cells]
        found = {role: _places(names, spellings) for role, names in roles.items()}
        if all(found[role] for role in required):
            for role, places in found.items():
                if len(places) > 1:
                    raise UserError(f"{table.place(row.line)}: two columns are called {role!r}; rename one")
            return Header(row, {role: places[0] for role, places in found.items() if places})
    return None


def part_in(place: str, values: Mapping[str, str], default: str = "train") -> str:
    """Return the part of the data that a record's role "split" names."""
    split = values.get("split", default)
    if (part := part_named(split)) is None:
        raise UserError(f"{place}: the split {split!r:.60} is unknown; {suggest(split, PART_NAMES)}")
    return part


def check_one_split(path: Path) -> None:
    """For a reader that goes by the names of files: refuse a table that marks some of its rows as held out."""
    if not is_table(path):
        return
    if format_of(path) in ("json", "parquet"):  # finding all their columns would take a pass of its own
        _, first = next(read_objects(path, BadItems("rows")), (0, {}))
        if "split" not in map(plain, first):
            return
    table = open_table(path, names=["split"], prose=True)
    if (header := find_header(table, {"split": ["split"]}, ["split"])) is None:
        return
    top = next(iter(table))
    if header.row != top and sum(map(bool, header.row.cells)) <= sum(map(bool, top.cells)):
        return  # a title is narrower than its header, so this is a word of the text
    records = records_below(header, table, BadItems("rows"))
    if len(parts := {part_named(record.values["split"]) for record in records} - {None}) > 1:
        raise UserError(
            f"{path} has a column 'split' with {' and '.join(sorted(map(str, parts)))} rows, which would be mixed; "
            "save each split in a file of its own, or rename the column to have new splits cut"
        )


def is_comment(row: Row) -> bool:
    return row.cells[0] == "#" or row.cells[0].startswith("# ") if row.cells else False


def _places(names: Sequence[str], spellings: list[set[str]]) -> list[int]:
    matches = ([index for index, each in enumerate(spellings) if plain(name) in each] for name in names)
    return next(filter(None, matches), [])
