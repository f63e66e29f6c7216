"""CNTK's distributed learners."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samplewise.clock import Clock
from samplewise.compat.cntk.learner import CntkLearner
from samplewise.compat.cntk.schedules import whole_number
from samplewise.errors import UserError
from samplewise.parallel.block_momentum import BlockMomentum
from samplewise.parallel.process import current_workers
from samplewise.parallel.workers import Workers


class CntkBlockMomentum(BlockMomentum):
    """CNTK's filter, which has unit gain on the workers' summed drift. For a block of `q` samples in all:

        b = exp(-q / time_constant)
        velocity = b * velocity + (1 - b) * block_rate * sum of the drifts
        weights  = anchor - velocity                 # classical
        weights  = anchor - (1 + b) * velocity       # Nesterov

    CNTK's workers each decide from their own count. Here the mean count stands for it, so that they always agree.
    """

    def __init__(
        self, block_size: int, time_constant: float | None, distributed_after: int, workers: int, **options: Any
    ) -> None:
        super().__init__(block_size - block_size % workers, **options)
        if time_constant is None:
            time_constant = -block_size / math.log(1 - 1 / workers) if workers > 1 else 0.0
        self._time_constant = time_constant
        self._counts_from = distributed_after * workers
        self.merged_samples = 0
        """What all workers together had seen at the last merge."""
        self._counted_samples = 0
        self._is_out_of_data = False

    def record(self, parameters: Sequence[Tensor], size: Clock) -> None:
        self._is_out_of_data = not size.examples
        if size.examples:
            super().record(parameters, size)
            if self.merged_samples + self.block.samples >= self._counts_from:
                self._counted_samples += size.samples

    def is_due(self) -> bool:
        return self._counted_samples >= (1 if self._is_out_of_data else self.block_size.amount)

    def filter(self, velocity: Tensor, drift: Tensor, workers: int) -> Tensor:
        if not self._counted_samples:  # the run ends before `distributed_after`, and b = 1 would undo all of it
            return drift
        momentum = math.exp(-self._counted_samples / self._time_constant) if self._time_constant else 0.0
        velocity.mul_(momentum).add_(drift, alpha=(1 - momentum) * self.block_rate * workers)
        return (1 + momentum) * velocity if self.nesterov else velocity

    def merge(self, parameters: Sequence[Tensor], workers: Workers) -> None:
        self.merged_samples += self.block.samples
        super().merge(parameters, workers)
        self._counted_samples = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"merged_samples": self.merged_samples, "counted_samples": self._counted_samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.merged_samples, self._counted_samples = state["merged_samples"], state["counted_samples"]


class DistributedLearner(CntkLearner):
    """Shares its optimizer and schedules with `learner`, which therefore goes on answering for them."""

    def __init__(self, learner: CntkLearner, sync: CntkBlockMomentum | None = None) -> None:
        if type(learner) is not CntkLearner:
            raise UserError(
                f"a distributed learner wraps one of CNTK's local ones, such as cntk.sgd(...), not a "
                f"{type(learner).__name__}; for any other optimizer write sw.Learner(optimizer, sync=...)"
            )
        super().__init__(learner.optimizer, learner.options, learner.plan, sync)
        self._own_samples_at_merge = 0

    @property
    def total_number_of_samples_seen(self) -> int:
        """All workers' samples. Inside a block, only this worker's are added."""
        merged = self.sync.merged_samples if isinstance(self.sync, CntkBlockMomentum) else 0
        return merged + self.plan.position.samples - self._own_samples_at_merge

    def set_as_metric_aggregator(self) -> None:
        """Do nothing: the trainer's metrics cover all workers' samples once, whichever learners it has."""

    def merge(self, workers: Workers) -> None:
        super().merge(workers)
        self._own_samples_at_merge = self.plan.position.samples

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"own_samples_at_merge": self._own_samples_at_merge}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._own_samples_at_merge = state["own_samples_at_merge"]


def data_parallel_distributed_learner(
    learner: CntkLearner,
    distributed_after: int = 0,
    num_quantization_bits: int = 32,
    use_async_buffered_parameter_update: bool = False,
) -> DistributedLearner:
    """Sum the workers' gradients at every update.

    `distributed_after` changes nothing: a batch that the workers share out gives the update that each of
    CNTK's workers would make from all of it.
    """
    whole_number("distributed_after", distributed_after)
    if num_quantization_bits != 32 or use_async_buffered_parameter_update:
        raise UserError(
            "gradients are exchanged whole and in step; leave out num_quantization_bits and "
            "use_async_buffered_parameter_update, and use block_momentum_distributed_learner to send less"
        )
    return DistributedLearner(learner)


def block_momentum_distributed_learner(
    learner: CntkLearner,
    block_size: int,
    block_momentum_as_time_constant: float | None = None,
    use_nestrov_momentum: bool = True,
    reset_sgd_momentum_after_aggregation: bool = True,
    block_learning_rate: float = 1.0,
    distributed_after: int = 0,
) -> DistributedLearner:
    """Let each worker train on its own samples, and merge their weights after every `block_size` samples in all."""
    workers, size = current_workers().count, whole_number("block_size", block_size) or 0
    if size < workers:
        raise UserError(f"block_size={block_size!r} leaves a worker without a sample; give at least {workers}")
    if (constant := block_momentum_as_time_constant) is not None and not 0 <= constant < math.inf:
        raise UserError(f"block_momentum_as_time_constant={constant!r} is out of range; give samples from 0 up")
    sync = CntkBlockMomentum(
        size,
        constant,
        whole_number("distributed_after", distributed_after) or 0,
        workers,
        block_rate=block_learning_rate,
        nesterov=use_nestrov_momentum,
        reset_momentum=reset_sgd_momentum_after_aggregation,
    )
    return DistributedLearner(learner, sync)
