"""Judging an update on the device, so that the host need not wait for it.

Whether the gradient is finite, its clipping and its division by the count stay tensors, which the fused optimizer
kernels take. The host reads them one update late: just before the next optimizer step, when the accelerator already
has that update's passes to work on. So schedules, schedulers and warnings see exact values.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from samplewise.engine.update.accumulation import Divisors, verify_counts
from samplewise.engine.update.gradient import find_culprit
from samplewise.engine.update.update import Norms
from samplewise.engine.update.work import Needed, Outcome, Work
from samplewise.learners.learner import Learner
from samplewise.objective.totals import LOSS, Sums, Totals
from samplewise.parallel.buffers import Buffers
from samplewise.tensors import Number, form_of, map_tensors, packed, start_reading, strangers_in, tensors_in


def can_read_late(totals: Totals, work: Work, buffers: Buffers, carried: dict[int, Any], device: torch.device) -> bool:
    if work.needed is Needed.EVERYTHING:
        return False
    if work.needed is Needed.SAMPLES and any(isinstance(each, Tensor) for each in totals.samples()):
        return False
    states = [totals.states, carried]
    if any(states) and (any(strangers_in(states, device)) or form_of(totals.states) != form_of(carried)):
        return False
    return buffers.have_kept_their_form() and buffers.lie_on(device)


class UnreadOutcome(Outcome):
    """Until `read`, its size has no samples if only the device knows their number, and its sums are empty.

    `carried` is the objective's state to keep if the update is skipped.
    """

    def __init__(
        self,
        totals: Totals,
        work: Work,
        pieces: Norms,
        divisors: Divisors,
        buffers: Buffers,
        carried: dict[int, Any],
        device: torch.device,
    ) -> None:
        self._totals, self._work, self._counted = totals, replace(work), divisors.counted
        self._listeners: list[Callable[[Outcome], None]] = []
        self._conclusions: list[Callable[[bool], None]] = []
        samples, (weights, losses, counts) = totals.samples(), zip(*totals.loss_terms(), strict=True)
        self._norms = [
            torch.linalg.vector_norm(packed(piece)) if piece else torch.zeros((), device=device) for piece in pieces
        ]
        count = _sum(counts)
        count = count.to(device, non_blocking=True) if isinstance(count, Tensor) else count
        # One number that is not finite makes their sum so.
        is_finite = _is_finite(torch.as_tensor(_sum([*self._norms, *weights, *losses, count, *samples]), device=device))
        self._buffer_check = _BufferCheck(buffers)
        self._is_finite = self._buffer_check.rewind_unless(is_finite)
        if isinstance(count, Tensor):
            self._skip = (self._is_finite <= (count == 0)).float()
        else:
            self._skip = (~self._is_finite).float() if count else torch.ones((), device=device)
        self._factor: Number = 1.0
        if divisors.provisional is not None:
            self._factor = divisors.provisional / (count if isinstance(count, Tensor) else count or 1)

        old = iter(tensors_in(carried))
        states = map_tensors(lambda new: torch.where(self._is_finite, new, next(old)), totals.states)
        self._arrival = start_reading([*self._norms, *totals.numbers(), *self._counted, *self._buffer_check.flags])
        known = math.nan if any(isinstance(each, Tensor) for each in samples) else sum(map(float, samples))
        super().__init__(work.size(Sums(totals.examples, known)), Sums(), states, None)

    @property
    def is_finite(self) -> Tensor:
        return self._is_finite

    def when_known(self, listener: Callable[[Outcome], None]) -> None:
        self._listeners.append(listener)

    def step(self, learners: Sequence[Learner]) -> None:
        for learner, norm in zip(learners, self._norms, strict=True):
            of_mean = norm if type(self._factor) is float and self._factor == 1 else (norm * self._factor).abs()
            conclude = learner.update_unless(self._skip, self._work.clock, self.size, self._factor, of_mean)
            self._conclusions.append(conclude)

    def read(self) -> None:
        """Wait for the device, and tell the learners and the listeners."""
        value = self._arrival()
        self.sums = Sums.of(self._totals.rows(value))
        self.size = self._work.size(self.sums)
        counts = [term.count for term in self.sums.means[LOSS]]
        if self._counted:
            verify_counts(self._counted, value, counts, self._work.clock)
        norms = sum(map(value, self._norms))
        self.culprit = find_culprit(self.sums, norms, self._buffer_check.spoiled(value))
        for conclude in self._conclusions:
            conclude(self.culprit is None and any(counts))
        for listener in self._listeners:
            listener(self)


class _BufferCheck:
    """Does what `Buffers.spoiled` does, on the device."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._names = buffers, buffers.names
        self._before, self._after = buffers.before_and_after()
        self._marks = [
            (_is_finite(old) > (new < math.inf), members)
            for old, new, members in zip(self._before.flat, self._after.flat, self._before.members, strict=True)
            if old.is_floating_point()
        ]
        self.flags = [reduce(operator.or_, (mark.any() for mark, _ in self._marks))] if self._marks else []
        """Whether any buffer is spoiled, if any can be."""

    def rewind_unless(self, is_finite: Tensor) -> Tensor:
        """Return whether all else `is_finite`, and the buffers too."""
        keeps = is_finite > self.flags[0] if self.flags else is_finite
        for before, after in zip(self._before.flat, self._after.flat, strict=True):
            torch.where(keeps, after, before, out=after)
        self._buffers.assign(self._after)
        return keeps

    def spoiled(self, value: Callable[[Tensor], float]) -> str | None:
        if not any(map(value, self.flags)):
            return None
        sizes = [view.numel() for view in self._before.views]
        pieces = (zip(members, mark.split([sizes[k] for k in members]), strict=True) for mark, members in self._marks)
        return self._names[min(place for place, piece in chain(*pieces) if piece.any())]


def _sum(numbers: Sequence[Number]) -> Number:
    on_host = sum(each for each in numbers if not isinstance(each, Tensor))
    tensors = [each for each in numbers if isinstance(each, Tensor)]
    return packed(tensors).sum() + on_host if tensors else on_host


def _is_finite(values: Tensor) -> Tensor:
    """Launching a kernel costs more than running it, and `isfinite` takes four. For flags, `a > b` is `a & ~b`."""
    return values.abs() < math.inf
