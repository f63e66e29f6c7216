"""Bringing each read's current to one scale, since every pore has its own gain and offset."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAD_TO_DEVIATION = 1.4826
_OUTLIER = 3.5
_EXTREME = 2.0


def by_median(signal: np.ndarray) -> np.ndarray:
    """Return (x - median) / (1.4826 MAD). Where most samples are equal, their deviation stands in for the MAD.

    >>> by_median(np.array([7, 7, 7])).tolist()
    [0.0, 0.0, 0.0]
    """
    centred = signal.astype(np.float32)
    if len(centred):
        centred -= np.median(centred)
        centred /= _MAD_TO_DEVIATION * np.median(np.abs(centred)) or centred.std() or 1
    return centred


def by_range(signal: np.ndarray) -> np.ndarray:
    """Map the 1st and 99th percentiles to -2 and 2, leaving spikes and an open pore out of them.

    The median moves with a read's share of each base. Its extremes are those of the pore, whatever the sequence.

    >>> by_range(np.array([*range(101), 900]))[[1, 50, 99]].round(4).tolist()
    [-2.0, 0.0, 2.0]
    """
    scaled = by_median(signal)
    if len(scaled):
        low, high = np.percentile(scaled[np.abs(scaled) < _OUTLIER], [1, 99])
        scaled -= (low + high) / 2
        scaled /= (high - low) / (2 * _EXTREME) or 1
    return scaled


class Normalisation(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]
    gain_spread: float
    shift_spread: float
    """How much R9.4 reads still differ afterwards."""
    formula: str


NORMALISATIONS = {
    "median": Normalisation(by_median, 0.05, 0.05, "(x - median) / (1.4826 * median absolute deviation)"),
    "range": Normalisation(
        by_range,
        0.02,
        0.03,
        "4 * (x - low) / (high - low) - 2, where low and high are the 1st and 99th percentiles of the samples "
        "within 3.5 * 1.4826 median absolute deviations of the median",
    ),
}
