"""The trainer."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from samplewise import seeds
from samplewise.clock import Clock, Span, parse_limits
from samplewise.data.iterables import as_micro_batch, as_source
from samplewise.data.source import check_size
from samplewise.engine import evaluation, votes
from samplewise.engine.buffers import Buffers
from samplewise.engine.callbacks import Callback
from samplewise.engine.context import Context
from samplewise.engine.goals import Goal
from samplewise.engine.log import Log
from samplewise.engine.loop import Loop
from samplewise.engine.metrics import Metrics
from samplewise.engine.phase import Learners, Phase
from samplewise.engine.precision import Precision
from samplewise.engine.reports import Reports
from samplewise.engine.saving import Saver, Stateful
from samplewise.engine.stepper import Stepper
from samplewise.errors import UserError
from samplewise.learners.units import HalfLife, half_life
from samplewise.parallel.process import current_workers, settle
from samplewise.runs.folder import RunFolder
from samplewise.runs.weights import load_weights


class Trainer:
    """Trains `model` on `objective(model, batch)` with one or more learners, or in `phases`.

    If `run_dir` holds a checkpoint, the trainer starts from it; the last `keep` and the best are kept there.
    `average` is the half-life of a moving average of the weights, which evaluation and the saved model use.
    `state` names objects with `state_dict` and `load_state_dict` to checkpoint, per worker. `epoch_size`
    is the examples in an epoch, for data that cannot tell. `compile` is True for `torch.compile`, or
    "graphs" for CUDA graphs. With no learner, a trainer only evaluates and predicts.

    On several workers, all of them call each method, in the same order.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Callable[..., Any] | None = None,
        learner: Learners = (),
        *,
        phases: Sequence[Phase] = (),
        run_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        device: str | torch.device | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        compile: bool | Literal["graphs"] = False,
        state: Mapping[str, Stateful] | None = None,
        epoch_size: int | None = None,
        average: str | Span | HalfLife | None = None,
        keep: int = 3,
    ) -> None:
        if phases and (objective is not None or learner != ()):
            raise UserError("give either an objective with its learners, or phases=, and not both")
        if compile not in (False, True, "graphs"):
            raise UserError(f"compile={compile!r} is unknown; write True, False or 'graphs'")
        _check_model(model)
        self.seed, self.device = settle(seed, device)
        self.model = model.to(self.device)
        self.workers = current_workers()
        context = Context(
            model, Buffers(model), self.workers, self.device, Precision(precision, self.device), self.seed
        )
        self._stepper = Stepper(
            context,
            phases if objective is None else [Phase("", objective, learner)],
            compile,
            None if epoch_size is None else check_size("epoch_size", epoch_size),
            average if average is None or isinstance(average, HalfLife) else half_life(average),
        )
        self.learners = self._stepper.learners
        for each in self.learners:
            if self.device.type != "cpu" and each.optimizer.state:  # Adagrad made its state before the model moved
                each.optimizer.load_state_dict(each.optimizer.state_dict())
        self.folder = None if run_dir is None else RunFolder(run_dir, check_size("keep", keep))
        self._saver = Saver(self._stepper, self.folder, state or {})
        self.resumed = self._saver.resume()
        """Whether this trainer started from a checkpoint."""
        if self.folder is not None and not self.resumed and not self.learners:
            raise UserError(f"{run_dir} holds no checkpoint to evaluate; check the path, or pass a learner to train")
        self.log = Log(self._stepper, self.folder)
        self.goal = Goal("loss", 1)
        """The validation metric that picks the best checkpoint."""
        self._reports = Reports(self._stepper, self._saver, self.log)
        self._loop: Loop | None = None

    @property
    def clock(self) -> Clock:
        return self._stepper.clock

    def fit(
        self,
        data: Any,
        *,
        until: str | Span,
        validation: Any = None,
        validate_every: str | Span = "1 epoch",
        best: str | None = None,
        checkpoint_every: str | Span = "5 min",
        report_every: str | Span = "100 steps",
        callbacks: Sequence[Callback] = (),
    ) -> dict[str, float]:
        """Train until the whole run has reached `until`, then validate and save. Return the last metrics.

        `data` and `validation` are `Batches`, `Streams`, a `DataLoader` or an iterable of batches. `best` names
        the metric that picks the best checkpoint, as in "accuracy" or "min spread"; by default it is the loss.
        """
        self._check_can_train()
        source = as_source(data)
        loop = Loop(self, self._stepper, self._saver, self._reports, until, checkpoint_every, callbacks)
        self._reports.every = Span.parse(report_every, "report_every", wall_time=False, zero=False)
        validate = None if validation is None else partial(self.evaluate, as_source(validation))
        self._plan_validation(loop, validate, validate_every, best, callbacks)
        with self._in_loop(loop, "fit"), seeds.preserved(self.device), torch.enable_grad():
            loop.fit(source)
        return dict(self._saver.standing.validation or self._saver.standing.training)

    def step(self, *micro_batches: Any, phase: str | None = None) -> Mapping[str, float]:
        """Make one step on this worker's micro-batches, which may be none, and return the whole batch's metrics.

        For the same run on any number of workers, each passes `all_micro_batches[rank::count]`.
        """
        self._check_can_train()
        self._saver.hold()
        if self._loop is None:
            self._saver.driver = "script"
        rank, count, before = self.workers.rank, self.workers.count, self.clock
        numbered = [
            as_micro_batch(rank + count * index, batch, self.device) for index, batch in enumerate(micro_batches)
        ]
        with seeds.preserved(self.device), torch.enable_grad():
            self._stepper.step(numbered, phase=phase)
        if self._reports.every.crossed(before, self.clock):
            self._reports.write()
        return Metrics(self._stepper.latest)

    def rounds(
        self,
        *,
        until: str | Span,
        validation: Callable[[], Mapping[str, float]] | None = None,
        validate_every: str | Span = "1 epoch",
        best: str | None = None,
        checkpoint_every: str | Span = "5 min",
        callbacks: Sequence[Callback] = (),
    ) -> Iterator[Clock]:
        """Drive your own loop: `for clock in trainer.rounds(until=...)`, with calls of `step` inside.

        Between rounds it does what `fit` does between steps: validation, callbacks, checkpoints and signals.
        `validation` is a function that returns metrics, the same on every worker; it runs as in `evaluating`.
        """
        self._check_can_train()
        if self._stepper.epoch_size is None and any(limit.unit == "epochs" for limit in parse_limits(until)):
            raise UserError(
                f"until={until!r} would never come: your own loop has no epochs; pass epoch_size= to Trainer"
            )
        loop = Loop(self, self._stepper, self._saver, self._reports, until, checkpoint_every, callbacks)
        self._plan_validation(loop, validation, validate_every, best, callbacks)
        with self._in_loop(loop, "rounds"):
            self._saver.resume_rounds()
            yield from loop.rounds()

    def stop(self) -> None:
        """End the running `fit` or `rounds` after this step, as early stopping does. Any one worker may ask."""
        if self._loop is not None:
            self._loop.wishes |= votes.STOP

    def save(self) -> None:
        """Write a checkpoint, with the caller's random generators and `state`, and wait until it is on disk.

        Inside `fit` or `rounds`, it is written once the step or round, and its callbacks, are over.
        """
        if self.folder is None:
            raise UserError("there is nowhere to save; pass run_dir= to Trainer")
        if self._loop is not None:
            self._loop.wishes |= votes.SAVE
        else:
            self._saver.publish(self._saver.save())

    def load_best(self) -> None:
        """Take the weights of the best checkpoint, in place of the last ones and of their moving average."""
        if self.folder is None:
            raise UserError("no best weights were kept; pass run_dir= to Trainer")
        load_weights(self.model, self.folder.path)
        if self._stepper.average is not None:
            self._stepper.average.mass = 0.0

    def evaluate(self, data: Any, *, phase: str | None = None) -> dict[str, float]:
        """Return the exact metrics over all of `data`, of every phase or of the one named."""
        updates = self._stepper.updates if phase is None else self._stepper.select(phase)
        if not updates:
            raise UserError("there is nothing to evaluate; pass an objective to Trainer")
        objectives = {update.prefix: update.objective for update in updates}
        with self.evaluating():
            return evaluation.evaluate(self._stepper.context, objectives, as_source(data), self.clock)

    def predict(self, data: Any, function: Callable[[Any, Any], Any] = evaluation.call_model) -> Any:
        """Return `function(model, batch)` for all of `data`, joined in input order, on the CPU of every worker."""
        context = self._stepper.context
        with self.evaluating():
            return evaluation.predict(context, context.precision.autocast(function), as_source(data))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Use the model as `evaluate` does: in eval mode, without gradients, and with the averaged weights.

        Afterwards the model and the random generators are as they were.
        """
        with (
            seeds.preserved(self.device),
            self._stepper.weights_for_use(),
            evaluation.evaluation_mode(self.model),
        ):
            yield

    @contextmanager
    def _in_loop(self, loop: Loop, driver: str) -> Iterator[None]:
        self._loop, self._saver.driver = loop, driver
        try:
            yield
        finally:
            self._loop, self._saver.has_looped = None, True

    def _plan_validation(
        self,
        loop: Loop,
        validate: Callable[[], Mapping[str, float]] | None,
        every: str | Span,
        best: str | None,
        callbacks: Sequence[Callback],
    ) -> None:
        period = Span.parse(every, "validate_every", wall_time=False, zero=False)
        self.goal = Goal.parse(best or f"min {self._stepper.updates[0].prefix}loss")
        if validate is not None:
            loop.validate_on(validate, period)
        elif best is not None or any(type(each).on_validation is not Callback.on_validation for each in callbacks):
            raise UserError("best=, early stopping and plateau decay watch the validation; pass validation= too")

    def _check_can_train(self) -> None:
        if not self.learners:
            raise UserError("there is nothing to train with; pass an objective and an optimizer or Learner to Trainer")


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(
            f"the model is a {type(model).__name__}; pass an nn.Module, such as an nn.ModuleDict of several"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UserError(f"the trainer shares out the work itself; pass the model without {type(model).__name__}")
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise UserError(f"{name} has no shape yet; call the lazy model once before building its optimizer")
