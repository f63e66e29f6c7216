"""When a loop has to save and to end, and how long it can go on without asking."""

import math
from collections.abc import Sequence
from time import perf_counter

from samplewise.clock import Clock, Span, parse_limits
from samplewise.engine.context import Context
from samplewise.engine.persistence.state import RunState
from samplewise.parallel.votes import OUT_OF_TIME, SAVE, STOP

_REDRAW_SECONDS = 0.2


class Agenda:
    def __init__(
        self, context: Context, state: RunState, until: str | Span, save_every: str | Span, periods: Sequence[Span]
    ) -> None:
        self._state, self._limits = state, parse_limits(until)
        self._votes, self._leads = context.votes, context.workers.is_leader
        self._save_every = Span.parse(save_every, "checkpoint_every", zero=False)
        self._periods = [period for period in (*periods, self._save_every) if period.unit != "seconds"]
        self._clock_limits = [limit for limit in self._limits if limit.unit != "seconds"]
        self._time_limit = min((limit.amount for limit in self._limits if limit.unit == "seconds"), default=math.inf)
        self._save_seconds = self._save_every.amount if self._save_every.unit == "seconds" else math.inf
        self.counts_samples = any(span.unit == "samples" for span in (*self._periods, *self._limits))
        self.until = " or ".join(map(str, self._limits))
        self.saved_at = self._drawn_at = perf_counter()
        self.horizon: tuple[float, ...] = Clock()
        """Nothing is due until the clock has reached this in some unit, or `perf_counter` has reached `wake_at`."""
        self.wake_at = 0.0

    def look_ahead(self) -> None:
        horizon = dict.fromkeys(Clock._fields, math.inf)
        coming = [Span((span.periods(self._state.clock) + 1) * span.amount, span.unit) for span in self._periods]
        for span in (*coming, *self._clock_limits):
            horizon[span.unit] = min(horizon[span.unit], span.amount * (1 - 1e-6) - 1e-6)  # too early costs nothing
        self.horizon = tuple(horizon.values())
        out_of_time = perf_counter() + self._time_limit - self._state.stopwatch.total
        self.wake_at = min(self._drawn_at + _REDRAW_SECONDS, self.saved_at + self._save_seconds, out_of_time)

    def vote(self) -> None:
        """Only the leader watches the time, since its stopwatch is the one that is saved."""
        if self._leads:
            self._votes.requests |= OUT_OF_TIME * (self._state.stopwatch.total >= self._time_limit)
            self._votes.requests |= SAVE * (perf_counter() - self.saved_at >= self._save_seconds)

    def ending(self) -> str | None:
        """Return the status to end with, if the end has come."""
        if any(limit.reached(self._state.clock) for limit in self._clock_limits):
            return "finished"
        votes = self._votes.agreed()
        return "stopped early" if votes & STOP else "out of time" if votes & OUT_OF_TIME else None

    def wants_save(self, before: Clock) -> bool:
        by_clock = self._save_every.unit != "seconds" and self._save_every.crossed(before, self._state.clock)
        return by_clock or bool(self._votes.agreed() & SAVE)

    def wants_redraw(self) -> bool:
        if is_due := perf_counter() - self._drawn_at >= _REDRAW_SECONDS:
            self._drawn_at = perf_counter()
        return is_due

    def share_done(self) -> float:
        return min(1.0, max(limit.fraction(self._state.clock, self._state.stopwatch.total) for limit in self._limits))
