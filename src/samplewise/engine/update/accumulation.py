"""Gradient accumulation: what the losses of a worker's micro-batches are divided by.

With one denominator, the gradients of the totals are added up, and divided once the count is known.
With several, each term has to be divided before its backward pass, so the counts are found first.
"""

import math
from collections.abc import Callable, Sequence

import torch

from samplewise.clock import Clock
from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.update.work import Work
from samplewise.errors import UserError
from samplewise.objective.calling import Objective, Output
from samplewise.objective.scalars.reader import ScalarReader
from samplewise.tensors import Number, read

Forward = Callable[[MicroBatch, Work], Output]


class Divisors:
    def __init__(
        self, context: Context, objective: Objective, forward: Forward, scalars: ScalarReader, *, is_scaled: bool
    ) -> None:
        self.terms = 1
        """How many the loss is expected to have: as many as last time, so that even an idle worker knows."""
        self.provisional: float | None = None
        """What stands in for the count in this update, if it is not known in time."""
        self.counted: Sequence[Number] = ()
        """The whole batch's counts, if they were found in advance."""
        self._context, self._objective, self._forward = context, objective, forward
        self._scalars, self._has_guessed_wrong = scalars, False
        self._others: list[list[Number]] = []
        self._overflows_easily = is_scaled or any(each.dtype is torch.float16 for each in context.model.parameters())

    @property
    def are_guessed(self) -> bool:
        """Whether the counts are taken to grow with the examples, as most scalars' do, which spares a second pass.

        A wrong guess is found and the update is made again, so the result is that of counting.
        """
        return self._scalars.is_needed and not self._has_guessed_wrong and self._objective.declared_counts is None

    def confirm(self, value: Callable[[torch.Tensor], float], found: list[float], clock: Clock) -> bool:
        """Compare the counts that were used with the whole batch's. Return False if they were guessed wrong."""
        if not self.are_guessed:
            verify_counts(self.counted, value, found, clock)
            return True
        self._has_guessed_wrong = found != [
            value(each) if isinstance(each, torch.Tensor) else each for each in self.counted
        ]
        return not self._has_guessed_wrong

    def begin(self, work: Work) -> None:
        self.provisional, self.counted = None, ()
        if not work.is_split:
            return
        # The clock counts a scalar's examples, which may be far fewer than its denominator.
        knows_scale = bool(work.clock.samples) and not self._scalars.is_needed
        if self.terms == 1 and (knows_scale or not self._overflows_easily):
            self.provisional = _usual_count(work.clock)
            return
        # The first micro-batch's counts come with its real forward pass.
        self._others = [] if self.are_guessed else [self._count(each, work) for each in work.micro_batches[1:]]
        if not work.micro_batches:
            self._sum([], work.clock)

    def of(self, output: Output, work: Work) -> Sequence[Number] | None:
        """Return a divisor for each term, or None if their number is a surprise, and the update has to start over."""
        if not work.is_split:
            return output.counts()
        as_expected = len(output.loss) == self.terms
        if self.provisional is None and not self.counted:
            if self.are_guessed:
                first, *others = (micro_batch.examples for micro_batch in work.micro_batches)
                self._others = [[count * size / first for count in output.counts()] for size in others]
            self._sum([output.counts(), *self._others] if as_expected else [], work.clock)
        if not as_expected:
            return None
        return self.counted if self.provisional is None else (self.provisional,)

    def _count(self, micro_batch: MicroBatch, work: Work) -> list[Number]:
        if self._objective.declared_counts is not None:
            return list(self._objective.declared_counts(micro_batch.data))
        # Gradients stay enabled: an objective may take one itself, as a gradient penalty does.
        counts = self._forward(micro_batch, work).counts()
        self._context.strategy.buffers.rewind()
        return counts

    def _sum(self, rows: list[list[Number]], clock: Clock) -> None:
        for row in rows:
            if len(row) != self.terms:
                source = "with_counts declares" if self._objective.declared_counts else "another one's has"
                raise UserError(
                    f"at step {clock.steps}, a micro-batch's loss has {self.terms} terms, and {source} {len(row)}; "
                    "give the same terms in the same order each time, with a count of zero for an absent one"
                )
        strategy = self._context.strategy
        if strategy.always_splits:
            numbers = iter(read([count for row in rows for count in row], self._context.device))
            self.counted = strategy.add_up([[next(numbers) for _ in row] for row in rows], self.terms)
        else:  # they stay on the device, so the host need not wait
            self.counted = [sum(row[term] for row in rows) for term in range(self.terms)]


def verify_counts(
    advance: Sequence[Number], value: Callable[[torch.Tensor], float], found: list[float], clock: Clock
) -> None:
    counted = [value(count) if isinstance(count, torch.Tensor) else count for count in advance]
    if any(abs(one - other) > 1e-4 * abs(other) for one, other in zip(counted, found, strict=True)):
        raise UserError(
            f"at step {clock.steps}, the loss's denominators were {found}, but {counted} were counted "
            "beforehand; correct with_counts, or let the objective return the same counts when it is run twice"
        )


def _usual_count(clock: Clock) -> float:
    """A divisor that all workers know, and that keeps gradients near the mean's size, since totals overflow fp16.

    It is a power of two, so dividing by it changes no bit of the result.
    """
    return math.ldexp(1.0, (clock.samples // max(1, clock.steps)).bit_length() - 1) if clock.samples else 1.0
