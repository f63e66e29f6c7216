"""How the workers share a run. The engine calls these methods, and never asks which strategy answers.

The base class is the replicated strategy: every worker holds the whole model, and gradients are summed at every
update. The others override what they do differently.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from samplewise.clock import Clock
from samplewise.parallel.all_reduce import GradientSum
from samplewise.parallel.buffers import Buffers
from samplewise.parallel.sync import Reducer, Sync
from samplewise.parallel.workers import Workers
from samplewise.tensors import Number

T = TypeVar("T")


class Synced(Protocol):
    """What a strategy needs of a learner."""

    optimizer: Optimizer
    sync: Sync
    joint_norm: Callable[[Sequence[Tensor]], Number]

    @property
    def parameters(self) -> list[Tensor]: ...

    def gradients(self) -> list[Tensor]: ...

    def partial_norms(self) -> Sequence[Tensor]: ...

    def record(self, size: Clock) -> None: ...

    def merge(self, workers: Workers) -> None: ...

    def prepare_for_shards(self) -> None: ...


class Strategy:
    buffers_type = Buffers
    caches_casts = True
    """Whether autocast may keep a 16-bit copy of each weight until the objective returns."""
    talks_during_passes = False
    """Whether a forward or backward pass holds collectives, so that no worker can make or replay one alone."""

    def __init__(self, model: nn.Module, learners: Sequence[Synced], workers: Workers) -> None:
        self.workers = workers
        self.buffers = self.buffers_type(model, workers)
        self.always_splits = workers.count > 1
        """Whether every update goes through the reducer, even if the batch is one micro-batch."""
        self._learners = learners

    # What the strategy refuses.

    def check_data(self, cure: str | None) -> None:
        """`cure` is given if the micro-batches depend on the number of workers, and says how to change that."""

    def check_coupled_loss(self) -> None:
        """The loss needs all workers' rows at every update."""

    # An update, in the order of the calls.

    def reducer(self) -> Reducer:
        """Return what sums one phase's gradients."""
        return GradientSum(self.workers)

    def shared(self, learners: Sequence[Synced], clock: Clock) -> list[Tensor]:
        """Return the parameters whose gradients are summed over the workers in this update."""
        return [parameter for learner in learners for parameter in learner.parameters]

    def widens_gradients(self, micro_batches: int) -> bool:
        """Say whether a worker with this many micro-batches collects 16-bit gradients in float32."""
        return micro_batches > 1

    def shortcut_for(self, micro_batches: Sequence[T]) -> T | None:
        """Return the one of this worker's micro-batches that may be computed in another way than the rest."""
        return micro_batches[0] if micro_batches else None

    def sends_sums_early(self, learners: Sequence[Synced], clock: Clock) -> bool:
        """Say whether each worker's sums of the metrics may travel with the gradients, in place of `add_up`."""
        return True

    def add_up(self, rows: Sequence[Sequence[float]], width: int) -> list[float]:
        """Return the sum of each column, over all workers' rows."""
        own = [sum(row[column] for row in rows) for column in range(width)]
        return self.workers.sum_numbers(own) if self.workers.count > 1 else own

    def merge_buffers(self, own_examples: int, examples: int, learners: Sequence[Synced], clock: Clock) -> None:
        self.buffers.merge(examples, over_workers=True)

    def norms(self, learners: Sequence[Synced]) -> list[Sequence[Tensor]]:
        """Return each learner's partial norms. Its gradient norm is the root of the sum of their squares."""
        return [learner.partial_norms() for learner in learners]

    def scope(self, learner: Synced, clock: Clock, whole: T, own: T) -> T:
        """Choose what describes the learner's gradient: the `whole` batch's sums, or this worker's `own`."""
        return whole

    def before_update(self, learner: Synced, clock: Clock, size: Clock) -> None:
        """The learner is about to step, on a batch of this size."""

    def after_update(self) -> None:
        """All of a phase's learners have stepped, or the update was skipped."""

    # Evaluation.

    def slot(self, number: int) -> int:
        """Return the key of the running sum that this micro-batch joins. Sums are added in the order of their keys."""
        return self.workers.rank

    def ready(self) -> AbstractContextManager[object]:
        """Inside, each worker may call any part of the model, as often as it likes."""
        return nullcontext()

    # The weights between updates.

    def settle(self) -> None:
        """Bring the model's parameters into their resting form, after the user's code has run."""

    def check_initialised(self) -> None:
        """Raise if a weight has no values yet."""

    def explaining(self) -> AbstractContextManager[object]:
        """Inside, an error that this strategy has caused gets its cure."""
        return nullcontext()

    def has_drifted(self) -> bool:
        """Say whether the workers' weights differ."""
        return False

    @property
    def may_drift(self) -> bool:
        return False

    def agree_(self, tensors: Sequence[Tensor]) -> None:
        """Replace weights that may differ between the workers by their mean."""

    def reconcile(self) -> bool:
        """Give all workers the same weights for good. Say whether any have changed."""
        return False

    # Checkpoints.

    @property
    def saves_learned_state(self) -> bool:
        """Whether this worker holds weights or optimizer state that no worker of lower rank does."""
        return self.workers.is_leader

    def resumes_own_weights(self, saved_workers: int) -> bool:
        """Say whether a run goes on from the weights that it trained on, and not from the workers' mean."""
        return True

    def definition(self) -> Mapping[str, object]:
        """Return what a resumed run must have in common with the saved one."""
        return {"local_updates": [learner.sync.has_local_updates for learner in self._learners]}
