"""Data whose order the engine does not own: a `DataLoader`, or any iterable of batches."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import suppress
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data.source import MicroBatch, Position, Reader, Share, Source
from samplewise.errors import UserError
from samplewise.tensors import count_examples, to_device


def as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    columns = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]
    is_data_set = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_data_set or all(isinstance(column, torch.Tensor | np.ndarray) for column in columns):
        raise UserError(f"a {type(data).__name__} holds examples, not batches; write sw.Batches(data, size=32)")
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise UserError(f"a {type(data).__name__} is no data; pass sw.Batches, a DataLoader or an iterable of batches")
    return Iterated(data)


def as_micro_batch(number: int, batch: Any, device: torch.device) -> MicroBatch:
    examples = count_examples(batch)
    if examples is None:
        raise UserError(
            f"cannot tell how many examples a {type(batch).__name__} holds; "
            "put a tensor with one row per example first in the batch"
        )
    return MicroBatch(number, examples, batch if device.type == "cpu" else to_device(batch, device))


class Iterated(Source):
    """Each worker iterates over its own batches, and an epoch lasts until all of them have run out.

    A `DataLoader` with a stock sampler would give every worker all the data, so there the workers take its
    batches in turn.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._is_common = (
            isinstance(batches, DataLoader)
            and not isinstance(batches.dataset, IterableDataset)
            and type(getattr(batches.batch_sampler or batches, "sampler", None)) in (RandomSampler, SequentialSampler)
        )

    def describe(self) -> str:
        data_set = getattr(self._batches, "dataset", None)
        return f"a loader of {len(data_set)} examples" if isinstance(data_set, Sized) else "an iterable"

    def for_training(self, start: Position, reader: Reader, clock: Callable[[], Clock]) -> Generator[Share, None, None]:
        workers, skip = reader.workers, start.offset
        expected = max(workers.gather(self._length(workers.count)))
        for epoch in count(start.epoch):
            batches = islice(self._pass(epoch, reader), skip, None)
            # One batch is read ahead, so that the clock shows a whole epoch right after its last batch.
            coming = next(batches, None)
            if not any(workers.sum_numbers([coming is not None])) and not skip:
                if clock().steps == 0:
                    raise UserError("the training data are empty: the iterable gave no batch")
                return
            for done in count(skip + 1):
                current, coming = coming, next(batches, None)
                present, more = workers.sum_numbers([current is not None, coming is not None])
                after = Position(epoch, done, start.workers) if more else Position(epoch + 1, 0, start.workers)
                epochs = after.epoch + (after.offset / max(expected, done + 1) if expected else 0.0)
                if present:
                    yield Share([current._replace(number=workers.rank)] if current else [], after, epochs)
                if not more:
                    break
            skip = 0

    def in_order(self, reader: Reader) -> Generator[tuple[int, MicroBatch], None, None]:
        for micro_batch in self._pass(0, reader):
            yield micro_batch.number, micro_batch

    def _length(self, workers: int) -> int:
        with suppress(TypeError):
            length = len(self._batches)  # type: ignore[arg-type]
            return -(-length // workers) if self._is_common else length
        return 0

    def _pass(self, epoch: int, reader: Reader) -> Iterator[MicroBatch]:
        """Yield this worker's batches. Seeding before each one keeps shuffling apart from the step's draws."""
        for owner in (
            self._batches,
            *(getattr(self._batches, part, None) for part in ("sampler", "dataset")),
        ):
            if (set_epoch := getattr(owner, "set_epoch", None)) is not None:
                set_epoch(epoch)
        first, stride = (0, 1) if self._is_common else (reader.workers.rank, reader.workers.count)
        seeds.reseed(seeds.derive(reader.seed, seeds.Purpose.ITERABLE, epoch, first, -1))
        iterator = iter(self._batches)
        for number in count(first, stride):
            seeds.reseed(seeds.derive(reader.seed, seeds.Purpose.ITERABLE, epoch, number))
            try:
                batch = next(iterator)
            except StopIteration:
                return
            if reader.takes(number):
                yield as_micro_batch(number, batch, reader.device)
