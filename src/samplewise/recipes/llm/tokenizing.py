"""From files of text to files of tokens, cut into the parts to validate, train and test on."""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from rich import console, progress

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.summary import listed
from samplewise.integrations.huggingface import Document
from samplewise.integrations.huggingface.trees import in_common
from samplewise.recipes._shared.language.rows import at
from samplewise.recipes._shared.language.splits import NOWHERE, SPLITS, Questions, Rule
from samplewise.recipes.llm.examples import Example, Prose, Reader
from samplewise.recipes.llm.windows import Packer, marked

_CHARACTERS_AT_ONCE = 1 << 19
_LINE_SECONDS = 10.0
_LENGTH_STEP = 64

Placed = tuple[str, Prose | Example]
"""An example, after the name of its part."""


@dataclass
class Part:
    file: Path
    length: int = 0
    """Of a window."""
    examples: dict[str, int] = field(default_factory=Counter)
    """How many there are of each kind."""
    left_out: int = 0
    """The bad rows in all the files that this part was cut from."""
    stops: list[int] = field(default_factory=list)
    """The tokens that end its answers."""
    rule: Rule = field(default_factory=dict)
    trained_lines: Rule = field(default_factory=dict)
    """The rule that knows the prose to train on."""
    groups: list[str] = field(default_factory=list)
    """Under --group-by, that of each row's document, in the file's order."""
    documents: int = 0
    shared: int = 0
    """The tokens with which all of its documents begin."""
    tokens: int = 0
    scored: int = 0
    """The tokens that count in the loss."""
    windows: int = 0
    checksum: int = 0


class _Spool:
    """A part's documents wait in a file until the longest is known, which the window must fit."""

    def __init__(self, part: Part, file: IO[bytes]) -> None:
        self.part, self.longest, self._file = part, 0, file
        self._beginning: np.ndarray | None = None
        self._groups: dict[int, str] = {}

    def add(self, tokens: np.ndarray, *, is_whole: bool, group: str | None) -> None:
        if group is not None:
            self._groups[self.part.documents] = sys.intern(group)
        self._file.write(np.array([len(tokens), is_whole], np.int32).tobytes() + tokens.tobytes())
        self.longest, self.part.documents = max(self.longest, is_whole * len(tokens)), self.part.documents + 1
        if self._beginning is None or len(self._beginning):
            beginning = tokens if self._beginning is None else self._beginning
            self._beginning = beginning[: is_whole * in_common(beginning, tokens)]

    def pack(self, length: int, padding: int) -> None:
        self._file.seek(0)
        with (part := self.part).file.open("wb") as file:
            packer = Packer(file, length, padding)
            for number in range(part.documents):
                size, is_whole = np.frombuffer(self._file.read(8), np.int32)
                tokens = np.frombuffer(self._file.read(4 * size), np.int32)
                packer.add(tokens, whole=bool(is_whole), group=self._groups.get(number))
            packer.close()
            file.flush()
            os.fsync(file.fileno())
        part.tokens, part.scored, part.checksum = packer.tokens, packer.scored, packer.checksum
        part.length, part.windows, part.examples = length, packer.written // length, dict(part.examples)
        part.groups = packer.groups
        part.shared = len(self._beginning) if part.documents > 1 and self._beginning is not None else 0


def tokenize(
    files: Sequence[Path], reader: Reader, length: int, shares: tuple[float, float], rule: Rule | None, to: Path
) -> dict[str, Part]:
    """Write a file for each part, in windows of at least `length`.

    `shares` are to validate and to test on. Rows are placed by the `rule`, or else by a new one.
    """
    survey, bad, stops = _Survey(files, reader, shares, rule), BadItems("rows"), set[int]()
    parts = {name: Part(to / f"{name}.npy", rule=survey.rule) for name in SPLITS}
    parts["train"].trained_lines = survey.trained_lines
    with ExitStack() as stack:
        spools = {
            name: _Spool(part, stack.enter_context(tempfile.TemporaryFile(dir=to))) for name, part in parts.items()
        }
        groups = _in_groups(survey.placed(reader.read(files, bad)))
        for group in _with_progress(groups, survey.characters, listed((file.name for file in files), most=2)):
            for (name, example), documents in _encoded(group, reader, bad, files):
                is_prose = isinstance(example, Prose)
                parts[name].examples["text files" if is_prose else example.kind] += not is_prose or example.opens  # type: ignore[union-attr]
                group_name = example.group if reader.group_by and isinstance(example, Example) else None
                for document, tokens in documents:
                    spools[name].add(tokens, is_whole=document.answers is not None, group=group_name)
                    stops.update(document.after if document.answers else ())
        bad.settle(survey.count + survey.unreadable)
        if not reader.splits_in_order:
            needed = -(-max(spool.longest for spool in spools.values()) // _LENGTH_STEP) * _LENGTH_STEP
            length = max(length, min(needed, reader.longest or needed))
        for spool in spools.values():
            spool.pack(length, reader.encoder.tokenizer.eos_token_id)
            spool.part.left_out, spool.part.stops = bad.count, sorted(stops | reader.encoder.stops)
    return parts


def _encoded(
    group: list[Placed], reader: Reader, bad: BadItems, files: Sequence[Path]
) -> Iterator[tuple[Placed, list[tuple[Document, np.ndarray]]]]:
    laid_out: list[tuple[Placed, str, list[Document]]] = []
    for name, each in group:
        if isinstance(each, Prose):
            document = reader.encoder.text(each.text, opens=each.opens, closes=each.closes)
            laid_out.append(((name, each), listed(files), [document]))
            continue
        with at(each.place, bad):
            laid_out.append(((name, each), each.place, each.documents()))
    encoded = reader.encode([document for *_, documents in laid_out for document in documents])
    for placed, place, documents in laid_out:
        pairs, opens = (
            [*zip(documents, islice(encoded, len(documents)), strict=True)],
            getattr(placed[1], "opens", True),
        )
        with at(place, bad):
            for document, (tokens, _) in pairs:
                reader.check(document, tokens)
            yield placed, [(document, marked(*each, opens=opens)) for document, each in pairs]


class _Survey:
    """A first pass over the files, which finds each example's part."""

    def __init__(self, files: Sequence[Path], reader: Reader, shares: tuple[float, float], rule: Rule | None) -> None:
        self.characters = self.count = ordered = 0
        self._is_in_order, bad = reader.splits_in_order, BadItems("rows")

        def rows() -> Iterator[Example]:
            nonlocal ordered
            for example in reader.read(files, bad):
                self.characters += example.size
                self.count += isinstance(example, Example) or example.opens
                if isinstance(example, Prose) or self._is_in_order:
                    ordered += example.size
                else:
                    yield example

        questions = _questions(rows(), reader)
        self.unreadable = bad.count
        if not self.count or bad.count > 100:  # a few are listed later, with those that only the template finds
            bad.settle(self.count + bad.count)
        if not self.count:
            raise sw.UserError(f"{listed(files)} holds no text; check the path")
        self._edges = max(int(shares[0] * ordered), shares[0] > 0), int((1 - shares[1]) * ordered)
        self.rule = rule or questions.rule(shares, reader.group_by, listed(files))
        self._places = questions.places(self.rule)
        placed = self.placed(reader.read(files, BadItems("rows"))) if ordered else ()
        prose = (each for name, each in placed if name == "train" and isinstance(each, Prose))
        self.trained_lines = sw.HoldOut.trained_on(line for each in prose for line in each.lines()).fact

    def placed(self, examples: Iterable[Prose | Example]) -> Iterator[Placed]:
        """Neighbours in prose resemble each other, so its start is to validate on, and its end to test on."""
        start, (train_start, test_start), places = 0, self._edges, iter(self._places)
        for example in examples:
            stop = start + example.size
            if isinstance(example, Prose):
                edges = (0, train_start, test_start, stop)
                for name, low, high in zip(SPLITS, edges, edges[1:], strict=False):
                    if (begin := max(low, start)) < (end := min(high, stop)):
                        opens = begin == low or (begin == start and example.opens)
                        yield (
                            name,
                            Prose(example.text[begin - start : end - start], opens, end == stop and example.closes),
                        )
            elif self._is_in_order:
                yield "validation" if start < train_start else "test" if stop > test_start else "train", example
            else:
                if (place := next(places)) != NOWHERE:
                    yield SPLITS[place], example
                continue
            start = stop


def keys_in(files: Sequence[Path], reader: Reader) -> tuple[Questions, np.ndarray]:
    """Return the questions of the files' rows, and the keys of the lines of their prose."""
    lines = [np.empty(0, np.uint64)]

    def rows() -> Iterator[Example]:
        for example in reader.read(files, BadItems("rows")):
            if isinstance(example, Prose):
                lines.append(sw.HoldOut.keys(example.lines()))
            else:
                yield example

    return _questions(rows(), reader), np.concatenate(lines)


def _questions(rows: Iterable[Example], reader: Reader) -> Questions:
    groups: list[str] = []

    def asked() -> Iterator[str]:
        for row in rows:
            if reader.group_by:
                groups.append(sys.intern(row.group))
            yield row.question

    return Questions(sw.HoldOut.keys(asked()), groups if reader.group_by else None)


def _in_groups(placed: Iterable[Placed]) -> Iterator[list[Placed]]:
    """The tokenizer shares a group out among all cores."""
    group, room = [], _CHARACTERS_AT_ONCE
    for each in placed:
        group.append(each)
        if (room := room - each[1].size) <= 0:
            yield group
            group, room = [], _CHARACTERS_AT_ONCE
    yield group


def _with_progress(groups: Iterable[list[Placed]], characters: int, names: str) -> Iterator[list[Placed]]:
    """Show a bar on a terminal, and plain lines anywhere else."""
    print(f"tokenizing {characters:,} characters of {names}", file=sys.stderr)
    bar = progress.Progress(
        console=console.Console(stderr=True), transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    )
    task, done, last_line = bar.add_task("tokenizing", total=characters), 0, time.monotonic()
    with nullcontext() if bar.disable else bar:
        for group in groups:
            yield group
            done += sum(example.size for _, example in group)
            bar.update(task, completed=done)
            if bar.disable and time.monotonic() - last_line >= _LINE_SECONDS:
                last_line = time.monotonic()
                print(f"tokenized {done / characters:.0%}", file=sys.stderr, flush=True)
