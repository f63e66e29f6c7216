"""Exact sums over micro-batches, and the metrics that follow from them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samplewise.errors import UserError
from samplewise.seeds import CPU
from samplewise.tensors import Number, start_reading


class Name(NamedTuple):
    """Names a mean: a metric, or one argument of a derived metric."""

    metric: str
    argument: int | None = None
    has_leaves: bool = False
    """Whether the terms are those of a traced scalar, which `ScalarReader.fold` has yet to compute."""


LOSS = Name("loss")

Layout = tuple[tuple[Name, int], ...]
"""The means that an objective returns, each with its number of terms."""
Terms = list[tuple[float, Number, Number]]
"""The weight, total and count of each term of a mean. A total may be a vector, which stands for its sum."""
Formulas = Mapping[str, Callable[..., float]]


@dataclass(slots=True)
class Sum:
    total: float = 0.0
    count: float = 0.0


@dataclass(slots=True)
class Sums:
    """Totals that have been read: a sum for each term of each mean."""

    examples: float = 0.0
    samples: float = 0.0
    means: dict[Name, list[Sum]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable["Sums"]) -> "Sums":
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Sums") -> None:
        self.examples += other.examples
        self.samples += other.samples
        for name, terms in other.means.items():
            known = self.means.setdefault(name, [])
            for place, term in enumerate(terms):
                if place == len(known):  # an objective may gain a term between updates
                    known.append(Sum())
                known[place].total += term.total
                known[place].count += term.count

    def metrics(self, formulas: Formulas, prefix: str = "") -> dict[str, float]:
        """Return each metric. One with no samples is NaN; a derived one needs its formula."""
        metrics = {}
        for metric, argument, _ in self.means:
            if argument is None:
                metrics[prefix + metric] = self.mean(Name(metric))
            elif argument == 0 and metric in formulas:
                means = [self.mean(name) for name in self.means if name.metric == metric and name.argument is not None]
                try:
                    metrics[prefix + metric] = float(formulas[metric](*means))
                except ZeroDivisionError:
                    metrics[prefix + metric] = math.nan
        return metrics

    def mean(self, name: Name) -> float:
        quotients = [term.total / term.count for term in self.means.get(name, ()) if term.count]
        return sum(quotients) if quotients else math.nan

    def pack(self, layout: Layout) -> list[float]:
        """Return numbers that workers can add up. One that has had no micro-batch gives zeros."""
        terms = chain.from_iterable(self.means.get(name) or [Sum()] * count for name, count in layout)
        return [self.examples, self.samples, *chain.from_iterable((term.total, term.count) for term in terms)]

    @classmethod
    def unpack(cls, layout: Layout, packed: Iterable[float]) -> "Sums":
        take = iter(packed).__next__
        return cls(take(), take(), {name: [Sum(take(), take()) for _ in range(count)] for name, count in layout})


class Totals:
    """What micro-batches have returned. It stays on the device, until `read` fetches all of it as one tensor."""

    __slots__ = ("_rows", "examples", "has_scalars", "states")

    def __init__(self) -> None:
        self.examples = 0
        self.has_scalars = False
        """Whether a scalar was among them, which has been taken for a mean over its micro-batch's examples."""
        self.states: dict[int, Any] = {}
        """What the objective carries over to the next batch, by micro-batch."""
        self._rows: list[tuple[int, Number, dict[Name, Terms]]] = []

    @property
    def layout(self) -> Layout:
        return _layout(self._rows[0][2]) if self._rows else ()

    def add(self, examples: int, samples: Number, means: dict[Name, Terms]) -> None:
        if self._rows and _layout(means) != self.layout:
            raise different_layouts(self.layout, _layout(means))
        self.examples += examples
        self._rows.append((examples, samples, means))

    def read(self, device: torch.device, *others: Sequence[Number]) -> tuple[list[Sums], Callable[[Tensor], Any]]:
        """Return the `rows`, and a function that gives the value of any tensor in `others` without another wait."""
        value = Tensor.tolist if device == CPU else start_reading([*self.numbers(), *chain(*others)])()
        return self.rows(value), value

    def start_reading(self, device: torch.device) -> Callable[[], list[Sums]]:
        """Return what waits for the `rows`, and gives them."""
        if device == CPU:
            rows = self.rows(Tensor.tolist)
            return lambda: rows
        arrival = start_reading(self.numbers())
        return lambda: self.rows(arrival())

    def rows(self, value: Callable[[Tensor], Any]) -> list[Sums]:
        """Return each micro-batch's sums."""
        # `isinstance(number, Tensor)` is slow when it is false, and most counts are plain integers.
        rows = []
        for examples, samples, means in self._rows:
            row = Sums(
                examples, samples if type(samples) is int or not isinstance(samples, Tensor) else value(samples), {}
            )
            for name, terms in means.items():
                known = row.means[name] = []
                for weight, total, count in terms:
                    total = value(total) if isinstance(total, Tensor) else total
                    count = count if type(count) is int or not isinstance(count, Tensor) else value(count)
                    known.append(Sum(weight * (sum(total) if type(total) is list else total) + 0.0, count + 0.0))
            rows.append(row)
        return rows

    def numbers(self) -> list[Number]:
        return [number for _, samples, means in self._rows for number in chain([samples], *chain(*means.values()))]

    def samples(self) -> list[Number]:
        return [samples for _, samples, _ in self._rows]

    def loss_terms(self) -> Terms:
        return [term for _, _, means in self._rows for term in means[LOSS]]


def _layout(means: dict[Name, Terms]) -> Layout:
    return tuple(zip(means, map(len, means.values()), strict=True))


def different_layouts(first: Layout, second: Layout) -> UserError:
    def show(layout: Layout) -> str:
        return ", ".join(f"{name.metric} ({n} term{'s' * (n > 1)})" for name, n in layout if not name.argument)

    return UserError(
        f"the objective returned [{show(first)}] for one micro-batch of a step and [{show(second)}] "
        "for another; give the same terms in the same order each time, with a count of zero for an absent one"
    )
