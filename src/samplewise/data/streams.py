"""A long sequence as parallel lanes, for truncated backpropagation through time."""

from collections.abc import Callable, Generator
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor

from samplewise.clock import Clock
from samplewise.data.content import Content, content_of
from samplewise.data.source import Identity, MicroBatch, Position, Reader, Share, Source, check_size, cut
from samplewise.errors import UserError
from samplewise.tensors import to_device


class Streams(Source):
    """Cut `sequence` into `lanes` consecutive parts, and walk along all of them `length` steps at a time.

    A batch is `(inputs, targets)`, both [lanes, length, ...], with the targets one step ahead. Integers
    arrive as int64. The objective takes `state` and returns `"state"`: it gets back what it returned for the
    same lanes, detached, or None at the start of a pass. `micro_size` lanes are computed at a time.

    Lanes are equally long, which leaves out fewer than `lanes` elements at the end. To score those too, give
    `ignore`: the first few lanes are then one step longer, and the pass ends with a batch of length 1 in which
    the other lanes' targets are `ignore`. Mask them with `sw.mean(values, mask=targets != ignore)`.
    """

    carries_state = True

    def __init__(
        self,
        sequence: Tensor | np.ndarray,
        lanes: int,
        length: int,
        micro_size: int | None = None,
        *,
        ignore: int | None = None,
    ) -> None:
        self.sequence = sequence.cpu().numpy() if isinstance(sequence, Tensor) else np.asarray(sequence)
        self.lanes = check_size("lanes", lanes)
        self.length = check_size("length", length)
        self.micro_size = None if micro_size is None else check_size("micro_size", micro_size)
        self.ignore = ignore
        if len(self.sequence) <= lanes:
            raise UserError(
                f"a sequence of {len(self.sequence)} elements cannot fill {lanes} lanes; use fewer, or more data"
            )

    def identity(self) -> Identity:
        return {"kind": "streams", "elements": len(self.sequence)}

    def content(self) -> Content:
        return content_of(self.sequence)

    def cure_for_workers(self) -> str | None:
        return None if self.micro_size else "give micro_size= (--micro-batch)"

    def for_training(self, start: Position, reader: Reader, clock: Callable[[], Clock]) -> Generator[Share, None, None]:
        epoch, offset, parts = start.epoch, start.offset, start.workers
        wanted = (self.lanes, self.micro_size or -(-self.lanes // parts))
        # The carried state belongs to the old lanes, so new sizes wait for the next pass.
        lanes, micro_size = start.cut if offset else wanted
        while True:
            edges = self._edges(lanes, offset)
            for begin, end in pairwise(edges):
                micro_batches = self._window(begin, end, lanes, micro_size, reader)
                after = Position(epoch + end // edges[-1], end % edges[-1], parts, (lanes, micro_size))
                yield Share(micro_batches, after, epoch + end / edges[-1], starts_pass=begin == 0)
            epoch, offset, (lanes, micro_size) = epoch + 1, 0, wanted

    def in_order(self, reader: Reader) -> Generator[tuple[int, MicroBatch], None, None]:
        for first, (begin, end) in zip(count(0, self.lanes), pairwise(self._edges(self.lanes, 0)), strict=False):
            for micro_batch in self._window(begin, end, self.lanes, self.micro_size or self.lanes, reader):
                yield first + micro_batch.number, micro_batch

    def _lane_lengths(self, lanes: int) -> tuple[int, int]:
        """Return the steps of the shortest lane, and how many lanes have one more."""
        shortest, left_over = divmod(len(self.sequence) - 1, lanes)
        return shortest, 0 if self.ignore is None else left_over

    def _edges(self, lanes: int, offset: int) -> list[int]:
        shortest, longer_lanes = self._lane_lengths(lanes)
        last = [shortest + 1] if longer_lanes else []
        return [*range(offset, shortest, self.length), shortest, *last]

    def _window(self, begin: int, end: int, lanes: int, micro_size: int, reader: Reader) -> list[MicroBatch]:
        shortest, longer_lanes = self._lane_lengths(lanes)
        micro_batches = []
        for number, (first, last) in enumerate(pairwise(cut(lanes, micro_size))):
            if reader.takes(number):
                lane = np.arange(first, last)
                starts = lane * shortest + np.minimum(lane, longer_lanes)
                window = self.sequence.take(starts[:, None] + np.arange(begin, end + 1), axis=0, mode="clip")
                window = window.astype(np.int64) if window.dtype.kind in "iu" else window
                inputs, targets = torch.tensor(window[:, :-1]), torch.tensor(window[:, 1:])
                if end > shortest and self.ignore is not None:
                    targets[torch.from_numpy(lane >= longer_lanes)] = self.ignore
                micro_batches.append(MicroBatch(number, last - first, to_device((inputs, targets), reader.device)))
        return micro_batches
