"""A reduce-scatter for FSDP2 that adds the workers' gradients to the running sum in the order of their ranks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samplewise.parallel.sharded.unit import Unit


class OrderedReduceScatter:
    """Its output is the whole sum so far, so it replaces the shards' gradients and is not added to them."""

    def __init__(self, unit: Unit) -> None:
        self._unit, mesh = unit, unit.group.data_mesh
        self._shards, self._workers = mesh.size(-1), mesh.size()
        self._group = mesh.get_group() if mesh.ndim == 1 else _flattened(mesh)
        self._total: Tensor | None = None
        unit.module.set_custom_reduce_scatter(self)

    def before_reduction(self) -> None:
        if self._shards > 1:  # or else FSDP2 calls no reduce-scatter, and adds each gradient itself
            for parameter in self._unit.parameters:
                parameter.grad = None

    def forget(self) -> None:
        self._total = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        """The first replica adds all workers' slices. The others give zeros to the all-reduce that follows."""
        size, adds = len(output_tensor), self._group.rank() < self._shards
        arrived = output_tensor.new_empty(self._workers * adds, size)
        sent = [size * (rank < self._shards) for rank in range(self._workers)]
        dist.all_to_all_single(arrived.view(-1), input_tensor, [size * adds] * self._workers, sent, self._group)
        output_tensor.copy_(self._total) if adds and self._total is not None else output_tensor.zero_()
        for part in arrived:
            output_tensor += part
        self._total = output_tensor


@functools.cache
def _flattened(mesh: Any) -> Any:
    """Return one group of the replicate and the shard axis. All processes make all such groups."""
    team = dist.get_world_size() // mesh.size()
    if team == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration([[*range(first, dist.get_world_size(), team)] for first in range(team)])[0]
