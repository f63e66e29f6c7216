"""Resuming, as one state machine.

The run is opened when the trainer is built. A script that is run again then repeats what it did before and between
its earlier calls of `fit`, such as `load_best` or `add_param_group`. The checkpoint already holds the outcome of
that, so it is loaded once more when training begins.

    OPENED, PARTLY_OPENED --a skipped fit--> REPLAYING
    OPENED, PARTLY_OPENED --step or save---> STEPPING
    any stage ------------fit or rounds----> LOOPING
"""

import os
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any

from torch import Tensor

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data import source as sources
from samplewise.data.content import are_same
from samplewise.engine.context import Context
from samplewise.engine.persistence.state import Call, RunState
from samplewise.errors import UserError, warn
from samplewise.runs.checkpoint_files import FORMAT_VERSION, Checkpoint, Saved
from samplewise.runs.folder import RunFolder
from samplewise.runs.migrations import checkpoints as migrations
from samplewise.runs.reading import for_all_workers, read_for_fork
from samplewise.runs.weights import differences, listing, restore_weights
from samplewise.tensors import is_finite, model_state, tensors_in


class Origin(Enum):
    """Where the trainer's state came from."""

    FRESH = auto()
    OWN = auto()
    """The newest checkpoint of its own folder."""
    ROLLBACK = auto()
    """The last healthy checkpoint of its own folder, after a divergence."""
    FORK = auto()
    """Another run's checkpoint."""


class Stage(Enum):
    """How far this process has come through the script."""

    OPENED = auto()
    PARTLY_OPENED = auto()
    """An optimizer has other groups than the run's, and the script may still add them."""
    REPLAYING = auto()
    """The script has skipped a call of `fit`, and has yet to reach the one in which the run stands."""
    STEPPING = auto()
    LOOPING = auto()


class Decision(Enum):
    """What a call of `fit` or `rounds` does."""

    CONTINUE = auto()
    BEGIN_NEXT = auto()
    """The run has finished the call before, and this one brings callbacks of its own."""
    BEGIN_FORK = auto()
    ROLL_BACK = auto()
    SKIP = auto()
    """The run has left this call behind."""
    ALREADY_ENDED = auto()


class Resumption:
    """`definition` is what this run must have in common with the saved one, besides its parameters."""

    def __init__(
        self,
        context: Context,
        state: RunState,
        folder: RunFolder | None,
        fork_from: str | os.PathLike[str] | None,
        definition: dict[str, Any],
    ) -> None:
        self._context, self._workers, self._state, self._definition = context, context.workers, state, definition
        self._folder, self._fork_from = folder, fork_from
        self._read: Callable[[], Checkpoint | None] = lambda: None
        self.stage = Stage.OPENED
        self.origin, checkpoint = self._find()
        if checkpoint is not None:
            self._open(self._decode(checkpoint))

    def begin_stepping(self) -> None:
        """The script makes a step, or saves, outside any loop."""
        if self.stage not in (Stage.STEPPING, Stage.LOOPING):
            self._complete()
            self.stage = Stage.LOOPING if self.stage is Stage.REPLAYING else Stage.STEPPING

    def decide(self, call: Call, source: sources.Source | None, *, has_reached_until: bool) -> Decision:
        """Unless the call is skipped, the run is then wholly restored."""
        course, is_first_call = self._state.course, self.stage not in (Stage.REPLAYING, Stage.LOOPING)
        if any(map(call.is_like, course.earlier)):
            self.stage = Stage.LOOPING if self.stage in (Stage.STEPPING, Stage.LOOPING) else Stage.REPLAYING
            return Decision.SKIP
        has_ended = course.ended_at == self._state.clock.steps
        is_over = has_ended and (has_reached_until or (call.is_like(course.call) and course.status == "stopped early"))
        # A script may go on to other data, but only from a call that it has made itself, and that the run has
        # finished. A fork is a new run, and may bring any.
        is_stored = self.origin in (Origin.OWN, Origin.ROLLBACK)
        must_match = (is_stored and (is_first_call or not has_ended)) or (is_over and not is_first_call)
        if must_match and course.call.data is not None and not call.has_data_of(course.call):
            self._refuse_other_data(call, source)
        changes_course = self.stage is not Stage.LOOPING and self.origin in (Origin.FORK, Origin.ROLLBACK)
        self.begin_stepping()
        self.stage = Stage.LOOPING
        if is_over:
            return Decision.ALREADY_ENDED
        if changes_course:
            return Decision.BEGIN_FORK if self.origin is Origin.FORK else Decision.ROLL_BACK
        is_next = not is_first_call and has_ended and not call.is_like(course.call)
        return Decision.BEGIN_NEXT if is_next else Decision.CONTINUE

    def _find(self) -> tuple[Origin, Checkpoint | None]:
        origin, checkpoint = Origin.FRESH, None
        if (folder := self._folder) is not None:
            folder.checkpoints.spares = self._spares
            origin, checkpoint = Origin.OWN, self._read_with(folder.read)
            if healthy := self._workers.from_leader(folder.healthy_checkpoint):
                origin, checkpoint = Origin.ROLLBACK, self._read_with(partial(folder.read, healthy))
        if checkpoint is None and self._fork_from is not None:
            origin, checkpoint = Origin.FORK, self._read_with(partial(read_for_fork, self._fork_from, self._spares))
        return Origin.FRESH if checkpoint is None else origin, checkpoint

    def _spares(self) -> list[Any]:
        return [model_state(self._context.model), *tensors_in(self._state.user.state_dict())]

    def _read_with(self, read: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        self._read = read
        return for_all_workers(read, self._context.model, self._workers)

    def _decode(self, checkpoint: Checkpoint) -> Saved:
        if checkpoint.version == FORMAT_VERSION:
            return checkpoint.decoded()
        built = {"common": self._state.common.state_dict(), "learned": self._state.learned.state_dict()}
        built["schedulers"] = self._definition["schedulers"]
        return migrations.upgrade(checkpoint, built, self._context.model)

    def _open(self, saved: Saved) -> None:
        state = self._state
        changes = self._changes(saved)
        if saved.definition["overrides_script_seed"] and self.origin is not Origin.FORK:
            self._definition["overrides_script_seed"] = True
            if self._context.seeder.is_from_script and self._context.seeder.seed != saved.definition["seed"]:
                self._context.seeder.seed = self._definition["seed"] = saved.definition["seed"]
                seeds.reseed(saved.definition["seed"] % 2**32)  # the script's data may be drawn from here on
        if not self._load_trained(saved, is_final=False):
            self.stage = Stage.PARTLY_OPENED
        common = dict(saved.common)
        state.clock = Clock(**common.pop("clock"))
        state.common.load_state_dict({name: part for name, part in common.items() if name in state.common.parts})
        state.generators.load_state_dict(self._own(saved)["generators"])
        if self.origin is Origin.FORK:  # the other run's checkpoints stay in its own folder
            state.validations.forget()
            state.health.forget_checkpoints()
            state.course.status = "running"
        elif self._folder is not None:
            self._folder.rewind_logs(saved.logs)
        for change in changes if self._context.learners and self._workers.is_leader else ():
            warn(change)

    def _complete(self) -> None:
        context, state = self._context, self._state
        context.strategy.settle()
        if self.stage in (Stage.REPLAYING, Stage.PARTLY_OPENED):
            checkpoint = self._read_with(self._read)
            assert checkpoint is not None
            self._load_trained(self._decode(checkpoint), is_final=True)
        context.strategy.check_initialised()
        state.modes.begin(replayed=self.stage is Stage.REPLAYING)
        state.health.never_finite = {each for each in context.inventory.trained().values() if not is_finite(each)}

    def _load_trained(self, saved: Saved, *, is_final: bool) -> bool:
        """Load all that a script can change: the model, the learners, and what it gave as `state`.

        Unless this load `is_final`, an optimizer with other groups than the run's is left out, and False is returned.
        """
        context, state, own = self._context, self._state, self._own(saved)
        learned = dict(own.get("learned", saved.workers[0]["learned"]))
        weights, optimizers = learned.pop("weights"), learned.pop("optimizers")
        takes_own = "average" in state.learned.parts or context.strategy.resumes_own_weights(len(saved.workers))
        weights = weights if weights and context.learners and takes_own else saved.weights
        if is_final or state.structure.is_built_as(saved.common["structure"]):
            state.structure.grow_into(saved.common["structure"], weights)
        problems = differences(model_state(context.model), weights)
        if context.learners:
            problems |= self._conflicts(saved.definition)
            problems = problems or state.optimizers.conflicts(optimizers, may_regroup=is_final)
        if problems:
            place = self._fork_from if self.origin is Origin.FORK else self._folder
            raise UserError(
                f"{place} holds another run than this one:{listing(problems)}\n"
                "build the model and the optimizer as the run has them, or train in another folder"
            )
        restore_weights(context.model, weights)
        context.inventory.refresh()
        is_whole = True
        if context.learners:
            is_whole = state.optimizers.load_state_dict(optimizers, may_regroup=is_final)
            state.learned.load_state_dict(learned)
            if is_whole:
                clock = Clock(**saved.common["clock"])
                state.optimizers.follow_script(optimizers, clock, is_fork=self.origin is Origin.FORK)
        state.user.load_state_dict(own["user"])
        return is_whole

    def _own(self, saved: Saved) -> dict[str, Any]:
        return saved.workers[self._workers.rank % len(saved.workers)]

    def _conflicts(self, saved: Mapping[str, Any]) -> dict[str, str]:
        here, free = self._definition, {"precision", "overrides_script_seed"}
        free |= {"seed", "schedulers"} if self.origin is Origin.FORK else set()
        differing = [name for name in saved if name not in free and saved[name] != here[name]]
        return {name.replace("_", " "): f"{saved[name]} in the run, {here[name]} here" for name in differing}

    def _refuse_other_data(self, call: Call, source: sources.Source | None) -> None:
        theirs, run = self._state.course.call.data, self._folder or "the run"
        assert source is not None and call.data is not None and theirs is not None
        cure = "give it the same data, or train in another folder"
        if theirs != call.data:
            changes = "".join(f"\n  {line}" for line in source.changes_since(theirs)[:12])
            raise UserError(
                f"{run} was trained on {sources.describe(theirs)}, and this is {sources.describe(call.data)}; "
                f"{cure}{changes}"
            )
        # Data that draw from a generator which cannot be seeded never hold the same twice.
        if self._workers.from_leader(lambda: are_same(call.content, source.content())):
            raise UserError(f"{run} was trained on other examples than these {sources.describe(theirs)}; {cure}")

    def _changes(self, saved: Saved) -> list[str]:
        """Describe what the run goes on with, although it differs from the checkpoint."""
        changes, count, user = [], len(saved.workers), self._state.user.parts
        per_worker = [name for name, part in user.items() if not getattr(part, "same_on_all_workers", False)]
        if per_worker and count != self._workers.count:
            changes.append(
                f"the state {per_worker} was saved by {count} workers, not {self._workers.count}; "
                f"each worker takes that of its rank modulo {count}"
            )
        precision = self._definition["precision"]
        pairs: list[tuple[str, object, object]] = [
            ("precision", saved.definition.get("precision", precision), precision)
        ]
        pairs += [
            (f"type of {name}", theirs.dtype, ours.dtype)
            for name, ours in model_state(self._context.model).items()
            if isinstance(ours, Tensor) and isinstance(theirs := saved.weights.get(name), Tensor)
        ]
        for what, old, new in [pair for pair in pairs if pair[1] != pair[2] and self.origin is Origin.OWN][:1]:
            changes.append(
                f"the {what} was {old} in the run, which goes on in {new}, to other weights than it would have "
                f"reached; if that is not meant, go back to {old}"
            )
        return changes
