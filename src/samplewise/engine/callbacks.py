"""The callbacks that come with the engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from samplewise.clock import Span
from samplewise.data.source import check_size
from samplewise.engine.evaluation.goals import Goal
from samplewise.engine.loop.hooks import Callback
from samplewise.engine.trainer import Trainer
from samplewise.errors import UserError


class Every(Callback):
    """Call `function(trainer)` once per `period`."""

    def __init__(self, period: str | Span, function: Callable[[Trainer], object]) -> None:
        self.every = Span.parse(period, "period", wall_time=False, zero=False)
        self.function = function

    def on_period(self, trainer: Trainer) -> None:
        self.function(trainer)


class Histograms(Callback):
    """Log a histogram of each parameter and its latest gradient to TensorBoard, once per `period`."""

    def __init__(self, period: str | Span) -> None:
        self.every = Span.parse(period, "period", wall_time=False, zero=False)

    def on_period(self, trainer: Trainer) -> None:
        for name, parameter in trainer.model.named_parameters():
            trainer.log.histogram(f"weights/{name}", parameter)
            if parameter.grad is not None:
                trainer.log.histogram(f"gradients/{name}", parameter.grad)


class _Patience(Callback):
    """Counts the validations since the watched metric last improved by more than `min_delta`."""

    def __init__(self, patience: int, metric: str | None, min_delta: float) -> None:
        self.patience = check_size("patience", patience)
        self.goal = None if metric is None else Goal.parse(metric)
        self.min_delta = min_delta
        self.lowest_cost = math.inf
        self.waited = 0

    def runs_out(self, trainer: Trainer, metrics: Mapping[str, float]) -> bool:
        cost = (self.goal or trainer.goal).cost(metrics)
        if cost < self.lowest_cost - self.min_delta:
            self.lowest_cost, self.waited = cost, 0
        else:
            self.waited += 1
        return self.waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"lowest_cost": self.lowest_cost, "waited": self.waited}


class EarlyStopping(_Patience):
    """Stop after `patience` validations in a row with no improvement of `metric`, by default `fit`'s `best`."""

    def __init__(self, patience: int = 3, *, metric: str | None = None, min_delta: float = 0.0) -> None:
        super().__init__(patience, metric, min_delta)

    def on_validation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self.runs_out(trainer, metrics):
            trainer.stop()


class Plateau(_Patience):
    """Multiply every learner's `scale` by `factor` after `patience` validations in a row with no improvement."""

    def __init__(
        self,
        factor: float = 0.5,
        patience: int = 1,
        *,
        metric: str | None = None,
        min_delta: float = 0.0,
        min_scale: float = 0.0,
    ) -> None:
        if not 0 < factor < 1:
            raise UserError(f"factor={factor!r} would not lower the learning rate; give a number between 0 and 1")
        super().__init__(patience, metric, min_delta)
        self.factor = factor
        self.min_scale = min_scale

    def on_validation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self.runs_out(trainer, metrics):
            self.waited = 0
            for learner in trainer.learners:
                learner.scale = max(self.min_scale, learner.scale * self.factor)
