"""Pairs of lines: the rows of a table, or the lines of two files side by side."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.lines import Line
from samplewise.formats.language.parts import sort_into_parts, texts_among
from samplewise.formats.packed import plain_name, plain_suffix
from samplewise.formats.summary import listed, note
from samplewise.formats.tables import rows
from samplewise.formats.tables.cells import Row, named_cells
from samplewise.formats.tables.records import Header, find_header
from samplewise.formats.text import lines_or_errors

SOURCE_NAMES = ("source", "src", "input")
_TARGET_NAMES = ("target", "tgt", "trg", "output")
_TABLE_SUFFIXES = ("", ".tab", ".txt", *rows.SUFFIXES)
_SIDE_IN_NAME = re.compile(r"(.*?)([^._]*)(\.txt)?", re.IGNORECASE | re.DOTALL)
_SIDES = ("source", "target")

Pair = tuple[Line, Line]


class Holder(ABC):
    """What holds pairs. Iterating over it settles its bad ones."""

    @property
    @abstractmethod
    def files(self) -> tuple[Path, ...]: ...

    @abstractmethod
    def pairs(self, bad: BadItems) -> Iterator[Pair]: ...

    def __iter__(self) -> Iterator[Pair]:
        bad = BadItems("pairs")
        return bad.settled(self.pairs(bad))


@dataclass(frozen=True)
class Table(Holder):
    """A table in any format. `columns` names the source's and the target's, by number from 1 or by header."""

    file: Path
    columns: tuple[str, str] | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.file,)

    def pairs(self, bad: BadItems) -> Iterator[Pair]:
        table = rows.open_table(self.file, names=[name for names in _names(self.columns) for name in names], prose=True)
        header, is_empty = self._header(table), True
        places = [header.columns[side] for side in _SIDES]
        names = [name for name, _ in named_cells(header.row.cells, [])]
        for line, cells in table:
            if line <= header.row.line or (cells == header.row.cells and not table.has_names):
                continue
            is_empty = False
            if problem := _fault(cells, places, len(header.row.cells), table.delimiter):
                bad.add(f"{table.place(line)}: {problem}")
            else:
                row = tuple(zip_longest(names, cells[: len(names)], fillvalue=""))
                yield Line(self.file, line, cells[places[0]], row), Line(self.file, line, cells[places[1]])
        if is_empty:
            raise UserError(f"{self.file} has a header and no rows; fill it, or remove it")

    def _header(self, table: rows.Rows) -> Header:
        """A table with no header gets one of empty names, above its first line."""
        if (first := next(iter(table), None)) is None:
            raise UserError(f"{self.file} holds no text; fill it, or remove it")
        if self.columns and all(re.fullmatch("[1-9][0-9]{0,3}", name) for name in self.columns):
            numbers = {side: int(name) - 1 for side, name in zip(_SIDES, self.columns, strict=True)}
            return Header(Row(0, [""] * len(first.cells)), numbers)
        if header := find_header(table, dict(zip(_SIDES, _names(self.columns), strict=True)), _SIDES):
            return header
        if self.columns or table.has_names:
            wanted = " and ".join(map(repr, self.columns or _SIDES))
            raise UserError(
                f"{table.place(first.line)}: no columns are headed {wanted}, but {listed(first.cells):.200}; "
                "give --source and --target two headers, or two numbers from 1 up"
            )
        if table.delimiter != "\t":  # where a header is the rule
            note(f"{table.place(first.line)} is read as a pair; if it is a header, name --source and --target by it")
        return Header(Row(0, ["", ""]), {"source": 0, "target": 1})


def _fault(cells: list[str], places: list[int], width: int, delimiter: str) -> str | None:
    if len(cells) == 1 and delimiter == "\t":
        return (
            f"{cells[0]!r:.60} has no tab; write the source, a tab and the target, "
            "or name two line-aligned files by their endings, as in --source en --target de"
        )
    if any(cells[width:]):
        cure = "remove the extra tabs" if delimiter == "\t" else "quote the cells that hold the delimiter"
        return f"it has {len(cells)} columns; {cure}, or if all rows have them, choose two, as in --source 1 --target 2"
    for side, place in zip(_SIDES, places, strict=True):
        if place >= len(cells) or not cells[place]:
            return f"the {side}, column {place + 1}, is empty; fill it, or remove the row"
    return None


@dataclass(frozen=True)
class Aligned(Holder):
    """Two files in which line n of one belongs to line n of the other."""

    source: Path
    target: Path

    @property
    def files(self) -> tuple[Path, ...]:
        return self.source, self.target

    def pairs(self, bad: BadItems) -> Iterator[Pair]:
        sides: list[Iterator[tuple[int, str | UserError]]] = [
            enumerate(lines_or_errors(each), 1) for each in self.files
        ]
        if self._blanks_are_layout:
            sides = [(line for line in side if not _is_blank(line[1])) for side in sides]
        for (first, source), (second, target) in zip_longest(*sides, fillvalue=(0, "")):
            if isinstance(source, UserError) or isinstance(target, UserError):
                bad.add(str(source if isinstance(source, UserError) else target))
            elif _is_blank(source) != _is_blank(target):
                bad.add(self._blank(self.source if _is_blank(source) else self.target, max(first, second)))
            elif not _is_blank(source):
                yield Line(self.source, first, source), Line(self.target, second, target)

    @cached_property
    def _blanks_are_layout(self) -> bool:
        """Say whether only one file is spaced out. Otherwise a blank line stands for missing text.

        Files that fit neither reading are refused even under --skip-bad, since any pair might be shifted.
        """
        filled = [np.fromiter((not _is_blank(line) for line in lines_or_errors(each)), bool) for each in self.files]
        source, target = numbers = [np.flatnonzero(each) + 1 for each in filled]
        for file, found in zip(self.files, numbers, strict=True):
            if not len(found):
                raise UserError(f"{file} holds no text; fill it, or remove it")
        are_as_long = len(filled[0]) == len(filled[1]) or source[-1] == target[-1]
        if len(source) == len(target):
            steps = np.diff(source - target, prepend=0)
            if (steps.min() >= 0 or steps.max() <= 0) and not (are_as_long and steps[1:].any()):
                return True
        if are_as_long:
            return False
        shared = min(map(len, numbers))
        if len(source) == len(target):
            parted = int(np.argmax(source != target))
            file = self.source if source[parted] > target[parted] else self.target
            raise UserError(self._blank(file, min(source[parted], target[parted])))
        longer, extra = (self.source, source) if len(source) > shared else (self.target, target)
        raise UserError(
            f"{longer}, line {extra[shared]}: it has no partner, since this file has {len(extra):,} lines of text "
            f"and {self._other(longer)} has {shared:,}; give each file one line for each pair"
        )

    def _blank(self, file: Path, number: int) -> str:
        return (
            f"{file}, line {number}: it is blank, and its partner in {self._other(file)} is not; "
            "fill it, or remove both"
        )

    def _other(self, file: Path) -> Path:
        return self.target if file == self.source else self.source


def _is_blank(line: str | UserError) -> bool:
    return isinstance(line, str) and not line.strip()


def read_pairs(holders: Iterable[Holder], bad: BadItems) -> Iterator[Pair]:
    return (pair for holder in holders for pair in holder.pairs(bad))


def find_pairs(data: Path | None, sides: tuple[str, str] | None = None) -> dict[str, list[Holder]]:
    """Return what holds the pairs of each part, as `find_parts` names them.

    `sides` are the endings of line-aligned files, as in ("en", "de"), or else two columns of tables.
    """

    def choose(files: list[Path]) -> list[Path]:
        # Files such as corpus.en and corpus.de are no .txt files.
        if any(_side_of(file, sides) is not None for file in files):
            return [file for file in files if _side_of(file, sides) is not None or file.suffix.lower() == ".tsv"]
        stems = Counter(plain_name(file).stem for file in files)
        return texts_among(files) or [file for file in files if stems[plain_name(file).stem] > 1]

    return {part: _pair_up(files, sides) for part, files in sort_into_parts(data, choose).items()}


def _pair_up(files: list[Path], sides: tuple[str, str] | None) -> list[Holder]:
    if aligned := [_with_partner(file, side, sides) for file in files if (side := _side_of(file, sides)) is not None]:
        # Other files are other languages, unless they say that they are tables.
        return [*dict.fromkeys(aligned), *(Table(file, sides) for file in files if file.suffix.lower() == ".tsv")]
    endings = sorted({plain_name(file).suffix[1:] for file in files if plain_suffix(file) not in _TABLE_SUFFIXES})
    if len(endings) > 1:
        raise UserError(
            f"{files[0].parent} has files that end in {', '.join(endings)}; "
            f"say which to translate into which, as in --source {endings[0]} --target {endings[1]}"
        )
    return [Table(file, sides) for file in files]


def _names(sides: tuple[str, str] | None) -> list[tuple[str, ...]]:
    return [SOURCE_NAMES, _TARGET_NAMES] if sides is None else [(side.lower().lstrip("."),) for side in sides]


def _stem_and_ending(file: Path) -> tuple[str, str]:
    """Cut `train.en`, `train_en.txt` and `en.txt` before the `en`."""
    match = _SIDE_IN_NAME.fullmatch(plain_name(file).name.lower())
    assert match is not None
    return match[1], match[2]


def _side_of(file: Path, sides: tuple[str, str] | None) -> int | None:
    _, ending = _stem_and_ending(file)
    return next((side for side, names in enumerate(_names(sides)) if ending in names and not ending.isdecimal()), None)


def _with_partner(file: Path, side: int, sides: tuple[str, str] | None) -> Aligned:
    stem, _ = _stem_and_ending(file)
    for other in paths.entries(file.parent):
        if _stem_and_ending(other)[0] == stem and _side_of(other, sides) == 1 - side:
            return Aligned(other, file) if side else Aligned(file, other)
    raise UserError(
        f"{file} has no {stem}{_names(sides)[1 - side][0]} beside it; add that file, or check --source and --target"
    )
