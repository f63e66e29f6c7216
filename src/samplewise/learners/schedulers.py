"""Learning-rate schedulers of torch, transformers and timm."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samplewise import torch_private
from samplewise.clock import Clock, Span
from samplewise.errors import UserError

_EPOCH = Span(1, "epochs")


class Scheduler:
    """Steps a scheduler after each update, and saves it."""

    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        kind = type(scheduler).__name__
        if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
            raise UserError(f"scheduler= takes a torch scheduler, not a {kind}; give a function of the clock as lr=")
        if isinstance(scheduler, ReduceLROnPlateau) or "Plateau" in kind:
            raise UserError(f"{kind} follows the validation, not the updates; pass callbacks=[sw.Plateau()] to fit")
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise UserError(f"this {kind} belongs to another optimizer; build it on the learner's own")
        self.scheduler, self._optimizer = scheduler, optimizer
        self._updates = 0

    def step(self, clock: Clock, size: Clock) -> None:
        self._updates += 1
        torch_private.note_step_for_scheduler(self._optimizer)
        if not hasattr(self.scheduler, "step_update"):
            self.scheduler.step()
            return
        # timm's are told of both updates and epochs, and follow the one that they were built for.
        self.scheduler.step_update(self._updates)
        if getattr(self.scheduler, "t_in_epochs", False):
            self.scheduler.step(_EPOCH.periods(Clock(epochs=_EPOCH.read(size) + clock.epochs)))

    def replay(self, updates: int, clock: Clock) -> None:
        self._updates = 0
        try:
            for _ in range(updates):
                self.step(clock, Clock())
        except ValueError as error:
            raise UserError(
                f"the run has made {updates:,} updates, and its {type(self.scheduler).__name__} ends before that "
                f"({error}); a scheduler counts from the start of the run, so give it a longer schedule"
            ) from error

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "state": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates = state["updates"]
        self.scheduler.load_state_dict(state["state"])
