"""Block model-update filtering: workers train alone, and merge their weights once per block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samplewise import torch_private
from samplewise.clock import Clock, Span
from samplewise.errors import UserError
from samplewise.parallel.all_reduce import average
from samplewise.parallel.strategy import Strategy, Synced, T
from samplewise.parallel.sync import Sync
from samplewise.parallel.workers import Workers


class BlockMomentum(Sync):
    """Let each worker update its own weights, and merge them after every `block_size`.

    With `anchor` the weights after the last merge, and `drift` the workers' mean of `anchor - weights`:

        velocity = block_momentum * velocity + block_rate * drift
        weights  = anchor - velocity                                         # classical
        weights  = anchor - block_rate * drift - block_momentum * velocity   # Nesterov

    `block_size` is a span of the whole run's clock, or a number of samples. `block_momentum` defaults
    to 1 - 1/workers. `reset_momentum` returns the local optimizer to its first state after each merge.
    Until `warm_start`, gradients are all-reduced.
    """

    has_local_updates = True

    def __init__(
        self,
        block_size: str | Span | int,
        *,
        block_rate: float = 1.0,
        block_momentum: float | None = None,
        nesterov: bool = True,
        reset_momentum: bool = False,
        warm_start: str | Span = "0 steps",
    ) -> None:
        size = f"{block_size} samples" if isinstance(block_size, int) else block_size
        self.block_size = Span.parse(size, "block_size", wall_time=False, zero=False)
        self.warm_start = Span.parse(warm_start, "warm_start", wall_time=False)
        if not block_rate > 0:
            raise UserError(f"block_rate={block_rate!r} would never move the weights; give a number above 0")
        if block_momentum is not None and not 0 <= block_momentum < 1:
            raise UserError(f"block_momentum={block_momentum!r} is out of range; give a number in [0, 1)")
        self.block_rate = block_rate
        self.block_momentum = block_momentum
        self.nesterov = nesterov
        self.reset_momentum = reset_momentum
        self.block = Clock()
        """What all workers together have trained on since the last merge."""
        self._anchors: list[Tensor] = []
        self._velocities: list[Tensor] = []

    def is_local(self, clock: Clock) -> bool:
        return self.warm_start.reached(clock)

    def record(self, parameters: Sequence[Tensor], size: Clock) -> None:
        for parameter in parameters[len(self._anchors) :]:
            self._anchors = [*self._anchors, parameter.detach().clone()]
            self._velocities = [*self._velocities, torch.zeros_like(parameter)]
        self.block_size.read(size)  # refuses a block of epochs that nobody counts
        self.block = Clock._make(done + more for done, more in zip(self.block, size, strict=True))

    def has_drifted(self) -> bool:
        return self.block.steps > 0

    def is_due(self) -> bool:
        return self.block_size.reached(self.block)

    def filter(self, velocity: Tensor, drift: Tensor, workers: int) -> Tensor:
        """Update `velocity` in place, and return what to subtract from the anchor."""
        momentum = 1 - 1 / workers if self.block_momentum is None else self.block_momentum
        velocity.mul_(momentum).add_(drift, alpha=self.block_rate)
        return self.block_rate * drift + momentum * velocity if self.nesterov else velocity

    @torch.no_grad()
    def merge(self, parameters: Sequence[Tensor], workers: Workers) -> None:
        self._anchors = [anchor.to(p) for anchor, p in zip(self._anchors, parameters, strict=True)]
        self._velocities = [velocity.to(p) for velocity, p in zip(self._velocities, parameters, strict=True)]
        # A restored anchor is contiguous; the sum's order must not depend on whether the run was resumed.
        drifts = [(anchor - p).contiguous() for anchor, p in zip(self._anchors, parameters, strict=True)]
        for parameter, anchor, velocity, drift in zip(
            parameters, self._anchors, self._velocities, average(drifts, workers), strict=True
        ):
            parameter.copy_(anchor.sub_(self.filter(velocity, drift, workers.count)))
        self.block = Clock()

    def state_dict(self) -> dict[str, Any]:
        return {"block": list(self.block), "anchors": self._anchors, "velocities": self._velocities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.block = Clock(*state["block"])
        self._anchors, self._velocities = state["anchors"], state["velocities"]


class LocalUpdates(Strategy):
    """The strategy of a run in which some learner has block momentum."""

    def check_coupled_loss(self) -> None:
        raise UserError("whole_batch needs all workers' rows at every update; leave block momentum out")

    def shared(self, learners: Sequence[Synced], clock: Clock) -> list[Tensor]:
        return super().shared([learner for learner in learners if not learner.sync.is_local(clock)], clock)

    def sends_sums_early(self, learners: Sequence[Synced], clock: Clock) -> bool:
        # Each worker has a gradient norm of its own, and all must know whether one is not finite.
        return not any(learner.sync.is_local(clock) for learner in learners)

    def merge_buffers(self, own_examples: int, examples: int, learners: Sequence[Synced], clock: Clock) -> None:
        # Between merges, buffers stay on their worker as the weights do.
        is_local = bool(learners) and all(learner.sync.is_local(clock) for learner in learners)
        self.buffers.merge(own_examples if is_local else examples, over_workers=not is_local)

    def scope(self, learner: Synced, clock: Clock, whole: T, own: T) -> T:
        return own if learner.sync.is_local(clock) else whole

    def before_update(self, learner: Synced, clock: Clock, size: Clock) -> None:
        if learner.sync.is_local(clock):
            learner.record(size)

    def after_update(self) -> None:
        self._merge([learner for learner in self._learners if learner.sync.is_due()])

    def has_drifted(self) -> bool:
        return self.may_drift and any(learner.sync.has_drifted() for learner in self._learners)

    @property
    def may_drift(self) -> bool:
        return self.workers.count > 1

    def agree_(self, tensors: Sequence[Tensor]) -> None:
        if self.may_drift:
            torch_private.copy_([*tensors], average(tensors, self.workers))

    def reconcile(self) -> bool:
        self._merge(drifted := [learner for learner in self._learners if learner.sync.has_drifted()])
        return bool(drifted)

    @property
    def saves_learned_state(self) -> bool:
        return True

    def resumes_own_weights(self, saved_workers: int) -> bool:
        return saved_workers == self.workers.count

    def _merge(self, learners: Sequence[Synced]) -> None:
        for learner in learners:
            learner.merge(self.workers)
            self.buffers.average()
