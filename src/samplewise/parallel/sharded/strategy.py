"""The sharded strategy: each worker holds a piece of every weight, and of its gradient and optimizer state."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from samplewise.parallel.ordered import OrderedStrategy
from samplewise.parallel.sharded import references
from samplewise.parallel.sharded.model import ShardedModel
from samplewise.parallel.sharded.summing import OrderedShardedSum, ShardedSum, joint_norms
from samplewise.parallel.strategy import Strategy, Synced
from samplewise.parallel.sync import Reducer
from samplewise.parallel.workers import Workers


class Sharded(Strategy):
    """With no process group there are no units, and the model stays whole."""

    caches_casts = False  # the cache would hold a 16-bit copy of every block
    _in_order = False

    def __init__(self, model: nn.Module, learners: Sequence[Synced], workers: Workers, sharded: ShardedModel) -> None:
        super().__init__(model, learners, workers)
        self._sharded = sharded
        self.talks_during_passes = bool(sharded.units)
        self.always_splits |= bool(sharded.units)
        for learner in learners if sharded.units or self._in_order else ():
            learner.joint_norm = self._norm_of

    def reducer(self) -> Reducer:
        if self._sharded.units:
            return (OrderedShardedSum if self._in_order else ShardedSum)(self._sharded)
        return super().reducer()

    def norms(self, learners: Sequence[Synced]) -> list[Sequence[Tensor]]:
        if not (self._sharded.units or self._in_order):  # in order, one worker has to get the bits of several
            return super().norms(learners)
        gradients = [learner.gradients() for learner in learners]
        joint = joint_norms(gradients, self.workers, by_rows=self._in_order)
        norms = torch.from_numpy(np.array(joint))
        return [[norm] if members else [] for norm, members in zip(norms, gradients, strict=True)]

    def _norm_of(self, gradients: Sequence[Tensor]) -> float:
        return joint_norms([gradients], self.workers, by_rows=self._in_order)[0]

    def after_update(self) -> None:
        if self._sharded.lockstep is not None:
            self._sharded.lockstep.expects_passes = True

    @contextmanager
    def ready(self) -> Iterator[None]:
        # A gathered attention layer cannot take torch's fast path. A lone worker has to evaluate to the same bits.
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self._sharded.ready():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)

    def settle(self) -> None:
        if self._sharded.units:
            self._sharded.reshard()
            references.follow(learner.optimizer for learner in self._learners)

    def check_initialised(self) -> None:
        self._sharded.check_initialised()

    def explaining(self) -> AbstractContextManager[object]:
        return self._sharded.explaining()

    @property
    def saves_learned_state(self) -> bool:
        return True


class OrderedSharded(Sharded, OrderedStrategy):
    _in_order = True
