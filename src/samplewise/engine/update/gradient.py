"""The whole batch's gradient, and whether it is fit to step on."""

import math
from dataclasses import dataclass

from samplewise.engine.update.work import Outcome
from samplewise.objective.totals import LOSS, Sums


@dataclass(slots=True)
class Gradient(Outcome):
    """Describes what `.grad` holds."""

    own_sums: Sums
    """Those of this worker alone."""
    norms: list[float]
    """By learner."""
    divisor: float
    """What the first term's total was divided by."""
    scale: float

    def factor(self, sums: Sums) -> float | None:
        """Return what turns `.grad` into the mean gradient of these samples, or None if there are none."""
        terms = sums.means.get(LOSS, ())
        if terms and terms[0].count:
            return self.divisor / terms[0].count / self.scale
        return 1 / self.scale if any(term.count for term in terms) else None


def find_culprit(sums: Sums, norms: float, spoiled_buffer: str | None) -> str | None:
    """Name the first thing that is not finite, if there is one."""
    all_sums = sums.samples
    for term in sums.means.get(LOSS, ()):
        all_sums += term.total + term.count
    if not math.isfinite(all_sums):
        return "loss"
    return "gradient" if not math.isfinite(norms) else spoiled_buffer and f"buffer {spoiled_buffer}"
