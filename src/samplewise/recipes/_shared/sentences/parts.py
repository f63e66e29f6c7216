"""Training, validation and test splits, from files that have them or by holding lines out."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.lines import Line
from samplewise.formats.language.pairs import Holder
from samplewise.formats.summary import counted, note, say_read
from samplewise.formats.tables.cells import cell_in
from samplewise.recipes._shared.splits import Pool, Rows, check_unsplit
from samplewise.runs.migrations import splits as earlier

HELD_OUT_SHARE = 0.05
HELD_OUT_MOST = 5000

Example = TypeVar("Example", bound=tuple[Line, ...])
File = TypeVar("File", Path, Holder)


class Parts(Generic[File, Example]):
    """Reads a part anew each time, so that no text stays in memory.

    A part with no files is cut from the training files by a hash of each example's first line. So a sentence that
    occurs twice is never on both sides, and the order of the lines does not matter.
    """

    def __init__(
        self,
        run: sw.Run[Any],
        files: Mapping[str, Sequence[File]],
        read: Callable[[Sequence[File], BadItems], Iterable[Example]],
        things: str,
    ) -> None:
        self._run: sw.Run[Any] = run
        self._files: Mapping[str, Sequence[File]] = files
        self._reader: Callable[[Sequence[File], BadItems], Iterable[Example]] = read
        self._things = things
        self._pool = next(part for part in ("train", "all", "validation", "test") if part in files)
        self._rows: Rows | None = None

    def remember(self, **facts: Any) -> None:
        """Settle the bad items of the training data, and tie the run to the rest."""
        if self._pool not in ("train", "all"):
            raise sw.UserError(f"{self._run.settings.data} has no training files; put 'train' in their names")
        self._check(self._pool, "validation")
        check_unsplit(self._run, (file for each in self._files.get("all", ()) for file in _files_of(each)))
        pool, text = self._survey
        share = min(HELD_OUT_SHARE, HELD_OUT_MOST / max(1, len(pool.keys)))
        self._rows = pool.cut(**{part: 0 if part in self._files else share for part in ("validation", "test")})
        self._run.remember(text=text, **facts)

    def say_read(self, training: int, validation: int, vocabulary: int) -> None:
        def described(part: str, count: int) -> str:
            holders = self._files.get(part) or self._files[self._pool]
            return counted(count, self._things, [file for each in holders for file in _files_of(each)])

        try:
            test = described("test", sum(1 for _ in self["test"]))
        except sw.UserError as error:  # training needs no test split
            test = str(error)
        sizes = {"train": described("train", training), "validation": described("validation", validation), "test": test}
        say_read(self._run.settings.data, sizes | {"vocabulary": counted(vocabulary, "tokens")})

    def __getitem__(self, part: str) -> Iterator[Example]:
        if part != "train" and part in self._files:
            return self._read(part)
        self._rows = self._rows or self._survey[0].as_trained()
        assert self._rows is not None
        return self._picked(self._rows[part])

    def are_as_trained(self) -> bool:
        pool, text = self._survey
        return pool.as_trained() is not None and self._run.facts.get("text", text) == text

    def to_score(self) -> Iterator[Example]:
        """Return the split that `--split` names, or all of a file that the run was not split from."""
        run: sw.Run[Any] = self._run
        split = run.settings.split
        if split != "train" and split in self._files:
            self._check(split)
            return self[split]
        if split == "test" and "data" in run.given and "validation" in self._files and not self.are_as_trained():
            self._check("validation")
            note(f"{run.settings.data} has no test split; scoring the validation files of it")
            return self._read("validation")
        self._check(self._pool)
        return self._picked(self._survey[0].to_score(split))

    def _picked(self, rows: np.ndarray) -> Iterator[Example]:
        is_picked = np.zeros(len(self._survey[0].keys), bool)
        is_picked[rows] = True
        return compress(self._read(self._pool), is_picked)

    def _check(self, *parts: str) -> None:
        bad = BadItems(self._things)
        deque(bad.settled(self._reader([each for part in parts for each in self._files.get(part, ())], bad)), maxlen=0)

    def _read(self, part: str) -> Iterator[Example]:
        """Pass over the bad items, which `_check` reports."""
        return iter(self._reader(self._files[part], BadItems(self._things)))

    @cached_property
    def _survey(self) -> tuple[Pool, str]:
        """Return the examples that parts are cut from, and a digest of all their text."""
        run: sw.Run[Any] = self._run
        column, groups, hashed = run.settings.group_by, list[str](), hashlib.sha256()

        def sources() -> Iterator[str]:
            for example in self._read(self._pool):
                texts: list[str] = [_plain(line) for line in example]
                hashed.update("\t".join([*texts, "\n"]).encode())
                if column:
                    groups.append(cell_in(example[0].cells, column))
                yield texts[0]

        def cut_earlier() -> Rows | None:
            texts = ([_plain(line).encode() for line in example] for example in self._read(self._pool))
            return earlier.sentences(run.facts, texts)

        keys = sw.HoldOut.keys(sources())
        return Pool(run, keys, cut_earlier, groups if column else None), hashed.hexdigest()


def _files_of(holder: Path | Holder) -> Sequence[Path]:
    return [holder] if isinstance(holder, Path) else holder.files


def _plain(line: Line) -> str:
    return " ".join(line.text.split())
