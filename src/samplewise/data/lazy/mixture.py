"""Several sources in fixed proportions."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from numbers import Real
from typing import Any

import numpy as np

from samplewise import seeds
from samplewise.data.content import Content, joined
from samplewise.data.examples import Draw, examples_of, is_indexable
from samplewise.data.lazy.base import UNKNOWN, Indexed, Item, Lazy, read_by_part
from samplewise.data.source import Identity
from samplewise.errors import UserError

_WEIGHT_DIGITS = 12
_PLACES_AT_ONCE = 4096


def mix(sources: Sequence[Any], weights: Sequence[float] | None = None) -> "Mixture":
    """Return data for `Batches` that draws from `sources` in the proportions of `weights`, or else of their lengths.

    A source is `Shards`, `Tokens`, another mixture, tensors or a map-style data set. Each goes through epochs of its
    own, and the mixture's epoch has as many examples as all of them together. Evaluation reads each example once.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise UserError("mix takes a list of sources, as in sw.mix([web, books], weights=[3, 1])")
    parts = list(map(_as_part, sources))
    given = [part.count for part in parts] if weights is None else list(weights)
    are_numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in given)
    if len(given) != len(parts) or not are_numbers or not any(given):
        raise UserError(f"weights={given} does not fit; give a number from 0 up for each of the {len(parts)} sources")
    flat: list[tuple[Lazy, float]] = []
    for number, (part, weight) in enumerate(zip(parts, given, strict=True)):
        if weight and not part.count:
            raise UserError(f"source {number} of the mixture is empty; check its path, or give it a weight of 0")
        inner = zip(part.sources, part.shares, strict=True) if isinstance(part, Mixture) else [(part, 1.0)]
        flat += [(source, float(weight) * share) for source, share in inner if weight]
    return Mixture([source for source, _ in flat], _quotas([weight for _, weight in flat]))


class Mixture(Lazy):
    """In every `sum(quotas)` examples each source has its quota, evenly spread.

    The examples are numbered through the sources, one after another.
    """

    def __init__(self, sources: Sequence[Lazy], quotas: Sequence[int]) -> None:
        self.sources, self._quotas = list(sources), list(quotas)
        self.shares = [quota / sum(quotas) for quota in quotas]
        self._starts = np.cumsum([0, *(source.count for source in sources)])
        self.count = int(self._starts[-1])
        self.at_hand = min(
            UNKNOWN, *(each.at_hand * sum(quotas) // quota for each, quota in zip(sources, quotas, strict=True))
        )
        self.reads_files = any(source.reads_files for source in sources)

    def __len__(self) -> int:
        return self.count

    def identity(self) -> Identity:
        facts: Identity = {"kind": "mixture", "examples": self.count, "weights": ":".join(map(str, self._quotas))}
        checksums = ""
        for number, source in enumerate(self.sources):
            own = source.identity()
            checksums += str(own.pop("checksums", ""))
            facts |= {f"source {number}": own.pop("kind")}
            facts |= {f"{key} in source {number}": value for key, value in own.items()}
        return facts | {"checksums": checksums} if checksums else facts

    def content(self) -> Content:
        return joined([source.content() for source in self.sources])

    def file_names(self) -> list[str]:
        return [name for source in self.sources for name in source.file_names()]

    def items(self, seed: int, shuffle: bool, epoch: int, start: int) -> Iterator[Item]:
        first, stop = epoch * self.count + start, (epoch + 1) * self.count
        supplies = [
            self._supply(part, seed, shuffle, drawn) for part, drawn in enumerate(_drawn_before(first, self._quotas))
        ]
        for place in range(first, stop, _PLACES_AT_ONCE):
            for part in _turns(place, min(_PLACES_AT_ONCE, stop - place), self._quotas):
                yield next(supplies[part])

    def in_order(self, seed: int) -> Iterator[Item]:
        return (Item(number, 0) for number in range(self.count))

    def read(self, items: Sequence[Item]) -> list[Any]:
        return read_by_part(items, self._starts, lambda part, local: self.sources[part].read(local))

    def finish(self, item: Item, draw: Draw) -> Any:
        source, item, draw = self._at_its_source(item, draw)
        return source.finish(item, draw)

    def stored(self, item: Item, draw: Draw) -> Any:
        source, item, draw = self._at_its_source(item, draw)
        return source.stored(item, draw)

    def _at_its_source(self, item: Item, draw: Draw) -> tuple[Lazy, Item, Draw]:
        part = int(self._starts.searchsorted(item.number, side="right")) - 1
        local = Item(item.number - int(self._starts[part]), item.epoch, item.row)
        return self.sources[part], local, Draw(_seed_of(part, draw.seed), *draw[1:])

    def _supply(self, part: int, seed: int, shuffle: bool, drawn: int) -> Iterator[Item]:
        source, first = self.sources[part], int(self._starts[part])
        first_epoch, start = divmod(drawn, source.count)
        for epoch in count(first_epoch):
            for item in source.items(_seed_of(part, seed), shuffle, epoch, start):
                yield Item(first + item.number, epoch)
            start = 0


def _seed_of(part: int, seed: int) -> int:
    return seeds.derive(seed, seeds.Purpose.ORDER, -1, part)


def _as_part(source: Any) -> Lazy:
    if isinstance(source, Lazy):
        return source
    if not is_indexable(source) or not hasattr(source, "__getitem__"):
        raise UserError(
            f"mix cannot index a {type(source).__name__}; give it sw.Shards, sw.Tokens, tensors or data sets with "
            "__len__ and __getitem__, or interleave streams in one iterable of your own"
        )
    return Indexed(examples_of(source))


def _quotas(weights: Sequence[float]) -> list[int]:
    """Return the smallest whole numbers in these proportions.

    >>> _quotas([0.75, 0.25]), _quotas([0.7, 0.2, 0.1])
    ([3, 1], [7, 2, 1])
    """
    scale = 10 ** (_WEIGHT_DIGITS - math.ceil(math.log10(max(weights))))
    whole = [max(1, round(weight * scale)) for weight in weights]
    return [each // math.gcd(*whole) for each in whole]


def _drawn_before(place: int, quotas: Sequence[int]) -> list[int]:
    """Return how many of the first `place` examples each source gives.

    Each takes its share, rounded, of the places that the sources before it have left.

    >>> _drawn_before(1002, [3, 1])
    [752, 250]
    """
    drawn = []
    for part, quota in enumerate(quotas):
        remaining = sum(quotas[part:])
        drawn.append((2 * place * quota + remaining) // (2 * remaining))
        place -= drawn[-1]
    return drawn


def _turns(place: int, examples: int, quotas: Sequence[int]) -> list[int]:
    """Return the source of each of that many examples from `place` on, by the rule of `_drawn_before`.

    >>> _turns(0, 8, [2, 1, 1])
    [0, 1, 0, 2, 0, 1, 0, 2]
    """
    turns, free = np.empty(examples, dtype=np.int64), np.arange(examples)
    for part, quota in enumerate(quotas):
        remaining = sum(quotas[part:])
        drawn, credit = divmod(2 * place * quota + remaining, 2 * remaining)
        takes = np.diff((credit + 2 * quota * np.arange(len(free) + 1)) // (2 * remaining)) > 0
        turns[free[takes]], free, place = part, free[~takes], place - drawn
    return turns.tolist()
