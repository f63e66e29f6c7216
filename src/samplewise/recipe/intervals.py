"""How far a score on held-out examples may lie from the score on all such examples."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from samplewise.digests import spelling

_NORMAL = 1.96
_STUDENT = (12.706, 4.303, 3.182, 2.776)
"""The 97.5% quantiles of Student's t for 1 to 4 degrees of freedom."""


def interval(
    name: str,
    totals: Any,
    counts: Any = None,
    *,
    groups: Sequence[Any] | np.ndarray | None = None,
    most: float = math.inf,
) -> dict[str, float]:
    """Return `NAME_low` and `NAME_high`: a 95% interval for the score `sum(totals) / sum(counts)`.

    `totals` has a value for each example, such as its loss, or whether it is right. `counts` is 1 for each, or else
    such a thing as its number of words. Examples of one of the `groups` err together, so they count as one draw.
    Booleans, or zeros and ones, get Wilson's interval, which stays wide when all of a few examples are right. The rest
    get Student's, which ends at the `most` that the score can be.

    >>> {name: round(value, 2) for name, value in interval("accuracy", [True] * 10).items()}
    {'accuracy_low': 0.72, 'accuracy_high': 1.0}
    """
    totals = np.asarray(totals, np.float64)
    are_booleans = counts is None and bool(np.isin(totals, (0, 1)).all())
    counts = np.ones_like(totals) if counts is None else np.asarray(counts, np.float64)
    # Words that are all right have no variance, and the next example may still have a wrong one.
    are_booleans |= not totals.any() or bool((totals == counts).all())
    examples, is_signed = len(totals), bool((totals < 0).any())
    if groups is not None:
        # An example without a group is a group of its own. One group alone says nothing of how groups differ.
        plain = cache(spelling)
        names = [plain(str(each)) or f"\0{at}" for at, each in enumerate(groups)]
        distinct, group_of = np.unique(names, return_inverse=True)
        if len(distinct) > 1:
            totals, counts = np.bincount(group_of, totals), np.bincount(group_of, counts)
    draws = len(totals)
    if draws < (1 if are_booleans else 2) or not counts.sum():
        return {}
    score = totals.sum() / counts.sum()
    variance = draws / max(1, draws - 1) * np.square(totals - score * counts).sum() / counts.sum() ** 2
    if are_booleans:
        size = float(examples)
        if draws < examples:  # as many independent examples as would give this variance
            size = score * (1 - score) / variance * (_NORMAL / _student(draws - 1)) ** 2 if variance else draws
        low, high = _wilson(score, min(size, examples))
    else:
        reach = _student(draws - 1) * math.sqrt(variance)
        low, high = score - reach if is_signed else max(0, score - reach), min(most, score + reach)
    return {f"{name}_low": float(low), f"{name}_high": float(high)}


def _wilson(share: float, size: float) -> tuple[float, float]:
    weight = _NORMAL**2 / size
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0, (share + weight / 2 - reach) / (1 + weight)), min(1, (share + weight / 2 + reach) / (1 + weight))


def _student(freedom: int) -> float:
    """Beyond the table, the first terms of the quantile's series in 1 / freedom are right to 0.2%."""
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    return _NORMAL + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
