"""Fetching the examples of one micro-batch from tensors or a map-style data set."""

import inspect
import math
import os
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from samplewise import seeds, torch_private
from samplewise.data.collation import Collate, Collator
from samplewise.data.generators import OwnGenerators
from samplewise.data.order import Indices
from samplewise.errors import UserError

_ALIGNMENT = 64


class Draw(NamedTuple):
    """What the random numbers of an example follow from, besides its number."""

    seed: int
    epoch: int
    is_training: bool = True

    def reseed(self, purpose: seeds.Purpose, number: int, generators: OwnGenerators) -> None:
        seed = seeds.derive(self.seed, purpose, self.epoch, number)
        seeds.reseed(seed)
        if generators:
            # Otherwise a validation set that is made from its generator's draws would be the training set.
            generators.reseed(seeds.derive(seed, self.is_training))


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

    def fits(self, room: int) -> bool:
        return 0 < self.count * self.bytes_each <= room and all(type(each) is Tensor for each in _columns_of(self.data))

    def edit_marks(self) -> object:
        """An inference tensor keeps no count of its edits."""
        columns = _columns_of(self.data)
        return object() if any(map(Tensor.is_inference, columns)) else torch_private.edit_marks(columns)

    def on(self, device: torch.device) -> "Columns":
        return Columns(_map_columns(lambda column: column.to(device), self.data))

    def fetch(self, indices: Indices, draw: Draw) -> tuple[int, Any]:
        index = on_host = torch.from_numpy(indices)

        def take(column: Any) -> Any:
            nonlocal index
            if isinstance(column, Tensor):
                if not column.is_cpu:
                    index = index.to(column.device, non_blocking=True)
                return column.index_select(0, on_host if column.is_cpu else index)
            rows = np.asarray(column)[indices]
            if rows.dtype.kind not in "biufc":
                return rows.tolist()
            # NumPy aligns its memory by chance, and BLAS may round differently on each alignment.
            return torch.from_numpy(rows.astype(rows.dtype.newbyteorder("="), copy=False)).clone()

        return len(indices), _map_columns(take, self.data)

    def fetch_each(self, members: list[Indices], draw: Draw) -> list[Any]:
        """Return several micro-batches. A tuple of tensors takes one gather, if each piece is aligned as a new one."""
        sizes = [*map(len, members)]
        if len(sizes) < 4 or type(self.data) is not tuple or not all(_splits_well(each, sizes) for each in self.data):
            return [self.fetch(indices, draw)[1] for indices in members]
        _, columns = self.fetch(np.concatenate(members), draw)
        # Unlike views, these pieces can be changed in place without autograd taking the others for changed.
        return [*zip(*(column.unsafe_split_with_sizes(sizes) for column in columns), strict=True)]


class Examples:
    """A map-style data set. Its own code is seeded per example, so augmentation ignores the split."""

    def __init__(self, data: Any, collate: Collate | None) -> None:
        self.data = data
        self.count = len(data)
        self._collator = Collator(collate)
        self._runs_code = not isinstance(data, Columns) and type(data) not in (list, range)

    def fetch(self, indices: Indices, draw: Draw) -> tuple[int, Any]:
        """Return how many examples the micro-batch holds, and its data."""
        numbers = indices.tolist()
        if hasattr(self.data, "get_batch"):
            with self._generators.preserved():
                draw.reseed(seeds.Purpose.COLLATE, numbers[0], self._generators)
                if not self._takes_seeds:
                    return len(numbers), self.data.get_batch(indices)
                own = [seeds.derive(draw.seed, seeds.Purpose.EXAMPLE, draw.epoch, number) for number in numbers]
                return len(numbers), self.data.get_batch(indices, seeds=own)
        examples = self.read_together(numbers) or self.take(numbers, draw)
        return self._collator(examples, numbers, seeds.derive(draw.seed, seeds.Purpose.COLLATE, draw.epoch, numbers[0]))

    def take(self, numbers: list[int], draw: Draw) -> list[Any]:
        if not self._runs_code:
            return [self.data[number] for number in numbers]
        examples = []
        with self._generators.preserved():
            for number in numbers:
                draw.reseed(seeds.Purpose.EXAMPLE, number, self._generators)
                examples.append(self.data[number])
        return examples

    def read_together(self, numbers: list[int]) -> list[Any] | None:
        """Read rows of a Hugging Face `Dataset` in one call, unless it has a transform, which may draw numbers."""
        is_table = type(self.data) is getattr(sys.modules.get("datasets"), "Dataset", None)
        if is_table and self.data.format["type"] in (None, "numpy", "torch"):
            return list(self.data.__getitems__(numbers))
        return None

    @cached_property
    def _takes_seeds(self) -> bool:
        """Seeding three generators costs more than a small example does. With its seed, a data set seeds only one."""
        try:
            parameter = inspect.signature(self.data.get_batch).parameters.get("seeds")
        except ValueError:  # compiled code may have no signature
            return False
        return parameter is not None and parameter.default is parameter.empty

    @cached_property
    def _generators(self) -> OwnGenerators:
        return OwnGenerators(self.data)


def is_indexable(data: Any) -> bool:
    if isinstance(data, IterableDataset | str | bytes | os.PathLike):
        return False
    return hasattr(data, "__len__") and (hasattr(data, "__getitem__") or hasattr(data, "get_batch"))


def columns_in(data: Any) -> Columns | None:
    if type(data) is TensorDataset:
        data = tuple(data.tensors)
    return Columns(data) if isinstance(data, Tensor | np.ndarray | tuple | dict) else None


def examples_of(data: Any, collate: Collate | None = None) -> Examples:
    columns = columns_in(data)
    return Examples(data if columns is None else columns, collate)


def _splits_well(column: Any, sizes: list[int]) -> bool:
    if type(column) is not Tensor or column.layout is not torch.strided or column.requires_grad:
        return False
    return not any(size * column[:1].nbytes % _ALIGNMENT for size in set(sizes[:-1]))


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
