"""The random numbers that a script draws in its own loop, on several workers.

All workers start from one seed, so that each can draw the same whole batch and pass its own part. A script in which
each worker loads other examples needs other numbers on each instead.
"""

import gc
from collections.abc import Sequence

from torch.utils.data import DistributedSampler

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data import fingerprints
from samplewise.engine.context import Context
from samplewise.errors import UserError


class RoundDraws:
    """For one call of `rounds`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._are_own = context.workers.count > 1 and any(context.workers.gather(_has_distributed_sampler()))
        self._unchecked: object = seeds.host_states() if context.workers.count > 1 else None

    def begin_round(self, clock: Clock) -> None:
        if self._are_own:
            self._context.seeder(seeds.Purpose.ROUND, clock.steps, self._context.workers.rank)

    def check_first_step(self, micro_batches: Sequence[object]) -> None:
        if self._unchecked is None:
            return
        has_drawn, self._unchecked = seeds.host_states() != self._unchecked, None
        own = fingerprints.of([*micro_batches]) if has_drawn and micro_batches else None
        if None not in (digests := {*self._context.workers.gather(own)}) and len(digests) == 1:
            raise UserError(
                "all workers have drawn the same random numbers, and so pass the same examples to step; draw the whole "
                "batch on each, and pass micro_batches[trainer.workers.rank :: trainer.workers.count]"
            )


def _has_distributed_sampler() -> bool:
    return any(issubclass(type(each), DistributedSampler) for each in gc.get_objects())
