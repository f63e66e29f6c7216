"""Judging an update on the device, so that the host need not wait for it.

Whether the gradient is finite, its clipping and its division by the count stay tensors, which the fused optimizer
kernels take. The host reads them one update late: just before the next optimizer step, when the accelerator already
has that update's passes to work on. So schedules, schedulers and warnings see exact values.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from samplewise.clock import Clock
from samplewise.engine.accumulation import Work
from samplewise.engine.state import TrainState
from samplewise.objective.totals import Sums, Totals
from samplewise.tensors import Number, form_of, map_tensors, packed, start_reading, strangers_in, tensors_in

DEVICES = ("cuda",)


@dataclass(slots=True)
class Verdict:
    """What the learners need to know of a gradient. Each tensor has one element."""

    size: Clock
    """It has no samples if only the device knows their number."""
    is_finite: Tensor
    skip: Tensor
    """1.0 if the gradient is not finite or has no samples, and else 0.0."""
    factor: Number
    norms: list[Tensor]
    states: dict[int, Any]
    read: Callable[[], tuple[Sums, Callable[[Tensor], float], str | None]]
    """Waits, and returns the sums, the value of any tensor that was sent along, and the name of a spoiled buffer."""
    conclusions: list[Callable[[bool], None]] = field(default_factory=list)
    """Each is told later whether the update was made."""


def can_judge(state: TrainState, totals: Totals, carried: dict[int, Any]) -> bool:
    if state.needs_samples and any(isinstance(each, Tensor) for each in totals.samples()):
        return False
    if any(strangers_in([totals.states, carried], state.device)):
        return False
    return state.buffers.can_be_judged_on(state.device) and form_of(totals.states) == form_of(carried)


def judge(
    state: TrainState,
    totals: Totals,
    work: Work,
    pieces: Sequence[Sequence[Tensor]],
    provisional: float | None,
    counted: Sequence[Number],
    carried: dict[int, Any],
) -> Verdict:
    """`pieces` are each learner's partial norms, and `carried` is the state to keep if the update is skipped."""
    device, samples = state.device, totals.samples()
    weights, losses, counts = zip(*totals.loss_terms(), strict=True)
    norms = [torch.linalg.vector_norm(packed(piece)) if piece else torch.zeros((), device=device) for piece in pieces]
    count = _sum(counts)
    count = count.to(device, non_blocking=True) if isinstance(count, Tensor) else count
    spoiled, name_spoiled = state.buffers.find_spoiled()
    # One number that is not finite makes their sum so.
    is_finite = torch.as_tensor(_sum([*norms, *weights, *losses, count, *samples]), device=device).isfinite()
    is_finite = is_finite if spoiled is None else is_finite & ~spoiled
    if isinstance(count, Tensor):
        skip = (~is_finite | (count == 0)).float()
    else:
        skip = (~is_finite).float() if count else torch.ones((), device=device)
    factor = 1.0 if provisional is None else provisional / (count if isinstance(count, Tensor) else count or 1)

    state.buffers.rewind_unless(is_finite)
    old = iter(tensors_in(carried))
    states = map_tensors(lambda new: torch.where(is_finite, new, next(old)), totals.states)
    arrival = start_reading([*totals.numbers(), *counted, *chain(*pieces), *([] if spoiled is None else [spoiled])])

    def read() -> tuple[Sums, Callable[[Tensor], float], str | None]:
        value = arrival()
        return totals.sums(value), value, name_spoiled() if spoiled is not None and value(spoiled) else None

    known = math.nan if any(isinstance(each, Tensor) for each in samples) else sum(map(float, samples))
    return Verdict(work.size(Sums(totals.examples, known)), is_finite, skip, factor, norms, states, read)


def _sum(numbers: Sequence[Number]) -> Number:
    on_host = sum(each for each in numbers if not isinstance(each, Tensor))
    tensors = [each for each in numbers if isinstance(each, Tensor)]
    return packed(tensors).sum() + on_host if tensors else on_host
