"""What `Batches` needs of data whose order is never held in memory."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from samplewise import seeds
from samplewise.data.content import Content, content_of
from samplewise.data.examples import Draw, Examples
from samplewise.data.lazy.permutation import permuted
from samplewise.data.source import Identity

UNKNOWN = sys.maxsize
"""The count of a stream that has no length."""


class Item(NamedTuple):
    """An example on its way into a batch."""

    number: int
    epoch: int
    """That of its own source, which in a mixture is not the run's."""
    row: Any = None
    """What `read` has fetched of it."""


class Lazy(ABC):
    """An example is made in two stages: `read` may run in a thread, and `finish` runs the user's code, seeded."""

    count: int
    at_hand: int = UNKNOWN
    """How many consecutive examples of an epoch can be read in any order without fetching anything twice."""
    reads_files = True

    @abstractmethod
    def identity(self) -> Identity:
        """Return what the examples and their order depend on."""

    def content(self) -> Content:
        """Return what tells these data from others of the same identity. Files have their checksums in that."""
        return ()

    def file_names(self) -> list[str]:
        """Return the files whose checksums are in the identity."""
        return []

    def items(self, seed: int, shuffle: bool, epoch: int, start: int) -> Iterator[Item]:
        """Yield an epoch's examples from the place `start` on."""
        numbers = self.shuffled(seeds.derive(seed, seeds.Purpose.ORDER, epoch), start) if shuffle else None
        return map(Item, range(start, self.count) if numbers is None else numbers, repeat(epoch))

    def shuffled(self, key: int, start: int) -> Iterator[int]:
        return permuted(self.count, key, start)

    def in_order(self, seed: int) -> Iterator[Item]:
        """Yield each example once, in the input's order."""
        return self.items(seed, False, 0, 0)

    def rewind(self, epoch: int) -> None:  # noqa: B027
        """Learn that this epoch is about to be read from its start."""

    def passed(self, epoch: int, offset: int) -> None:  # noqa: B027
        """Learn that training will not ask for this epoch's examples before `offset` again."""

    @abstractmethod
    def read(self, items: Sequence[Item]) -> list[Any]:
        """Return the rows of these items. It draws no random number."""

    def finish(self, item: Item, draw: Draw) -> Any:
        """Make the example from its row."""
        return item.row

    def stored(self, item: Item, draw: Draw) -> Any:
        """Return what holds the item's named columns."""
        return item.row


class Indexed(Lazy):
    """Tensors, arrays or a map-style data set, as a source of a mixture or with lengths that are measured late."""

    reads_files = False

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self.count = examples.count

    def identity(self) -> Identity:
        return {"kind": "data set", "examples": self.count}

    def content(self) -> Content:
        return content_of(self._examples.data)

    def read(self, items: Sequence[Item]) -> list[Any]:
        return self._examples.read_together([item.number for item in items]) or [None] * len(items)

    def finish(self, item: Item, draw: Draw) -> Any:
        if item.row is not None:
            return item.row
        return self._examples.take([item.number], draw._replace(epoch=item.epoch))[0]

    def stored(self, item: Item, draw: Draw) -> Any:
        return self.finish(item, draw)


def with_rows(data: Lazy, items: Sequence[Item]) -> list[Item]:
    return [Item(item.number, item.epoch, row) for item, row in zip(items, data.read(items), strict=True)]


def read_by_part(items: Sequence[Item], starts: np.ndarray, read: Callable[[int, list[Item]], list[Any]]) -> list[Any]:
    """Read the items of parts that are numbered one after another, with one call for each part."""
    parts = np.searchsorted(starts, [item.number for item in items], side="right") - 1
    places: dict[int, list[int]] = {}
    for place, part in enumerate(parts.tolist()):
        places.setdefault(part, []).append(place)
    rows: list[Any] = [None] * len(items)
    for part, its_places in places.items():
        first = int(starts[part])
        local = [Item(items[place].number - first, *items[place][1:]) for place in its_places]
        for place, row in zip(its_places, read(part, local), strict=True):
            rows[place] = row
    return rows
