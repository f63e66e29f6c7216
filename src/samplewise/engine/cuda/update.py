"""An update on a GPU: its passes may be replayed as graphs, and its result is read one update late."""

from collections.abc import Sequence

from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.cuda.capturing import Capturing
from samplewise.engine.cuda.graphs import Graphs
from samplewise.engine.cuda.late_reads import UnreadOutcome, can_read_late
from samplewise.engine.update.exchange import Agreement
from samplewise.engine.update.phase import Phase
from samplewise.engine.update.precision import LossScale
from samplewise.engine.update.update import Norms, Update
from samplewise.engine.update.work import Outcome, Retry, Work
from samplewise.learners.learner import Learner
from samplewise.objective.calling import Objective, Output
from samplewise.objective.totals import Totals


class CudaUpdate(Update):
    """`unread` holds the one outcome that the host has not waited for. All phases of a run share that list."""

    def __init__(
        self,
        context: Context,
        number: int,
        phase: Phase,
        learners: list[Learner],
        objective: Objective,
        loss_scale: LossScale,
        *,
        capturing: Capturing,
        unread: list[UnreadOutcome],
    ) -> None:
        super().__init__(context, number, phase, learners, objective, loss_scale)
        self._unread = unread
        # A repetition that is skipped would have to fall back on the state of the one before.
        repeats_state = phase.repeat > 1 and objective.takes_state
        self._may_read_late = not (context.strategy.always_splits or loss_scale.is_used or repeats_state)
        self._graphs = None
        if capturing.is_possible(context, objective):
            self._graphs = Graphs(context, objective, self._roster, self._divisors, loss_scale, capturing)
            self._forward = self._replay

    def refresh(self) -> None:
        super().refresh()
        if self._graphs is not None:
            self._graphs.refresh()

    def wait(self) -> None:
        while self._unread:
            self._unread.pop().read()

    def _runs_hooks(self) -> bool:
        return self._graphs is None or not self._graphs.takes_micro_batches

    def _replay(self, micro_batch: MicroBatch, work: Work) -> Output:
        assert self._graphs is not None
        carried = self._carried(micro_batch, work)
        if self._traces(work):
            self._graphs.stand_aside(
                "it returns a scalar, which is traced when the batch is split; return sw.mean(...)"
            )
            return self._call_objective(micro_batch, work)
        if (captured := self._graphs.find(micro_batch, carried, work)) is None:
            return self._call_objective(micro_batch, work)
        self._seed(micro_batch, work)  # a replay reads the generator's seed afresh
        return self._graphs.replay(captured, micro_batch, carried)

    def _judge(
        self, totals: Totals, agreement: Agreement | None, pieces: Norms, work: Work, learners: Sequence[Learner]
    ) -> Outcome | Retry:
        self.wait()
        device, carried = self._context.device, work.carried.get(self.prefix, {})
        if (
            self._may_read_late
            and not (self._divisors.counted and self._divisors.are_guessed)
            and any(pieces)
            and can_read_late(totals, work, self._buffers, carried, device)
            and all(learner.can_skip_on(device) for learner in learners)
        ):
            self._unread.append(UnreadOutcome(totals, work, pieces, self._divisors, self._buffers, carried, device))
            return self._unread[-1]
        return super()._judge(totals, agreement, pieces, work, learners)

    def _step(self, gradient: Outcome, work: Work, learners: Sequence[Learner]) -> None:
        if isinstance(gradient, UnreadOutcome):
            gradient.step(learners)
        else:
            super()._step(gradient, work, learners)
