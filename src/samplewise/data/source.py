"""What the trainer needs of any kind of data."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from samplewise.clock import Clock
from samplewise.errors import UserError
from samplewise.parallel.workers import Workers

if TYPE_CHECKING:
    from samplewise.data.content import Content

Identity = dict[str, int | bool | str]
"""Facts about a source. Their keys and values are part of the stored format."""


def describe(identity: Identity) -> str:
    """Word an identity for a message.

    >>> describe({"kind": "batches", "examples": 40, "shuffled": True, "grouped": False})
    'batches (40 examples, shuffled, not grouped)'
    """

    def worded(key: str, value: int | bool | str) -> str:
        if isinstance(value, bool):
            return key if value else f"not {key}"
        if key == "checksums":
            return f"checksum {zlib.crc32(str(value).encode()):08x}"
        return f"{value} {key}" if isinstance(value, int) else f"{key} {value}"

    facts = [worded(key, value) for key, value in identity.items() if key != "kind"]
    return f"{identity['kind']} ({', '.join(facts)})" if facts else str(identity["kind"])


class Position(NamedTuple):
    """Where training stands in the data. With the seed, it determines every later batch."""

    epoch: int
    offset: int
    """How much of this epoch is done: examples, or time steps of a stream, or batches of an iterable."""
    workers: int
    """How many workers began the run. A batch with no micro-batch size stays cut in that many."""
    cut: Sequence[int] = ()
    """The sizes that this epoch's order depends on. They hold until the epoch ends."""
    generators: Sequence[str] = ()
    """By worker, as JSON, the states that a loader's own random generators had when this epoch began."""


class MicroBatch(NamedTuple):
    number: int
    """Its place in the batch. Worker `number % workers` takes it."""
    examples: int
    data: Any
    batch: int | None = None
    """In evaluation, the number of its batch. None if it is a batch by itself."""


class Share(NamedTuple):
    """One worker's part of one batch."""

    micro_batches: list[MicroBatch]
    position: Position
    """The position after this batch."""
    epochs: float
    """The clock's epochs after this batch."""
    indices: Any = None
    """The whole batch's examples, for error messages."""
    starts_pass: bool = False
    load_next: Callable[[], None] | None = None
    """Loads the share after this one. Call it while an accelerator is busy."""


@dataclass(frozen=True)
class Reader:
    """Who is reading."""

    seed: int
    workers: Workers
    device: torch.device
    checkpointed: tuple[object, ...] = ()
    """The objects that the trainer saves and restores through their `state_dict`."""
    micro_size: int | None = None
    """What "auto" stands for."""
    room: int = 0
    """How many bytes of data may stay on the device."""
    has_callbacks: bool = True
    """Whether code of the user's runs between epochs, which may change the data in ways that leave no mark."""

    def takes(self, number: int) -> bool:
        return number % self.workers.count == self.workers.rank


class Source(ABC):
    carries_state = False
    """Whether a micro-batch continues the one of the same number in the batch before."""

    is_common = True
    """Whether all workers have to hold the same data."""

    @abstractmethod
    def identity(self) -> Identity:
        """Return what a position depends on. A checkpoint stores it, and a resume on another one is refused."""

    def content(self) -> "Content":
        """Return what tells these data from others of the same identity."""
        return ()

    def reaches(self, objects: Sequence[object]) -> bool:
        """Say whether the data are made from any of these, such as the model, and so change as the run goes on."""
        return False

    def check_shares(self, workers: Workers) -> None:  # noqa: B027
        """If each worker has data of its own, refuse those that cannot be meant so."""

    def changes_since(self, saved: Identity) -> list[str]:
        """Name the files that differ from those of a stored identity, for the message that refuses a resume."""
        return []

    def cure_for_workers(self) -> str | None:
        """Say how to get the same micro-batches on any number of workers, unless they are the same already."""
        return "give the examples to sw.Batches, with a micro_size"

    def sample(self, reader: Reader, places: Sequence[int]) -> MicroBatch | None:
        """Return a micro-batch of some of four unlike examples, the same on all workers, if they can be fetched."""
        return None

    def is_empty(self, reader: Reader) -> bool:
        """Say whether `in_order` is sure to give no worker anything. All workers call it, and get one answer."""
        return False

    @abstractmethod
    def for_training(self, start: Position, reader: Reader, clock: Callable[[], Clock]) -> Generator[Share, None, None]:
        """Yield this worker's share of each batch from `start` on, epoch after epoch."""

    @abstractmethod
    def in_order(self, reader: Reader) -> Generator[tuple[int, MicroBatch], None, None]:
        """Yield this worker's micro-batches of one unshuffled pass, each with its place in the pass."""


def cut(total: int, size: int, start: int = 0) -> list[int]:
    """Return the edges of pieces of `size`. A lone left-over joins its neighbour: BatchNorm cannot train on it.

    >>> cut(10, 4), cut(9, 4)
    ([0, 4, 8, 10], [0, 4, 9])
    """
    edges = [*range(start, total, size), total]
    if len(edges) > 2 and size > 1 and total - edges[-2] == 1:
        del edges[-2]
    return edges


def shrunk(place: str) -> UserError:
    return UserError(
        f"the run stands {place} into an epoch, and these data now end before that; "
        "give it the same data, or train in another folder"
    )


def check_size(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise UserError(f"{name}={value!r} is not a size; give a whole number of 1 or more")
    return int(value)
