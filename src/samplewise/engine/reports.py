"""The periodic report on training."""

import time

from samplewise.clock import Span
from samplewise.engine.log import Log
from samplewise.engine.metrics import Tally
from samplewise.engine.saving import Saver
from samplewise.engine.stepper import Stepper


class Reports:
    """Logs the exact metrics since the last report, with each learner's latest rate and gradient norms."""

    def __init__(self, stepper: Stepper, saver: Saver, log: Log) -> None:
        self.every = Span(100, "steps")
        self._stepper = stepper
        self._saver = saver
        self._log = log
        self.restart_timer()

    def restart_timer(self) -> None:
        self._since = (time.perf_counter(), self._stepper.clock.samples)

    def pending(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for update in self._stepper.updates:
            metrics |= self._stepper.tallies[update.prefix].metrics(update.objective.formulas, update.prefix)
        return metrics

    def write(self) -> None:
        stepper, (then, samples) = self._stepper, self._since
        if metrics := self.pending():
            self._saver.standing.training = metrics
            if self._saver.folder is not None:
                speed = (stepper.clock.samples - samples) / (time.perf_counter() - then)
                spent = {f"{use}_seconds": seconds for use, seconds in self._saver.standing.time.items() if seconds}
                self._log.scalars(self._learners() | metrics, timing={"samples_per_second": speed, **spent})
        stepper.tallies = {prefix: Tally() for prefix in stepper.tallies}
        self.restart_timer()

    def _learners(self) -> dict[str, float]:
        stepper = self._stepper
        values: dict[str, float] = {}
        for update in stepper.updates:
            for number, learner in enumerate(update.learners):
                if learner.until is None or learner.is_active(stepper.clock) or len(stepper.learners) == 1:
                    own = f"learner{number}/" if len(update.learners) > 1 else ""
                    prefix = update.prefix + own if len(stepper.learners) > 1 else ""
                    values |= {prefix + name: float(value) for name, value in learner.last_update.items()}
        return values
