"""The sum of a sharded model's gradients over one update, and their norm."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.sharded.exchange import Exchange, Unit
from samplewise.parallel.small_gradients import SmallGradients
from samplewise.parallel.sync import Numbered
from samplewise.parallel.workers import Workers
from samplewise.tensors import is_sharded, local, summing_dtype


class ShardedSum:
    """A reducer. In each round the workers make one pass each, and a block's gradient sets off once it is complete."""

    def __init__(self, units: Sequence[Unit], exchange: Exchange, *, is_ordered: bool) -> None:
        self._units, self._exchange, self._is_ordered = units, exchange, is_ordered
        self._workers = exchange.workers
        self._unsharded: SmallGradients | None = None
        self._used: set[Tensor] = set()
        self._rounds = self._own_round = 0

    def passes(
        self, micro_batches: Sequence[Numbered], parameters: Sequence[Tensor], *, runs_hooks: bool
    ) -> Iterable[Numbered]:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        wanted, unsharded = set(trained), [parameter for parameter in trained if not is_sharded(parameter)]
        self._unsharded = SmallGradients(self._workers, unsharded) if unsharded else None
        self._used, self._rounds, self._own_round = set(), 0, 0
        self._exchange.is_ordered = self._is_ordered
        for unit in self._units:
            unit.trained = [parameter for parameter in unit.parameters if parameter in wanted]
            unit.pending, unit.total, unit.on_gradient = {}, None, self._arrive
        for unit in self._units:
            if not unit.is_block:
                unit.module.unshard()
        return self._in_rounds(micro_batches)

    def __call__(self, parameters: Sequence[Tensor], note: bytes) -> list[bytes]:
        trained = [parameter for unit in self._units for parameter in unit.trained]
        messages = self._workers.gather_bytes(note + bytes(parameter in self._used for parameter in trained))
        flags = zip(*(message[len(note) :] for message in messages), strict=True)
        used = {parameter for parameter, by_worker in zip(trained, flags, strict=True) if any(by_worker)}
        for unit in self._units:
            unit.on_gradient = None
            unit.module.reshard()
            unit.hand_out(used)
        if self._unsharded is not None:
            self._unsharded.add_up()
        return [message[: len(note)] for message in messages]

    def _in_rounds(self, micro_batches: Sequence[Numbered]) -> Iterator[Numbered]:
        for micro_batch in micro_batches:
            self._own_round = micro_batch.number // self._workers.count
            yield micro_batch
            if self._unsharded is not None:
                self._unsharded.take(micro_batch.number)
            self._end_rounds(self._own_round + 1)

    def _end_rounds(self, count: int) -> None:
        while self._rounds < count:
            self._exchange.end_round()
            self._rounds += 1

    def _arrive(self, unit: Unit, parameter: Tensor, gradient: Tensor) -> None:
        self._end_rounds(self._own_round)  # those whose micro-batches the data dropped
        if self._is_ordered and unit.number in self._exchange.summed:
            raise UserError(
                f"a sharded {type(unit.module).__name__} got two gradients in one pass, so they cannot be added in "
                "order; if it is checkpointed more than once, pass use_reentrant=False"
            )
        if parameter in unit.pending:
            gradient = unit.pending[parameter].to(summing_dtype(gradient)) + gradient
        unit.pending[parameter] = gradient
        self._used.add(parameter)
        if unit.is_block and len(unit.pending) == len(unit.trained):
            self._exchange.send_gradients(unit)


def joint_norms(gradients: Sequence[Sequence[Tensor]], workers: Workers, *, by_rows: bool) -> list[float]:
    """Return the norm of each list of gradients. Taken `by_rows`, its bits do not depend on where the shards end."""
    squares: list[Any] = []
    for members in gradients:
        # Every worker has those that are not sharded, and one counts them.
        own = [local(each) for each in members if is_sharded(each) or workers.is_leader]
        values = [each.values().flatten() if each.is_sparse else each for each in own]
        values = [each.to(summing_dtype(each)) for each in values if each.numel()]
        norms = [*map(_row_norms, values)] if by_rows else torch_private.norms(values) if values else []
        squares.append(torch.cat([each.double().view(-1) for each in norms]).square().cpu().numpy() if norms else [])
    if by_rows:
        return [math.sqrt(np.sort(np.concatenate(each)).sum()) for each in zip(*workers.gather(squares), strict=True)]
    return [*map(math.sqrt, workers.sum_numbers([float(np.sum(each)) for each in squares]))]


def _row_norms(tensor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(tensor.reshape(len(tensor) if tensor.ndim else 1, -1), dim=1)
    return norms
