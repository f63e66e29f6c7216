"""Sharded tensors. Each worker holds one run of rows, as `torch.chunk` cuts them, inside a `DTensor`.

`torch.distributed.tensor` takes long to import, so that waits until a model is sharded.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samplewise.tensors import is_sharded, whole


def own_rows(rows: int, rank: int, count: int) -> slice:
    """
    >>> [own_rows(4, rank, 3) for rank in range(3)]
    [slice(0, 2, None), slice(2, 4, None), slice(4, 4, None)]
    """
    each = -(-rows // count)
    return slice(min(rows, rank * each), min(rows, (rank + 1) * each))


def padded_size(shape: Sequence[int], count: int) -> int:
    """Return the number of elements in the largest shard. All travel at that size."""
    return -(-shape[0] // count) * math.prod(shape[1:])


def as_sharded(own: Tensor, shape: Sequence[int], mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(own, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def take_own(pieces: Sequence[Tensor], mesh: Any) -> Tensor:
    """Shard the tensor that these runs of rows make up. Only this worker's rows are read."""
    rows, start, taken = sum(map(len, pieces)), 0, []
    wanted = own_rows(rows, mesh.get_local_rank(), mesh.size())
    for piece in pieces:
        taken.append(piece[max(0, wanted.start - start) : max(0, wanted.stop - start)])
        start += len(piece)
    return as_sharded(torch.cat(taken).to(mesh.device_type), (rows, *pieces[0].shape[1:]), mesh)


def placed_like(target: Any, values: Tensor) -> Tensor:
    """Return `values` sharded if `target` is, and whole if it is not."""
    if not is_sharded(target):
        return whole(values)
    return values if is_sharded(values) else take_own([values.detach()], target.device_mesh)
