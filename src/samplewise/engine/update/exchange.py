"""What the workers exchange in an update: their gradients, and one short message by which they agree on the rest."""

import struct
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from samplewise.clock import Clock
from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.update.work import Retry, Work
from samplewise.learners.learner import Learner
from samplewise.objective.calling import Objective
from samplewise.objective.scalars.reader import ScalarReader
from samplewise.objective.totals import Layout, Sums, Totals, different_layouts


class Agreement(NamedTuple):
    layout: Layout
    """That of the workers who had a micro-batch."""
    examples: int
    sums: Sums | None
    """The whole batch's, if they came along with the gradients."""
    retry: Retry | None


class Exchange:
    """Sums the gradients, counts the votes, and finds out which terms the workers' objectives returned."""

    def __init__(self, context: Context, objective: Objective, scalars: ScalarReader) -> None:
        self._context, self._strategy, self._objective = context, context.strategy, objective
        self._scalars = scalars
        self._reducer = context.strategy.reducer()
        self._layout: Layout = ()
        """That of the update before, so that even an idle worker knows what to exchange."""

    def passes(self, work: Work, learners: Sequence[Learner], *, runs_hooks: bool) -> Iterable[MicroBatch]:
        """Return the micro-batches by way of the reducer, which may act between them."""
        if not self._strategy.always_splits:
            return work.micro_batches
        return self._reducer.passes(
            work.micro_batches, self._strategy.shared(learners, work.clock), runs_hooks=runs_hooks
        )

    def __call__(self, totals: Totals, clock: Clock, learners: Sequence[Learner]) -> Agreement:
        context, strategy = self._context, self._strategy
        layout, expected = totals.layout, self._layout
        retry = Retry.NEW_BUFFERS if strategy.buffers.unshared else Retry.SCALARS if totals.has_scalars else None
        if not strategy.always_splits:
            return Agreement(layout, totals.examples, None, retry)
        # On a GPU, reading the sums now would cost a second wait.
        sends_sums = context.device.type == "cpu" and strategy.sends_sums_early(learners, clock)
        packed: list[float] = []
        if sends_sums:
            packed = (Sums.of(totals.read(context.device)[0]) if layout == expected else Sums()).pack(expected)
        note = struct.Struct(f"<BBII{len(packed)}d")
        notes = self._reducer(
            strategy.shared(learners, clock),
            note.pack(context.votes.cast(), retry.value if retry else 0, _checksum(layout), totals.examples, *packed),
            partial(_merge, note, expected),
        )
        votes, retries, checksums, examples, *columns = zip(*map(note.unpack, notes), strict=True)
        context.votes.count(votes)
        if any(retries):
            return Agreement((), 0, None, Retry(min(filter(None, retries))))
        if set(checksums) == {_checksum(())}:
            return Agreement((), 0, Sums(), None)
        if set(checksums) <= {_checksum(()), _checksum(expected)}:
            sums = Sums.unpack(expected, map(sum, columns)) if sends_sums else None
            return Agreement(expected, sum(examples), sums, None)
        return Agreement(self._agree_on(layout), sum(examples), None, None)

    def _agree_on(self, own: Layout) -> Layout:
        layouts = self._context.workers.gather(own)
        self._layout, *others = filter(None, layouts)
        for other in others:
            if other != self._layout:
                raise different_layouts(self._layout, other)
        if not all(layouts):
            self._objective.share_formulas(self._context.workers)
            self._scalars.share(self._context.workers)
        return self._layout


def _merge(note: struct.Struct, expected: Layout, *notes: bytes) -> bytes:
    """Return a note that leads to the same agreement as these two."""
    votes, retries, checksums, *columns = zip(*map(note.unpack, notes), strict=True)
    checksum = max(checksums, key=lambda each: (each != _checksum(()), each != _checksum(expected)))
    return note.pack(votes[0] | votes[1], min(filter(None, retries), default=0), checksum, *map(sum, columns))


def _checksum(layout: Layout) -> int:
    return zlib.crc32(repr(layout).encode())
