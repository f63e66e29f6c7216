"""`metrics.jsonl` as curves. A log may have millions of lines, so each one costs little more than its parsing."""

import math
from array import array
from collections import defaultdict
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import orjson

_LONGEST_LINE = 1 << 24
_SECONDS = "_seconds"
_CLOCK = 4
"""A row begins with its line's number, and its steps, samples and epochs. The metrics and timings follow."""

Numbers = dict[str, float]


class Curve(NamedTuple):
    steps: np.ndarray
    samples: np.ndarray
    seconds: np.ndarray
    """NaN in a log that has no times."""
    values: np.ndarray


class Line(NamedTuple):
    number: float
    clock: Numbers
    metrics: Numbers


class History(NamedTuple):
    curves: dict[tuple[str, str], Curve]
    """By split and metric. Speeds are under the split "timing"."""
    latest: dict[str, Line]
    """The last line of each split."""
    seconds: Numbers
    """The time so far, by what it was spent on."""
    damaged: list[int]
    """The numbers of the lines that cannot be read."""


class _Form(NamedTuple):
    """What the lines of one table have in common."""

    split: str
    metrics: tuple[str, ...]
    timings: tuple[str, ...]


def read_log(file: BinaryIO) -> History:
    tables, damaged = _tables(file)
    pieces: defaultdict[tuple[str, str], list[tuple[np.ndarray, int]]] = defaultdict(list)
    latest: dict[str, Line] = {}
    times, seconds = [np.array([[0, math.nan]])], {}
    for form, table in tables.items():
        timings = dict(zip(form.timings, range(_CLOCK + len(form.metrics), table.shape[1]), strict=True))
        spent = {name.removesuffix(_SECONDS): timings.pop(name) for name in form.timings if name.endswith(_SECONDS)}
        for column, name in enumerate(form.metrics, _CLOCK):
            pieces[form.split, name].append((table, column))
        for name, column in timings.items():
            pieces["timing", name].append((table, column))
        number, steps, samples, epochs, *values = last = table[-1].tolist()
        if form.split not in latest or number > latest[form.split].number:
            clock = {"steps": steps, "samples": samples, "epochs": epochs}
            latest[form.split] = Line(number, clock, dict(zip(form.metrics, values, strict=False)))
        if spent:
            if number > max(each[-1, 0] for each in times):
                seconds = {use: last[column] for use, column in spent.items()}
            columns = [spent["total"]] if "total" in spent else spent.values()
            times.append(np.column_stack([table[:, 0], sum(np.clip(table[:, each], 0, 1e15) for each in columns)]))

    # A line with no time of its own, such as a validation's, has that of the last line with one.
    timed = np.concatenate(times)
    timed_lines, timed_seconds = timed[timed[:, 0].argsort(kind="stable")].T
    curves, clocks = {}, {}
    for key, parts in pieces.items():
        shared = tuple(id(table) for table, _ in parts)  # the metrics of the same lines share their clock
        if shared not in clocks:
            numbers, steps, samples = np.concatenate([table[:, :3] for table, _ in parts]).T
            order = numbers.argsort(kind="stable")
            when = timed_seconds[np.searchsorted(timed_lines, numbers[order], side="right") - 1]
            clocks[shared] = order, steps[order], samples[order], when
        order, steps, samples, when = clocks[shared]
        curves[key] = Curve(steps, samples, when, np.concatenate([table[:, column] for table, column in parts])[order])
    return History(curves, latest, seconds, damaged)


def _tables(file: BinaryIO) -> tuple[dict[_Form, np.ndarray], list[int]]:
    """Return a table for each form of line, and the numbers of the damaged lines."""
    rows: defaultdict[tuple[str, tuple[str, ...], tuple[str, ...]], array[float]] = defaultdict(lambda: array("d"))
    damaged = []
    for number, text in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
        try:
            line = orjson.loads(text)
            clock, metrics, timing = line["clock"], line["metrics"], line.get("timing", {})
            steps, samples, epochs = clock["steps"], clock["samples"], clock["epochs"]
            if not (0 <= steps < 1e30 and 0 <= samples < 1e30 and 0 <= epochs < 1e30):
                raise ValueError(clock)
            row = [number, steps, samples, epochs, *metrics.values(), *timing.values()]
            numbers = rows[str(line["split"]), tuple(metrics), tuple(timing)]
            try:
                numbers.fromlist(row)  # all of the row, or nothing
            except TypeError:
                numbers.fromlist([math.nan if value is None else value for value in row])
        except (ValueError, TypeError, KeyError, AttributeError):
            # A last line that lacks its end is being written.
            if text.strip() and (text.endswith(b"\n") or len(text) == _LONGEST_LINE):
                damaged.append(number)
            if not text.endswith(b"\n"):
                break
    forms = {_Form(*form): numbers for form, numbers in rows.items() if numbers}
    widths = {form: _CLOCK + len(form.metrics) + len(form.timings) for form in forms}
    return {form: np.frombuffer(numbers).reshape(-1, widths[form]) for form, numbers in forms.items()}, damaged
