"""The one way in which the built-in recipes hold examples out, and find them again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar

import numpy as np

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats.tables.records import check_one_split

TEST_SHARE = 0.1
_MOST_TELLING_COPIES = 3
Rows = Mapping[Any, np.ndarray]
"""The numbers of the examples in each split."""
Example = TypeVar("Example")


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """The setting of the recipes whose examples can have groups."""

    group_by: str | None = None
    """Hold out whole groups: a column of the data's table, such as site, camera or speaker."""


class SplitFacts(TypedDict):
    hold_out: NotRequired[dict[str, Any] | None]
    """The `sw.HoldOut`. It is None in a run that keeps the splits of an earlier release."""


@dataclass(frozen=True)
class Pool:
    """The examples from which a run's missing splits are cut."""

    run: sw.Run[Any]
    keys: np.ndarray
    earlier: Callable[[], Rows | None]
    """Returns the splits of a run from an earlier release, or None if these are not its examples."""
    groups: Sequence[str] | np.ndarray | None = None
    labels: Sequence[str] | np.ndarray | None = None

    def cut(self, *, validation: float, test: float) -> Rows:
        """Return the splits for training, and tie the run to these examples."""
        run = self.run
        check_groups(getattr(run.settings, "group_by", None), self.groups, self._source, cuts=bool(validation or test))
        if "hold_out" not in run.facts:
            rule = sw.HoldOut.cut(
                self.keys, validation=validation, test=test, groups=self.groups, labels=self.labels, source=self._source
            )
            run.remember(hold_out=rule.fact)
        rows, kept = self.as_trained(), rule_of(run)
        # The shares differ if the data have gained or lost a split of their own.
        if rows is None or (kept and (kept.validation, kept.test) != (validation, test)):
            raise sw.UserError(
                f"{run.folder} was trained on other data: the examples of {self._source} have changed\n"
                "give it the same data, or choose another folder with --run"
            )
        if kept is None:
            run.remember(content=sw.digest(self.keys))
        return rows

    def as_trained(self) -> Rows | None:
        """Return the splits, if these are the very examples that the run was trained with."""
        if (rule := rule_of(self.run)) is None:
            return self.earlier()
        return rule.rows(self.keys, self.groups) if rule.is_cut_from(self.keys, self.groups, self.labels) else None

    def to_score(self, split: Any) -> np.ndarray:
        """Return a split, also of data that have grown, or all of the new data that `--data` names."""
        run, source = self.run, self._source
        if (rule := rule_of(run)) is not None:
            return rule.rows_to_score(self.keys, self.groups, split=split, is_given="data" in run.given, source=source)
        if (rows := self.earlier()) is not None:
            if not len(rows[split]):
                raise sw.UserError(f"{source} has no {split} split in this run; give other data to score with --data")
            return rows[split]
        if split != "test" or "data" not in run.given:
            raise sw.UserError(
                f"{source} has changed since training, so its {split} split is lost; "
                "restore it, or give other data to score with --data"
            )
        warn(f"{source} is not the training data, and has no test split, so all {len(self.keys):,} examples are scored")
        return np.arange(len(self.keys))

    @property
    def _source(self) -> str:
        return str(self.run.settings.data or "the training data")


def check_groups(column: str | None, groups: Sequence[str] | np.ndarray | None, source: object, *, cuts: bool) -> None:
    """A spreadsheet's merged cells name only a group's first row, and its other rows would land on any side."""
    if not column or groups is None:
        return
    if (missing := sum(not group.strip() for group in groups)) == len(groups):
        raise sw.UserError(
            f"{source} gives no example a {column!r}; give --group-by a column of the table that lists them"
        )
    if missing and cuts:
        raise sw.UserError(
            f"{source} gives {missing:,} of {len(groups):,} examples no {column!r}, so they cannot be kept with their "
            "groups; fill it in on every row, with a name of its own for an example that stands alone"
        )


def check_unsplit(run: sw.Run[Any], files: Iterable[Path]) -> None:
    """Call it on the files that no name puts in a split. A run that has begun keeps the splits that it has."""
    for file in () if run.resumes else files:
        check_one_split(file)


def telling(lines: np.ndarray) -> np.ndarray:
    """Return the keys of the lines that mark a text. One that recurs, as a heading does, may be in any other too."""
    distinct, copies = np.unique(lines, return_counts=True)
    return np.asarray(distinct[copies <= _MOST_TELLING_COPIES])


def rule_of(run: sw.Run[Any]) -> sw.HoldOut | None:
    stored = run.facts["hold_out"]
    try:
        return None if stored is None else sw.HoldOut(**stored)
    except TypeError as error:
        raise sw.UserError(f"{run.folder / 'facts.json'} has a damaged 'hold_out'; restore it from a backup") from error


def is_from_earlier_release(run: sw.Run[Any]) -> bool:
    return run.facts.get("hold_out", {}) is None


def picked(examples: Sequence[Example], rows: np.ndarray) -> list[Example]:
    return [examples[row] for row in rows.tolist()]
