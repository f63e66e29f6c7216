"""One short run under set conditions, and what it leaves to compare."""

import copy
import inspect
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from samplewise.checking import arithmetic, feeds
from samplewise.checking.attributes import attributes_of
from samplewise.checking.repeats import Repeats, count_repeats
from samplewise.checking.watcher import Sightings, Watcher
from samplewise.clock import Clock
from samplewise.data.iterables import Iterated, as_source
from samplewise.engine.loop.hooks import Callback, Hooks
from samplewise.engine.trainer import Trainer
from samplewise.engine.update.phase import Learners, Phase
from samplewise.errors import Interrupted, UserError
from samplewise.objective.calling import with_counts
from samplewise.objective.coupled import WholeBatch

_ROUNDS = 2


@dataclass(frozen=True)
class Trial:
    steps: int
    scratch: Path
    """A folder that all trials share."""
    cut: Literal["whole", "split", "sliced"] = "split"
    """Sliced micro-batches are rows of the whole batch, and so keep its padding."""
    workers: int = 1
    half: Literal["first", "second"] | None = None
    """The first half stops midway, and the second goes on from its checkpoint."""
    in_eval_mode: frozenset[str] = frozenset()
    """The modules of these names are in eval mode."""
    draw: float | None = None
    """If given, it stands in for every random number."""
    in_float64: bool = True
    in_new_interpreter: bool = False


@dataclass
class Outcome:
    method: str
    first: dict[str, Tensor]
    last: dict[str, Tensor]
    """The parameters, by name."""
    metrics: list[dict[str, float]]
    """Those of each step."""
    buffers: dict[str, Tensor]
    seen: Sightings
    attributes: dict[str, Any]
    """What the user's objects held at the point where the two halves meet."""
    owns_order: bool
    drifts_by_design: list[str]
    """What lies outside the promise about workers."""
    untried: list[str]
    """The callbacks, learners and phases that never ran."""
    repeats: Repeats | None = None
    """For data whose order the engine does not own."""
    is_stream: bool = False


class Done(BaseException):
    """Ends a recipe's `train` once the trial is over, past any `except Exception` in it."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


Subject = Callable[[Trial], None]
"""Builds a `TrialTrainer`, and trains with it."""


class _Recorder(Callback):
    """Notes each step's metrics, and stops the first half as a preemption would, with no `on_end`."""

    every = "1 step"

    def __init__(self, on_start: Callable[[], None], stops_at: int | None) -> None:
        self.metrics: list[dict[str, float]] = []
        self._on_start, self._stops_at = on_start, stops_at

    def on_start(self, trainer: Trainer) -> None:
        self._on_start()

    def on_period(self, trainer: Trainer) -> None:
        self.metrics.append(trainer._reports.latest())
        if trainer.clock.steps == self._stops_at:
            signal.raise_signal(signal.SIGTERM)


class TrialTrainer(Trainer):
    """Cuts `fit` or `rounds` down to a trial, with no validation, and then raises `Done`.

    It takes `callbacks` when it is built, and ignores a recipe's, which draw pictures and print samples.
    """

    def __init__(
        self,
        trial: Trial,
        model: nn.Module,
        objective: Callable[..., Any] | None = None,
        learner: Learners = (),
        *,
        phases: Sequence[Phase] = (),
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        self._trial, self._is_in_rounds = trial, False
        phases = [*map(copy.copy, phases)] if objective is None else [Phase("", objective, learner)]
        self._roots: dict[str, Any] = {"model": model} | {type(each).__name__: each for each in callbacks}
        for phase in phases:
            self._roots[f"{phase.name}/objective".removeprefix("/")] = phase.objective
            phase.objective = self._watched(phase.objective)
        if trial.in_float64 and isinstance(model, nn.Module):
            learners = dict.fromkeys(each for phase in phases for each in phase.learners)
            arithmetic.widen(model, [getattr(each, "optimizer", each) for each in learners])
        folder = trial.scratch / ("halves" if trial.half else "run")
        fixed: dict[str, Any] = {"run_dir": folder, "device": "cpu", "precision": "fp32", "compile": False}
        fixed["shard"] = False  # it changes no result, and the comparisons need whole tensors
        super().__init__(model, phases=phases, **options | fixed)
        self._watcher, self._phases = Watcher(model), phases
        self._all_callbacks = callbacks
        watching = Hooks(callbacks, self, self._context, self._state).listeners("on_validation")
        self._callbacks = [each for each in callbacks if each not in watching]
        self._recorder = _Recorder(self._note_start, trial.steps // 2 if trial.half == "first" else None)

    def fit(self, data: Any, **ignored: Any) -> NoReturn:
        source, length = as_source(data), f"{self._trial.steps} steps"
        self._roots["data"] = feeds.data_set_of(data)
        with suppress(Interrupted):
            callbacks = [self._recorder, *self._callbacks]
            super().fit(feeds.for_trial(source, self._trial.cut), until=length, callbacks=callbacks)
        outcome = self._outcome(length, owns_order=not isinstance(source, Iterated))
        if not outcome.owns_order and self._trial.cut != "sliced" and not self._trial.half:
            outcome.repeats = count_repeats(source, self.seed, self.workers)
            outcome.is_stream = not isinstance(data, DataLoader | list) or isinstance(
                feeds.data_set_of(data), IterableDataset
            )
        raise Done(outcome)

    def rounds(self, **ignored: Any) -> Iterator[Clock]:
        wanted = _ROUNDS // 2 if self._trial.half else _ROUNDS
        never = "2B steps" if self._trial.half == "second" else "1B steps"  # a stopped run goes on only if it is raised
        self._is_in_rounds = True
        self._note_start()
        for number, clock in enumerate(super().rounds(until=never), start=1):
            yield clock
            if number == wanted:
                self._check_has_stepped()
                self.stop()
        raise Done(self._outcome(f"{wanted} rounds", owns_order=True))

    def step(self, *micro_batches: Any, phase: str | None = None) -> Any:
        if not self._is_in_rounds:
            raise UserError("a check cannot stop a hand-written training loop; put its steps inside trainer.rounds")
        metrics = super().step(*micro_batches, phase=phase)
        self._recorder.metrics.append(dict(metrics))
        return metrics

    def _watched(self, objective: Any) -> Any:
        if isinstance(objective, WholeBatch):
            return WholeBatch(partial(self._encode, objective.encode), partial(self._couple, objective.loss))
        if not callable(objective):
            return objective
        watched: Any = partial(self._call_objective, objective)
        watched.__signature__ = inspect.signature(objective.forward if isinstance(objective, nn.Module) else objective)
        counts = getattr(objective, "declared_counts", None)
        return watched if counts is None else with_counts(counts)(watched)

    def _call_objective(self, function: Callable[..., Any], model: nn.Module, batch: Any, **extras: Any) -> Any:
        returned = self._encode(function, model, batch, **extras)
        self._watcher.read(returned)
        return returned

    def _encode(self, function: Callable[..., Any], model: nn.Module, batch: Any, **extras: Any) -> Any:
        trial = self._trial
        for name in trial.in_eval_mode:
            model.get_submodule(name).training = False
        watches_draws = self.clock.steps < trial.steps
        with self._watcher.call(batch, watches_draws), arithmetic.altered(wide=trial.in_float64, draw=trial.draw):
            return function(model, arithmetic.widened(batch) if trial.in_float64 else batch, **extras)

    def _couple(self, loss: Callable[..., Any], *arguments: Any) -> Any:
        with arithmetic.altered(wide=self._trial.in_float64, draw=self._trial.draw):
            return loss(*arguments)

    def _note_start(self) -> None:
        # A callback may thaw any parameter.
        kept = self._context.inventory.parameters() if self._callbacks else self._context.inventory.trained()
        self._first = {parameter: parameter.detach().clone() for parameter in kept.values()}
        self._first_buffers = self._watcher.buffers()
        self._attributes = attributes_of(self._roots) if self._trial.half == "second" else {}

    def _outcome(self, length: str, owns_order: bool) -> Outcome:
        states = {parameter for learner in self.learners for parameter in learner.optimizer.state}
        trained = {
            name: p for name, p in self._context.inventory.parameters().items() if p.requires_grad or p in states
        }
        last = {name: parameter.detach().clone() for name, parameter in trained.items()}
        first = {name: self._first.get(parameter, last[name]) for name, parameter in trained.items()}
        return Outcome(
            method=f"{length} on the CPU{', in float64' * self._trial.in_float64}",
            first={name: each if each.shape == last[name].shape else last[name] for name, each in first.items()},
            last=last,
            metrics=self._recorder.metrics,
            buffers=self._watcher.buffers(),
            seen=self._watcher.sightings(self._first_buffers),
            attributes=attributes_of(self._roots) if self._trial.half == "first" else self._attributes,
            owns_order=owns_order,
            drifts_by_design=self._drifts_by_design(),
            untried=self._untried(),
        )

    def _untried(self) -> list[str]:
        periods = Hooks(self._callbacks, self, self._context, self._state).periods
        not_due = [each for period, each in periods if not period.crossed(Clock(), self.clock)]
        idle = [
            f"the callback {type(each).__name__}"
            for each in self._all_callbacks
            if each not in self._callbacks or each in not_due
        ]
        idle += [f"the learner of {type(each.optimizer).__name__}" for each in self.learners if not each.last_update]
        names = {name.rpartition("/")[0] for metrics in self._recorder.metrics for name in metrics}
        return idle + [f"the phase {phase.name!r}" for phase in self._phases if phase.name not in names]

    def _check_has_stepped(self) -> None:
        if not self.clock.steps:
            raise UserError("the first rounds made no step, so there is nothing to check; shorten their warm-up")

    def _drifts_by_design(self) -> list[str]:
        limited = [
            f"max_norm in {name}" for name, each in self.model.named_modules() if getattr(each, "max_norm", None)
        ]
        return limited + ["block momentum"] * any(each.sync.has_local_updates for each in self.learners)
