"""The workers as a device mesh, with the axes replicate, shard and tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from samplewise.errors import UserError
from samplewise.parallel.sharded.options import Sharding
from samplewise.parallel.workers import Merge, T, Workers


class Meshes(NamedTuple):
    data: Any
    """What `fully_shard` takes: the shard axis, after the replicate axis if there are replicas."""
    tensor: Any
    """None without tensor parallelism."""


def meshes_for(sharding: Sharding, workers: Workers, device: torch.device, *, is_ordered: bool) -> Meshes:
    """Neighbouring ranks share a micro-batch, since they talk the most and are on one machine."""
    # A lone process runs any script, so that a cluster's can be tried on a laptop.
    replicas, tensor = (sharding.replicas, sharding.tensor) if workers.count > 1 else (1, 1)
    shards, rest = divmod(workers.count, replicas * tensor)
    if rest:
        raise UserError(
            f"{workers.count} workers cannot be divided into {replicas} replicas (--replicas) with {tensor} workers "
            f"for each micro-batch (--tensor-parallel); start a multiple of {replicas * tensor}, or give smaller "
            "numbers: a recipe's run keeps those that it last had"
        )
    if is_ordered and shards == 1:  # FSDP2 would skip the reduce-scatter, in which the order is kept
        replicas, shards = 1, replicas
    return _build(dist.group.WORLD, device.type, replicas, shards, tensor)


@functools.cache
def _build(world: Any, device_type: str, replicas: int, shards: int, tensor: int) -> Meshes:
    """Each axis costs a communicator, so the trainers of a process share them."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if replicas == tensor == 1:
        return Meshes(DeviceMesh.from_group(world, device_type), None)
    sizes = {"replicate": replicas, "shard": shards, "tensor": tensor}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return Meshes(mesh[tuple(name for name in sizes if name != "tensor")], mesh["tensor"] if tensor > 1 else None)


class Teams(Workers):
    """Under tensor parallelism, `size` neighbouring processes compute the same micro-batches, and count as one worker.

    All processes take part in every exchange, and a team's first speaks for it. So they all decide alike.
    """

    def __init__(self, processes: Workers, size: int) -> None:
        self.rank, self.count, self.timeout = processes.rank // size, processes.count // size, processes.timeout
        self._processes, self._size = processes, size

    def __getattr__(self, name: str) -> Any:
        if name in ("seconds", "bytes_sent"):
            return getattr(self._processes, name)
        raise AttributeError(name)

    @property
    def processes(self) -> Workers:
        return self._processes

    def gather(self, value: T) -> list[T]:
        return self._processes.gather(value)[:: self._size]

    def gather_on_leader(self, value: T) -> list[T]:
        return self._processes.gather_on_leader(value)[:: self._size]

    def from_leader(self, function: Callable[[], T]) -> T:
        return self._processes.from_leader(function)

    def gather_bytes(self, message: bytes, merge: Merge | None = None) -> list[bytes]:
        def merge_speakers(a: bytes, b: bytes) -> bytes:
            return a[:1] + merge(a[1:], b[1:]) if merge and a[0] and b[0] else max(a, b)

        marked = bytes([self._processes.rank % self._size == 0]) + message
        return [each[1:] for each in self._processes.gather_bytes(marked, merge and merge_speakers) if each[0]]

    def gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        return self._processes.gather_tensor(tensor)[:: self._size]

    def start_sum_(self, tensor: Tensor) -> Any:
        return self._processes.start_sum_(tensor.zero_() if self._processes.rank % self._size else tensor)

    def finish(self, pending: Sequence[Any]) -> None:
        self._processes.finish(pending)

    def broadcast_(self, tensors: Sequence[Tensor]) -> None:
        self._processes.broadcast_(tensors)

    def sends_directly(self, tensor: Tensor) -> bool:
        return False
