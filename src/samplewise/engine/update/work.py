"""What the loop hands to an update, and what it gets back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from samplewise.clock import UNCOUNTED, Clock
from samplewise.data.source import MicroBatch
from samplewise.objective.scalars.trials import Sampler
from samplewise.objective.totals import Sums


class Needed(Enum):
    """What the caller of an update has to know as soon as it returns."""

    EVERYTHING = auto()
    SAMPLES = auto()
    NOTHING = auto()


@dataclass(slots=True)
class Work:
    """One worker's part of one step."""

    micro_batches: Sequence[MicroBatch]
    is_split: bool
    """False if the whole batch is this worker's one micro-batch."""
    clock: Clock
    epochs: float | None
    """The clock's epochs after this step, if the data count them."""
    epoch_size: int | None
    carried: dict[str, dict[int, Any]]
    """What the objectives carry over from the batch before, by phase and micro-batch."""
    needed: Needed
    meanwhile: Callable[[], None] | None
    """Something for the host to do while an accelerator computes."""
    sampler: Sampler | None
    repetition: int = 0

    def size(self, sums: Sums) -> Clock:
        """Return how far an update with these sums moves the clock."""
        if self.epoch_size:
            epochs = sums.examples / self.epoch_size
        else:
            epochs = UNCOUNTED if self.epochs is None else self.epochs - self.clock.epochs
        return Clock(1, round(sums.examples), round(sums.samples) if math.isfinite(sums.samples) else 0, epochs)


class Retry(Enum):
    """Why an update's passes have to be made again. All workers find the same reason."""

    NEW_BUFFERS = auto()
    """A pass has made or reshaped a buffer, which every micro-batch has to start from."""
    OTHER_TERMS = auto()
    """The loss has another number of terms than it was divided for."""
    SCALARS = auto()
    """The objective has returned a scalar, which has to be traced to be exact."""
    OTHER_COUNTS = auto()
    """The denominators were taken to grow with the examples, and they do not."""
    OVERFLOW = auto()
    """The fp16 gradient overflowed, and the loss scale has been halved."""


@dataclass(slots=True)
class Outcome:
    """What became of an update. Read `sums` and `culprit` through `when_known`, since a GPU may still be at work."""

    size: Clock
    sums: Sums
    states: dict[int, Any]
    """What the objective carries over to the next batch, by micro-batch."""
    culprit: str | None
    """What was not finite, if the update was skipped."""

    @property
    def is_finite(self) -> bool | Tensor:
        return self.culprit is None

    def when_known(self, listener: Callable[["Outcome"], None]) -> None:
        listener(self)
