"""The files of a source, wherever they lie, and the rows of a table."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import fsspec

import samplewise as sw
from samplewise import home
from samplewise.errors import require
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.corpus import find_parts
from samplewise.formats.summary import listed
from samplewise.formats.tables.cells import Row as Cells
from samplewise.formats.tables.cells import plain
from samplewise.formats.tables.objects import read_objects
from samplewise.formats.tables.records import find_header
from samplewise.formats.tables.rows import flat, format_of, is_table, open_table

Row = Mapping[str, Any]
Layout = tuple[str, ...]
"""The columns that make an example."""

_URL = re.compile(r"([a-zA-Z][\w+-]+):/(.*)")  # a `Path` has made one slash of two
_OF_DATASETS = ("state.json", "dataset_info.json", "dataset_dict.json")


def cache_folder(given: Path | None) -> Path:
    return given or home.cache_folder("tokens")


def files_of(source: Path, cache: Path) -> dict[str, list[Path]]:
    """Return a source's files by split, as `find_parts` does. Those behind a URL are copied into the cache first."""
    if (url := _URL.fullmatch(source.as_posix())) and not source.exists():
        source = Path("/", url[2]) if url[1] == "file" else _downloaded(f"{url[1]}://{url[2]}", cache)
    if (source / _OF_DATASETS[0]).is_file() and (tables := sorted(source.glob("data-*.arrow"))):
        return {"all": tables}
    return {
        split: [file for file in files if file.name not in _OF_DATASETS and not file.match("cache-*.arrow")]
        for split, files in find_parts(source).items()
    }


def _downloaded(url: str, cache: Path) -> Path:
    try:
        store, root = fsspec.url_to_fs(url)
        files = store.find(root) if store.isdir(root) else [root]
        # The folder is named for the files' versions, so changed ones are fetched again.
        folder = cache / f"{sw.digest(url, [store.ukey(file) for file in files])}.files"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        local = folder / root.rstrip("/").rpartition("/")[2]
        for file in files:
            target = local / file.removeprefix(root).lstrip("/")
            if not target.exists() and target.resolve().is_relative_to(folder.resolve()):
                target.parent.mkdir(parents=True, exist_ok=True)
                store.get_file(file, str(draft := folder / f".{os.getpid()}.partial"))
                draft.replace(target)
    except Exception as error:  # each store's client has its own kinds
        raise sw.UserError(f"{url} cannot be read ({error!r:.200}); check the URL and your credentials") from error
    return Path(local)


def has_rows(file: Path) -> bool:
    return file.suffix == ".arrow" or is_table(file)


def read_rows(file: Path, layouts: Sequence[Layout], bad: BadItems) -> Iterator[tuple[str, Row]]:
    """Yield each row after its place."""
    if not has_rows(file):
        raise sw.UserError(f"{file} is not a table; give rows with {_wanted(layouts)}, as in a .jsonl file")
    if (form := "arrow" if file.suffix == ".arrow" else format_of(file)) == "json":
        yield from ((f"{file}, line {line}", row) for line, row in read_objects(file, bad))
    elif form in ("arrow", "parquet"):
        rows = enumerate(_arrow_rows(file), 1) if form == "arrow" else read_objects(file, bad)
        yield from ((f"{file}, row {number}", _without_nulls(row)) for number, row in rows)
    else:
        yield from _cell_rows(file, layouts, bad)


def values_of(row: Row, layouts: Sequence[Layout], flag: str = "--columns") -> tuple[Layout, dict[str, Any]]:
    """Return the first layout that the row fills, and its values. Names are in lower case."""
    given = {str(name).lower(): value for name, value in row.items() if value is not None}
    for layout in layouts:
        if all(name.lower() in given for name in layout):
            return tuple(name.lower() for name in layout), given
    raise sw.UserError(
        f"the row has {listed(given) or 'nothing'}, and no {_wanted(layouts)}; fill it in, or name the columns with "
        f"{flag}"
    )


def group_of(row: Row, column: str | None) -> str:
    """Return the row's cell for `--group-by`. A nested value is `meta.site`, or just `site`."""
    if column is None:
        return ""
    cells = {name: value for name, value in flat(row).items() if value is not None and value == value}  # not NaN
    by_last_part = {plain(name.rpartition(".")[2]): value for name, value in cells.items()}
    return str((by_last_part | {plain(name): value for name, value in cells.items()}).get(plain(column), ""))


@contextmanager
def at(place: str, bad: BadItems) -> Iterator[None]:
    """Count a `UserError` from the block as a bad item at this place."""
    try:
        yield
    except sw.UserError as error:
        bad.add(f"{place}: {error}")


def _wanted(layouts: Sequence[Layout]) -> str:
    return " or ".join(map(" with ".join, reversed(layouts)))


def _without_nulls(value: Any) -> Any:
    """A column of objects gives each one the fields of all the others, such as another tool's arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _arrow_rows(file: Path) -> Iterator[Row]:
    arrow = require("pyarrow", extra="tables")
    try:
        for batch in arrow.ipc.open_stream(arrow.memory_map(str(file))):
            yield from batch.to_pylist()
    except (arrow.ArrowException, OSError) as error:
        raise sw.UserError(f"{file} is a damaged Arrow table ({error}); save the data set again") from error


def _cell_rows(file: Path, layouts: Sequence[Layout], bad: BadItems) -> Iterator[tuple[str, Row]]:
    table = open_table(file, names=[name for layout in layouts for name in layout], normalize=False, verbatim=True)
    headers = (find_header(table, {name: [name] for name in layout}, layout) for layout in layouts)
    first = next(iter(table), Cells(0, []))
    header = min((each.row for each in headers if each), default=first)
    if sum(map(bool, header.cells)) <= sum(map(bool, first.cells)):  # a title is narrower; this is a cell's word
        header = first
    names = [cell.strip() for cell in header.cells]
    # A completion often begins with a space, which is kept unless the header shows that every cell has one.
    if len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        table = replace(table, verbatim=False)
    for line, cells in table:
        if line <= header.line or (len(names) > 1 and cells == header.cells) or not "".join(cells).strip():
            continue
        if any(cells[len(names) :]):
            bad.add(f"{table.place(line)}: the row has {len(cells)} cells, not {len(names)}; put each text in quotes")
        else:
            yield table.place(line), {name: cell for name, cell in zip(names, cells, strict=False) if cell}
