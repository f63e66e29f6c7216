"""The passes of an update whose objective returns scalars."""

from collections.abc import Callable, Iterable
from typing import Any

from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.update.work import Work
from samplewise.objective.calling import Objective, Output
from samplewise.objective.scalars.reader import ScalarReader
from samplewise.objective.scalars.study import Study
from samplewise.objective.scalars.tracing import Tape
from samplewise.objective.scalars.trials import Split, splits


class ScalarPasses:
    def __init__(self, context: Context, objective: Objective, seed: Callable[[MicroBatch, Work], None]) -> None:
        self.reader = ScalarReader(objective, trains=True)
        self._context, self._objective, self._seed = context, objective, seed
        self._examples = 0

    def begin(self, work: Work) -> None:
        """A sum over the batch is a mean times the batch's examples, so all workers count those first."""
        own = [[micro_batch.examples] for micro_batch in work.micro_batches]
        self._examples = round(self._context.strategy.add_up(own, 1)[0])

    def forward(self, micro_batch: MicroBatch, work: Work, carried: Any) -> Output:
        context, objective = self._context, self._objective
        if micro_batch.examples == self._examples:  # any scalar is right for a whole batch
            self._seed(micro_batch, work)
            output = objective(micro_batch, work.clock, carried)
            output.has_scalars = False
            return output
        has_studied = False

        def call(tape: Tape) -> Any:
            if has_studied:
                context.strategy.buffers.undo_pass()
            self._seed(micro_batch, work)
            with tape:
                return objective.call(micro_batch, work.clock, carried)

        def study() -> tuple[Study, Iterable[Split]]:
            nonlocal has_studied
            has_studied, is_alone = True, not context.strategy.talks_during_passes
            method = Study(objective, work.clock, context.device, trains=True, may_differentiate=is_alone)
            return method, splits(micro_batch, work.micro_batches, work.sampler)

        return self.reader(call, micro_batch, self._examples, study)
