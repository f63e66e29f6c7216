"""Batches whose contents depend on the data and the seed, never on the hardware."""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Set
from contextlib import closing, nullcontext
from itertools import chain, count, islice, pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data.collation import Collate, is_dropped
from samplewise.data.content import Content, content_of
from samplewise.data.examples import Columns, Draw, columns_in, examples_of, is_indexable
from samplewise.data.generators import reaches
from samplewise.data.jobs import Fetcher, Job, load_jobs
from samplewise.data.lazy.base import UNKNOWN, Indexed, Lazy
from samplewise.data.lazy.fetching import LazyExamples
from samplewise.data.lazy.plan import Lengths, Plan
from samplewise.data.lazy.stream import Stream, check_is_common
from samplewise.data.order import Epoch, Limit, Planned, edges_by_length, edges_within
from samplewise.data.source import Identity, MicroBatch, Position, Reader, Share, Source, check_size, cut, shrunk
from samplewise.errors import UserError
from samplewise.parallel.process import current_seed
from samplewise.tensors import tensors_in, to_device

_EXAMPLES_TRIED = 4096


class Batches(Source):
    """Batches of `size` examples, computed `micro_size` at a time.

    `data` is a tensor or an array (a memory map too), a tuple or dict of them, a map-style data set, `Shards`,
    `Tokens`, a `mix`, or any iterable of examples. A data set with a method `get_batch(indices)` is asked for a whole
    micro-batch at once, and `get_batch(indices, seeds)` also gets a seed for each example. `collate` makes a
    micro-batch from a list of examples, and `loaders` processes load ahead of the step. `size` may be a function of
    the clock, and with `drop_last` no training batch is shorter.

    With `lengths`, similar lengths train together. It is one number per example, the name of a column, or a function
    of an example. `total_length` may then replace `size`: it bounds a batch's examples times its longest length.
    `micro_total_length` bounds a micro-batch in the same way. `micro_size="auto"` is the largest that fits the
    device when the run begins.
    """

    def __init__(
        self,
        data: Any,
        size: int | Callable[[Clock], float] | None = None,
        micro_size: int | Literal["auto"] | None = None,
        shuffle: bool = True,
        lengths: Sequence[int] | np.ndarray | torch.Tensor | str | Callable[[Any], int] | None = None,
        collate: Collate | None = None,
        *,
        total_length: int | None = None,
        loaders: int = 0,
        micro_total_length: int | None = None,
        drop_last: bool = False,
    ) -> None:
        measures_late = isinstance(lengths, str) or callable(lengths)
        self._examples = _fetcher_of(data, collate, measures_late)
        self.examples = self._examples.count
        if not self.examples:
            raise UserError("the data set is empty; check its path, and how it was split")
        if (size is None) == (total_length is None):
            raise UserError("Batches needs either size (examples per batch) or total_length, and not both")
        for name, budget in (("total_length", total_length), ("micro_total_length", micro_total_length)):
            if budget is not None and lengths is None:
                raise UserError(f"{name} needs to know the examples' lengths; pass lengths= too")
        if drop_last and size is None:
            raise UserError("under total_length no batch has a set size to fall short of; leave drop_last out")
        self.size = size if size is None or callable(size) else check_size("size", size)
        self.total_length = None if total_length is None else check_size("total_length", total_length)
        self.finds_micro_size = isinstance(micro_size, str) and micro_size == "auto"
        self.micro_size = None if micro_size is None or self.finds_micro_size else check_size("micro_size", micro_size)
        if self.finds_micro_size and self._stream() is not None:
            raise UserError("an iterable's largest examples cannot be tried out in advance; give micro_size a number")
        self.micro_total_length = (
            None if micro_total_length is None else check_size("micro_total_length", micro_total_length)
        )
        self.shuffle, self.drop_last = shuffle, bool(drop_last)
        self._passes = 0
        self.lengths: Lengths | None = None if lengths is None else _check_lengths(lengths, self.examples)
        self.loaders = loaders and check_size("loaders", loaders)

    def identity(self) -> Identity:
        facts: Identity = {"kind": "batches", "examples": self.examples}
        if isinstance(self._examples, LazyExamples):
            facts = self._examples.data.identity()
        return facts | {"shuffled": bool(self.shuffle), "grouped": self.lengths is not None}

    def content(self) -> Content:
        return (
            self._examples.data.content()
            if isinstance(self._examples, LazyExamples)
            else content_of(self._examples.data)
        )

    def reaches(self, objects: Sequence[object]) -> bool:
        return reaches(self._examples.data, objects)

    def changes_since(self, saved: Identity) -> list[str]:
        if not isinstance(self._examples, LazyExamples) or "checksums" not in saved:
            return []
        then, now = (_each_checksum(facts) for facts in (saved, self.identity()))
        known, names = set(then), self._examples.data.file_names()
        changes = [f"{name} is new or has changed" for name, its in zip(names, now, strict=True) if its not in known]
        if len(now) != len(then):
            changes.append(f"the run had {len(then):,} files, and here are {len(now):,}")
        return changes or ["the files are in another order"] * (now != then)

    def epoch(self, number: int = 0, *, seed: int = 0) -> Iterator[Any]:
        """Yield the whole batches that a trainer with this seed trains on in one epoch."""
        limit, draw = self._limit(Clock()), Draw(seed, number)
        plan = self._plan(limit, draw)
        batches = self._kept(plan.planned(0, limit), limit)
        while True:
            with nullcontext() if isinstance(self._examples, Columns) else seeds.preserved():  # tensors draw nothing
                if (planned := next(batches, None)) is None:
                    return
                _, batch = self._examples.fetch(planned.members, draw)
            _let_go(plan, planned.stop)
            if not is_dropped(batch):
                yield batch

    def __iter__(self) -> Iterator[Any]:
        """Yield the next epoch, under the seed of `setup`. No checkpoint holds this count; `epoch` needs none."""
        self._passes += 1
        return self.epoch(self._passes - 1, seed=current_seed())

    def cure_for_workers(self) -> str | None:
        return None if self.micro_size or self.micro_total_length else "give micro_size= (--micro-batch) a number"

    def sample(self, reader: Reader, places: Sequence[int]) -> MicroBatch | None:
        if isinstance(self._examples, LazyExamples) or self.examples < 4:
            return None
        # Data are often sorted or alternate in kind, so the four lie far apart, at odd and even places.
        members = np.array([0, self.examples - 1, self.examples // 3 | 1, 2 * (self.examples // 3)])[[*places]]
        with seeds.preserved():
            examples, data = self._examples.fetch(members, Draw(reader.seed, 0))
        return None if not examples or is_dropped(data) else MicroBatch(0, examples, to_device(data, reader.device))

    def largest_micro_batches(self, reader: Reader) -> tuple[Callable[[int], MicroBatch], int]:
        """Return what makes a micro-batch of so many copies of the largest example, and the most that are of use."""
        draw, limit = Draw(reader.seed, 0), self._limit(Clock())

        def fetch(members: Any) -> tuple[int, Any]:
            return self._examples.fetch(members, draw)

        if isinstance(self._examples, Columns) or (
            isinstance(self.lengths, np.ndarray) and not isinstance(self._examples, LazyExamples)
        ):
            largest: Any = np.array([self.lengths.argmax() if isinstance(self.lengths, np.ndarray) else 0])
        else:
            singles = (
                each.members[k : k + 1] for each in self._planned_in_order(draw) for k in range(len(each.members))
            )
            largest = max(
                islice(singles, _EXAMPLES_TRIED), key=lambda one: sum(t.nbytes for t in tensors_in(fetch(one)[1]))
            )

        def make(size: int) -> MicroBatch:
            examples, data = fetch(largest.repeat(size) if isinstance(largest, np.ndarray) else largest * size)
            return MicroBatch(0, examples, to_device(data, reader.device))

        whole = limit.size if isinstance(self.size, int) else limit.total_length or _EXAMPLES_TRIED
        return make, -(-min(whole, self.examples) // reader.workers.count)

    def may_have_one_more(self, micro_size: int) -> bool:
        """Say whether a lone left-over example may join a micro-batch of this size."""
        if not isinstance(self.size, int) or self.lengths is not None:
            return True
        rest = 0 if self.drop_last else self.examples % self.size
        batches = (min(self.size, self.examples), self.size + 1 if rest == 1 else rest)
        return any(size > micro_size and size % micro_size == 1 for size in batches)

    def for_training(self, start: Position, reader: Reader, clock: Callable[[], Clock]) -> Generator[Share, None, None]:
        plans: dict[tuple[int, Limit], Epoch | Plan] = {}
        is_stream, is_new = self._stream() is not None, not (start.epoch or start.offset)
        while True:
            limit = self._limit(clock())
            jobs = self._training_jobs(start, limit, reader, plans)
            with closing(load_jobs(self._examples, jobs, reader, self.loaders)) as shares:
                for share in shares:
                    yield share
                    start, is_new = share.position, False
                    if is_stream:
                        _let_go(self._plan(Limit._make(start.cut), Draw(reader.seed, start.epoch)), start.offset)
                    if callable(self.size) and self._limit(clock()) != limit:
                        break  # what was loaded ahead has the old size
                else:
                    if is_new:
                        raise UserError("the training data are empty: the iterable gave no batch")
                    return

    def in_order(self, reader: Reader) -> Generator[tuple[int, MicroBatch], None, None]:
        # Workers take whole batches in turn, so that their number changes no example's padding.
        draw, places, nowhere = Draw(reader.seed, 0, is_training=False), count(), Position(0, 0, 1)
        jobs = (
            Job(Share([MicroBatch(place, end - begin, planned.members[begin:end], number)], nowhere, 0), draw)
            for number, planned in enumerate(self._compared(self._planned_in_order(draw), reader))
            for begin, end in pairwise(self._micro_edges(planned, len(planned.members), reader))
            if reader.takes(place := next(places))
        )
        with closing(load_jobs(self._examples, jobs, reader, self.loaders)) as shares:
            for share in shares:
                for micro_batch in share.micro_batches:
                    yield micro_batch.number, micro_batch

    def _stream(self) -> Stream | None:
        return self._examples.data if isinstance(self._examples.data, Stream) else None

    def _limit(self, clock: Clock) -> Limit:
        size = max(1, round(self.size(clock))) if callable(self.size) else self.size
        return Limit(size or 0, self.total_length or 0, self.drop_last)

    def _plan(self, grouping: Limit, draw: Draw) -> Epoch | Plan:
        if isinstance(self._examples, LazyExamples):
            return Plan(self._examples.data, self.lengths, grouping, self.shuffle, draw)
        assert self.lengths is None or isinstance(self.lengths, np.ndarray)
        return Epoch(self.examples, self.lengths, grouping, draw.seed if self.shuffle else None, draw.epoch)

    def _planned_in_order(self, draw: Draw) -> Iterator[Planned]:
        limit = self._limit(Clock())._replace(drop_last=False)
        lengths = self.lengths if self.total_length or self.micro_total_length else None
        if isinstance(self._examples, LazyExamples):
            yield from Plan(self._examples.data, lengths, limit, False, draw).in_order()
        else:
            assert lengths is None or isinstance(lengths, np.ndarray)
            order = np.arange(self.examples)
            for start, stop in edges_within(order, lengths, limit):
                yield Planned(order[start:stop], None if lengths is None else lengths[start:stop], stop)

    def _kept(self, batches: Iterator[Planned], limit: Limit) -> Iterator[Planned]:
        if not limit.drop_last:
            return batches
        if self.examples < limit.size:
            raise UserError(
                f"drop_last leaves nothing: the data have {self.examples:,} examples, and a batch takes "
                f"{limit.size:,}; give a smaller size"
            )
        return (planned for planned in batches if len(planned.members) >= limit.size)

    def _compared(self, batches: Iterator[Planned], reader: Reader) -> Iterator[Planned]:
        if self._stream() is None:
            return batches
        first = next(batches, None)
        check_is_common(first.members if first else [], reader)
        return chain([first] if first else [], batches)

    def _micro_edges(self, planned: Planned, usual_size: int, reader: Reader) -> list[int]:
        micro_size = reader.micro_size if self.finds_micro_size else self.micro_size
        if self.micro_total_length and planned.lengths is not None:
            return edges_by_length(planned.lengths, self.micro_total_length, micro_size)
        return cut(len(planned.members), micro_size or usual_size)

    def _training_jobs(
        self, position: Position, limit: Limit, reader: Reader, latest: dict[tuple[int, Limit], Epoch | Plan]
    ) -> Iterator[Job]:
        offset, parts, workers = position.offset, position.workers, reader.workers
        grouping = Limit(*position.cut) if offset else limit  # type: ignore[arg-type]
        is_cut = self.micro_size or self.micro_total_length or self.finds_micro_size
        is_whole = parts == workers.count == 1 and not is_cut and limit.size != 1
        for number in count(position.epoch):
            draw = Draw(reader.seed, number)
            if (number, grouping) not in latest:
                latest.clear()
                latest[number, grouping] = self._plan(grouping, draw)
            batches = self._kept(latest[number, grouping].planned(offset, limit), limit)
            if number == position.epoch:  # later epochs begin while loading ahead, which is no time for a collective
                batches = self._compared(batches, reader)
            if (coming := next(batches, None)) is None and not offset:
                return
            if coming is None and self._stream() is not None and not limit.drop_last:
                raise shrunk(f"{offset:,} examples")
            while (planned := coming) is not None:
                coming, members = next(batches, None), planned.members
                if is_whole:
                    micro_batches = [MicroBatch(0, len(members), members)]
                else:
                    edges = self._micro_edges(planned, -(-(limit.size or len(members)) // parts), reader)
                    micro_batches = [
                        MicroBatch(place, edges[place + 1] - edges[place], members[edges[place] : edges[place + 1]])
                        for place in range(workers.rank, len(edges) - 1, workers.count)
                    ]
                if coming is None:
                    after, epochs = Position(number + 1, 0, parts, grouping), number + 1.0
                else:
                    after, epochs = Position(number, planned.stop, parts, grouping), number + self._part(planned.stop)
                indices = members if isinstance(members, np.ndarray) else [item.number for item in members]
                yield Job(Share(micro_batches, after, epochs, indices), draw)
            offset, grouping = 0, limit

    def _part(self, examples: int) -> float:
        """Return how much of an epoch these examples are, given that more follow. A stream's length may be a guess."""
        return 0.0 if self.examples == UNKNOWN else examples / max(self.examples, examples + 1)


def resized(batches: Batches, size: int | None, micro_size: int | Literal["auto"] | None) -> Batches:
    """Return the same data in batches of other sizes. A size that is None stays as it is."""
    other = copy.copy(batches)
    if size is not None:
        other.size, other.total_length = size, None
    if micro_size is not None:
        other.finds_micro_size, other.micro_size = (True, None) if micro_size == "auto" else (False, micro_size)
    return other


def _fetcher_of(data: Any, collate: Collate | None, measures_late: bool) -> Fetcher:
    if isinstance(data, Lazy):
        return LazyExamples(data, collate)
    if is_indexable(data):
        if measures_late:
            if hasattr(data, "get_batch"):
                raise UserError("a data set with get_batch gives no single example to measure; give lengths as a list")
            return LazyExamples(Indexed(examples_of(data)), collate)
        columns = columns_in(data) if collate is None else None
        return examples_of(data, collate) if columns is None else columns
    kind = type(data).__name__
    if isinstance(data, str | bytes | os.PathLike):
        raise UserError(
            f"Batches cannot index a {kind}; to read files, pass sw.Shards(files) or sw.Tokens(files, length)"
        )
    if isinstance(data, DataLoader | Source):
        raise UserError(f"a {kind} gives batches, not examples; pass it straight to the trainer")
    if not isinstance(data, Iterable) or isinstance(data, Set):
        raise UserError(
            f"Batches cannot index a {kind}; give it tensors, arrays, a map-style data set, "
            "or an iterable of examples in a fixed order"
        )
    return LazyExamples(Stream(data), collate)


def _let_go(plan: Epoch | Plan, offset: int) -> None:
    if isinstance(plan, Plan):
        plan.data.passed(plan.draw.epoch, plan.first_needed(offset))


def _each_checksum(identity: Identity) -> list[str]:
    joined = str(identity.get("checksums", ""))
    return [joined[start : start + 8] for start in range(0, len(joined), 8)]


def _check_lengths(lengths: Any, examples: int) -> Lengths:
    if isinstance(lengths, str) or callable(lengths):
        return lengths  # type: ignore[no-any-return]
    if examples == UNKNOWN:
        raise UserError("an iterable's lengths cannot be listed in advance; give a function, as in lengths=len")
    array = np.asarray(lengths.cpu() if isinstance(lengths, torch.Tensor) else lengths)
    if array.shape != (examples,) or array.dtype.kind not in "iu" or array.min() < 0:
        raise UserError(
            f"lengths has shape {array.shape} and type {array.dtype}; "
            f"give one whole number from 0 up for each of the {examples} examples"
        )
    return array.astype(np.int64)
