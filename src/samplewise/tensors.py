"""Small tools for tensors: in the nests that batches are, as shards, and by their names in a model."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from samplewise import torch_private

Number = Tensor | float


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
    sums = (tensor.detach().sum() if tensor.ndim else tensor.detach() for tensor in tensors)
    runs = [torch.stack([*run]) for _, run in groupby(sums, lambda each: (each.dtype, each.device))]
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


def is_cut_in_rows(value: Any) -> bool:
    """What is computed from sharded tensors, such as a norm, may be spread over the workers in another way."""
    return is_sharded(value) and bool(value.placements[0].is_shard(0))


def local(tensor: Tensor) -> Tensor:
    """Return what this worker holds of a tensor, without copying it."""
    return torch_private.local_tensor(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor. If it is sharded, all workers call this."""
    joined: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return joined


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


def own_rows(rows: int, rank: int, count: int) -> slice:
    """
    >>> [own_rows(4, rank, 3) for rank in range(3)]
    [slice(0, 2, None), slice(2, 4, None), slice(4, 4, None)]
    """
    each = -(-rows // count)
    return slice(min(rows, rank * each), min(rows, (rank + 1) * each))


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


def is_finite(tensor: Tensor) -> bool:
    """The sum is several times faster to find, and seldom overflows."""
    if tensor.is_sparse or not (tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)):
        return True
    own = local(tensor).detach()
    return bool(own.sum().isfinite() or own.isfinite().all())
