"""Small tools for tensors: in the nests that batches are, as shards, and by their names in a model."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from samplewise import torch_private

Number = Tensor | float
Box = tuple[slice, ...]
"""A part of a tensor, with a start and a stop on every axis."""
_form = attrgetter("shape", "dtype", "device")
_READER = "samplewise_reader"


class Cut(NamedTuple):
    """One axis of a tensor, cut into `count` pieces. The process of a rank has piece `rank // stride % count`."""

    axis: int
    count: int  # type: ignore[assignment]
    stride: int


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Rebuild tuples, lists, mappings and dataclasses with `function` applied to each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, PackedSequence):
        if (data := function(nest.data)) is None:
            return nest
        # Its indices follow the data, and its batch sizes stay on the CPU.
        indices = map_tensors(lambda each: each.to(data.device), (nest.sorted_indices, nest.unsorted_indices))
        return PackedSequence(data, nest.batch_sizes, *indices)
    if isinstance(nest, tuple | list):
        items = [map_tensors(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if isinstance(nest, Mapping):
        rebuilt = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, value in nest.items():
            rebuilt[key] = map_tensors(function, value)
        return rebuilt
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        instance = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(instance, field.name, map_tensors(function, getattr(nest, field.name)))
        return instance
    return nest


def tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nest)
    return found


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to") and not isinstance(batch, Tensor | Mapping):
        return batch.to(device)
    # A copy to the host that does not block could be read before it has arrived.
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)


def count_examples(batch: Any) -> int | None:
    """Return the length of the first tensor, array or list of plain values in a batch."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if isinstance(batch, list) and batch and isinstance(batch[0], str | int | float):
        return len(batch)
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(batch, tuple | list):
        return next((count for count in map(count_examples, batch) if count is not None), None)
    return len(batch) if hasattr(batch, "__len__") and not isinstance(batch, str) else None


def forms(tensors: Iterable[Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [*map(_form, tensors)]


def form_of(nest: Any) -> str:
    """Describe a batch without its tensors' values. Any plain Python values in it are part of that."""
    return repr(map_tensors(lambda tensor: (tuple(tensor.shape), tensor.dtype), nest))


def strangers_in(nest: Any, device: torch.device) -> Iterator[str]:
    """Name what `map_tensors` and `form_of` would not fully see: all but plain values, and tensors on the device."""
    if isinstance(nest, Tensor):
        yield from () if nest.device.type == device.type and nest.layout is torch.strided else ["sparse or CPU tensor"]
    elif isinstance(nest, tuple | list | Mapping) and not isinstance(nest, PackedSequence):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from strangers_in(item, device)
    elif dataclasses.is_dataclass(nest):
        yield from strangers_in([getattr(nest, field.name) for field in dataclasses.fields(nest)], device)
    elif not isinstance(nest, int | float | str | bytes | None):
        yield type(nest).__name__


def read(numbers: Sequence[Any], device: torch.device) -> list[float]:
    """Turn numbers and 0-d tensors into floats, waiting for an accelerator only once."""
    value = float if device.type == "cpu" else start_reading(numbers)()
    return [value(number) if isinstance(number, Tensor) else number for number in numbers]


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum of each tensor, as one vector of the widest type. Each run of one type costs a kernel or two."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    widest = torch.float32 if device.type == "mps" else torch.float64
    with torch.no_grad():
        sums = [tensor.sum() if tensor.ndim else tensor for tensor in tensors]
        runs = [torch.stack([*run]) for _, run in groupby(sums, attrgetter("dtype", "device"))]
    runs = [run.to(widest).to(device, non_blocking=True) for run in runs]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def start_reading(numbers: Sequence[Any]) -> Callable[[], Callable[[Tensor], float]]:
    """Start one transfer of all the tensors' sums. The result waits for it, and returns a function that gives each."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    vector, event = packed(tensors) if tensors else torch.zeros(0, device="cpu"), None
    if vector.is_cuda:
        vector, event = vector.to("cpu", non_blocking=True), torch.cuda.current_stream(vector.device).record_event()

    def wait() -> Callable[[Tensor], float]:
        if event is not None:
            event.synchronize()
        values = dict(zip(map(id, tensors), vector.tolist(), strict=True))
        return lambda tensor: values[id(tensor)]

    return wait


def summing_dtype(tensor: Tensor) -> torch.dtype:
    """A 16-bit sum stops growing after some hundred terms."""
    return torch.promote_types(tensor.dtype, torch.float32)


def is_sharded(value: object) -> bool:
    return hasattr(type(value), "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Return what this worker holds of a tensor, without copying it."""
    return torch_private.local_tensor(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor. If it is sharded, all workers call this."""
    if not is_sharded(tensor):
        return loaded(tensor)
    joined: Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded
    return joined.to(tensor.device)


def is_continuous(tensor: Tensor) -> bool:
    """Say whether a mean of such tensors is one too. Quantized weights and 8-bit floats are not."""
    return (tensor.is_floating_point() or tensor.is_complex()) and is_ordinary(local(tensor))


def is_ordinary(tensor: Tensor) -> bool:
    is_packed = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize < 2)
    return tensor.layout is torch.strided and not is_packed and not hasattr(tensor, "__tensor_flatten__")


def plain_name(name: str) -> str:
    """Return the name that a tensor has without `torch.compile`.

    >>> plain_name("_orig_mod.blocks.0._orig_mod.weight")
    'blocks.0.weight'
    """
    return torch_private.COMPILED_PREFIX.sub("", name)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A compiled module gives way to the one that it wraps."""
    return {plain_name(f"{name}.").removesuffix("."): module for name, module in model.named_modules()}


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def model_state(model: nn.Module) -> dict[str, Any]:
    """Return the model's `state_dict` under plain names. Nothing is copied."""
    return {plain_name(name): value for name, value in model.state_dict().items()}


def cuts_of(sharded: Any) -> tuple[Cut, ...] | None:
    """Return the cuts in the order in which they were made, or None for partial sums, which are no pieces."""
    return _cuts(sharded.device_mesh, sharded.placements)


@functools.cache
def _cuts(mesh: Any, placements: tuple[Any, ...]) -> tuple[Cut, ...] | None:
    if any(each.is_partial() for each in placements):
        return None
    axes = [axis for axis, each in enumerate(placements) if not each.is_replicate() and mesh.size(axis) > 1]
    ranks = {axis: torch.distributed.get_process_group_ranks(mesh.get_group(axis)) for axis in axes}
    axes.sort(key=lambda axis: torch_private.is_strided(placements[axis]))
    return tuple(Cut(placements[axis].dim, mesh.size(axis), ranks[axis][1] - ranks[axis][0]) for axis in axes)


def box_at(shape: Sequence[int], cuts: Sequence[Cut], rank: int) -> Box:
    """Return what the process of this rank holds.

    >>> [box_at([4], [Cut(0, 3, 1)], rank) for rank in range(3)]
    [(slice(0, 2, None),), (slice(2, 4, None),), (slice(4, 4, None),)]
    """
    box = [slice(0, size) for size in shape]
    for axis, count, stride in cuts:
        start, stop = box[axis].start, box[axis].stop
        each, number = math.ceil((stop - start) / count), rank // stride % count
        box[axis] = slice(min(stop, start + number * each), min(stop, start + (number + 1) * each))
    return tuple(box)


def box_of(sharded: Tensor) -> Box:
    return box_at(sharded.shape, cuts_of(sharded) or (), torch.distributed.get_rank())


def is_first_copy(sharded: Tensor) -> bool:
    """Say whether no process of a lower rank holds the same piece."""
    rank = torch.distributed.get_rank()
    return rank == sum(rank // stride % count * stride for _, count, stride in cuts_of(sharded) or ())


def unread(shape: Sequence[int], dtype: torch.dtype, read_box: Callable[[Box], Tensor]) -> Tensor:
    """Return a tensor on the meta device that `loaded` and `placed_like` read, wholly or in part."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    vars(tensor)[_READER] = read_box
    return tensor


def is_unread(value: object) -> bool:
    return isinstance(value, Tensor) and _READER in vars(value)


def loaded(tensor: Tensor, box: Box | None = None) -> Tensor:
    """Return the values of a tensor that may be `unread`. Those of another are not copied."""
    if not is_unread(tensor):
        return tensor if box is None else tensor.detach()[box]
    values: Tensor = vars(tensor)[_READER](box_at(tensor.shape, (), 0) if box is None else box)
    return values


def placed_like(target: Any, values: Tensor) -> Tensor:
    """Return `values` sharded if `target` is, and whole if it is not. Only this worker's piece is read."""
    if not is_sharded(target):
        return whole(values)
    if is_sharded(values):
        return values
    placed = torch.empty_like(target.detach(), dtype=values.dtype)
    local(placed).copy_(loaded(values, box_of(target)))
    return placed


def is_finite(tensor: Tensor) -> bool:
    """The sum is several times faster to find, and seldom overflows."""
    if tensor.is_sparse or not (tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)):
        return True
    own = local(tensor).detach()
    return bool(own.sum().isfinite() or own.isfinite().all())
