"""The trainer. It alone reads the options, and builds each room's objects from them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from samplewise import capture, seeds
from samplewise.clock import Clock, Span, parse_limits
from samplewise.data.iterables import as_micro_batch, as_source
from samplewise.data.source import check_size
from samplewise.engine.context import Context
from samplewise.engine.cuda import layout, recurrent
from samplewise.engine.cuda.capturing import Capturing
from samplewise.engine.cuda.failures import explaining_errors
from samplewise.engine.cuda.memory import DeviceMemory
from samplewise.engine.cuda.update import CudaUpdate
from samplewise.engine.evaluation.average import MovingAverage
from samplewise.engine.evaluation.goals import Goal
from samplewise.engine.evaluation.scoring import Evaluator, call_model, evaluation_mode
from samplewise.engine.evaluation.validation import Validation
from samplewise.engine.evaluation.weights import WeightsForUse
from samplewise.engine.guards.draws import RoundDraws
from samplewise.engine.guards.guards import Guards
from samplewise.engine.guards.job import job_digest
from samplewise.engine.guards.modes import check_model, wake_trainable_parts
from samplewise.engine.inventory import Inventory
from samplewise.engine.loop.agenda import Agenda
from samplewise.engine.loop.hooks import Callback, Hooks
from samplewise.engine.loop.log import Log
from samplewise.engine.loop.loop import Loop
from samplewise.engine.loop.reports import Reports
from samplewise.engine.loop.step import Step
from samplewise.engine.persistence.resuming import Origin, Resumption, Stage
from samplewise.engine.persistence.saving import Saver
from samplewise.engine.persistence.state import RunState, Stateful
from samplewise.engine.update.phase import Learners, Phase, learners_by_phase
from samplewise.engine.update.precision import Precision, autocast_type
from samplewise.engine.update.update import Update
from samplewise.errors import UserError
from samplewise.learners.learner import Learner
from samplewise.learners.units import HalfLife, half_life
from samplewise.objective.calling import Objective
from samplewise.objective.scalars.reader import ScalarReader
from samplewise.parallel import votes
from samplewise.parallel.choice import choose_strategy
from samplewise.parallel.process import follows_script_seed, settle
from samplewise.parallel.sharded.options import Shard
from samplewise.products import Products
from samplewise.runs.folder import RunFolder
from samplewise.runs.reading import load_weights

Compile = bool | Literal["auto", "graphs", "max"]
_CAPTURING = {
    False: Capturing.NONE,
    True: Capturing.NONE,
    "auto": Capturing.WHERE_HARMLESS,
    "graphs": Capturing.WHOLE_BATCHES,
    "max": Capturing.ALL_THAT_CAN,
}


class Trainer:
    """Trains `model` on `objective(model, batch)` with one or more learners, or in `phases`.

    If `run_dir` holds a checkpoint, the trainer starts from it; the last `keep` and the best are kept there.
    Otherwise it starts from the whole state of `fork_from`, another run's folder or one of its checkpoints.
    `average` is the half-life of a moving average of the weights, which evaluation and the saved model use.
    `state` names generators, and objects with `state_dict` and `load_state_dict`, to checkpoint. `epoch_size`
    is the examples in an epoch, for data that cannot tell. `compile` is True for `torch.compile`,
    "graphs" for CUDA graphs, "auto" for those where they do no harm, or "max" for both. `shard` divides the model
    among the workers: True, the classes of its blocks, or a `Sharding`. With no learner, a trainer only evaluates and
    predicts.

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
        precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32",
        compile: Compile = False,
        state: Mapping[str, Stateful | torch.Generator] | None = None,
        epoch_size: int | None = None,
        average: str | Span | HalfLife | None = None,
        keep: int = 3,
        fork_from: str | os.PathLike[str] | None = None,
        shard: Shard = False,
    ) -> None:
        if phases and (objective is not None or learner != ()):
            raise UserError("give either an objective with its learners, or phases=, and not both")
        if compile not in (*_CAPTURING,):
            raise UserError(f"compile={compile!r} is unknown; write True, False, 'auto', 'graphs' or 'max'")
        check_model(model)
        epoch_size = None if epoch_size is None else check_size("epoch_size", epoch_size)
        decay = average if average is None or isinstance(average, HalfLife) else half_life(average)
        is_from_script, state = seed is None and follows_script_seed(), state or {}
        seed, self.device = settle(seed, device)
        seeder = seeds.Seeder(seed, self.device, [each for each in state.values() if isinstance(each, torch.Generator)])
        seeder.is_from_script = is_from_script
        phases = phases if objective is None else [Phase("", objective, learner)]
        by_phase = learners_by_phase(phases, model)
        self.model = model
        self.learners = list(dict.fromkeys(each for learners in by_phase for each in learners))
        self._job = "" if run_dir is None else job_digest(model, [phase.objective for phase in phases])
        if self.learners:
            wake_trainable_parts(model)

        self._context = context = self._build_context(seeder, shard, precision, compile)
        self.workers = context.workers
        self._precision = Precision(precision, self.device, caches_casts=context.strategy.caches_casts)
        self._average = None if decay is None else MovingAverage(context, decay)
        self._weights = WeightsForUse(context, self._average)
        self._state = RunState(
            context,
            state,
            common={"precision": self._precision.loss_scale} if self._precision.loss_scale.is_used else {},
            learned={"average": self._average} if self._average else {},
        )
        updates = self._build_updates(phases, by_phase, compile)
        self._step = Step(context, self._state, updates, self._average, epoch_size)
        self._guards = Guards(context, [*state.values()], saves=run_dir is not None)

        self.folder = None if run_dir is None else RunFolder(run_dir, check_size("keep", keep))
        definition = self._definition()
        may_differ = self._average or context.strategy.may_drift or any(each.has_modes for each in self.learners)
        self._saver = Saver(context, self._state, self.folder, definition, self._weights if may_differ else None)
        self._resumption = Resumption(context, self._state, self.folder, fork_from, definition)
        self.resumed = self._resumption.origin is not Origin.FRESH
        """Whether this trainer started from a checkpoint."""
        if self.folder is not None and not self.resumed and not self.learners:
            raise UserError(f"{run_dir} holds no checkpoint to evaluate; check the path, or pass a learner to train")
        self.log = Log(self._state, self.folder, leads=self.workers.is_leader)
        self.goal = Goal("loss", 1)
        """The validation metric that picks the best checkpoint."""
        self._reports = Reports(context, self._state, self._step, self.log)
        self._scalar_readers: dict[Objective, ScalarReader] = {}
        self._draws: RoundDraws | None = None
        self._is_looping = False

    @property
    def clock(self) -> Clock:
        return self._state.clock

    @property
    def seed(self) -> int:
        return self._context.seeder.seed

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

        `data` and `validation` are `Batches`, `Streams`, a `DataLoader` or an iterable of batches. `validation` may
        also be a function that returns metrics, or a dict of several, whose metrics are named "name/loss". `best`
        names the metric that picks the best checkpoint, as in "accuracy" or "min spread"; by default it is the loss.
        """
        self._check_can_train()
        source = as_source(data)
        self._reports.every = Span.parse(report_every, "report_every", wall_time=False, zero=False)
        loop = self._build_loop(until, validation, validate_every, best, checkpoint_every, callbacks)
        with self._looping("fit"), seeds.preserved(self.device), torch.enable_grad():
            loop.fit(source)
        return dict(self._state.validations.latest or self._state.window.reported)

    def step(self, *micro_batches: Any, phase: str | None = None) -> Mapping[str, float]:
        """Make one step on this worker's micro-batches, which may be none, and return the whole batch's metrics.

        For the same run on any number of workers, each passes `all_micro_batches[rank::count]`.
        """
        self._check_can_train()
        self._resumption.begin_stepping()
        self._saver.hold()
        if not self._is_looping:
            self._guards.check_start(self.clock)
            self._guards.check_progress(self.clock)
            self._state.generators.driver = "script"
        elif self._draws is not None:
            self._draws.check_first_step(micro_batches)
        rank, count, before = self.workers.rank, self.workers.count, self.clock
        numbered = [
            as_micro_batch(rank + count * index, batch, self.device) for index, batch in enumerate(micro_batches)
        ]
        with seeds.preserved(self.device), torch.enable_grad(), self._saver.noting_failure(), self._explaining():
            self._step.refresh()
            self._step(numbered, phase=phase)
        if self._reports.every.crossed(before, self.clock):
            self._reports.write()
        return self._reports.latest()

    def rounds(
        self,
        *,
        until: str | Span,
        validation: Any = None,
        validate_every: str | Span = "1 epoch",
        best: str | None = None,
        checkpoint_every: str | Span = "5 min",
        callbacks: Sequence[Callback] = (),
    ) -> Iterator[Clock]:
        """Drive your own loop: `for clock in trainer.rounds(until=...)`, with calls of `step` inside.

        Between rounds it does what `fit` does between steps: validation, callbacks, checkpoints and signals.
        `validation` is as for `fit`. A function runs as in `evaluating`, and returns the same on every worker.
        """
        self._check_can_train()
        if self._step.epoch_size is None and any(limit.unit == "epochs" for limit in parse_limits(until)):
            raise UserError(
                f"until={until!r} would never come: your own loop has no epochs; pass epoch_size= to Trainer"
            )
        loop = self._build_loop(until, validation, validate_every, best, checkpoint_every, callbacks)
        with self._looping("rounds"):
            self._state.generators.restore_for("rounds")
            self._draws = RoundDraws(self._context)
            with closing(loop.rounds()) as rounds:
                for clock in rounds:
                    self._draws.begin_round(clock)
                    yield clock

    def stop(self) -> None:
        """End the running `fit` or `rounds` after this step, as early stopping does. Any one worker may ask."""
        self._context.votes.requests |= votes.STOP

    def save(self) -> None:
        """Write a checkpoint, with the caller's random generators and `state`, and wait until it is on disk.

        Inside `fit` or `rounds`, it is written once the step or round, and its callbacks, are over.
        """
        if self.folder is None:
            raise UserError("there is nowhere to save; pass run_dir= to Trainer")
        if self._is_looping:
            self._context.votes.requests |= votes.SAVE
        elif self._resumption.stage is Stage.REPLAYING:
            self.log.print("not saving: the run already holds a checkpoint from later in this script")
        else:
            self._resumption.begin_stepping()
            with self._saver.noting_failure():
                self._saver.save(publish=True)

    def load_best(self) -> None:
        """Take the weights of the best checkpoint, in place of the last ones and of their moving average."""
        if self.folder is None:
            raise UserError("no best weights were kept; pass run_dir= to Trainer")
        self._context.strategy.settle()
        for learner in self.learners:
            learner.switch_to_eval()  # the best weights are of that mode
        load_weights(self.model, self.folder.path)
        if self._average is not None:
            self._average.mass = 0.0

    def evaluate(self, data: Any, *, phase: str | None = None) -> dict[str, float]:
        """Return the exact metrics over all of `data`, of every phase or of the one named."""
        updates = self._step.updates if phase is None else self._step.select(phase)
        if not updates:
            raise UserError("there is nothing to evaluate; pass an objective to Trainer")
        with self._evaluator() as evaluator:
            return evaluator.evaluate({update.prefix: update.objective for update in updates}, as_source(data))

    def predict(self, data: Any, function: Callable[[Any, Any], Any] = call_model) -> Any:
        """Return `function(model, batch)` for all of `data`, joined in input order, on the CPU of every worker."""
        with self._evaluator() as evaluator:
            return evaluator.predict(self._precision.autocast(function), as_source(data))

    def autocast(self) -> torch.autocast:
        """Return the context in which the objective runs, for passes of your own."""
        return self._precision.context()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Use the model as `evaluate` does: in eval mode, without gradients, and with the averaged weights.

        Afterwards the model and the random generators are as they were.
        """
        with (
            self._explaining(),
            seeds.preserved(self.device),
            self._context.seeder.keeping_own(),
            self._weights.lent(),
            evaluation_mode(self.model),
            self._context.strategy.ready(),
            self._context.products,
        ):
            yield

    def _build_context(self, seeder: seeds.Seeder, shard: Shard, precision: str, compile: Compile) -> Context:
        model, learners, device = self.model, self.learners, self.device
        strategy = choose_strategy(model, learners, shard, seeder.seed, device, autocast_type(precision, device))
        if compile == "max" and not strategy.talks_during_passes:
            layout.put_channels_last(model, device)
        inventory = Inventory(model, learners, strategy)
        if device.type in capture.DEVICES:
            inventory.watchers.append(recurrent.guard_recurrent_layers(model))
        has_graphs = compile in ("graphs", "max")
        memory = DeviceMemory(device, strategy, inventory, learners, seeder, has_graphs, keeps_data=compile == "max")
        ballot, products = votes.Votes(strategy.workers), Products(model, device)
        return Context(model, learners, device, strategy.workers, strategy, ballot, seeder, inventory, memory, products)

    def _build_updates(self, phases: Sequence[Phase], learners: list[list[Learner]], compile: Compile) -> list[Update]:
        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            if compile is True or compile == "max":
                # Otherwise a shape's kernels depend on which shapes came before, and so on where a run was resumed.
                is_static = torch.are_deterministic_algorithms_enabled()
                function = torch.compile(function, dynamic=False if is_static else None)
            if compile == "max":
                function = layout.in_any_layout(function, self.model, warns=self.workers.is_leader)
            return function

        build: Callable[..., Update] = Update
        if self.device.type in capture.DEVICES:
            build = partial(CudaUpdate, capturing=_CAPTURING[compile], unread=[])
        objectives = [Objective(each.objective, self.model, self._precision.autocast, compiled) for each in phases]
        parts = zip(phases, learners, objectives, strict=True)
        return [build(self._context, number, *each, self._precision.loss_scale) for number, each in enumerate(parts)]

    def _build_loop(
        self,
        until: str | Span,
        sets: Any,
        validate_every: str | Span,
        best: str | None,
        checkpoint_every: str | Span,
        callbacks: Sequence[Callback],
    ) -> Loop:
        context, state, step = self._context, self._state, self._step
        hooks = Hooks(callbacks, self, context, state)
        every = Span.parse(validate_every, "validate_every", wall_time=False, zero=False)
        periods = [self._reports.every, *[every] * (sets is not None), *(period for period, _ in hooks.periods)]
        agenda = Agenda(context, state, until, checkpoint_every, periods)
        validation = None
        if sets is not None:
            objectives = {update.prefix: update.objective for update in step.updates}
            validation = Validation(sets, every, best, context, objectives, self._evaluator)
        elif best is not None or hooks.listeners("on_validation"):
            raise UserError("best=, early stopping and plateau decay watch the validation; pass validation= too")
        self.goal = validation.goal if validation else Goal(f"{step.updates[0].prefix}loss", 1)
        job = self.workers.gather(self._job)[0]
        return Loop(
            context,
            state,
            step,
            self._resumption,
            self._saver,
            self._reports,
            self._guards,
            agenda,
            hooks,
            validation,
            job,
        )

    def _definition(self) -> dict[str, Any]:
        """Return what a resumed run should have in common with the saved one, besides its parameters."""
        return {
            "seed": self.seed,
            "overrides_script_seed": False,
            "precision": self._precision.name,
            "optimizers": [type(learner.optimizer).__name__ for learner in self.learners],
            "schedulers": [learner.scheduler and type(learner.scheduler).__name__ for learner in self.learners],
            **self._context.strategy.definition(),
            "moving_average": self._average is not None,
            "state": sorted(self._state.user.parts),
        }

    @contextmanager
    def _evaluator(self) -> Iterator[Evaluator]:
        with self.evaluating():
            yield Evaluator(self._context, self.clock, self._state.course.micro_size, self._scalar_readers)

    @contextmanager
    def _looping(self, driver: str) -> Iterator[None]:
        self._is_looping, self._state.generators.driver = True, driver
        try:
            with self._explaining():
                yield
        finally:
            self._is_looping, self._draws = False, None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        with explaining_errors(self.device, lambda: self.clock), self._context.strategy.explaining():
            yield

    def _check_can_train(self) -> None:
        if not self.learners:
            raise UserError("there is nothing to train with; pass an objective and an optimizer or Learner to Trainer")
