"""Forward and backward variables as float64 probabilities, rescaled at each frame.

That needs no logarithm or exponential in the inner loop. It loses the paths that are 1e-280 times as likely as the
best so far, and these matter only where the two passes have next to nothing in common. The kernels check for that.
"""

import numpy as np

from samplewise.recipes.basecaller.kernels.compiling import kernel

LEAST_OVERLAP = 1e-250
_NEGLIGIBLE = 1e-280
"""Smaller values become 0, since subnormal numbers are slow."""


@kernel
def rescale(values: np.ndarray) -> float:
    """Make `values` sum to 1, and return what they summed to."""
    total = 0.0
    for place in range(len(values)):
        total += values[place]
    for place in range(len(values)):
        value = values[place] * (1 / total)
        values[place] = 0.0 if value < _NEGLIGIBLE else value
    return total


@kernel
def overlap(before: np.ndarray, after: np.ndarray) -> float:
    total = 0.0
    for place in range(len(before)):
        total += before[place] * after[place]
    return total
