"""Text files as one flat array of token numbers."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.language.parts import sort_into_parts, texts_among
from samplewise.formats.language.vocabulary import END, Vocabulary
from samplewise.formats.text import read_lines

Split = Callable[[str], Iterable[str]]
"""Cuts a line into tokens."""

_PIECE = 1 << 16


def words(line: str) -> Iterable[str]:
    """Cut at white space. A whole corpus may be one line, which must not become a list of strings."""
    return line.split() if len(line) < _PIECE else (match[0] for match in re.finditer(r"\S+", line))


def characters(line: str) -> Iterable[str]:
    return line


def find_parts(data: Path | None) -> dict[str, list[Path]]:
    """Return the files of "train", "validation" and "test", as far as `data` has them, or else of "all".

    A file or subfolder belongs to a part if a word of its name says so: `ptb.valid.txt`, `newstest2013.de`, `train/`.
    "all" is a file that is named directly, or the texts of a folder with no such names.
    """
    return sort_into_parts(data, texts_among)


@dataclass(frozen=True)
class Corpus:
    """Lines of token numbers, end to end. It costs 2 bytes a token (4 above 65,536 types) and 8 a line."""

    tokens: np.ndarray
    offsets: np.ndarray
    """Line i is `tokens[offsets[i] : offsets[i + 1]]`."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, line: int) -> np.ndarray:
        """Return a line as int64, which embeddings take."""
        return self.tokens[self.offsets[line] : self.offsets[line + 1]].astype(np.int64)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def lines(self, start: int, stop: int) -> "Corpus":
        """Return the lines from `start` up to `stop`, which share this one's tokens."""
        offsets = self.offsets[start : stop + 1]
        return Corpus(self.tokens[offsets[0] : offsets[-1]], offsets - offsets[0])


class CorpusBuilder:
    """Collects a `Corpus` a line at a time. With `end`, each line is followed by `<eos>`."""

    def __init__(self, vocabulary: Vocabulary, *, end: bool = False) -> None:
        self.vocabulary = vocabulary
        self.ending = [vocabulary.numbers[END]] if end else []
        self.tokens = array("H" if len(vocabulary) <= 1 << 16 else "I")
        self.offsets = array("q", [0])

    def add(self, tokens: Iterable[str]) -> int:
        """Add a line, and return its length, without `<eos>`."""
        rest = iter(tokens)
        while piece := self.vocabulary.encode(islice(rest, _PIECE)):
            self.tokens.fromlist(piece)
        length = len(self.tokens) - self.offsets[-1]
        self.tokens.fromlist(self.ending)
        self.offsets.append(len(self.tokens))
        return length

    def build(self) -> Corpus:
        return Corpus(np.asarray(self.tokens), np.asarray(self.offsets))


def numbered_lines(files: Iterable[Path], *, keep_blank: bool = False) -> Iterator[tuple[Path, int, str]]:
    """Yield each line that is not blank, after its file and number. A file with none is refused.

    `keep_blank` also yields the blank lines between others. Those at the ends of a file never mean anything.
    """
    for file in files:
        started = False
        blank: list[tuple[Path, int, str]] = []
        for number, line in enumerate(read_lines(file), 1):
            if line and not line.isspace():
                yield from blank
                yield file, number, line
                started, blank = True, []
            elif started and keep_blank:
                blank.append((file, number, line))
        if not started:
            raise UserError(f"{file} holds no text; fill it, or remove it")


def count_tokens(files: Iterable[Path], split: Split = words) -> Counter[str]:
    counts: Counter[str] = Counter()
    for _, _, line in numbered_lines(files):
        counts.update(split(line))
    return counts


def check_length(file: Path | str, number: int, length: int, max_length: int | None) -> None:
    if max_length is not None and length > max_length:
        raise UserError(
            f"{file}, line {number}: it has {length:,} tokens, and the limit is {max_length:,}; "
            "split the line, or raise --max-length"
        )


def read_corpus(
    files: Iterable[Path],
    vocabulary: Vocabulary,
    split: Split = words,
    *,
    end: bool = False,
    keep_blank: bool = False,
    max_length: int | None = None,
) -> Corpus:
    """Read the files in turn. A line of more than `max_length` tokens is refused, never cut."""
    builder = CorpusBuilder(vocabulary, end=end)
    for file, number, line in numbered_lines(files, keep_blank=keep_blank):
        check_length(file, number, builder.add(split(line)), max_length)
    return builder.build()
