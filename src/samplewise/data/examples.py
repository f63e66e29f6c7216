"""Fetching the examples of one micro-batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from samplewise import seeds
from samplewise.data.order import Indices
from samplewise.errors import UserError

Collate = Callable[[list[Any]], Any]


class Columns:
    """Tensors or arrays of one length, indexed a whole micro-batch at a time."""

    def __init__(self, data: Any) -> None:
        self.data = data
        columns = _columns_of(data)
        lengths = [len(column) if column.ndim else None for column in columns]
        if len(set(lengths)) != 1 or lengths[0] is None:
            raise UserError(f"the data's tensors have the lengths {lengths}; give each one row per example")
        self.count: int = lengths[0]
        self.bytes_each = sum(math.prod(column.shape[1:]) * column.itemsize for column in columns)
        self.is_mapped = any(isinstance(column, np.memmap) for column in columns)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return _map_columns(lambda column: column[index], self.data)

    def fetch(self, indices: Indices, seed: int, epoch: int) -> Any:
        index = torch.from_numpy(indices)

        def take(column: Any) -> Any:
            if isinstance(column, Tensor):
                return column.index_select(0, index if column.is_cpu else index.to(column.device, non_blocking=True))
            rows = np.asarray(column)[indices]
            if rows.dtype.kind not in "biufc":
                return rows.tolist()
            # NumPy aligns its memory by chance, and BLAS may round differently on each alignment.
            return torch.from_numpy(rows.astype(rows.dtype.newbyteorder("="), copy=False)).clone()

        return _map_columns(take, self.data)


class Examples:
    """A map-style data set. Its own code is seeded per example, so augmentation ignores the split."""

    def __init__(self, data: Any, collate: Collate | None) -> None:
        self.data = data
        self.count = len(data)
        self._collate = collate
        self._runs_code = not isinstance(data, Columns) and type(data) not in (list, range)

    def fetch(self, indices: Indices, seed: int, epoch: int) -> Any:
        if hasattr(self.data, "get_batch"):
            seeds.reseed(seeds.derive(seed, seeds.Purpose.COLLATE, epoch, indices[0]))
            return self.data.get_batch(indices)
        examples = []
        for index in indices.tolist():
            if self._runs_code:
                seeds.reseed(seeds.derive(seed, seeds.Purpose.EXAMPLE, epoch, index))
            examples.append(self.data[index])
        if self._collate is not None:
            seeds.reseed(seeds.derive(seed, seeds.Purpose.COLLATE, epoch, indices[0]))
            return self._collate(examples)
        try:
            return default_collate(examples)
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"the examples {indices[:8].tolist()} cannot be stacked into a batch ({error}); "
                "pass collate=sw.pad() for examples of several lengths, or a function of your own"
            ) from error


def examples_of(data: Any, collate: Collate | None) -> Columns | Examples:
    if type(data) is TensorDataset:
        data = tuple(data.tensors)
    if isinstance(data, Tensor | np.ndarray | tuple | dict):
        return Columns(data) if collate is None else Examples(Columns(data), collate)
    indexable = hasattr(data, "__getitem__") or hasattr(data, "get_batch")
    if isinstance(data, IterableDataset | str) or not (indexable and hasattr(data, "__len__")):
        raise UserError(
            f"Batches cannot index a {type(data).__name__}; give it tensors, arrays or a map-style data set, "
            "or pass an iterable of batches straight to the trainer"
        )
    return Examples(data, collate)


def _map_columns(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, tuple):
        items = [_map_columns(function, item) for item in data]
        return tuple(items) if type(data) is tuple else type(data)(*items)
    if isinstance(data, dict):
        return {key: _map_columns(function, item) for key, item in data.items()}
    return function(data)


def _columns_of(data: Any) -> list[Any]:
    columns: list[Any] = []
    _map_columns(columns.append, data)
    for column in columns:
        if not isinstance(column, Tensor | np.ndarray):
            raise UserError(
                f"a tuple or dict of data holds tensors or arrays, not a {type(column).__name__}; "
                "convert it, or pass a list of examples"
            )
    return columns


class pad:
    """A `collate` that pads each field of the examples along its first axis, to the longest.

    Give one fill value for all fields, or one for each.

    >>> pad(0, -1)([(torch.tensor([1]), torch.tensor([2])), (torch.tensor([3, 4]), torch.tensor([5, 6]))])[1]
    tensor([[ 2, -1],
            [ 5,  6]])
    """

    def __init__(self, *values: float) -> None:
        self.values = values or (0,)

    def __call__(self, examples: list[Any]) -> Any:
        first = examples[0]
        if isinstance(first, Mapping):
            return dict(zip(first, self([tuple(example[key] for key in first) for example in examples]), strict=True))
        if not isinstance(first, tuple):
            return _pad_field(examples, self.values[0])
        values = self.values * len(first) if len(self.values) == 1 else self.values
        if len(values) != len(first):
            raise UserError(f"pad has {len(values)} values for {len(first)} fields; give one, or one for each")
        fields = [_pad_field(field, value) for field, value in zip(zip(*examples, strict=True), values, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)


def _pad_field(items: Sequence[Any], value: float) -> Any:
    if isinstance(items[0], str):
        return list(items)
    tensors = [item if isinstance(item, Tensor) else torch.tensor(item) for item in items]
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)
