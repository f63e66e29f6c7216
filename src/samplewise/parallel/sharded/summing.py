"""The sum of a sharded model's gradients over one update, and their norm."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.all_reduce import GradientSum
from samplewise.parallel.sharded.in_order import OrderedReduceScatter
from samplewise.parallel.sharded.model import ShardedModel
from samplewise.parallel.sharded.unit import Unit, edited
from samplewise.parallel.small_gradients import SmallGradients
from samplewise.parallel.sync import Numbered
from samplewise.parallel.workers import Merge, Workers, with_flags
from samplewise.tensors import is_first_copy, is_sharded, local, read, summing_dtype


class ShardedSum:
    """A reducer. FSDP2 sums each unit's gradients, and those of the few whole parameters are all-reduced."""

    def __init__(self, sharded: ShardedModel) -> None:
        assert sharded.lockstep is not None
        self._sharded, self._lockstep, self._workers = sharded, sharded.lockstep, sharded.workers
        self._whole = GradientSum(self._workers)
        self._used: set[Tensor] = set()
        self._wide: dict[Tensor, Tensor] = {}
        self._knows_order = False

    def passes(
        self, micro_batches: Sequence[Numbered], parameters: Sequence[Tensor], *, runs_hooks: bool
    ) -> Iterable[Numbered]:
        self._used, self._wide = set(), {}
        self._sharded.gather_outer()
        self._begin([each for each in parameters if each.requires_grad and not is_sharded(each)])
        return self._each(micro_batches)

    def __call__(self, parameters: Sequence[Tensor], note: bytes, merge: Merge | None = None) -> list[bytes]:
        units = self._sharded.units
        self._end()
        self._lockstep.expects_passes = False
        for root in (root for stack in self._sharded.stacks for root in stack.roots):
            torch_private.end_backward(root)
        for unit in units:
            unit.is_updating = False
            self._used.update(unit.contributions)
            if not unit.is_block:
                unit.check_unedited()
        self._sharded.reshard()
        trained = [each for unit in units for each in unit.parameters if each.grad is not None or each in self._wide]
        drifts = read([0.0 if unit.drift is None else unit.drift for unit in units], units[0].group.device)
        is_unusual = any(drifts) or not self._used.issuperset(trained)
        whole = [each for each in parameters if not is_sharded(each)]
        messages = self._sum_whole(whole, note + bytes([is_unusual]), with_flags(merge, len(note)))
        for parameter, wide in self._wide.items():
            parameter.grad = (wide if parameter.grad is None else wide + parameter.grad).to(parameter.dtype)
        self._wide = {}
        # Under tensor parallelism, a message is that of a team's first process, which holds only some of the weights.
        if any(message[-1] for message in messages) or self._workers.processes is not self._workers:
            self._look_closer(trained, drifts)
        if not self._knows_order:
            self._knows_order = True
            self._sharded.learn_order()
        return [message[:-1] for message in messages]

    def _begin(self, whole: list[Tensor]) -> None:
        """A model that the user has sharded may have been told to accumulate without communication."""
        self._lockstep.postponed = {unit for unit in self._sharded.units if not unit.group.reduces}
        for unit in self._sharded.units:
            unit.prepare(partial(self._widen, unit))

    def _each(self, micro_batches: Sequence[Numbered]) -> Iterator[Numbered]:
        for micro_batch in micro_batches:
            yield micro_batch
            self._lockstep.end_pass(self._sharded.stacks)

    def _end(self) -> None:
        self._lockstep.wait()
        for unit in self._sharded.units:
            if any(unit.trained()) and not (unit.group.reduces and unit.group.all_reduces):
                with unit.group.communicating():
                    unit.reduce(self._lockstep.round, releases=False)
        self._lockstep.postponed = set()

    def _sum_whole(self, parameters: list[Tensor], note: bytes, merge: Merge | None) -> list[bytes]:
        return self._whole(parameters, note, merge)

    def _widen(self, unit: Unit) -> None:
        """FSDP2 would add to a 16-bit sum, which stops growing after some hundred terms."""
        for parameter in unit.parameters:
            if parameter.itemsize < 4 and parameter.grad is not None:
                unit.group.wait_for_reduction()
                gradient, parameter.grad = parameter.grad.float(), None
                self._wide[parameter] = self._wide[parameter] + gradient if parameter in self._wide else gradient

    def _look_closer(self, trained: list[Tensor], drifts: list[float]) -> None:
        """Refuse edited weights. A parameter that no worker has used gets no gradient, as without sharding."""
        units = self._sharded.units
        flags = self._workers.processes.max_numbers([*map(bool, drifts), *(each in self._used for each in trained)])
        for unit, is_edited in zip(units, flags, strict=False):
            unit.drift = None
            if is_edited:
                raise edited(unit)
        for parameter, is_used in zip(trained, flags[len(units) :], strict=True):
            if not is_used:
                parameter.grad = None


class OrderedShardedSum(ShardedSum):
    """In each round the workers make one pass each, and every gradient is added in the order of their ranks."""

    def __init__(self, sharded: ShardedModel) -> None:
        super().__init__(sharded)
        self._scatters: dict[Unit, OrderedReduceScatter] = {}
        self._small: SmallGradients | None = None
        self._rounds = 0

    def _begin(self, whole: list[Tensor]) -> None:
        self._small, self._rounds = SmallGradients(self._workers, whole) if whole else None, 0
        self._scatters = {unit: OrderedReduceScatter(unit) for unit in self._sharded.units}
        for unit, scatter in self._scatters.items():
            unit.module.set_requires_gradient_sync(True, recurse=False)
            unit.prepare(scatter.before_reduction)

    def _each(self, micro_batches: Sequence[Numbered]) -> Iterator[Numbered]:
        for micro_batch in micro_batches:
            own_round = micro_batch.number // self._workers.count
            while self._rounds < own_round:  # those whose micro-batches the data dropped
                self._end_round()
            yield micro_batch
            if self._small is not None:
                self._small.take(micro_batch.number)
            self._lockstep.end_pass(self._sharded.stacks)
            self._end_round()

    def _end_round(self) -> None:
        self._lockstep.end_round()
        self._rounds += 1

    def _end(self) -> None:
        self._lockstep.wait()
        for scatter in self._scatters.values():
            scatter.forget()

    def _sum_whole(self, parameters: list[Tensor], note: bytes, merge: Merge | None) -> list[bytes]:
        if self._small is not None:
            self._small.add_up()
        self._check_order()
        return self._workers.gather_bytes(note, merge)

    def _check_order(self) -> None:
        """Each round's gradients of a parameter must all have come in one reduction, as they do if a round has one."""
        units = [unit for unit in self._sharded.units if len(set(unit.rounds)) < len(unit.rounds)]
        if not units:
            return
        own = {(unit.name, k): unit.contributions.get(p, []) for unit in units for k, p in enumerate(unit.parameters)}
        reductions, rounds = defaultdict(set), {unit.name: unit.rounds for unit in units}
        for share in self._workers.gather(own):
            for (name, place), contributions in share.items():
                for reduction in contributions:
                    reductions[name, place, rounds[name][reduction]].add(reduction)
        if culprit := next((key[0] for key, found in reductions.items() if len(found) > 1), None):
            raise UserError(
                f"the gradients of {culprit} cannot be added in order, because the workers call it in different "
                "orders, or it gets two in one pass; leave it out of shard=[...], or leave out sw.Ordered(). If it "
                "is checkpointed more than once, pass use_reentrant=False"
            )


def joint_norms(gradients: Sequence[Sequence[Tensor]], workers: Workers, *, by_rows: bool) -> list[float]:
    """Return the norm of each list of gradients. Taken `by_rows`, its bits do not depend on where the shards end."""
    processes, squares = workers.processes, list[Any]()
    for members in gradients:
        own = [local(each) for each in members if (is_first_copy(each) if is_sharded(each) else processes.is_leader)]
        values = [each.values().flatten() if each.is_sparse else each for each in own]
        values = [each.to(summing_dtype(each)) for each in values if each.numel()]
        norms = [*map(_row_norms, values)] if by_rows else torch_private.norms(values) if values else []
        wide = [each.double().view(-1).to(norms[0].device) for each in norms]
        squares.append(torch.cat(wide).square().tolist() if norms else [])
    if by_rows:
        shares = zip(*processes.gather([*map(np.array, squares)]), strict=True)
        return [math.sqrt(np.sort(np.concatenate(each)).sum()) for each in shares]
    return [*map(math.sqrt, processes.sum_numbers([float(np.sum(each)) for each in squares]))]


def _row_norms(tensor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(tensor.reshape(len(tensor) if tensor.ndim else 1, -1), dim=1)
    return norms
