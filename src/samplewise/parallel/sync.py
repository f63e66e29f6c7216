"""The protocols of summing gradients, and of a learner's `sync=`."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from samplewise.clock import Clock
from samplewise.parallel.workers import Merge, Workers


class _MicroBatch(Protocol):
    @property
    def number(self) -> int:
        """Its place in the batch. Worker `number % workers` has it."""


Numbered = TypeVar("Numbered", bound=_MicroBatch)


class Reducer(Protocol):
    """Sums the gradients of one phase. In each update, every worker calls `passes` and then the reducer itself."""

    def passes(
        self, micro_batches: Sequence[Numbered], parameters: Sequence[Tensor], *, runs_hooks: bool
    ) -> Iterable[Numbered]:
        """Give the micro-batches back, for a forward and backward pass each. The caller may leave before the end.

        A pass that is replayed from a CUDA graph `runs_hooks` no more.
        """

    def __call__(self, parameters: Sequence[Tensor], note: bytes, merge: Merge | None = None) -> list[bytes]:
        """Leave the sum over all workers in each `.grad`. Exchange their notes, as `Workers.gather_bytes` does."""


@runtime_checkable
class Sync(Protocol):
    """A learner's `sync=`, by which the trainer chooses its strategy.

    The defaults are those of one that sums the gradients at every update.
    """

    has_local_updates: bool = False
    """Whether the workers' weights and optimizers may ever differ, so that a checkpoint holds each one's."""
    is_ordered: bool = False
    """Whether every sum over micro-batches has to be taken in their order, and in one way on any number of workers."""
    reset_momentum: bool = False
    """Whether the optimizer starts afresh after each merge."""

    def is_local(self, clock: Clock) -> bool:
        """Say whether each worker now updates its own weights, from its own gradient."""
        return False

    def record(self, parameters: Sequence[Tensor], size: Clock) -> None:
        """Take note of a local update of this size, before it is applied."""
        return

    def has_drifted(self) -> bool:
        """Say whether there has been a local update since the last merge."""
        return False

    def is_due(self) -> bool:
        """Say whether it is time to merge."""
        return False

    def merge(self, parameters: Sequence[Tensor], workers: Workers) -> None:
        """Give all workers the same weights again."""
        return

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave, unless that was None."""
        return
