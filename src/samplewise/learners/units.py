"""Hyper-parameters that keep their meaning when the batch size changes."""

from dataclasses import dataclass

from samplewise.clock import Clock, Span
from samplewise.learners.schedules import Schedule


@dataclass(frozen=True)
class PerSample:
    rate: float | Schedule


@dataclass(frozen=True)
class HalfLife:
    span: Span

    def decay(self, size: Clock) -> float:
        """Return what is left of a memory after an update of this size."""
        return float(0.5 ** self.span.fraction(size))


def per_sample(rate: float | Schedule) -> PerSample:
    """A rate on the summed gradient: the optimizer gets `rate` times the update's samples."""
    return PerSample(rate)


def half_life(span: str | Span) -> HalfLife:
    """A momentum with unit gain, under which a gradient's weight halves with every `span`.

    >>> half_life("100 samples").decay(Clock(samples=200))
    0.25
    """
    return HalfLife(Span.parse(span, "half_life", wall_time=False, zero=False))
