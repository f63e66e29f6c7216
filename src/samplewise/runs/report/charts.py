"""Which curves share a chart, and which of their points go into the page. `charts.js` draws them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samplewise.runs.report.log import Curve
from samplewise.runs.report.records import Record

_OF_LEARNERS = ("lr", "decayed_lr", "gradient_norm", "clipped_gradient_norm")
_POINTS_PER_PAGE = 100_000
"""About 3.5 MB."""
_POINTS_PER_CURVE = 10_000
_LARGEST = 1e300
"""Larger values count as infinite, so that the length of an axis is finite."""


class Chart(NamedTuple):
    title: str
    is_log: bool
    curves: list[dict[str, Any]]


def sections(runs: Sequence[Record]) -> dict[str, list[Chart]]:
    """Return the charts under each heading. Training and validation share a metric's chart; other splits don't."""
    most = min(_POINTS_PER_CURVE, _POINTS_PER_PAGE // max(1, sum(len(run.curves) for run in runs)))
    charts: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for number, run in enumerate(runs):
        for (split, name), curve in run.curves.items():
            best = run.scores.steps if split == "validation" and run.scores and run.scores.is_best else None
            drawn = {"run": number, "split": split} | _points(curve, most, best)
            charts.setdefault((name, "" if split in ("train", "validation") else split), []).append(drawn)
    headed: dict[str, list[Chart]] = {"Metrics": [], "Learners and speed": []}
    validated_first = sorted(charts, key=lambda key: all(curve["split"] != "validation" for curve in charts[key]))
    for name, split in validated_first:
        heading = "Learners and speed" if split == "timing" or is_of_learner(name) else "Metrics"
        title = name if split in ("", "timing") else f"{name} ({split})"
        headed[heading].append(Chart(title, _needs_log(charts[name, split]), charts[name, split]))
    return headed


def is_of_learner(metric: str) -> bool:
    return metric.rpartition("/")[2] in _OF_LEARNERS


def outline(values: np.ndarray, most: int) -> np.ndarray:
    """Return the places of about `most` values that keep a curve's spikes: the extremes of each stretch, and its ends.

    >>> outline(np.array([1, 1, 9, 1, 1, 1, 0, 1, 1, 1]), 4).tolist()
    [0, 2, 5, 6, 9]
    """
    if len(values) <= most:
        return np.arange(len(values))
    length = math.ceil(len(values) / max(1, most // 2))
    stretches = np.pad(values, (0, -len(values) % length), mode="edge").reshape(-1, length)
    starts = length * np.arange(len(stretches))
    return np.unique([0, *(starts + stretches.argmin(1)), *(starts + stretches.argmax(1)), len(values) - 1])


def _points(curve: Curve, most: int, best_step: float | None) -> dict[str, Any]:
    is_finite = np.abs(curve.values) < _LARGEST
    finite, others = np.flatnonzero(is_finite), np.flatnonzero(~is_finite)
    best = finite[curve.steps[finite] == best_step][-1:]
    kept = np.union1d(finite[outline(curve.values[finite], most)], best)
    return {
        "points": _columns(curve, kept),
        "isThinned": len(kept) < len(finite),
        "best": _columns(curve, best),
        "notFinite": _columns(curve, others[outline(others, most // 20)]) | {"values": []},
    }


def _columns(curve: Curve, places: np.ndarray) -> dict[str, list[Any]]:
    def rounded(numbers: np.ndarray) -> list[float | None]:
        return [float(f"{number:.7g}") if math.isfinite(number) else None for number in numbers[places].tolist()]

    return {
        "steps": list(map(round, curve.steps[places].tolist())),
        "samples": list(map(round, curve.samples[places].tolist())),
        "seconds": rounded(curve.seconds),
        "values": rounded(curve.values),
    }


def _needs_log(curves: list[dict[str, Any]]) -> bool:
    """Say whether a linear axis would press most of the points against its floor."""
    values = [value for curve in curves for value in curve["points"]["values"]]
    return bool(values and min(values) > 1 / _LARGEST and np.median(values) < max(values) / 8)
