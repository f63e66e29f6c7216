"""Small tools for tensors, and for the nests of them that batches are."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Number = Tensor | float


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Rebuild tuples, lists, mappings and dataclasses with `function` applied to each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, PackedSequence):
        data = function(nest.data)
        # Its batch sizes must stay on the CPU, which its own `to` knows.
        return nest._replace(data=data).to(data.device) if data is not None else nest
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


def read(numbers: Sequence[Any], device: torch.device) -> list[float]:
    """Turn numbers and 0-d tensors into floats, waiting for an accelerator only once."""
    if device.type == "cpu":
        return [float(number) if isinstance(number, Tensor) else number for number in numbers]
    remote = [number for number in numbers if isinstance(number, Tensor) and not number.is_cpu]
    if len({number.dtype for number in remote}) > 1:
        widest = torch.float32 if device.type == "mps" else torch.float64
        remote = [number.to(widest) for number in remote]
    arrived = iter(torch.stack(remote).tolist() if remote else ())
    return [next(arrived) if isinstance(number, Tensor) and not number.is_cpu else float(number) for number in numbers]
