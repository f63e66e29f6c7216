"""Callbacks, and how a loop calls them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samplewise import seeds
from samplewise.clock import Clock, Span
from samplewise.engine.context import Context
from samplewise.engine.persistence.state import RunState
from samplewise.errors import UserError


class Callback:
    """Override what you need. Callbacks run on every worker, and `trainer.log` writes on one.

    The generators are seeded from the step before each call, and `state_dict` is checkpointed.
    """

    every: str | Span | None = None
    """The period of `on_period`."""

    def on_start(self, trainer: Any) -> None:
        """Called before the loop's first step, in a resumed run too, when its state has been restored."""

    def on_report(self, trainer: Any, split: str, metrics: Mapping[str, float]) -> None:
        """Called with each line of the log: the training reports, the validations, and what `log.scalars` is given."""

    def on_checkpoint(self, trainer: Any, path: Path) -> None:
        """Called on the leader alone, soon after a checkpoint's folder is whole on the disk."""

    def on_period(self, trainer: Any) -> None:
        """Called after each step that completes a period."""

    def on_validation(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called after each periodic validation."""

    def on_end(self, trainer: Any) -> None:
        """Called when the loop reaches its end, after the last validation and before the last checkpoint."""

    def on_failure(self, trainer: Any, error: BaseException) -> None:
        """Called when an error, a signal or a `break` ends the loop. The other workers may be gone by then."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Hooks:
    """The callbacks of one loop. `trainer` is only handed on to them."""

    def __init__(self, callbacks: Sequence[Callback], trainer: object, context: Context, state: RunState) -> None:
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise UserError(f"{callback!r} is not a callback; write sw.Every('100 steps', function)")
        self._trainer, self._context, self._state = trainer, context, state
        self._is_reporting = False
        self.periods = [
            (Span.parse(callback.every, "every", wall_time=False, zero=False), callback)
            for callback in callbacks
            if callback.every is not None
        ]
        # Named by class, so that adding one of another class does not mix up their saved states.
        seen: Counter[str] = Counter()
        self.by_name: dict[str, Callback] = {}
        for callback in callbacks:
            kind = type(callback).__name__
            self.by_name[f"{kind}{seen[kind]}"] = callback
            seen[kind] += 1

    def listeners(self, hook: str) -> list[Callback]:
        """Return the callbacks that override this method."""
        methods = ((callback, getattr(callback, hook)) for callback in self.by_name.values())
        return [each for each, method in methods if getattr(method, "__func__", None) is not getattr(Callback, hook)]

    def call(self, hook: str, *arguments: object, among: Sequence[Callback] | None = None) -> bool:
        """Say whether any callback has run."""
        callbacks = self.listeners(hook) if among is None else among
        for callback in callbacks:
            with seeds.preserved(self._context.device):
                self._context.seeder(seeds.Purpose.CALLBACK, self._state.clock.steps)
                getattr(callback, hook)(self._trainer, *arguments)
        return bool(callbacks)

    def call_periodic(self, before: Clock) -> bool:
        due = [callback for period, callback in self.periods if period.crossed(before, self._state.clock)]
        return self.call("on_period", among=due)

    def report(self, split: str, metrics: Mapping[str, float]) -> None:
        if not self._is_reporting:  # a line that `on_report` logs itself would come back to it without end
            self._is_reporting = True
            try:
                self.call("on_report", split, dict(metrics))
            finally:
                self._is_reporting = False
