"""Timing the updates of a contender that has a process of its own.

Warming up can take minutes of one core. So on a GPU the contenders do that side by side, and are then timed in turn.
"""

import cProfile
import fcntl
import pstats
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from benchmarks.contenders import now
from benchmarks.timing import peak_megabytes

TURNS = Path(tempfile.gettempdir(), "samplewise-benchmark.lock")


class Timed(BaseException):
    """Ends the training from inside."""

    def __init__(self, seconds, megabytes):
        self.seconds, self.megabytes = seconds, megabytes


class Stopwatch:
    """Call it with the number of updates so far, at least at the end of each round of `updates`.

    `profile` is a file for the kernels of one more round, and for the Python calls of another.
    """

    def __init__(self, updates, warm_rounds, rounds, profile=None):
        self._updates, self._profile = updates, profile
        self._turns = TURNS.open("a") if torch.cuda.is_available() else None
        self._script = self._timing(warm_rounds, rounds)
        if self._turns:
            fcntl.flock(self._turns, fcntl.LOCK_SH)
        next(self._script)

    def __call__(self, done):
        if done % self._updates == 0:
            next(self._script)

    def _timing(self, warm_rounds, rounds):
        yield from range(warm_rounds)
        if self._turns:
            now()
            torch.cuda.empty_cache()
            fcntl.flock(self._turns, fcntl.LOCK_EX)
            yield
        marks = [now()]
        for _ in range(rounds):
            yield
            marks.append(now())
        seconds = statistics.median(end - start for start, end in pairwise(marks)) / self._updates
        megabytes = torch.cuda.max_memory_allocated() / 1e6 if self._turns else peak_megabytes()
        if self._profile:
            yield from self._profiling()
        self._give_way()
        raise Timed(seconds, megabytes)

    def _give_way(self):
        if self._turns:
            fcntl.flock(self._turns, fcntl.LOCK_UN)

    def _profiling(self):
        with cProfile.Profile() as calls:
            yield
            now()
        activity = ProfilerActivity.CUDA if self._turns else ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as kernels:
            yield
            now()
            self._give_way()
        with self._profile.open("w") as file:
            print(f"{self._updates} updates", file=file)
            print(
                kernels.key_averages().table("self_device_time_total", row_limit=40, max_name_column_width=110),
                file=file,
            )
            pstats.Stats(calls, stream=file).sort_stats("cumulative").print_stats(70)
