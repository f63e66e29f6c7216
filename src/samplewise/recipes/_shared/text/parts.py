"""The training, validation and test text of a run, each as one array of token numbers."""

import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.corpus import CorpusBuilder, find_parts
from samplewise.formats.language.lines import text_lines
from samplewise.formats.language.vocabulary import END, UNKNOWN, Vocabulary
from samplewise.formats.summary import counted, say_read
from samplewise.recipes._shared.columns import column_facts, text_column
from samplewise.recipes._shared.splits import check_unsplit, telling
from samplewise.recipes._shared.text.settings import TextSettings
from samplewise.recipes._shared.text.units import Unit

SPECIALS = (UNKNOWN, END)
"""A stream has no padding, and the end of one line is the start of the next."""

_PIECE = 1 << 16


class Text(NamedTuple):
    """A part that is scored begins with one token of context, so that all of its own are predicted."""

    vocabulary: Vocabulary
    training: np.ndarray
    validation: np.ndarray | None


class _Reader(NamedTuple):
    """Only `check` reports bad lines. The other methods pass over them."""

    unit: Unit
    column: str | None

    def check(self, files: list[Path]) -> None:
        bad = BadItems("lines")
        deque(bad.settled(text_lines(files, bad, column=self.column)), maxlen=0)

    def lines(self, files: list[Path]) -> Iterator[Iterable[str]]:
        lines = text_lines(files, BadItems("lines"), column=self.column, keep_blank=self.unit.keeps_blank_lines)
        return (self.unit.split(line.text) for line in lines)

    def tokens(self, files: list[Path]) -> Iterator[str]:
        return chain.from_iterable(chain(line, [END]) for line in self.lines(files))

    def count(self, files: list[Path]) -> int:
        return sum(1 for _ in self.tokens(files))

    def numbers(self, files: list[Path], vocabulary: Vocabulary) -> np.ndarray:
        builder = CorpusBuilder(vocabulary, end=True)
        for line in self.lines(files):
            builder.add(line)
        return builder.build().tokens

    def described(self, files: list[Path]) -> str:
        """Training needs no test split, so one that cannot be read does not stop it."""
        try:
            return counted(self.count(files), self.unit.name, files)
        except sw.UserError as error:
            return str(error)


def training_text(run: sw.Run[Any], unit: Unit) -> Text:
    """Read the text, and have the run remember its vocabulary and which text it was."""
    settings, reader = run.settings, _Reader(unit, text_column(run))
    parts = find_parts(settings.data)
    if not (files := parts.get("train") or parts.get("all")):
        raise sw.UserError(
            f"{settings.data} has {' and '.join(parts)} text, but none to train on; add a file named like train.txt"
        )
    head = 0 if "validation" in parts else settings.validation_share
    tail = 0 if "test" in parts else settings.test_share
    reader.check([*files, *parts.get("validation", [])])
    check_unsplit(run, parts.get("all", ()))
    total = reader.count(files)
    start, stop = int(head * total), int((1 - tail) * total)
    if stop - start <= settings.batch:
        raise sw.UserError(
            f"{settings.data} leaves {stop - start} {unit.name} to train on, too few for {settings.batch} lanes; "
            "give more text, or lower --batch"
        )
    vocabulary = _choose_vocabulary(run, unit, islice(reader.tokens(files), start, stop))
    tokens = reader.numbers(files, vocabulary)
    identity = {"tokens": total, "checksum": zlib.crc32(tokens.data), "test_start": stop}
    run.remember(vocabulary=vocabulary.tokens, **identity, **column_facts(run))
    run.remember(trained_lines=sw.HoldOut.trained_on(_lines(tokens[start:stop], vocabulary)).fact)

    validation = None
    if "validation" in parts:
        validation = _after_line_end(reader.numbers(parts["validation"], vocabulary), vocabulary)
    elif start:
        validation = _after_line_end(tokens[:start], vocabulary)
    cuts = {"train": stop - start, "validation": start, "test": total - stop}
    sizes = {
        part: reader.described(parts[part]) if part != "train" and part in parts else counted(size, unit.name, files)
        for part, size in cuts.items()
        if size or part in parts
    }
    say_read(settings.data, sizes | {"vocabulary": counted(len(vocabulary), "tokens")})
    return Text(vocabulary, tokens[start:stop], validation)


def scored_text(run: sw.Run[Any], unit: Unit) -> np.ndarray:
    """Return the files of `--split`, or else its cut of the training text, or else all of another text."""
    data, split, vocabulary = run.settings.data, run.settings.split, vocabulary_of(run)
    parts, reader = find_parts(data), _Reader(unit, text_column(run))
    if split != "train" and split in parts:
        reader.check(parts[split])
        return _after_line_end(reader.numbers(parts[split], vocabulary), vocabulary)
    if not (files := parts.get("train") or parts.get("all")):
        raise sw.UserError(f"{data} has no {split} text; give --data the file to score")
    reader.check(files)
    tokens = reader.numbers(files, vocabulary)
    if not _is_training_text(tokens, run):
        if "data" not in run.given or "train" in parts or split != "test":
            raise sw.UserError(
                f"{data} is not the text that {run.folder} was trained on, and has no {split} split; "
                "restore it, or give --data the file to score"
            )
        if "trained_lines" in run.facts:
            lines = telling(sw.HoldOut.keys(_lines(tokens, vocabulary)))
            sw.HoldOut(**run.facts["trained_lines"]).check_unseen(lines, data)
        if run.workers.is_leader:
            warn(f"{data} is not the training text, so all of its {len(tokens):,} {unit.name} are scored")
        return _after_line_end(tokens, vocabulary)
    first, last = _cuts(run, has_validation="validation" in parts)[split]
    if first == last:
        raise sw.UserError(
            f"{run.folder} was trained on all of {data}, with no {split} split; give --data another file"
        )
    return tokens[first - 1 : last] if first else _after_line_end(tokens[:last], vocabulary)


def trained_text(run: sw.Run[Any], unit: Unit) -> np.ndarray | None:
    """Return the training split, unless `settings.data` is another text."""
    parts = find_parts(run.settings.data)
    tokens = _Reader(unit, text_column(run)).numbers(parts.get("train") or parts.get("all", []), vocabulary_of(run))
    return (
        tokens[slice(*_cuts(run, has_validation="validation" in parts)["train"])]
        if _is_training_text(tokens, run)
        else None
    )


def _lines(tokens: np.ndarray, vocabulary: Vocabulary) -> Iterator[bytes]:
    """Yield the lines' tokens. The few lines that span two pieces are left out."""
    for start in range(0, len(tokens), _PIECE):
        piece = tokens[start : start + _PIECE].astype("<u4")
        ends, content = np.flatnonzero(piece == vocabulary.numbers[END]) * piece.itemsize, piece.tobytes()
        yield from (content[begin:end] for begin, end in pairwise(ends.tolist()))


def _is_training_text(tokens: np.ndarray, run: sw.Run[Any]) -> bool:
    return (len(tokens), zlib.crc32(tokens.data)) == (run.facts["tokens"], run.facts["checksum"])


def _cuts(run: sw.Run[Any], *, has_validation: bool) -> dict[str, tuple[int, int]]:
    total, stop = run.facts["tokens"], run.facts["test_start"]
    start = 0 if has_validation else int(run.settings.validation_share * total)
    return {"validation": (0, start), "train": (start, stop), "test": (stop, total)}


def vocabulary_of(run: sw.Run[Any]) -> Vocabulary:
    return Vocabulary(run.facts["vocabulary"])


def frequencies(tokens: np.ndarray, size: int) -> np.ndarray:
    """Return each token's share of the text, as if each had been seen once more."""
    counts: np.ndarray = np.ones(size)
    # `bincount` widens its input to 8 bytes a token.
    for start in range(0, len(tokens), _PIECE):
        counts += np.bincount(tokens[start : start + _PIECE], minlength=size)
    counts /= counts.sum()
    return counts


def _choose_vocabulary(run: sw.Run[TextSettings], unit: Unit, training: Iterator[str]) -> Vocabulary:
    settings = run.settings
    if settings.vocab is not None:
        return Vocabulary.read(settings.vocab, specials=SPECIALS)
    if settings.init_from is not None and not (settings.min_count or settings.vocab_size):
        # The rows of the other run's tables mean nothing under another numbering.
        facts = run.facts if run.facts or settings.init_from.is_file() else run.facts_of(settings.init_from)
        if "vocabulary" in facts:
            return Vocabulary(facts["vocabulary"])
    counts = Counter(training)
    min_count = settings.min_count or (1 if UNKNOWN in counts else unit.min_count)
    return Vocabulary.from_counts(counts, specials=SPECIALS, min_count=min_count, max_size=settings.vocab_size)


def _after_line_end(tokens: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    return np.insert(tokens, 0, vocabulary.numbers[END])
