"""Intervals for the scores that an objective computes, from the same pass over the data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

import samplewise as sw

Groups = Sequence[Any] | np.ndarray | None
Metrics = dict[str, Any]
_ENDS = ("_low", "_high")


def bounds(
    name: str,
    totals: Tensor,
    counts: Tensor | None = None,
    *,
    groups: Groups | Callable[[Tensor], Groups] = None,
    marks: Tensor | None = None,
    most: float = math.inf,
    through: Callable[[float], float] = float,
) -> dict[str, Any]:
    """Return the metrics that give `sw.interval` over all the data. `totals` and `counts` have a row per example.

    `groups` names each example's group in the data's order, or is a function of all their `marks` that does.
    The score is `through` of the mean, as a perplexity is the exponential of a loss.
    """

    def end(metric: str, all_marks: Tensor, *rows: Tensor) -> float:
        names = groups(all_marks) if callable(groups) else groups
        return through(sw.interval(name, *rows, groups=names, most=most).get(metric, math.nan))

    rows = [totals if marks is None else marks, totals, *([] if counts is None else [counts])]
    return {name + suffix: sw.collected(partial(end, name + suffix), *rows) for suffix in _ENDS}


def with_bounds(
    objective: Callable[[Any, Any], Metrics], name: str, *, groups: Groups
) -> Callable[[Any, Any], Metrics]:
    """Return an objective that adds the `bounds` of its metric `name`, which says of each example if it is right."""

    def bounded(model: Any, batch: Any) -> Metrics:
        metrics = objective(model, batch)
        return metrics | bounds(name, metrics[name], groups=groups)

    return bounded


def loss_bounds(totals: Tensor, counts: Tensor, **options: Any) -> dict[str, Any]:
    """Return the `bounds` of a language model's loss, in nats, and of its perplexity."""
    perplexity = bounds("perplexity", totals, counts, through=lambda nats: math.exp(min(nats, 700)), **options)
    return bounds("loss", totals, counts, **options) | perplexity


def known(metrics: dict[str, float]) -> dict[str, float]:
    """Leave out the `bounds` of a score on one example, which has none. Rounding never puts a score outside its own."""
    kept = {name: value for name, value in metrics.items() if not (name.endswith(_ENDS) and math.isnan(value))}
    for name, score in metrics.items():
        for bound, choose in (f"{name}_low", min), (f"{name}_high", max):
            if bound in kept and math.isclose(kept[bound], score, rel_tol=1e-5):
                kept[bound] = choose(kept[bound], score)
    return kept


def stretches(rows: Tensor) -> np.ndarray:
    """Group the rows of a series or a running text, where neighbours err together, as batch means do.

    >>> import torch
    >>> stretches(torch.zeros(9)).tolist()
    [0, 0, 0, 1, 1, 1, 2, 2, 2]
    """
    return np.arange(len(rows)) * math.ceil(math.sqrt(len(rows))) // len(rows)


def median_interval(name: str, values: Sequence[float], *, least: float, most: float) -> dict[str, float]:
    """Return the values that enclose the median with 95% confidence. Of five or fewer, none do.

    >>> median_interval("identity", range(1, 101), least=0, most=1000)
    {'identity_low': 40, 'identity_high': 61}
    """
    rank = max(0, math.floor((len(values) + 1) / 2 - 0.98 * math.sqrt(len(values))))
    ordered = [least, *sorted(values), most]
    return {f"{name}_low": ordered[rank], f"{name}_high": ordered[-1 - rank]}
