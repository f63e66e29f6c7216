"""Which rows are held out, and the splits of data that fit in memory."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.summary import counted, note, say_read
from samplewise.recipes._shared.language.rows import Layout, Row, at, cache_folder, files_of, read_rows
from samplewise.recipes._shared.language.settings import LanguageSettings

SPLITS = ("validation", "train", "test")
Item = TypeVar("Item")
Rule = dict[str, Any]
"""The `fact` of a `HoldOut`, or nothing for a source without rows."""


def held_out(questions: Iterable[Any], shares: tuple[float, float], source: object) -> tuple[np.ndarray, Rule]:
    """Return each row's place in `SPLITS`, and the rule. What the model is given decides, so copies stay together."""
    keys = sw.HoldOut.keys(questions)
    places = np.ones(len(keys), np.uint8)
    if not len(keys):
        return places, {}
    try:
        rule = sw.HoldOut.cut(keys, validation=shares[0], test=shares[1])
    except sw.UserError:
        note(f"{source} has too few different rows to hold any out, so all are trained on")
        rule = sw.HoldOut.cut(keys)
    rows = rule.rows(keys)
    places[rows["validation"]], places[rows["test"]] = 0, 2
    return places, rule.fact


def check_unseen(run: sw.Run[Any], questions: Iterable[Any], source: object) -> None:
    """Data that are new to the run are scored whole, so they must not be its training rows in another file."""
    if len(keys := sw.HoldOut.keys(questions)):
        for rule in filter(None, run.facts["hold_outs"]):
            sw.HoldOut(**rule).check_unseen(keys, source)


class Source:
    """One path of `--data`. A split that has no files of its own is cut from the training files."""

    def __init__(self, path: Path, settings: LanguageSettings) -> None:
        self.path, self.named = path, files_of(path, cache_folder(settings.cache))
        self.shares = (
            0.0 if "validation" in self.named else settings.validation_share,
            0.0 if "test" in self.named else settings.test_share,
        )

    def has_own(self, split: str) -> bool:
        return split != "train" and split in self.named

    def files(self, split: str) -> list[Path]:
        if files := self.named.get(split) or self.named.get("train") or self.named.get("all"):
            return files
        raise sw.UserError(f"{self.path} has only {' and '.join(self.named)} files; add one named like {split}.jsonl")

    def split_to_score(self, run: sw.Run[Any], is_known: Callable[[], bool]) -> str:
        """Return `--split`, or "all" for a source that is new to the run and has no named splits."""
        split: str = run.settings.split
        if self.has_own(split) or is_known():
            return split
        if "data" in run.given and "all" in self.named:
            return "all"
        raise sw.UserError(
            f"{self.path} is not what {run.folder} was trained on, so its {split} split is unknown; "
            "restore it, or give --data the file to score"
        )


def sources_of(settings: LanguageSettings) -> list[Source]:
    if not settings.data:
        raise sw.UserError("this recipe needs text; give --data a table such as chats.jsonl, or a folder")
    return [Source(path, settings) for path in settings.data]


def nothing_to_score(run: sw.Run[Any]) -> sw.UserError:
    return sw.UserError(f"{run.folder} has no {run.settings.split} split to score; give --data another file")


class _Read(NamedTuple, Generic[Item]):
    items: list[Item]
    questions: list[str]
    digest: str


class Table(Generic[Item]):
    """The rows of `--data`. `parse(place, row)` returns a row's item, after what the model is given in it."""

    def __init__(
        self, run: sw.Run[Any], things: str, layouts: Sequence[Layout], parse: Callable[[str, Row], tuple[Any, Item]]
    ) -> None:
        self._run, self._things, self._layouts, self._parse = run, things, layouts, parse
        self._sources, self._known = sources_of(run.settings), dict[tuple[Path, ...], _Read[Item]]()

    def for_training(self) -> tuple[list[Item], list[Item]]:
        """Return the items to train and to validate on, and have the run remember them."""
        parts = [self._described(source, ["train", "validation"]) for source in self._sources]
        read = [(self._read(source.files("train")), source) for source in self._sources]
        self._run.remember(digests=[rows.digest for rows, _ in read])
        self._run.remember(hold_outs=[held_out(rows.questions, each.shares, each.path)[1] for rows, each in read])
        return [item for each in parts for item in each["train"]], [
            item for each in parts for item in each["validation"]
        ]

    def to_score(self) -> list[Item]:
        items = []
        for source in self._sources:
            split = source.split_to_score(self._run, lambda source=source: self._is_known(source))  # type: ignore[misc]
            if split == "all":
                check_unseen(self._run, self._read(source.files(split)).questions, source.path)
            items += self._described(source, [split])[split]
        if not items:
            raise nothing_to_score(self._run)
        return items

    def _is_known(self, source: Source) -> bool:
        return self._read(source.files("train")).digest in self._run.facts["digests"]

    def _described(self, source: Source, splits: list[str]) -> dict[str, list[Item]]:
        parts = {split: self._split(source, split) for split in splits}
        say_read(
            source.path, {name: counted(len(each), self._things, source.files(name)) for name, each in parts.items()}
        )
        return parts

    def _split(self, source: Source, split: str) -> list[Item]:
        items, questions, _ = self._read(source.files(split))
        if split == "all" or source.has_own(split):
            return items
        places, _ = held_out(questions, source.shares, source.path)
        return [items[number] for number in np.flatnonzero(places == SPLITS.index(split))]

    def _read(self, files: list[Path]) -> _Read[Item]:
        if (*files,) not in self._known:
            items, questions, digests, bad = [], [], [], BadItems("rows")
            for file in files:
                for place, row in read_rows(file, self._layouts, bad):
                    with at(place, bad):
                        question, item = self._parse(place, row)
                        items.append(item)
                        questions.append(sw.digest(repr(question)))
                        digests.append(sw.digest(repr(sorted(row.items()))))
            bad.settle(len(items) + bad.count)
            if not items:
                raise sw.UserError(f"{files[0]} holds no rows; check the path")
            self._known[(*files,)] = _Read(items, questions, sw.digest(digests))
        return self._known[(*files,)]
