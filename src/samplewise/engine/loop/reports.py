"""The periodic report on training."""

import time
from collections.abc import Callable

from samplewise.clock import Span
from samplewise.engine.context import Context
from samplewise.engine.loop.log import Log
from samplewise.engine.loop.step import Step
from samplewise.engine.persistence.state import RunState
from samplewise.engine.update.update import Update
from samplewise.objective.totals import Sums


class Reports:
    """Logs the exact metrics since the last report, with each learner's latest rate and gradient norms."""

    def __init__(self, context: Context, state: RunState, step: Step, log: Log) -> None:
        self.every = Span(100, "steps")
        self.supplements: list[Callable[[], None]] = []
        """Each is called just before a report, to log more."""
        self._context, self._state, self._step, self.log = context, state, step, log
        self._speed = 0.0
        self.restart_timer()

    def restart_timer(self) -> None:
        self._since = (time.perf_counter(), self._state.clock.samples)

    def latest(self) -> dict[str, float]:
        """Return the metrics of the latest step."""
        return self._metrics(lambda update: Sums.of(sums for each, sums in self._step.latest if each is update))

    def pending(self) -> dict[str, float]:
        return self._metrics(lambda update: self._state.window.sums()[update.prefix])

    def speed(self) -> dict[str, float]:
        """Return the speed since the last report, and on a GPU the most memory that tensors have taken so far."""
        state, (then, samples) = self._state, self._since
        if state.clock.samples > samples:
            self._speed = (state.clock.samples - samples) / (time.perf_counter() - then)
        return {"samples_per_second": self._speed} | self._context.memory.peak()

    def write(self) -> None:
        state = self._state
        if metrics := self.pending():
            speed = self.speed()
            for supplement in self.supplements:
                supplement()
            state.window.reported = metrics
            spent = {f"{use}_seconds": seconds for use, seconds in state.stopwatch.spent.items() if seconds}
            self.log.scalars(self._learners() | metrics, timing=speed | spent)
        state.window.clear()
        self.restart_timer()

    def _metrics(self, sums_of: Callable[[Update], Sums]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for update in self._step.updates:
            metrics |= sums_of(update).metrics(update.objective.formulas, update.prefix)
        return metrics

    def _learners(self) -> dict[str, float]:
        state, values = self._state, dict[str, float]()
        for update in self._step.updates:
            for number, learner in enumerate(update.learners):
                if learner.until is None or learner.is_active(state.clock) or len(self._context.learners) == 1:
                    own = f"learner{number}/" if len(update.learners) > 1 else ""
                    prefix = update.prefix + own if len(self._context.learners) > 1 else ""
                    values |= {prefix + name: float(value) for name, value in learner.last_update.items()}
        return values
