"""Loading the micro-batches that `Batches` has planned, in the way that suits the data."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

from samplewise.data import prefetch
from samplewise.data.collation import is_dropped
from samplewise.data.examples import Columns, Draw, Examples
from samplewise.data.lazy.base import Lazy, with_rows
from samplewise.data.lazy.fetching import LazyExamples
from samplewise.data.lazy.stream import Stream
from samplewise.data.processes import in_processes
from samplewise.data.source import MicroBatch, Reader, Share

_BURST_BYTES = 256 << 10

Fetcher = Columns | Examples | LazyExamples


class Job(NamedTuple):
    """What to load: a share whose micro-batches hold their members in place of data."""

    share: Share
    draw: Draw


def load_jobs(examples: Fetcher, jobs: Iterator[Job], reader: Reader, loaders: int) -> Generator[Share, None, None]:
    device = reader.device
    if isinstance(examples, LazyExamples) and isinstance(examples.data, Stream):
        examples = LazyExamples(Stream(()), examples.collate)  # the jobs hold the examples; a loader needs no stream
    load = partial(_load, examples)
    if loaders:
        shares = in_processes(load, jobs, loaders)
    elif isinstance(examples, LazyExamples) and examples.data.reads_files:
        shares = _after_reading_ahead(load, jobs, examples.data)
    elif isinstance(examples, Columns) and examples.fits(reader.room):
        shares = _from_the_device(examples, jobs, reader)
    elif isinstance(examples, Columns) and examples.is_mapped:
        shares = prefetch.in_thread(load, jobs)
    elif isinstance(examples, Columns):
        shares = _in_bursts(examples, jobs)
    else:
        shares = (load(job) for job in jobs)
    return shares if device.type == "cpu" else prefetch.on_device(shares, device)


def _load(examples: Fetcher, job: Job) -> Share:
    micro_batches, *rest = job.share
    loaded = []
    for place, _, members, batch in micro_batches:
        size, data = examples.fetch(members, job.draw)
        if isinstance(examples, Columns) or (size and not is_dropped(data)):
            loaded.append(MicroBatch(place, size, data, batch))
    return Share(loaded, *rest)  # type: ignore[arg-type]


def _after_reading_ahead(load: Callable[[Job], Share], jobs: Iterator[Job], data: Lazy) -> Generator[Share, None, None]:
    """Read the rows in a thread. Transforms stay in this one, whose generators they draw from."""

    def read(job: Job) -> Job:
        micro_batches = [each._replace(data=with_rows(data, each.data)) for each in job.share.micro_batches]
        return Job(job.share._replace(micro_batches=micro_batches), job.draw)

    with closing(prefetch.in_thread(read, jobs)) as read_jobs:
        yield from map(load, read_jobs)


def _from_the_device(columns: Columns, jobs: Iterator[Job], reader: Reader) -> Generator[Share, None, None]:
    """The data are copied there again for an epoch before which they may have changed."""
    marks = None
    for _, of_epoch in groupby(jobs, lambda job: job.draw.epoch):
        if marks != (marks := columns.edit_marks()) or reader.has_callbacks:
            load = partial(_load, columns.on(reader.device))
        yield from map(load, of_epoch)


def _in_bursts(columns: Columns, jobs: Iterator[Job]) -> Generator[Share, None, None]:
    """Load small batches several at a time, in one gather.

    A burst ends with its epoch, so that a callback may change the data between epochs.
    """
    examples = _BURST_BYTES // max(1, columns.bytes_each)
    while True:
        burst, room = [], examples
        for job in jobs:
            burst.append(job)
            room -= len(job.share.indices) if job.share.position.offset else examples
            if room <= 0:
                break
        if not burst:
            return
        members = [each.data for job in burst for each in job.share.micro_batches]
        loaded = iter(columns.fetch_each(members, burst[0].draw))
        for share, _ in burst:
            for place, (number, size, _, batch) in enumerate(share.micro_batches):
                share.micro_batches[place] = MicroBatch(number, size, next(loaded), batch)
        yield from [job.share for job in burst]
