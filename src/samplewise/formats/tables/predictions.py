"""Predictions beside the rows that they were made for, so that a table can be handed on as it is."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from samplewise.errors import UserError
from samplewise.formats.packed import plain_suffix
from samplewise.formats.paths import existing, expand
from samplewise.formats.tables.cells import plain
from samplewise.formats.tables.rows import SUFFIXES
from samplewise.formats.tables.writing import write_table

Given = Sequence[tuple[str, object]]
"""An input: its row in the user's table, or else its name, as in [("path", file)]."""


def write_predictions(
    path: Path | None,
    names: Sequence[str],
    rows: Iterable[tuple[Given, Sequence[object]]],
    *,
    decimals: int | Mapping[str, int] | None = None,
    delimiter: str = "\t",
    printed_header: bool = False,
) -> None:
    """Write each input's own columns, and then its results under `names`. A file always has a header.

    A name that the input has already becomes `predicted_NAME`.
    """
    # All rows first: any table may bring new columns, and a failure must leave an older result as it is.
    table = [(_distinct(given), results) for given, results in rows]
    own = list({name: None for given, _ in table for name in given})
    taken, headers = set(map(plain, own)), list(names)
    for index in range(len(headers)):
        while plain(headers[index]) in taken:
            headers[index] = f"predicted_{headers[index]}"
    places = (
        decimals
        if isinstance(decimals, Mapping)
        else dict.fromkeys(names if decimals is not None else (), decimals or 0)
    )
    write_table(
        path,
        [*own, *headers],
        ([*map(given.get, own), *results] for given, results in table),
        header=path is not None or printed_header or len(own) > 1,
        delimiter=delimiter,
        decimals={header: places[name] for name, header in zip(names, headers, strict=True) if name in places},
    )


def _distinct(given: Given) -> dict[str, object]:
    cells: dict[str, object] = {}
    for number, (name, cell) in enumerate(given, 1):
        cells[f"{name} {number}" if name in cells else name] = cell
    return cells


def files_to_predict(
    inputs: Sequence[str],
    suffixes: Collection[str],
    kind: str,
    listed_in: Callable[[Path], Iterable[tuple[Path, Given]]],
) -> list[tuple[Path, Given]]:
    """Return the files that are named, that lie in the folders named, or that the tables named list."""
    found: list[tuple[Path, Given]] = []
    for path in map(existing, inputs):
        if path.is_file() and plain_suffix(path) in SUFFIXES:
            found += listed_in(path)
        else:
            found += [(file, [("path", str(file))]) for file in expand([path], suffixes, kind)]
    if not inputs:
        raise UserError(f"there is no input; name one or more {kind}, folders of them, or tables that list them")
    return found
