"""What a table's cells hold: numbers in either convention, missing values, or text."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from samplewise.digests import spelling
from samplewise.errors import UserError

Decimal = Literal["point", "comma"]
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "-", "--", "."}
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


class Row(NamedTuple):
    line: int
    """Where it begins, from 1. The names that JSONL and Parquet keep apart from their rows have 0."""
    cells: list[str]


Cells = tuple[tuple[str, str], ...]
"""A whole row: each column's header, and its cell."""


def named_cells(names: Iterable[str], cells: list[str]) -> Cells:
    """A column without a header is called by its number."""
    return tuple((name or f"column {at + 1}", cells[at] if at < len(cells) else "") for at, name in enumerate(names))


def cell_in(row: Cells, name: str) -> str:
    return next((cell for header, cell in row if plain(header) == plain(name)), "")


def plain(name: str) -> str:
    """Return a column's name as it is compared: `File name` and `file_name` are `filename`."""
    return re.sub(r"[\W_]", "", name.casefold())


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return the commonest spelling of each name.

    >>> usual_spellings(["cat", "Cat.", "cat", "dog"])
    {'cat': 'cat', 'Cat.': 'cat', 'dog': 'dog'}
    """
    spellings: dict[str, str] = {}
    return {name: spellings.setdefault(spelling(name), name) for name, _ in Counter(names).most_common()}


def one_spelling(labels: Iterable[str], classes: Collection[str] = ()) -> dict[str, str]:
    """Return each label's class: one of the known `classes`, or else the commonest spelling.

    Among labels of one or two letters, such as those of handwriting or of genotypes, the case is the difference.

    >>> one_spelling(["cat", "Cat", "cat", "A", "a"])
    {'cat': 'cat', 'Cat': 'cat', 'A': 'A', 'a': 'a'}
    """
    counts = Counter(labels)
    order = [*classes, *sorted(counts, key=lambda name: (-counts[name], name))]
    usual = usual_spellings(dict.fromkeys(order).keys())
    return {name: name if name in classes or len(name) < 3 else usual[name] for name in counts}


def parse_number(cell: str, decimal: Decimal) -> float | None:
    return float(cell.translate(_TO_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    return bool(_NUMBER["point"].fullmatch(cell) or _NUMBER["comma"].fullmatch(cell))


def is_numeric(cell: str) -> bool:
    """Say whether the cell is meant as a number, even if it is no clean one."""
    return is_number(cell) or bool(_QUANTITY.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def find_decimal(body: Iterable[Row], delimiter: str, path: Path) -> Decimal:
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
            f"{path}, line {line}: {cell!r} has a decimal {second}, and {first_cell!r} on line {first_line} "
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
                f"{path}, line {line}: {cell!r} may be {cell.replace(',', '.')} or {cell.replace(mark, '')}; "
                "name the decimal mark with --decimal point or --decimal comma"
            )
    return decimal


def name_lines(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"
