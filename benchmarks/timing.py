"""Interleaved timing, peak memory, and tables."""

import contextlib
import io
import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

from benchmarks.contenders import now

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "samplewise.engine.trainer", "tensorboardX"])


def interleaved(functions, rounds):
    """Return each function's seconds per round, after one to warm up. A function may return when it ended."""
    seconds = {name: [] for name in functions}
    names = list(functions)
    for number in range(rounds + 1):
        for name in names[:: 1 if number % 2 else -1]:
            with contextlib.redirect_stderr(io.StringIO()):
                started = now()
                ended = functions[name]() or now()
            seconds[name].append(ended - started)
    return {name: values[1:] for name, values in seconds.items()}


def ratio(numerators, denominators):
    """Return the median of the ratios within rounds, and half their interquartile range."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(numerators, denominators, strict=True)], n=4)
    return middle, (high - low) / 2


def show_ratio(numerators, denominators):
    return "{:.2f} ± {:.2f}".format(*ratio(numerators, denominators))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=FORKS) as pool:
        return pool.submit(function, *arguments).result()


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
