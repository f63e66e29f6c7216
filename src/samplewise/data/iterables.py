"""Data whose order the engine does not own: a `DataLoader`, or any iterable of batches."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, SubsetRandomSampler

from samplewise.clock import Clock
from samplewise.data.content import Content, content_of, joined
from samplewise.data.examples import is_indexable
from samplewise.data.generators import OwnGenerators, reaches
from samplewise.data.lazy.base import Lazy
from samplewise.data.loaders import sameness
from samplewise.data.loaders.counting import Counter
from samplewise.data.loaders.passes import Pass, Turn
from samplewise.data.loaders.saved_state import SavedState
from samplewise.data.loaders.shield import shielded
from samplewise.data.source import Identity, MicroBatch, Position, Reader, Share, Source, shrunk
from samplewise.errors import UserError
from samplewise.parallel.workers import Workers
from samplewise.tensors import to_device

_MOST_COMPARED = 1 << 16


def as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    columns = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]
    is_data_set = isinstance(data, Lazy | Dataset) and not isinstance(data, IterableDataset)
    if is_data_set or all(isinstance(column, torch.Tensor | np.ndarray) for column in columns):
        raise UserError(f"a {type(data).__name__} holds examples, not batches; write sw.Batches(data, size=32)")
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise UserError(
            f"a {type(data).__name__} holds no batches; pass sw.Batches, a DataLoader or an iterable of batches"
        )
    return Iterated(data)


def as_micro_batch(number: int, batch: Any, device: torch.device, counter: Counter | None = None) -> MicroBatch:
    examples = (counter or Counter())(batch)
    return MicroBatch(number, examples, batch if device.type == "cpu" else to_device(batch, device))


class _Cut(NamedTuple):
    """How the steps of an epoch were made. None stands for what is not known."""

    batch_size: int
    workers: int
    is_common: bool | None = None
    keeps_its_place: bool | None = None


class Iterated(Source):
    """Each worker iterates over its own batches, and an epoch lasts until all of them have run out.

    Data that are the same on all workers, such as a `DataLoader` with no distributed sampler, would be seen
    once by each. So there the workers take the batches in turn.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._counter = Counter(batches)
        self.is_common = isinstance(getattr(batches, "sampler", None), DistributedSampler)
        self._is_common_among: dict[int, bool | None] = {}

    def identity(self) -> Identity:
        data_set = getattr(self._batches, "dataset", None)
        return {"kind": "loader", "examples": len(data_set)} if isinstance(data_set, Sized) else {"kind": "iterable"}

    def content(self) -> Content:
        """A stream has none, since looking at it could use it up."""
        if isinstance(self._batches, list | tuple):
            return content_of([*self._batches])
        if not isinstance(self._batches, DataLoader) or not is_indexable(self._batches.dataset):
            return ()
        sampler, whole = self._batches.sampler, content_of(self._batches.dataset)
        if isinstance(sampler, SubsetRandomSampler):
            return joined([content_of(np.sort(np.asarray(sampler.indices))), whole])
        return whole

    def reaches(self, objects: Sequence[object]) -> bool:
        return reaches(getattr(self._batches, "dataset", None), objects)

    def check_shares(self, workers: Workers) -> None:
        holders = (getattr(self._batches, name, None) for name in ("sampler", "dataset"))
        subset = next((each for each in holders if isinstance(each, Subset | SubsetRandomSampler)), None)
        own = np.unique(np.asarray([] if subset is None or workers.count == 1 else subset.indices))[:_MOST_COMPARED]
        first, *others = workers.gather(own)
        if any(not np.array_equal(first, theirs) and len(np.intersect1d(first, theirs)) for theirs in others):
            raise UserError(
                "the workers hold different subsets of the data that overlap, so one trains on what another holds out. "
                "If they come from random_split or the like, seed it alike on all workers: call sw.setup() first"
            )

    def is_empty(self, reader: Reader) -> bool:
        # A stream's length may be a guess, and looking at its first batch could use that up.
        is_counted = isinstance(self._batches, list | tuple) or (
            isinstance(self._batches, DataLoader) and not isinstance(self._batches.dataset, IterableDataset)
        )
        return all(reader.workers.gather(is_counted and sameness.length_of(self._batches, unknown=1) == 0))

    def for_training(self, start: Position, reader: Reader, clock: Callable[[], Clock]) -> Generator[Share, None, None]:
        with shielded(self._batches), SavedState(self._batches, reader.checkpointed) as saved:
            self._is_common(reader.workers)
            # A checkpointed loader answers for its own generators.
            generators = OwnGenerators(None) if saved.has_loader else self._generators
            if len(start.generators) == reader.workers.count or len(set(start.generators)) == 1:
                generators.loads(start.generators[reader.workers.rank % len(start.generators)])
            for epoch in count(start.epoch):
                position = start if epoch == start.epoch else Position(epoch, 0, start.workers)
                has_trained = yield from self._epoch(position, reader, saved, generators)
                if not has_trained and not position.offset:
                    if not epoch and not clock().steps:
                        raise UserError("the training data are empty: the iterable gave no batch")
                    return

    def in_order(self, reader: Reader) -> Generator[tuple[int, MicroBatch], None, None]:
        is_common = self._is_common(reader.workers)
        # The training loader may share these generators, and its order must not depend on when validation comes.
        with shielded(self._batches), self._generators.preserved():
            self._agree_on(self._generators, reader.workers)
            with closing(Pass(self._batches, 0, reader, is_common, SavedState(self._batches, ()))) as one_pass:
                for number, batch, _ in one_pass.turns():
                    if batch is not None:
                        yield number, as_micro_batch(number, batch, reader.device, self._counter)

    @cached_property
    def _generators(self) -> OwnGenerators:
        return OwnGenerators(self._batches)

    def _is_common(self, workers: Workers) -> bool | None:
        if workers.count not in self._is_common_among:
            self._is_common_among[workers.count] = sameness.is_common(self._batches, workers)
        return self._is_common_among[workers.count]

    def _agree_on(self, generators: OwnGenerators, workers: Workers) -> tuple[str, ...]:
        """Return every worker's states. Workers that take turns must shuffle alike, so they take the leader's."""
        states = workers.gather(generators.dumps())
        if self._is_common(workers):
            generators.loads(states[0])
            states = states[:1]
        return tuple(states) if any(states) else ()

    def _epoch(
        self, start: Position, reader: Reader, saved: SavedState, generators: OwnGenerators
    ) -> Generator[Share, None, bool]:
        """Yield the rest of an epoch, and return whether there was any."""
        workers, size = reader.workers, getattr(self._batches, "batch_size", None) or 0
        then = _Cut(*start.cut) if start.offset else _Cut(size, workers.count)  # type: ignore[arg-type]
        is_common = self._is_common(workers)
        if start.offset and then.workers == workers.count:  # an epoch ends as it began
            if then.is_common is None:
                is_common = bool(is_common) and sameness.outline(self._batches) is not None
            elif is_common is not None or not then.is_common:
                is_common = then.is_common
        goes_on = saved.has_loader and bool(then.keeps_its_place)
        states = self._agree_on(generators, workers)
        one_pass = Pass(self._batches, start.epoch, reader, is_common, saved, start.offset if goes_on else 0)
        with closing(one_pass):
            keeps_its_place = goes_on or one_pass.keeps_its_place
            now = _Cut(size, workers.count, one_pass.is_common, keeps_its_place)
            done, at_epoch_start = self._steps_done(start.offset, then, now), saved.changed_by_reading()
            length = sameness.length_of(self._batches)
            expected = max(workers.gather(-(-length // workers.count) if one_pass.is_common else length))
            skips = not keeps_its_place or then.keeps_its_place is False
            steps = _steps(islice(one_pass.turns(), done if skips else 0, None), done, workers)
            # One step is read ahead, so that the clock shows a whole epoch right after its last batch.
            if (coming := next(steps, None)) is None:
                if start.offset and skips and then[:2] == now[:2] and not isinstance(self._batches, Iterator):
                    raise shrunk(f"{done:,} steps")
                return False
            while coming is not None:
                (done, turn), coming = coming, next(steps, None)
                if coming is None:
                    saved.show({})
                    after = Position(start.epoch + 1, 0, start.workers, (), self._agree_on(generators, workers))
                else:
                    if keeps_its_place and turn is not None:
                        saved.show_loader(turn.state)
                    else:
                        saved.show({} if keeps_its_place else at_epoch_start)
                    after = Position(start.epoch, done, start.workers, tuple(now), states)  # type: ignore[arg-type]
                own = [] if turn is None or turn.batch is None else [turn.batch]
                micro_batches = [as_micro_batch(workers.rank, batch, reader.device, self._counter) for batch in own]
                epochs = after.epoch + (after.offset / max(expected, done + 1) if expected else 0.0)
                yield Share(micro_batches, after, epochs)
        return True

    def _steps_done(self, offset: int, then: _Cut, now: _Cut) -> int:
        """Return the steps so far in the epoch, at today's batch size and number of workers."""
        if then[:2] == now[:2]:
            return offset
        done, left_over = divmod(offset * max(1, then.batch_size) * then.workers, max(1, now.batch_size) * now.workers)
        is_plain = sameness.outline(self._batches) is not None
        was_in_turn = then.workers == 1 or (is_plain if then.is_common is None else then.is_common)
        same_order = was_in_turn and (now.workers == 1 or now.is_common) and (is_plain or then[0] == now[0])
        if left_over or not same_order or now.keeps_its_place:
            raise UserError(
                f"the run stopped inside an epoch, with batches of {then.batch_size or 'any size'} on {then.workers} "
                "workers, and these data cannot go on from the same example in another split; finish the epoch as it "
                "began, or use sw.Batches"
            )
        return done


def _steps(turns: Iterator[Turn], done: int, workers: Workers) -> Iterator[tuple[int, Turn | None]]:
    """Yield the turns in which any worker has a batch, each with the epoch's count of turns after it."""
    for number in count(done + 1):
        turn = next(turns, None)
        going, loaded = workers.sum_numbers([turn is not None, turn is not None and turn.batch is not None])
        if not going:
            return
        if loaded:
            yield number, turn
