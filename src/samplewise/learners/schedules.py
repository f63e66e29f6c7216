"""Schedules: pure functions of the clock as it stands before a step.

Each takes `warmup`, a span over which the value rises in a straight line from zero.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from samplewise.clock import Clock, Span
from samplewise.errors import UserError

Schedule = Callable[[Clock], float]
Warmup = str | Span | None


def constant(value: float, *, warmup: Warmup = None) -> Schedule:
    return _scaled(value, lambda clock: 1.0, warmup)


def piecewise(value: float, changes: Mapping[str, float], *, warmup: Warmup = None) -> Schedule:
    """Start at `value`, and take each value of `changes` once its span has passed.

    >>> piecewise(0.1, {"10 epochs": 0.01, "20 epochs": 0.001})(Clock(epochs=12))
    0.01
    """
    pieces = [(Span.parse(at, "changes", wall_time=False), _number(to)) for at, to in changes.items()]
    if len({span.unit for span, _ in pieces}) > 1:
        raise UserError(f"changes={dict(changes)} mixes units, so it has no order; write them all in one")
    pieces.sort(key=lambda piece: piece[0].amount, reverse=True)
    first = _number(value)
    return _scaled(1.0, lambda clock: next((to for at, to in pieces if at.reached(clock)), first), warmup)


def step_decay(value: float, factor: float, *, at: Sequence[str | Span], warmup: Warmup = None) -> Schedule:
    """Multiply `value` by `factor` at each of the spans `at`.

    >>> step_decay(1.0, 0.5, at=["100 steps", "200 steps"])(Clock(steps=200))
    0.25
    """
    milestones = [Span.parse(span, "at", wall_time=False) for span in ([at] if isinstance(at, str) else at)]
    return _scaled(value, lambda clock: factor ** sum(span.reached(clock) for span in milestones), warmup)


def exponential(
    value: float, factor: float, *, every: str | Span, staircase: bool = False, warmup: Warmup = None
) -> Schedule:
    """Return `value * factor ** (t / every)`, with the exponent rounded down if `staircase`.

    >>> exponential(1.0, 0.25, every="2 epochs")(Clock(epochs=1))
    0.5
    """
    periods = _periods(every, staircase)
    return _scaled(value, lambda clock: math.pow(factor, periods(clock)), warmup)


def inverse_time(
    value: float, decay: float, *, every: str | Span, staircase: bool = False, warmup: Warmup = None
) -> Schedule:
    """Return `value / (1 + decay * t / every)`, with the quotient rounded down if `staircase`.

    >>> inverse_time(1.0, 0.5, every="1 epoch")(Clock(epochs=2))
    0.5
    """
    periods = _periods(every, staircase)
    return _scaled(value, lambda clock: 1 / (1 + decay * periods(clock)), warmup)


def inverse_sqrt(value: float, *, warmup: Warmup = None, after: str | Span | None = None) -> Schedule:
    """Return `value * sqrt(after / t)` once `after` has passed, which by default is the warm-up.

    >>> inverse_sqrt(1.0, warmup="100 steps")(Clock(steps=400))
    0.5
    """
    knee = Span.parse(after or warmup or "1 step", "after" if after else "warmup", wall_time=False, zero=False)
    return _scaled(value, lambda clock: 1 / math.sqrt(max(1.0, knee.fraction(clock))), warmup)


def linear(value: float, *, over: str | Span, final: float = 0.0, warmup: Warmup = None) -> Schedule:
    """Go from `value` to `final` in a straight line. The warm-up lies inside `over`, and may be a share of it.

    >>> linear(1.0, over="110 steps", warmup="10 steps")(Clock(steps=60))
    0.5
    >>> linear(1.0, over="200 steps", warmup="5%")(Clock(steps=5))
    0.5
    """
    return _annealed(value, final, over, warmup, lambda done: 1 - done)


def cosine(value: float, *, over: str | Span, final: float = 0.0, warmup: Warmup = None) -> Schedule:
    """Go from `value` to `final` along half a cosine. The warm-up lies inside `over`, and may be a share of it.

    >>> cosine(1.0, over="10 epochs", final=0.5)(Clock(epochs=5))
    0.75
    """
    return _annealed(value, final, over, warmup, lambda done: (1 + math.cos(math.pi * done)) / 2)


def _number(value: float) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise UserError(
            f"a schedule's value is a finite number, not {value!r}; "
            "for a rate per sample, wrap the whole schedule: sw.per_sample(sw.cosine(...))"
        )
    return value


def _periods(every: str | Span, staircase: bool) -> Schedule:
    period = Span.parse(every, "every", wall_time=False, zero=False)
    return period.periods if staircase else period.fraction


def _scaled(value: float, shape: Schedule, warmup: Warmup) -> Schedule:
    peak = _number(value)
    if warmup is None:
        return lambda clock: peak * shape(clock)
    rise = Span.parse(warmup, "warmup", wall_time=False)
    return lambda clock: peak * shape(clock) * min(1.0, rise.fraction(clock))


def _annealed(
    value: float, final: float, over: str | Span, warmup: Warmup, remaining: Callable[[float], float]
) -> Schedule:
    peak, last = _number(value), _number(final)
    whole = Span.parse(over, "over", wall_time=False, zero=False)
    if isinstance(warmup, str) and (percent := re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", warmup)):
        rise = Span(float(percent[1]) and whole.amount / (100 / float(percent[1])), whole.unit)
    else:
        rise = Span.parse(warmup or "0 steps", "warmup", wall_time=False)
    if rise.unit == whole.unit and rise.amount >= whole.amount:
        raise UserError(f"warmup={warmup!r} must end inside over={over!r}; shorten it")

    def schedule(clock: Clock) -> float:
        passed, warmups = whole.fraction(clock), rise.fraction(clock)
        if passed >= 1:
            return last
        if warmups < 1:
            return peak * warmups
        # The two spans may differ in unit, so the clock itself says what share of `over` the warm-up took.
        share = passed / warmups
        return last + (peak - last) * remaining((passed - share) / (1 - share))

    return schedule
