"""Exact sums over micro-batches, and the metrics that follow from them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import add

from samplewise.engine.objective import Layout

Formulas = Mapping[str, Callable[..., float]]


def sum_rows(numbers: Sequence[float], layout: Layout, rows: int) -> list[float]:
    """Add up the `numbers` of several outputs: examples, samples, and a total and a count for each term."""
    width = 2 + 3 * sum([terms for _, _, terms in layout])
    sums = [0.0] * (2 + (width - 2) // 3 * 2)
    for start in range(0, rows * width, width):
        sums[0] += numbers[start]
        sums[1] += numbers[start + 1]
        slot = 2
        for term in range(start + 2, start + width, 3):
            sums[slot] += numbers[term] * numbers[term + 1]
            sums[slot + 1] += numbers[term + 2]
            slot += 2
    return sums


class Tally:
    """Running sums, kept apart by layout, since an objective may change its metrics between updates."""

    def __init__(self) -> None:
        self.sums: dict[Layout, list[float]] = {}

    def add(self, layout: Layout, sums: list[float]) -> None:
        known = self.sums.get(layout)
        self.sums[layout] = sums if known is None else list(map(add, known, sums))

    def metrics(self, formulas: Formulas, prefix: str = "") -> dict[str, float]:
        """Return each metric. One with no samples is NaN; a derived one needs its formula."""
        merged: dict[tuple[str, int], list[float]] = {}
        for layout, sums in self.sums.items():
            start = 2
            for name, place, terms in layout:
                pairs, known = sums[start : start + 2 * terms], merged.get((name, place), [])
                merged[name, place] = list(map(add, known, pairs)) if len(known) == len(pairs) else pairs
                start += 2 * terms
        metrics = {}
        for name, place in merged:
            if place == -1:
                metrics[prefix + name] = mean_of(merged[name, place])
            elif place == 0 and name in formulas:
                means = [mean_of(pairs) for (other, index), pairs in merged.items() if other == name and index >= 0]
                try:
                    metrics[prefix + name] = float(formulas[name](*means))
                except ZeroDivisionError:
                    metrics[prefix + name] = math.nan
        return metrics


def mean_of(pairs: Sequence[float]) -> float:
    """Return the sum of total / count over the terms that have samples."""
    quotients = [total / count for total, count in zip(pairs[::2], pairs[1::2], strict=True) if count]
    return sum(quotients) if quotients else math.nan


class Metrics(Mapping[str, float]):
    """The metrics of one step. They become floats when they are first read."""

    def __init__(self, parts: Sequence[tuple[str, Formulas, Layout, list[float]]]) -> None:
        self._parts = parts

    @cached_property
    def _values(self) -> dict[str, float]:
        tallies: dict[str, tuple[Formulas, Tally]] = {}
        for prefix, formulas, layout, sums in self._parts:
            tallies.setdefault(prefix, (formulas, Tally()))[1].add(layout, sums)
        values: dict[str, float] = {}
        for prefix, (formulas, tally) in tallies.items():
            values |= tally.metrics(formulas, prefix)
        return values

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
