"""The forward and backward passes of one worker's micro-batches.

With one denominator, the gradients of the totals are added up, and divided once the count is known.
With several, each term has to be divided before its backward pass, so the counts are found first.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samplewise import seeds, torch_private
from samplewise.clock import Clock
from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.objective import Layout, Objective, Output
from samplewise.errors import UserError
from samplewise.tensors import Number, read


class Work(NamedTuple):
    """One worker's part of one update."""

    micro_batches: Sequence[MicroBatch]
    clock: Clock
    repetition: int
    states: Mapping[int, Any]
    """What the objective carried over from the batch before, by micro-batch."""
    meanwhile: Callable[[], None] | None
    """Work for the host while an accelerator computes."""


class Accumulated(NamedTuple):
    layout: Layout
    """Empty on a worker with no micro-batch."""
    numbers: list[Number]
    states: dict[int, Any]
    stand_in: float | None = None
    """What `.grad` was divided by in place of the count, or None if it was the true counts."""
    counts: Sequence[Number] = ()
    """The counts that were found in advance, to be checked against the real ones."""


class Accumulation:
    def __init__(self, context: Context, objective: Objective, phase_number: int) -> None:
        self._context = context
        self._objective = objective
        self._phase_number = phase_number
        self._overflows_easily = context.precision.is_scaled or any(
            parameter.dtype is torch.float16 for parameter in context.model.parameters()
        )

    def whole(self, work: Work) -> Accumulated:
        """Differentiate a batch that is one micro-batch, whose own counts are therefore the batch's."""
        (micro_batch,) = work.micro_batches
        self.reseed(micro_batch, work)
        return self.differentiate(micro_batch, work)

    def differentiate(self, micro_batch: MicroBatch, work: Work) -> Accumulated:
        output = self._objective(micro_batch, work.clock, work.states.get(micro_batch.number))
        backward(output, [count for _, _, count in output.loss], self._context.precision.scale)
        states = {} if output.state is None else {micro_batch.number: output.state}
        return Accumulated(output.layout, output.numbers, states)

    def split(self, work: Work, terms: int) -> Accumulated:
        """Differentiate a part of a batch whose loss is expected to have `terms` terms.

        If it has another number, stop early: the layout then tells the caller to try again.
        """
        stand_in = (
            None if terms > 1 or (self._overflows_easily and not work.clock.samples) else _usual_count(work.clock)
        )
        counts: Sequence[Number] = [] if stand_in is None else [stand_in]
        others = [] if counts else [self._count(micro_batch, work) for micro_batch in work.micro_batches[1:]]
        layout: Layout = ()
        numbers: list[Number] = []
        states = {}
        for micro_batch in work.micro_batches:
            output = self._forward(micro_batch, work)
            if layout and output.layout != layout:
                raise different_layouts(layout, output.layout, work.clock)
            layout = output.layout
            if len(output.loss) != terms:
                break
            counts = counts or self._sum_counts([[count for _, _, count in output.loss], *others], terms, work.clock)
            backward(output, counts, self._context.precision.scale)
            self._context.buffers.collect(micro_batch.examples)
            numbers += output.numbers
            if output.state is not None:
                states[micro_batch.number] = output.state
        # A worker with nothing to add still takes part in the sum.
        counts = counts or self._sum_counts([], terms, work.clock)
        return Accumulated(layout, numbers, states, stand_in, counts if stand_in is None else ())

    def reseed(self, micro_batch: MicroBatch, work: Work) -> None:
        place = (work.clock.steps, self._phase_number, work.repetition, micro_batch.number)
        seeds.reseed(seeds.derive(self._context.seed, seeds.Purpose.TRAIN, *place), self._context.device)

    def _forward(self, micro_batch: MicroBatch, work: Work) -> Output:
        self.reseed(micro_batch, work)
        return self._objective(micro_batch, work.clock, work.states.get(micro_batch.number))

    def _count(self, micro_batch: MicroBatch, work: Work) -> list[Number]:
        if self._objective.declared_counts is not None:
            return list(self._objective.declared_counts(micro_batch.data))
        # Gradients stay enabled: an objective may take one itself, as a gradient penalty does.
        counts = [count for _, _, count in self._forward(micro_batch, work).loss]
        self._context.buffers.rewind()
        return counts

    def _sum_counts(self, rows: list[list[Number]], terms: int, clock: Clock) -> list[Number]:
        for row in rows:
            if len(row) != terms:
                source = "with_counts declares" if self._objective.declared_counts else "another one's has"
                raise UserError(
                    f"at step {clock.steps}, a micro-batch's loss has {terms} terms, and {source} {len(row)}; "
                    "give the same terms in the same order each time, with a count of zero for an absent one"
                )
        sums: list[Number] = [sum(row[term] for row in rows) for term in range(terms)]
        workers = self._context.workers
        return sums if workers.count == 1 else list(workers.sum_numbers(read(sums, self._context.device)))


def backward(output: Output, counts: Sequence[Number], loss_scale: float) -> None:
    """Add the gradient of each term's total, divided by its count, to `.grad`."""
    totals, slopes = [], []
    for (weight, total, _), count in zip(output.loss, counts, strict=True):
        if isinstance(total, Tensor) and total.requires_grad:
            totals.append(total)
            slopes.append(_slope(weight * loss_scale, count, total))
    if totals:
        torch_private.backward_function()(tuple(totals), tuple(slopes))


@functools.lru_cache(maxsize=64)
def slope_for_each(samples: int) -> Tensor:
    """Return what `backward` passes to each of that many float32 losses, which spares the graph their sum."""
    return _scalar(1 / max(1, samples), torch.float32).expand(samples)


def _slope(weight: float, count: Number, total: Tensor) -> Tensor:
    """Return `weight / count` like `total`, or zero for a term with no samples."""
    if isinstance(count, Tensor) and not count.is_cpu:
        return torch.where(count != 0, weight / count.to(total.dtype), 0)
    slope = weight / float(count) if count else 0.0
    return _scalar(slope, total.dtype) if total.is_cpu else torch.full_like(total, slope)


@functools.lru_cache(maxsize=64)
def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def _usual_count(clock: Clock) -> float:
    """A divisor that all workers know, and that keeps gradients near the mean's size, since totals overflow fp16.

    It is a power of two, so dividing by it changes no bit of the result.
    """
    return math.ldexp(1.0, (clock.samples // max(1, clock.steps)).bit_length() - 1) if clock.samples else 1.0


def different_layouts(first: Layout, second: Layout, clock: Clock) -> UserError:
    def show(layout: Layout) -> str:
        return ", ".join(f"{name} ({terms} term{'s' * (terms > 1)})" for name, place, terms in layout if place < 1)

    return UserError(
        f"at step {clock.steps}, the objective returned [{show(first)}] for one micro-batch and [{show(second)}] "
        "for another; give the same terms in the same order each time, with a count of zero for an absent one"
    )
