"""Which rows are held out, and the splits of data that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.summary import counted, note, say_read
from samplewise.recipes._shared.language.rows import Layout, Row, at, cache_folder, files_of, group_of, read_rows
from samplewise.recipes._shared.language.settings import LanguageSettings
from samplewise.recipes._shared.splits import check_groups, check_unsplit, telling

SPLITS = ("validation", "train", "test")
NOWHERE = len(SPLITS)
"""The place of a training row's copy in a held-out group."""
Item = TypeVar("Item")
Rule = dict[str, Any]
"""The `fact` of a `HoldOut`, or nothing for a source without rows."""


class Questions(NamedTuple):
    """What decides the split of a source's rows."""

    keys: np.ndarray
    """Of what the model is given in each, so that copies stay together."""
    groups: list[str] | None

    def rule(self, shares: tuple[float, float], column: str | None, source: object) -> Rule:
        if any(shares):
            check_groups(column, self.groups, source, cuts=True)
        if not len(self.keys):
            return {}
        try:
            return sw.HoldOut.cut(
                self.keys, validation=shares[0], test=shares[1], groups=self.groups, source=source
            ).fact
        except sw.UserError:
            if column:
                raise
            note(f"{source} has too few different rows to hold any out, so all are trained on, without validation")
            return sw.HoldOut.cut(self.keys).fact

    def places(self, rule: Rule) -> np.ndarray:
        """Return each row's place in `SPLITS`, or `NOWHERE`."""
        places = np.full(len(self.keys), NOWHERE, np.uint8)
        for split, rows in sw.HoldOut(**rule).rows(self.keys, self.groups).items() if rule else ():
            places[rows] = SPLITS.index(split)
        return places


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

    def split_to_score(
        self, run: sw.Run[Any], is_known: Callable[[], bool], read: Callable[[], tuple[Questions, np.ndarray]]
    ) -> tuple[str, Rule | None]:
        """Return `--split`, or "all" for a source that is new to the run, and the run's own rule if rows were added.

        `read` returns the rows' questions, and the keys of the lines of any prose, whose cuts move when it changes.
        """
        split: str = run.settings.split
        if self.has_own(split) or is_known():
            return split, None
        (questions, lines), rules = read(), [*filter(None, run.facts["hold_outs"])]
        for rule in () if len(lines) else rules:
            if sw.HoldOut(**rule).is_kept_in(*questions) and SPLITS.index(split) in questions.places(rule):
                return split, rule
        if "data" in run.given and "all" in self.named:
            for rule in (*rules, *run.facts.get("trained_lines", ())):
                sw.HoldOut(**rule).check_unseen(np.concatenate([questions.keys, telling(lines)]), self.path)
            return "all", None
        raise sw.UserError(
            f"{self.path} is not what {run.folder} was trained on, so its {split} split is unknown; "
            "restore it, or give --data the file to score"
        )


def sources_of(run: sw.Run[Any]) -> list[Source]:
    if not run.settings.data:
        raise sw.UserError("this recipe needs text; give --data a table such as chats.jsonl, or a folder")
    sources = [Source(path, run.settings) for path in run.settings.data]
    check_unsplit(run, (file for source in sources for file in source.named.get("all", ())))
    return sources


def turn_to_training_split(run: sw.Run[Any], sources: Sequence[Source]) -> None:
    """Refuse an empty split, unless none was asked for and the run could hold nothing out."""
    settings, split = run.settings, run.settings.split
    share = {"validation": settings.validation_share, "test": settings.test_share}.get(split)
    why = f"its --{split}-share was 0" if share == 0 else "its data have too few different examples to hold any out"
    if not share or not run.given.isdisjoint({"split", "data"}) or any(each.has_own("validation") for each in sources):
        raise sw.UserError(f"{run.folder} has no {split} split, since {why}; give --data a file to score")
    note(f"{run.folder} has no {split} split, since {why}. These are scores on its TRAINING data")
    run.settings = replace(settings, split="train")


class _Read(NamedTuple, Generic[Item]):
    items: list[Item]
    questions: Questions
    digest: str


class Table(Generic[Item]):
    """The rows of `--data`. `parse(place, row)` returns a row's item, after what the model is given in it."""

    def __init__(
        self, run: sw.Run[Any], things: str, layouts: Sequence[Layout], parse: Callable[[str, Row], tuple[Any, Item]]
    ) -> None:
        self._run, self._things, self._layouts, self._parse = run, things, layouts, parse
        self._sources, self._known = sources_of(run), dict[tuple[Path, ...], _Read[Item]]()

    def for_training(self) -> tuple[list[Item], list[Item]]:
        """Return the items to train and to validate on, and have the run remember them."""
        rules, training, validation = [*map(self._rule, self._sources)], list[Item](), list[Item]()
        for source, rule in zip(self._sources, rules, strict=True):
            parts = self._described(source, ["train", "validation"], rule)
            training += (item for item, _ in parts["train"])
            validation += (item for item, _ in parts["validation"])
        self._run.remember(digests=[self._read(source.files("train")).digest for source in self._sources])
        self._run.remember(hold_outs=rules)
        return training, validation

    def to_score(self) -> tuple[list[Item], list[str]]:
        """Return the items, and the group of each."""
        scored = [each for source in self._sources for each in self._scored(source)]
        if not scored:
            turn_to_training_split(self._run, self._sources)
            return self.to_score()
        return [item for item, _ in scored], [group for _, group in scored]

    def _scored(self, source: Source) -> list[tuple[Item, str]]:
        split, rule = source.split_to_score(
            self._run,
            lambda: self._read(source.files("train")).digest in self._run.facts["digests"],
            lambda: (self._read(source.files("train")).questions, np.empty(0, np.uint64)),
        )
        return self._described(source, [split], rule)[split]

    def _rule(self, source: Source) -> Rule:
        questions = self._read(source.files("train")).questions
        return questions.rule(source.shares, self._run.settings.group_by, source.path)

    def _described(self, source: Source, splits: list[str], rule: Rule | None) -> dict[str, list[tuple[Item, str]]]:
        parts = {split: self._split(source, split, rule) for split in splits}
        say_read(
            source.path, {name: counted(len(each), self._things, source.files(name)) for name, each in parts.items()}
        )
        return parts

    def _split(self, source: Source, split: str, rule: Rule | None) -> list[tuple[Item, str]]:
        items, questions, _ = self._read(source.files(split))
        grouped = [*zip(items, questions.groups or [""] * len(items), strict=True)]
        if split == "all" or source.has_own(split):
            return grouped
        places = questions.places(rule or self._rule(source))
        return [grouped[number] for number in np.flatnonzero(places == SPLITS.index(split))]

    def _read(self, files: list[Path]) -> _Read[Item]:
        if (*files,) not in self._known:
            items, asked, groups, digests = [], [], [], []
            bad, column = BadItems("rows"), self._run.settings.group_by
            for file in files:
                for place, row in read_rows(file, self._layouts, bad):
                    with at(place, bad):
                        question, item = self._parse(place, row)
                        items.append(item)
                        asked.append(sw.digest(repr(question)))
                        groups.append(group_of(row, column))
                        digests.append(sw.digest(repr(sorted(row.items()))))
            bad.settle(len(items) + bad.count)
            if not items:
                raise sw.UserError(f"{files[0]} holds no rows; check the path")
            questions = Questions(sw.HoldOut.keys(asked), groups if column else None)
            self._known[(*files,)] = _Read(items, questions, sw.digest(digests))
        return self._known[(*files,)]
