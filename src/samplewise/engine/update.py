"""One update: the whole batch's gradient, the check on it, and each learner's step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.engine.accumulation import Work
from samplewise.engine.context import Context
from samplewise.engine.gradient import Gradient, WholeBatch, keeps_own_buffers
from samplewise.engine.metrics import mean_of
from samplewise.engine.objective import Objective
from samplewise.engine.phase import Phase, check_disjoint
from samplewise.learners.learner import Learner
from samplewise.parallel.block_momentum import BlockMomentum

Measure = Callable[[int, int], Clock]
"""Returns the size of an update from its examples and samples."""


class Update:
    """Makes the updates of one phase."""

    def __init__(
        self,
        context: Context,
        number: int,
        phase: Phase,
        learners: list[Learner],
        everyone: list[Learner],
        compile: Any,
    ) -> None:
        self.phase = phase
        self.prefix = f"{phase.name}/" if phase.name else ""
        self.learners = learners
        self.objective = Objective(phase.objective, context.model, context.precision, compile is True)
        self._context = context
        self._number = number
        self._everyone = everyone
        self._whole_batch = WholeBatch(context, self.objective, number, graphs=compile == "graphs")
        self._active: list[Any] | None = None
        self._bystanders: list[Tensor] = []

    def __call__(self, work: Work, votes: int, measure: Measure) -> Gradient:
        context, clock = self._context, work.clock
        learners = [learner for learner in self.learners if learner.is_active(clock)]
        context.buffers.remember()

        gradient = self._gradient(work, learners, votes)
        if not gradient.is_finite:
            context.buffers.discard_changes()
            return gradient

        size = measure(round(gradient.sums[0]), round(gradient.sums[1]))
        for index, (learner, part) in enumerate(zip(learners, gradient.parts, strict=True)):
            own_size = size
            if isinstance(learner.sync, BlockMomentum) and learner.is_local(clock):
                learner.sync.record(learner.parameters, size)
                own_size = (
                    Clock(1, part.examples, part.samples, size.epochs * part.examples / size.examples) if part else size
                )
            if part is not None:
                if learner.may_draw_random_numbers:  # such as gradient noise, which all workers must share
                    place = (clock.steps, self._number, work.repetition, index)
                    seeds.reseed(seeds.derive(context.seed, seeds.Purpose.LEARNER, *place), context.device)
                closure = self._closure(work, learner, gradient) if learner.needs_closure else None
                learner.update(clock, own_size, part.factor, part.norm, closure)

        own_buffers = keeps_own_buffers(learners, clock)
        context.buffers.apply_changes(
            sum(micro.examples for micro in work.micro_batches) if own_buffers else size.examples
        )
        context.precision.count_good_update()
        return gradient

    @property
    def trains_everything(self) -> bool:
        """Whether the last update had no other parameters to freeze."""
        return not any(parameter.requires_grad for parameter in self._bystanders)

    def _gradient(self, work: Work, learners: Sequence[Learner], votes: int) -> Gradient:
        precision = self._context.precision
        first_scale = precision.scale
        # Freezing the others saves their backward pass, and unlike `inputs=` it suits activation checkpointing.
        frozen = [parameter for parameter in self._not_trained_by(learners) if parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            gradient = self._whole_batch(work, learners, votes)
            while gradient.loss_is_finite and not gradient.is_finite and precision.back_off():
                self._context.buffers.discard_changes()
                gradient = self._whole_batch(work, learners, votes)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)
        if not gradient.is_finite:
            precision.scale = first_scale  # the scale was not to blame
        return gradient

    def _not_trained_by(self, learners: Sequence[Learner]) -> list[Tensor]:
        active = [(learner, len(learner.optimizer.param_groups)) for learner in learners]
        if active != self._active:
            check_disjoint(learners, self._context.model)
            trained = {parameter for learner in learners for parameter in learner.parameters}
            known = itertools.chain(self._context.model.parameters(), *(each.parameters for each in self._everyone))
            self._active, self._bystanders = active, [p for p in dict.fromkeys(known) if p not in trained]
        return self._bystanders

    def _closure(self, work: Work, learner: Learner, first: Gradient) -> Callable[[], float]:
        """For an optimizer such as L-BFGS, which tries several points on the same batch."""
        known = [first]

        def loss_and_gradient() -> float:
            if known:
                gradient = known.pop()
            else:
                self._context.buffers.discard_changes()
                gradient = self._gradient(work, [learner], 0)
                if (part := gradient.parts[0]) is not None:
                    learner.prepare(part.factor, part.norm)
            return mean_of(gradient.sums[2 : 2 + 2 * gradient.layout[0][2]])

        return loss_and_gradient
