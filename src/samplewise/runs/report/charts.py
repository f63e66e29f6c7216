"""The geometry of a chart: its axes, and its curves as SVG paths."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import median
from typing import NamedTuple

from samplewise.runs.report.records import Points

LEFT, RIGHT, TOP, BOTTOM = 54, 348, 10, 190
"""The plot's edges, in a picture of 360 by 214."""
_MOST_DOTS = 40
_LARGEST = 1e300
"""Larger values count as infinite, so that the length of an axis is finite."""


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    def place(self, value: float, start: float, end: float) -> float:
        low, high, value = map(math.log10 if self.is_log else float, (self.low, self.high, value))
        return round(start + (value - low) / (high - low) * (end - start), 1)

    def labels(self, start: float, end: float) -> list[tuple[float, str]]:
        return [(self.place(tick, start, end), short(tick, digits=9)) for tick in self.ticks]


class Dot(NamedTuple):
    x: float
    y: float
    samples: float
    value: float


class Curve(NamedTuple):
    run: int
    split: str
    path: str
    dots: list[Dot]
    breaks: list[float]
    """The places at which the value was not finite."""
    last: float


class Chart(NamedTuple):
    title: str
    is_log: bool
    x_labels: list[tuple[float, str]]
    y_labels: list[tuple[float, str]]
    curves: list[Curve]


def chart(title: str, series: Mapping[tuple[int, str], Points], samples: float) -> Chart:
    """Lay out the points of each run and split, on an axis from 0 to `samples`."""
    values = [value for points in series.values() for _, value in points if _is_finite(value)] or [0.0]
    end = max(1, samples, *(x for points in series.values() for x, _ in points))
    across = Axis(0, end, [tick for tick in linear_axis(0, end).ticks if tick <= end])
    up = log_axis(min(values), max(values)) if _needs_log(values) else linear_axis(min(values), max(values))
    curves = [_curve(run, split, points, across, up) for (run, split), points in series.items()]
    return Chart(title, up.is_log, across.labels(LEFT, RIGHT), up.labels(BOTTOM, TOP), curves)


def linear_axis(low: float, high: float) -> Axis:
    """Return an axis between round numbers.

    >>> linear_axis(0.13, 0.92).ticks
    [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]
    """
    if high - low <= max(abs(high) * 1e-5, 1 / _LARGEST):
        margin = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1.0
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    ticks = [float(f"{n * step:.9g}") for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis(ticks[0], ticks[-1], ticks)


def log_axis(low: float, high: float) -> Axis:
    """Return an axis with ticks at powers of ten, and between them where there is room.

    >>> log_axis(0.02, 2.3).ticks
    [0.03, 0.1, 0.3, 1.0]
    """
    low, high = low / 1.2, high * 1.2
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [float(f"{digit}e{power}") for power in powers for digit in ((1, 3) if high / low < 1000 else (1,))]
    ticks = [tick for tick in ticks if low <= tick <= high]
    return Axis(low, high, ticks[:: math.ceil(len(ticks) / 7)], is_log=True)


def short(value: float, digits: int = 4) -> str:
    """Return a number in few characters.

    >>> [short(value) for value in (0.123456, 2500, 60_000, 1.5e6, 3e-5, math.nan)]
    ['0.1235', '2.5k', '60k', '1.5M', '3e-5', 'not finite']
    """
    if not math.isfinite(value):
        return "not finite"
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.{digits}g}{letter}"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+", "e")


def _is_finite(value: float) -> bool:
    return abs(value) < _LARGEST


def _needs_log(values: Sequence[float]) -> bool:
    """Say whether a linear axis would press most of the points against its floor."""
    return min(values) > 1 / _LARGEST and median(values) < max(values) / 8


def _curve(run: int, split: str, points: Points, across: Axis, up: Axis) -> Curve:
    pieces, dots, breaks = [], [], set()
    for is_finite, stretch in groupby(points, lambda point: _is_finite(point[1])):
        if is_finite:
            placed = [Dot(across.place(x, LEFT, RIGHT), up.place(y, BOTTOM, TOP), x, y) for x, y in stretch]
            # The closing step of no length shows a lone point.
            pieces.append("M" + " ".join(f"{dot.x:g},{dot.y:g}" for dot in _extremes(placed)) + "h0")
            dots += placed
        else:
            breaks |= {float(round(across.place(x, LEFT, RIGHT))) for x, _ in stretch}
    return Curve(run, split, "".join(pieces), dots if len(dots) <= _MOST_DOTS else [], sorted(breaks), points[-1][1])


def _extremes(dots: list[Dot]) -> Iterator[Dot]:
    """Keep the highest and the lowest point in each column of pixels: a long run stays small, and keeps its spikes."""
    for _, group in groupby(dots, lambda dot: int(dot.x)):
        column = list(group)
        yield from sorted({min(column, key=lambda dot: dot.value), max(column, key=lambda dot: dot.value)})
