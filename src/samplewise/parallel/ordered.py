"""Adding the micro-batches' gradients in their own order, so that the workers leave no trace in the sum."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor, nn

from samplewise import torch_private
from samplewise.clock import Clock
from samplewise.errors import UserError
from samplewise.parallel.all_reduce import fill_buckets, view_like
from samplewise.parallel.buffers import OrderedBuffers
from samplewise.parallel.small_gradients import SmallGradients
from samplewise.parallel.strategy import Strategy, Synced, T
from samplewise.parallel.sync import Numbered, Reducer, Sync
from samplewise.parallel.workers import Merge, Workers
from samplewise.tensors import summing_dtype

# A GPU kernel may round otherwise on memory that is aligned otherwise.
_ALIGNMENT = 32


@dataclass(frozen=True)
class Ordered(Sync):
    """Add up gradients, metrics and buffer changes in the order of the micro-batches.

    Any number of workers then gives the same bits, on the same hardware and with the same threads per worker.
    """

    is_ordered = True


class OrderedStrategy(Strategy):
    """Treats every micro-batch alike, since which worker has it, and beside which others, must leave no trace."""

    buffers_type = OrderedBuffers

    def __init__(self, model: nn.Module, learners: Sequence[Synced], workers: Workers) -> None:
        super().__init__(model, learners, workers)
        self.always_splits = True

    def check_data(self, cure: str | None) -> None:
        if cure and self.workers.count > 1:
            raise UserError(f"these micro-batches depend on the number of workers, and so would the bits; {cure}")

    def reducer(self) -> Reducer:
        return OrderedSum(self.workers)

    def widens_gradients(self, micro_batches: int) -> bool:
        return True

    def shortcut_for(self, micro_batches: Sequence[T]) -> T | None:
        return None

    def sends_sums_early(self, learners: Sequence[Synced], clock: Clock) -> bool:
        return False

    def add_up(self, rows: Sequence[Sequence[float]], width: int) -> list[float]:
        everyones = [row for share in self.workers.gather(rows) for row in share]
        return [_exact_sum([row[column] for row in everyones]) for column in range(width)]

    def slot(self, number: int) -> int:
        return number


def _exact_sum(numbers: list[float]) -> float:
    """An exact sum has no order."""
    try:
        return math.fsum(numbers)
    except (ValueError, OverflowError):  # it is not finite
        return math.nan


class _Bucket:
    """Some parameters' gradients in one flat tensor. Each worker keeps the running sum of one slice of it."""

    def __init__(self, parameters: list[Tensor], workers: Workers) -> None:
        self.parameters, self._workers = parameters, workers
        starts = [0, *accumulate(each.numel() + -each.numel() % _ALIGNMENT for each in parameters)]
        self._total = parameters[0].new_zeros(-(-starts[-1] // workers.count), dtype=summing_dtype(parameters[0]))
        self._flat = self._total.new_zeros(len(self._total) * workers.count)
        self._views = [view_like(each, self._flat[start:]) for each, start in zip(parameters, starts, strict=False)]
        self.is_empty = True

    def add(self, gradients: Mapping[Tensor, Tensor], senders: Sequence[int]) -> None:
        if self.is_empty:
            self._total.zero_()
        self.is_empty = False
        if self._workers.rank in senders:
            sources = [gradients[each] if each in gradients else self._total.new_zeros(()) for each in self.parameters]
            torch_private.copy_(self._views, sources)
        self._workers.reduce_scatter_(self._total, self._flat, senders)

    def hand_out(self, used: set[Tensor]) -> None:
        self._flat.chunk(self._workers.count)[self._workers.rank].copy_(self._total)
        self._workers.all_gather_(self._flat)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter in used:
                parameter.grad = view.to(parameter.dtype)


class OrderedSum:
    """In each round, the workers compute neighbouring micro-batches, and each slice's owner adds theirs by rank."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._parameters: Sequence[Tensor] = ()
        self._buckets: list[_Bucket] = []
        self._used: set[Tensor] = set()
        self._sparse = SmallGradients(workers, ())

    def passes(
        self, micro_batches: Sequence[Numbered], parameters: Sequence[Tensor], *, runs_hooks: bool
    ) -> Iterable[Numbered]:
        self._parameters, self._used = parameters, set()
        self._sparse = SmallGradients(self._workers, parameters)
        wanted = set(parameters)
        self._buckets = [bucket for bucket in self._buckets if wanted.issuperset(bucket.parameters)]
        for bucket in self._buckets:
            bucket.is_empty = True
        return self._in_rounds(micro_batches)

    def __call__(self, parameters: Sequence[Tensor], note: bytes, merge: Merge | None = None) -> list[bytes]:
        while self._round({}, is_busy=False):
            pass
        for bucket in self._buckets:
            if not bucket.is_empty:
                bucket.hand_out(self._used)
        self._sparse.add_up()
        return self._workers.gather_bytes(note, merge)

    def _in_rounds(self, micro_batches: Sequence[Numbered]) -> Iterator[Numbered]:
        rounds = 0
        for micro_batch in micro_batches:
            yield micro_batch
            dense = {}
            for parameter in self._parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    dense[parameter], parameter.grad = parameter.grad, None
            self._sparse.take(micro_batch.number)
            for _ in range(rounds, own := micro_batch.number // self._workers.count):  # the data dropped those
                self._round({}, is_busy=True)
            self._round(dense, is_busy=True)
            rounds = own + 1

    def _round(self, gradients: Mapping[Tensor, Tensor], is_busy: bool) -> bool:
        """Say whether any worker was still busy."""
        messages = self._workers.gather_bytes(bytes([is_busy, *(each in gradients for each in self._parameters)]))
        held = [{each for each, has in zip(self._parameters, flags[1:], strict=True) if has} for flags in messages]
        if new := set().union(*held) - self._used:
            self._used |= new
            new.difference_update(*(bucket.parameters for bucket in self._buckets))
            listed = [each for each in self._parameters if each in new]
            self._buckets += [_Bucket([listed[k] for k in members], self._workers) for members in fill_buckets(listed)]
        for bucket in self._buckets:
            if senders := [rank for rank, theirs in enumerate(held) if not theirs.isdisjoint(bucket.parameters)]:
                bucket.add(gradients, senders)
        return any(flags[0] for flags in messages)
