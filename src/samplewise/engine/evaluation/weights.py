"""The weights to evaluate and to publish, where those are not the ones that the run trains on."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from samplewise.engine.context import Context
from samplewise.engine.evaluation.average import MovingAverage
from samplewise.tensors import is_continuous


class WeightsForUse:
    """They are the moving average, or a schedule-free optimizer's own; after local updates, the workers' mean."""

    def __init__(self, context: Context, average: MovingAverage | None) -> None:
        self._context, self._average = context, average
        self._is_lent = False

    def differ(self) -> bool:
        """Say whether they are other than the model's."""
        has_modes = any(learner.has_modes for learner in self._context.learners)
        return has_modes or self._has_average() or self._context.strategy.has_drifted()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Put them into the model, and afterwards put back what it had."""
        if self._is_lent or not self.differ():
            yield
            return
        context = self._context
        context.inventory.refresh()
        tensors = [
            each.detach() for each in (*context.inventory.parameters().values(), *context.strategy.buffers.current())
        ]
        tensors = [*filter(is_continuous, tensors)]
        originals, switched = [tensor.clone() for tensor in tensors], []
        self._is_lent = True
        try:
            if self._average is not None and self._has_average():
                self._average.put_into(context.model)
            else:
                switched = [learner for learner in context.learners if learner.switch_to_eval()]
            context.strategy.agree_(tensors)
            yield
        finally:
            self._is_lent = False
            for learner in switched:
                learner.refresh()
            _copy(tensors, originals)  # the way back through the optimizer would round

    def _has_average(self) -> bool:
        return self._average is not None and bool(self._average.mass)


def _copy(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, each in zip(tensors, values, strict=True):
        tensor.copy_(each)
