"""The lines that `predict` reads."""

import os
import re
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.corpus import Corpus, CorpusBuilder, Split, check_length
from samplewise.formats.language.lines import TEXT_NAMES, Line, all_lines
from samplewise.formats.language.pairs import SOURCE_NAMES
from samplewise.formats.language.vocabulary import UNKNOWN, Vocabulary
from samplewise.formats.paths import existing
from samplewise.formats.text import read_lines
from samplewise.recipes._shared.sentences.parts import Example

_STANDARD_INPUT = "standard input"
_FILE_NAME = re.compile(r"\S*/\S*|\S+\.\w+|.*\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class LineOptions(sw.StandardPredictOptions):
    inputs_are = "Sentences, text files with one a line, tables, or - for standard input."

    max_length: int | None = None
    """The most tokens in a line. By default, as in training."""
    text_column: str | None = None
    """A table's column of text, by header or number from 1, or 0 for whole lines. By default, the one called text."""

    def lines(self, trained_on: str | None = None) -> list[Line]:
        """Return the input. Blank lines before others stay, so that the output can be laid beside it.

        In a table, the text may also lie in the column that the run was `trained_on`.
        """
        if not self.inputs:
            raise sw.UserError("there is no input; give sentences, text files, or - for standard input")
        names, bad = [*filter(None, [trained_on]), *TEXT_NAMES, *SOURCE_NAMES], BadItems("lines")
        lines = []
        for place, argument in enumerate(self.inputs, 1):
            if argument == "-":
                lines += _numbered(_STANDARD_INPUT, _piped())
            # `Path.exists` would raise for a sentence that is too long to be a name.
            elif os.path.isfile(argument) or _FILE_NAME.fullmatch(argument):  # noqa: PTH113
                lines += _trimmed(all_lines(existing(argument), bad, self.text_column, names))
            elif re.search("[\ud800-\udfff]", argument):
                raise sw.UserError(f"argument {place} is not UTF-8 text; type it in a UTF-8 terminal, or use a file")
            else:
                lines += _numbered(f"argument {place}", unicodedata.normalize("NFC", argument).splitlines() or [""])
        bad.settle(len(with_text(lines)) + bad.count)
        if not with_text(lines):
            raise sw.UserError(f"{', '.join(self.inputs)} holds no text; give at least one sentence")
        return lines


def short_enough(examples: Iterable[Example], splits: Sequence[Split], most: int, things: str) -> Iterator[Example]:
    """Yield the examples whose lines have at most `most` tokens under `splits`. The others are bad items."""
    bad = BadItems(things)
    return bad.settled(example for example in examples if _fits(example, splits, most, bad))


def without_long(lines: Sequence[Line], split: Split, most: int) -> list[Line]:
    """Blank the lines that --skip-bad leaves out, so that the others keep their places."""
    kept = set(short_enough(zip(with_text(lines)), [split], most, "lines"))
    return [line if (line,) in kept else line._replace(text="") for line in lines]


def _fits(example: Sequence[Line], splits: Sequence[Split], most: int, bad: BadItems) -> bool:
    try:
        for line, split in zip(example, splits, strict=True):
            if len(line.text) >= most:  # a shorter one cannot have too many tokens
                check_length(line.file, line.number, sum(1 for _ in split(line.text)), most)
    except sw.UserError as error:
        bad.add(str(error))
        return False
    return True


def encoded(lines: Iterable[Line], vocabulary: Vocabulary, split: Split) -> Corpus:
    """Return lines as token numbers, each with `<eos>` after it."""
    builder = CorpusBuilder(vocabulary, end=True)
    for line in lines:
        builder.add(split(line.text))
    return builder.build()


def with_text(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if line.text.strip()]


def beside(lines: Iterable[Line], rows: Iterable[Sequence[object]], width: int = 1) -> list[Sequence[object]]:
    """Return the rows of the lines `with_text`, and an empty row for each of the others."""
    rest = iter(rows)
    return [next(rest) if line.text.strip() else [None] * width for line in lines]


def tell_unknown(lines: Sequence[Line], vocabulary: Vocabulary, split: Split) -> None:
    unknown = [(line, token) for line in lines for token in split(line.text) if token not in vocabulary.numbers]
    if unknown:
        line, token = unknown[0]
        print(
            f"{line.file}, line {line.number}: {token!r:.60} is not in the vocabulary, and is read as {UNKNOWN} "
            f"({len(unknown):,} in all)",
            file=sys.stderr,
        )


def _numbered(origin: str, texts: list[str]) -> list[Line]:
    return _trimmed(Line(origin, number, text) for number, text in enumerate(texts, 1))


def _trimmed(lines: Iterable[Line]) -> list[Line]:
    kept = list(lines)
    while len(kept) > 1 and not kept[-1].text.strip():
        kept.pop()
    return kept


def _piped() -> list[str]:
    """Read standard input as a file is read, whatever its encoding."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        copy.write_bytes(sys.stdin.buffer.read())
        try:
            return list(read_lines(copy))
        except sw.UserError as error:
            raise sw.UserError(str(error).replace(str(copy), _STANDARD_INPUT)) from None
