"""One update of a phase, from its micro-batches to the optimizers' steps."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.update.accumulation import Divisors, Forward
from samplewise.engine.update.coupling import Coupling
from samplewise.engine.update.exchange import Agreement, Exchange
from samplewise.engine.update.gradient import Gradient, find_culprit
from samplewise.engine.update.phase import Phase, Roster
from samplewise.engine.update.precision import LossScale
from samplewise.engine.update.scalars import ScalarPasses
from samplewise.engine.update.work import Outcome, Retry, Work
from samplewise.errors import UserError
from samplewise.learners.learner import Learner
from samplewise.objective.calling import Objective, Output
from samplewise.objective.totals import LOSS, Sums, Totals
from samplewise.seeds import Purpose
from samplewise.torch_private import label

_MOST_WITHOUT_GRADIENT = 20
_NO_GRADIENT = (
    "return the loss without .item() or .detach(), and build the optimizer on trainable parameters of this model"
)

Norms = Sequence[Sequence[Tensor]]
"""Each learner's partial norms."""


class Update:
    """Accumulates the whole batch's gradient, reduces it over the workers, judges it, and has each learner step."""

    def __init__(
        self,
        context: Context,
        number: int,
        phase: Phase,
        learners: list[Learner],
        objective: Objective,
        loss_scale: LossScale,
    ) -> None:
        self.phase, self.learners, self.objective = phase, learners, objective
        self.prefix = f"{phase.name}/" if phase.name else ""
        """What the names of this phase's metrics begin with."""
        self._context, self._strategy, self._buffers = context, context.strategy, context.strategy.buffers
        self._number, self._loss_scale = number, loss_scale
        self._roster = Roster(learners, context)
        self._scalars = ScalarPasses(context, objective, self._seed)
        self._exchange = Exchange(context, objective, self._scalars.reader)
        self._forward: Forward = self._call_objective
        self._divisors = Divisors(context, objective, self._forward, self._scalars.reader, is_scaled=loss_scale.is_used)
        if objective.is_coupled:
            self._divisors = coupling = Coupling(context, objective, self._seed, loss_scale)
            self._forward = coupling.forward
        self._forward_label, self._backward_label = label("samplewise/forward"), label("samplewise/backward")
        self._reduce_label, self._optimizer_label = label("samplewise/reduce"), label("samplewise/optimizer")
        self._has_learned = False
        self._without_gradient = 0
        """How many updates in a row have had samples, and no gradient."""

    def __call__(self, work: Work) -> Outcome:
        learners = self._roster.active(work.clock)
        self._buffers.remember()
        while isinstance(outcome := self._reduce(self._accumulate(work), work, learners), Retry):
            self._buffers.rewind()
        with self._optimizer_label:
            self._step(outcome, work, learners)
        return outcome

    def refresh(self) -> None:
        """Expect that the user's code has changed anything since the last update."""
        for learner in self.learners:
            learner.refresh()

    def for_reports(self, sums: Sums) -> Sums:
        """Return an outcome's sums as they are whether or not the batch was split."""
        return self._scalars.reader.fold(sums) if self._scalars.reader.is_needed else sums

    def check_has_learned(self) -> None:
        """Call this at the end of a loop."""
        if self._without_gradient and not self._has_learned:
            raise UserError(f"no parameter of the {self.prefix}optimizer has ever got a gradient; {_NO_GRADIENT}")

    def wait(self) -> None:
        """Return once the latest outcome is known. Here it always is."""

    def _accumulate(self, work: Work) -> Totals:
        """Leave the gradient of this worker's micro-batches in `.grad`, and return their totals."""
        totals = Totals()
        if self._traces(work):
            self._scalars.begin(work)
        with self._roster.differentiating(widens=self._strategy.widens_gradients(len(work.micro_batches))):
            passes = self._exchange.passes(work, self._roster.learners, runs_hooks=self._runs_hooks())
            self._divisors.begin(work)
            for micro_batch in passes:
                with self._forward_label:
                    output = self._forward(micro_batch, work)
                totals.add(micro_batch.examples, output.samples, output.means)
                divisors, totals.has_scalars = self._divisors.of(output, work), output.has_scalars and work.is_split
                if divisors is None or totals.has_scalars:
                    break
                with self._backward_label:
                    torch.autograd.backward(*output.gradients(divisors, self._loss_scale.scale))
                if work.is_split:
                    self._buffers.collect(micro_batch.examples, micro_batch.number)
                if output.state is not None:
                    totals.states[micro_batch.number] = output.state
                del output  # so that this pass's graph is gone before the next one begins
        return totals

    def _traces(self, work: Work) -> bool:
        return work.is_split and self._scalars.reader.is_needed

    def _runs_hooks(self) -> bool:
        return True

    def _call_objective(self, micro_batch: MicroBatch, work: Work) -> Output:
        if self._traces(work):
            return self._scalars.forward(micro_batch, work, self._carried(micro_batch, work))
        self._seed(micro_batch, work)
        return self.objective(micro_batch, work.clock, self._carried(micro_batch, work))

    def _seed(self, micro_batch: MicroBatch, work: Work) -> None:
        seed = self._context.seeder.with_own if work.is_split else self._context.seeder
        seed(Purpose.TRAIN, work.clock.steps, self._number, work.repetition, micro_batch.number)

    def _carried(self, micro_batch: MicroBatch, work: Work) -> Any:
        states = work.carried.get(self.prefix)
        return states.get(micro_batch.number) if states else None

    def _reduce(self, totals: Totals, work: Work, learners: Sequence[Learner]) -> Outcome | Retry:
        """Sum the gradients and merge the buffers, over micro-batches and workers. Then judge the result."""
        with self._reduce_label:
            agreement = None
            if work.is_split:
                agreement = self._exchange(totals, work.clock, learners)
                if agreement.retry is Retry.NEW_BUFFERS:
                    self._buffers.share(self._context.device)
                if agreement.retry is not None:
                    self._scalars.reader.is_needed |= agreement.retry is Retry.SCALARS
                    return agreement.retry
                if agreement.layout and (terms := dict(agreement.layout)[LOSS]) != self._divisors.terms:
                    self._divisors.terms = terms
                    return Retry.OTHER_TERMS
                self._strategy.merge_buffers(totals.examples, agreement.examples, learners, work.clock)
            norms = self._strategy.norms(learners)
            if any(norms):
                self._has_learned, self._without_gradient = True, 0
            if work.meanwhile is not None:
                work.meanwhile()
            return self._judge(totals, agreement, norms, work, learners)

    def _judge(
        self, totals: Totals, agreement: Agreement | None, pieces: Norms, work: Work, learners: Sequence[Learner]
    ) -> Outcome | Retry:
        """Read all sums and norms in one transfer, and find out whether they are finite on every worker."""
        divisors, peaks = self._divisors, self._buffers.peaks()
        rows, value = totals.read(self._context.device, divisors.counted, peaks, *pieces)
        sums = own_sums = rows[0] if len(rows) == 1 else Sums.of(rows)
        norms = [math.hypot(*map(value, piece)) for piece in pieces]
        spoiled = self._buffers.spoiled() if peaks and not all(value(peak) < math.inf for peak in peaks) else None
        all_norms = sum(norms)
        if agreement is not None and self._strategy.always_splits:
            if agreement.sums is None:
                sums, all_norms, spoiled = self._add_up(rows, agreement, all_norms, spoiled)
            else:
                sums = agreement.sums

        loss = sums.means.get(LOSS, ())
        if divisors.counted and loss and not divisors.confirm(value, [term.count for term in loss], work.clock):
            return Retry.OTHER_COUNTS
        culprit = find_culprit(sums, all_norms, spoiled)
        if culprit == "gradient" and self._loss_scale.back_off():
            return Retry.OVERFLOW
        divisor = divisors.provisional or (loss[0].count if loss else 0.0)
        gradient = Gradient(
            work.size(sums), sums, totals.states, culprit, own_sums, norms, divisor, self._loss_scale.scale
        )
        if not any(pieces) and learners:
            self._note_no_gradient(gradient, work, learners)
        return gradient

    def _add_up(
        self, rows: list[Sums], agreement: Agreement, norms: float, spoiled: str | None
    ) -> tuple[Sums, float, str | None]:
        health = [norms, float(spoiled is not None), *Sums().pack(agreement.layout)]
        packed = [health, *([0.0, 0.0, *row.pack(agreement.layout)] for row in rows)]
        norms, any_spoiled, *sums = self._strategy.add_up(packed, len(health))
        return Sums.unpack(agreement.layout, sums), norms, (spoiled or "of another worker") if any_spoiled else None

    def _step(self, gradient: Outcome, work: Work, learners: Sequence[Learner]) -> None:
        assert isinstance(gradient, Gradient)
        if gradient.culprit is None:
            for index, learner in enumerate(learners):
                self._learn(learner, index, gradient, work)
        else:
            self._buffers.rewind()
        if self._loss_scale.is_used:
            self._loss_scale.end_update(gradient.culprit is None)
        self._strategy.after_update()

    def _learn(self, learner: Learner, index: int, gradient: Gradient, work: Work) -> None:
        clock, size = work.clock, gradient.size
        self._strategy.before_update(learner, clock, size)
        sums = self._strategy.scope(learner, clock, gradient.sums, gradient.own_sums)
        if sums is not gradient.sums:
            size = work.size(sums)._replace(epochs=size.epochs * sums.examples / (size.examples or 1))
        if (factor := gradient.factor(sums)) is None:
            return
        if learner.may_draw_random_numbers:  # such as gradient noise, which all workers must share
            self._context.seeder(Purpose.LEARNER, clock.steps, self._number, work.repetition, index)
        closure: Callable[[], float] | None = partial(self._closure, learner, work) if learner.takes_closure else None
        learner.update(clock, size, factor, gradient.norms[index] * abs(factor), closure)

    @torch.enable_grad()
    def _closure(self, learner: Learner, work: Work) -> float:
        """For an optimizer such as L-BFGS or SAM, which tries several points on the same batch."""
        self._roster.narrow_to(learner)
        self._buffers.rewind()
        while isinstance(gradient := self._reduce(self._accumulate(work), work, [learner]), Retry):
            self._buffers.rewind()
        assert isinstance(gradient, Gradient)
        factor = gradient.factor(self._strategy.scope(learner, work.clock, gradient.sums, gradient.own_sums))
        if factor is not None:
            learner.prepare(factor, gradient.norms[0] * abs(factor))
        return gradient.sums.mean(LOSS)

    def _note_no_gradient(self, gradient: Gradient, work: Work, learners: Sequence[Learner]) -> None:
        """A batch may leave out a phase's parameters, and a frozen model may be thawed later."""
        if gradient.factor(self._strategy.scope(learners[0], work.clock, gradient.sums, gradient.own_sums)) is None:
            return
        self._without_gradient += 1
        is_first = not work.clock.steps and len(self._context.learners) == 1
        is_trainable = any(parameter.requires_grad for learner in learners for parameter in learner.parameters)
        if is_trainable and (is_first or self._without_gradient >= _MOST_WITHOUT_GRADIENT):
            raise UserError(f"at step {work.clock.steps + 1:,}, no learner's parameter got a gradient; {_NO_GRADIENT}")
