"""The learner behind `optimize_loss`."""

from collections.abc import Callable

from torch.optim import Optimizer

from samplewise.clock import Clock
from samplewise.compat.slim.gradients import GradientEdits
from samplewise.learners.learner import Learner
from samplewise.learners.schedules import Schedule


class SlimLearner(Learner):
    """Notes what Slim's summaries show. `decayed_rate` is one of them, and an instance does not train with it."""

    def __init__(
        self, optimizer: Optimizer, rate: Schedule, edits: GradientEdits, decayed_rate: Schedule | None
    ) -> None:
        super().__init__(optimizer, lr=rate, clip=edits)  # type: ignore[arg-type]
        self.edits = edits
        self._decayed_rate = decayed_rate

    def update(
        self, clock: Clock, size: Clock, factor: float, norm: float, closure: Callable[[], float] | None = None
    ) -> None:
        self.edits.norm = None
        super().update(clock, size, factor, norm, closure)
        if self.edits.norm is not None:
            self.last_update["gradient_norm"] = self.edits.norm
        if self.edits.clipping is None:
            self.last_update.pop("clipped_gradient_norm", None)
        if self._decayed_rate is not None:
            self.last_update["decayed_lr"] = self._decayed_rate(clock)
