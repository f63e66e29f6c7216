"""A torch scheduler that is not a learner's has to be stepped and saved by the script."""

import gc
from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samplewise import torch_private
from samplewise.clock import Clock
from samplewise.errors import UserError
from samplewise.learners.learner import Learner

_CURE = "write sw.Learner(optimizer, scheduler=scheduler), which steps it after each update and saves it"


class LooseSchedulers:
    def __init__(self, learners: Sequence[Learner], clock: Clock) -> None:
        loose = (_schedulers_of(each.optimizer) for each in learners if each.scheduler is None)
        self._by_optimizer = [schedulers for schedulers in loose if schedulers]
        self._since = clock
        self._unstepped = [(schedulers, _places(schedulers)) for schedulers in self._by_optimizer]

    def refuse_any(self) -> None:
        """None of the user's code runs between the steps."""
        for schedulers in self._by_optimizer:
            raise UserError(f"nobody steps the optimizer's {type(schedulers[0]).__name__} during fit; {_CURE}")

    def check_saved(self, owners: Sequence[object]) -> None:
        saved = {id(each) for owner in owners for each in (owner, *getattr(owner, "__dict__", {}).values())}
        for schedulers in self._by_optimizer:
            if not any(id(each) in saved for each in schedulers):
                raise UserError(
                    f"the optimizer's {type(schedulers[0]).__name__} is in no checkpoint, so a resumed run would start "
                    f"it anew; {_CURE}, or step it yourself and pass it in state="
                )

    def check_stepped(self, clock: Clock) -> None:
        """A scheduler may be stepped once an epoch, so it is given that long, unless it holds the rate at zero."""
        self._unstepped = [(each, places) for each, places in self._unstepped if _places(each) == places]
        steps = clock.steps - self._since.steps
        for (scheduler, *_), _ in self._unstepped:
            rates = [group["lr"] for group in scheduler.optimizer.param_groups]
            if clock.epochs - self._since.epochs > 1.001 or (steps > 1 and not any(rates)):
                raise UserError(
                    f"nobody has stepped the {type(scheduler).__name__} in {steps:,} updates, "
                    f"so the learning rate stays at {rates[0]:.3g}; {_CURE}"
                )


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, but a scheduler leaves a mark on it."""
    if not torch_private.is_scheduler_wrapper(vars(optimizer).get("step")):
        return []
    # `isinstance` would wake up lazily imported modules.
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    return [each for each in schedulers if getattr(each, "optimizer", None) is optimizer]


def _places(schedulers: Sequence[LRScheduler]) -> list[int]:
    """Of a sequence of schedulers, only the one in turn moves."""
    return [getattr(each, "last_epoch", 0) for each in schedulers]
