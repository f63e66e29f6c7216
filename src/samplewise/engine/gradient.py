"""The whole batch's gradient and sums, the same on every worker."""

import functools
import math
import operator
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from samplewise.clock import Clock
from samplewise.engine.accumulation import Accumulated, Accumulation, Work, different_layouts
from samplewise.engine.context import Context
from samplewise.engine.graphs import Graphs
from samplewise.engine.metrics import sum_rows
from samplewise.engine.objective import Layout, Objective
from samplewise.errors import UserError, warn
from samplewise.learners.clipping import partial_norms
from samplewise.learners.learner import Learner
from samplewise.parallel.all_reduce import GradientSum
from samplewise.tensors import read


class Part(NamedTuple):
    """One learner's part of a gradient. Under block momentum it covers this worker's examples alone."""

    factor: float
    """Turns `.grad` into the mean gradient."""
    norm: float
    examples: int
    samples: int


class Gradient(NamedTuple):
    layout: Layout
    sums: list[float]
    """Examples, samples, and a total and a count for each term in the layout, the loss's first."""
    parts: list[Part | None]
    """By learner; None where there was no sample to learn from."""
    loss_is_finite: bool
    is_finite: bool
    votes: int
    states: dict[int, Any]


class WholeBatch:
    """Leaves the gradient of the whole batch's loss in `.grad`, up to a factor, however the batch is split."""

    def __init__(self, context: Context, objective: Objective, phase_number: int, graphs: bool) -> None:
        self._context, self._objective = context, objective
        self._accumulation = Accumulation(context, objective, phase_number)
        replayable = graphs and context.device.type == "cuda" and not (objective.takes_clock or objective.takes_state)
        self._graphs = Graphs(context, self._accumulation) if replayable else None
        self._sum_gradients = GradientSum(context.workers)
        # Both are a guess from the update before, so that even an idle worker knows what to exchange.
        self._terms = 1
        self._layout: Layout = ()
        self._has_warned = False

    def __call__(self, work: Work, learners: Sequence[Learner], votes: int) -> Gradient:
        workers, buffers = self._context.workers, self._context.buffers
        parameters = [parameter for learner in learners for parameter in learner.parameters]
        _clear(parameters)
        if workers.count == 1 and len(work.micro_batches) == 1:
            own = self._graphs(work, parameters) if self._graphs else self._accumulation.whole(work)
            return self._measure(own, own.layout, work, learners, votes)

        shared = [p for learner in learners if not learner.is_local(work.clock) for p in learner.parameters]
        # On a GPU, the sums would cost a second wait; and a local learner's norm has to be exchanged later anyway.
        sends_sums = self._context.device.type == "cpu" and len(shared) == len(parameters)
        while True:
            own = self._accumulation.split(work, self._terms)
            layout, sums = own.layout, None
            if workers.count > 1:
                layout, votes, sums = self._sum(own, votes, work, shared, sends_sums)
            if not layout or layout[0][2] == self._terms:
                break
            self._terms = layout[0][2]
            _clear(parameters)
            buffers.discard_changes()
        if workers.count > 1 and not keeps_own_buffers(learners, work.clock):
            buffers.sum_changes(workers)
        return self._measure(own, layout, work, learners, votes, sums)

    def _sum(
        self, own: Accumulated, votes: int, work: Work, shared: list[Tensor], sends_sums: bool
    ) -> tuple[Layout, int, list[float] | None]:
        """Sum the gradients. Return the busy workers' layout, all votes, and the sums if they came along."""
        workers, device, expected = self._context.workers, self._context.device, self._layout
        rows = len(work.micro_batches) if sends_sums and own.layout == expected else 0
        own_sums = sum_rows(read(own.numbers, device) if rows else [], expected, rows) if sends_sums else []
        note = struct.Struct(f"<BI{len(own_sums)}d")
        notes = self._sum_gradients(shared, note.pack(votes, _checksum(own.layout), *own_sums))
        all_votes, checksums, *columns = zip(*map(note.unpack, notes), strict=True)
        votes, present = functools.reduce(operator.or_, all_votes), set(checksums) - {_checksum(())}
        if present <= {_checksum(expected)}:
            return expected if present else (), votes, list(map(sum, columns)) if sends_sums else None
        layouts = workers.gather(own.layout)
        self._layout, *others = filter(None, layouts)
        for other in others:
            if other != self._layout:
                raise different_layouts(self._layout, other, work.clock)
        if not all(layouts):
            self._objective.share_formulas(workers)
        return self._layout, votes, None

    def _measure(
        self,
        own: Accumulated,
        layout: Layout,
        work: Work,
        learners: Sequence[Learner],
        votes: int,
        known_sums: list[float] | None = None,
    ) -> Gradient:
        """Read the sums and the gradient norms, which is the step's one wait for the device."""
        context = self._context
        if not layout:
            return Gradient((), [0.0, 0.0], [None] * len(learners), True, True, votes, {})
        pieces = [partial_norms(learner.gradients()) for learner in learners]
        if work.meanwhile is not None:
            work.meanwhile()
        numbers = read([*own.numbers, *own.counts, *[norm for piece in pieces for norm in piece]], context.device)
        sums = own_sums = sum_rows(numbers, layout, len(work.micro_batches))
        start = first_norm = len(own.numbers) + len(own.counts)
        norms = [math.hypot(*numbers[start : (start := start + len(piece))]) for piece in pieces]
        all_norms = sum(norms)
        if known_sums is not None:
            sums = known_sums
        elif context.workers.count > 1:
            all_norms, *sums = context.workers.sum_numbers([all_norms, *own_sums])

        loss_end = 2 + 2 * layout[0][2]
        counts = sums[3:loss_end:2]
        if own.counts:
            _check_counts(numbers[len(own.numbers) : first_norm], counts, work.clock)
        if learners and any(counts) and not any(pieces) and not keeps_own_buffers(learners, work.clock):
            self._warn_of_no_gradient(work.clock)
        parts: list[Part | None] = []
        for learner, norm in zip(learners, norms, strict=True):
            seen = own_sums if learner.is_local(work.clock) else sums
            divided_by = counts[0] if own.stand_in is None else own.stand_in
            factor = (divided_by / seen[3] if seen[3] else 1.0) / context.precision.scale
            part = Part(factor, norm * abs(factor), round(seen[0]), round(seen[1]))
            parts.append(part if any(seen[3:loss_end:2]) else None)
        loss_is_finite = math.isfinite(sum(sums[1:loss_end]))
        return Gradient(
            layout,
            sums,
            parts,
            loss_is_finite,
            loss_is_finite and math.isfinite(all_norms),
            votes,
            own.states,
        )

    def _warn_of_no_gradient(self, clock: Clock) -> None:
        if self._context.workers.is_leader and not self._has_warned:
            warn(
                f"at step {clock.steps + 1:,}, no learner's parameter got a gradient; return the loss without "
                ".item() or .detach(), and build the optimizer on this model's parameters"
            )
        self._has_warned = True


def keeps_own_buffers(learners: Sequence[Learner], clock: Clock) -> bool:
    """Between the merges of block momentum, buffers stay on their worker as the weights do."""
    return bool(learners) and all(learner.is_local(clock) for learner in learners)


def _clear(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _checksum(layout: Layout) -> int:
    return zlib.crc32(repr(layout).encode())


def _check_counts(expected: Sequence[float], found: Sequence[float], clock: Clock) -> None:
    if any(abs(one - other) > 1e-4 * abs(other) for one, other in zip(expected, found, strict=True)):
        raise UserError(
            f"at step {clock.steps}, the loss's denominators were {list(found)}, but {list(expected)} were counted "
            "beforehand; correct with_counts, or let the objective return the same counts when it is run twice"
        )
