"""Cutting validation and test splits from data that have none.

Each example has a key: the hash of its content, or of its group's name. The keys lie evenly between 0 and 2**64. The
lowest `test` share of that range is the test split, and the highest `validation` share is the validation split. So an
example's split depends on nothing but itself: not on the seed, the order or the other examples.

On few examples, chance can leave a split empty, or a class with nothing to train on. The fewest keys that mend this
are then moved, and the run remembers them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from samplewise import digests
from samplewise.errors import UserError, warn
from samplewise.recipe.intervals import interval

Split = Literal["train", "validation", "test"]
Names = Sequence[Any] | np.ndarray

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
_TRAIN, _VALIDATION, _TEST, _NOWHERE = range(4)
_SAMPLED = 128
_AT_ONCE = 1 << 10
_FEW_COPIES = 3
_SLIGHT_OVERLAP = 0.1


@dataclass(frozen=True)
class HoldOut:
    """The rule that puts each example in a split. `cut` makes one, and `HoldOut(**rule.fact)` brings it back.

    >>> keys = HoldOut.keys(f"sentence {number % 500}" for number in range(1000))
    >>> rows = HoldOut.cut(keys, validation=0.1, test=0.1).rows(keys)
    >>> {*rows["train"] % 500} & {*rows["test"] % 500}
    set()
    """

    digest: str
    """Of the keys, groups and labels that it was cut from, so a run that remembers the rule knows those data."""
    validation: float
    test: float
    moved: Mapping[str, Split] = field(default_factory=dict)
    """The keys, in hexadecimal, that lie elsewhere than their value says."""
    sample: str = ""
    """The lowest keys that were trained on, by which the training data are recognised after they have grown."""

    @staticmethod
    def keys(examples: Iterable[Any]) -> np.ndarray:
        """Hash each example: a row of an array, or anything that `sw.digest` takes, such as a text or a `Path`.

        Hash what the model is given, and not the label, so that copies with different labels stay together too.
        """
        return digests.keys(examples)

    @classmethod
    def cut(
        cls,
        keys: np.ndarray,
        *,
        validation: float = 0.0,
        test: float = 0.0,
        groups: Names | None = None,
        labels: Names | None = None,
        source: object = "the data",
    ) -> "HoldOut":
        """Hold out about these shares of the examples. Give 0 for a split that the data already have.

        Examples with the same name in `groups` stay together; one whose name is empty stands alone. Each of the
        `labels` keeps something to train on. `source` names the data in errors.
        """
        _check_shares(validation, test)
        names = [None if each is None else _texts(each) for each in (groups, labels)]
        rule = cls(_digest(keys, groups, labels), validation, test)
        units = _units(keys, names[0])
        if validation or test:
            rule = replace(rule, moved=_mended(rule, units, names[1], groups is not None, source))
        trained = keys[rule._places(units) == _TRAIN]
        return replace(rule, sample=_lowest(trained).astype(">u8").tobytes().hex())

    @classmethod
    def trained_on(cls, examples: Iterable[Any]) -> "HoldOut":
        """Hold out nothing, but know these examples in `check_unseen`. They may be a corpus's lines, of any number."""
        lowest, rest = np.empty(0, np.uint64), iter(examples)
        while len(keys := cls.keys(islice(rest, _AT_ONCE))):
            lowest = _lowest(np.concatenate([_swapped(lowest), keys]))
        return cls("", 0.0, 0.0, sample=lowest.astype(">u8").tobytes().hex())

    @staticmethod
    def in_order(count: int, *, validation: float = 0.0, test: float = 0.0) -> dict[Split, range]:
        """Cut a series or a running text, whose neighbours resemble each other: the test split is its end."""
        _check_shares(validation, test)
        test_start = max(0, count - (max(1, round(test * count)) if test else 0))
        start = max(0, test_start - (max(1, round(validation * count)) if validation else 0))
        return {"train": range(start), "validation": range(start, test_start), "test": range(test_start, count)}

    @property
    def fact(self) -> dict[str, Any]:
        """The rule as JSON data, for `run.remember`."""
        return asdict(self)

    def rows(self, keys: np.ndarray, groups: Names | None = None) -> dict[Split, np.ndarray]:
        """Return the numbers of the examples in each split, in order.

        A copy of a training example that lies in a held-out group is in no split.
        """
        places = self._places(_units(keys, None if groups is None else _texts(groups)))
        if groups is not None:
            places[(places != _TRAIN) & np.isin(keys, keys[places == _TRAIN])] = _NOWHERE
            places[(places == _TEST) & np.isin(keys, keys[places == _VALIDATION])] = _NOWHERE
        return {split: np.flatnonzero(places == place) for place, split in enumerate(SPLITS)}

    def is_cut_from(self, keys: np.ndarray, groups: Names | None = None, labels: Names | None = None) -> bool:
        """Say whether these are the very examples that `cut` was given, in the same order."""
        return self.digest == _digest(keys, groups, labels)

    def trained_among(self, keys: np.ndarray) -> int:
        """Count the examples that are known to have been trained on. The rule knows up to 128."""
        return int(np.isin(self._sampled(), _swapped(keys)).sum())

    def is_kept_in(self, keys: np.ndarray, groups: Names | None = None) -> bool:
        """Say whether these are the examples that `cut` was given, in any order, and with any that were added."""
        # Examples whose groups were renamed are all still there, but in other splits.
        return self.trained_among(keys[self.rows(keys, groups)["train"]]) == len(self._sampled())

    def check_unseen(self, keys: np.ndarray, source: object) -> None:
        """Refuse to score examples of which clearly more than a tenth were trained on."""
        sample, found, lowest = self._sampled(), self.trained_among(keys), _lowest(keys, most=None)
        comparable = len(lowest) if len(sample) < _SAMPLED else int((lowest <= sample[-1]).sum())
        least = interval("share", np.arange(comparable) < found).get("share_low", 0)
        if least > _SLIGHT_OVERLAP or 0 < found == len(sample):
            raise UserError(
                f"about {found / comparable:.0%} of {source} was trained on, so its score would be too good; "
                "give --data the examples that are new"
            )

    def rows_to_score(
        self, keys: np.ndarray, groups: Names | None = None, *, split: Split, is_given: bool, source: object
    ) -> np.ndarray:
        """Return the examples that `eval` scores. `is_given` says that the user has named the data in this command.

        The training data give their `split`, also after examples were added. Other data are scored whole, but only if
        they were asked for: an edited example has a new key, so it could not be told from one that was held out.
        """
        if self.is_kept_in(keys, groups):
            if not len(rows := self.rows(keys, groups)[split]):
                raise UserError(f"{source} has no {split} split in this run; give other data to score with --data")
            return rows
        if not is_given:
            raise UserError(
                f"{source} has changed since training, so its {split} split is lost; "
                "restore it, or give other data to score with --data"
            )
        if split != "test":
            raise UserError(f"{source} is not what the run was trained on, and has no splits; leave out --split")
        self.check_unseen(keys, source)
        warn(f"{source} is not the training data, and has no test split, so all {len(keys):,} examples are scored")
        return np.arange(len(keys))

    def _sampled(self) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(self.sample), ">u8")

    def _places(self, units: np.ndarray) -> np.ndarray:
        position = _position(units)
        places = np.full(len(units), _TRAIN, np.uint8)
        places[position < self.test] = _TEST
        places[position >= 1 - self.validation] = _VALIDATION
        for place, split in enumerate(SPLITS):
            if moved := [int(unit, 16) for unit, target in self.moved.items() if target == split]:
                places[np.isin(units, np.array(moved, np.uint64))] = place
        return places


def _mended(
    rule: HoldOut, units: np.ndarray, labels: list[str] | None, are_groups: bool, source: object
) -> dict[str, Split]:
    """Return the moves after which every label is trained on, and no split that has a share is empty."""
    distinct, unit_of, sizes = np.unique(units, return_inverse=True, return_counts=True)
    natural = rule._places(distinct)
    places, shares = natural.copy(), {_TEST: rule.test, _VALIDATION: rule.validation}
    # Holding out an example that is repeated often enough to fill a split would take a whole kind of example
    # out of training, and leave the score to that one.
    is_staple = (sizes > _FEW_COPIES) & (sizes >= max(shares.values()) * len(units)) & (not are_groups)
    places[is_staple] = _TRAIN

    numbers = {label: number for number, label in enumerate(sorted({*(labels or ())}))}
    label_of = np.fromiter(map(numbers.__getitem__, labels), int) if labels else np.zeros(len(units), int)
    trained = np.bincount(label_of, places[unit_of] == _TRAIN)
    for label in np.flatnonzero(trained == 0):
        members = unit_of[label_of == label]
        if not (places[members] == _TRAIN).any():  # an earlier move may have brought this label along
            places[members.min()] = _TRAIN

    for place, share in shares.items():
        if not share or (places == place).any():
            continue
        trained = np.bincount(label_of, places[unit_of] == _TRAIN)
        # Nearest first: these are the keys that a slightly larger share would have taken.
        for unit in np.flatnonzero(~is_staple)[:: 1 if place == _TEST else -1]:
            lost = np.bincount(label_of[unit_of == unit], minlength=len(trained))
            if (lost < trained).all() if places[unit] == _TRAIN else (places == places[unit]).sum() > 1:
                places[unit] = place
                break
        else:
            raise UserError(
                f"{source} has {len(units):,} examples in {len(distinct):,} different "
                f"{'groups' if are_groups else 'forms'}, too few to hold out a {SPLITS[place]} split that shares none "
                f"with training{' and leaves it every class' if labels else ''}; "
                f"give more, or name a {SPLITS[place]} split of your own"
            )
    return {f"{distinct[unit]:016x}": SPLITS[places[unit]] for unit in np.flatnonzero(places != natural)}


def _check_shares(validation: float, test: float) -> None:
    if min(validation, test) < 0 or not validation + test < 1:
        raise UserError(
            f"a validation share of {validation:g} and a test share of {test:g} leave nothing to train on; "
            "give shares from 0 up whose sum is below 1"
        )


def _texts(names: Names) -> list[str]:
    values: list[Any] = names.tolist() if isinstance(names, np.ndarray) else list(names)
    if isinstance(names, np.ndarray) and names.dtype.kind == "U":
        return values
    return ["" if name is None else str(name) for name in values]


def _digest(keys: np.ndarray, *names: Names | None) -> str:
    return digests.digest(keys, *(None if each is None else "\0".join(_texts(each)) for each in names))


def _units(keys: np.ndarray, groups: list[str] | None) -> np.ndarray:
    """Return the key that decides each example's split. 'Site A' and 'site a ' are one group."""
    if groups is None:
        return keys
    hashes = {name: digests.key(plain) if (plain := digests.spelling(name)) else 0 for name in set(groups)}
    named = np.fromiter(map(hashes.__getitem__, groups), np.uint64, len(groups))
    return np.where(named == 0, keys, named)


def _position(keys: np.ndarray) -> np.ndarray:
    """Return the keys as numbers from 0 up to, but not including, 1."""
    return np.asarray((keys >> np.uint64(11)) / 2.0**53)


def _lowest(keys: np.ndarray, most: int | None = _SAMPLED) -> np.ndarray:
    """Return the lowest distinct keys after swapping their halves, which makes the choice independent of the split."""
    swapped = np.sort(_swapped(keys))
    return np.asarray(swapped[np.concatenate([[True], swapped[1:] != swapped[:-1]])[: len(swapped)]][:most])


def _swapped(keys: np.ndarray) -> np.ndarray:
    return np.asarray(keys << np.uint64(32) | keys >> np.uint64(32))
