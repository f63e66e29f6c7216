"""Putting a checkpoint into a run's state."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from samplewise.clock import Clock
from samplewise.engine.resume import conflicts
from samplewise.engine.state import TrainState
from samplewise.errors import UserError, warn
from samplewise.runs.checkpoint_files import Checkpoint
from samplewise.runs.folder import RunFolder
from samplewise.runs.migrations import checkpoints as migrations
from samplewise.runs.migrations.checkpoints import Saved
from samplewise.runs.reading import for_all_workers, read_checkpoint
from samplewise.runs.weights import differences, listing, model_state, restore_weights


class Restorer:
    """Restores the run when the trainer is built, and completes that when training begins.

    In between, a script that is run again repeats what it did between its earlier calls of `fit`, such as
    `load_best` or `add_param_group`. The checkpoint already holds the outcome, so it is then loaded once more.
    """

    def __init__(self, state: TrainState, folder: RunFolder | None, fork_from: str | os.PathLike[str] | None) -> None:
        self._state, self._workers = state, state.workers
        self.is_replaying = False
        """Whether the script has skipped a call of `fit`, and has yet to reach the one in which the run stands."""
        self.is_fork = self.changes_course = self._has_begun = False
        """A fork, or a run that has gone back after a divergence, takes the script's options over the checkpoint's."""
        self._place: object = folder and (folder.url or folder.path)
        self._read: Callable[[], Checkpoint | None] = lambda: None
        if folder is not None:
            folder.checkpoints.spares = lambda: model_state(state.model).values()
            self._read = folder.read
        checkpoint = for_all_workers(self._read, state.model)
        if folder is not None and (healthy := self._workers.from_leader(partial(_last_healthy, folder))):
            self._read, self.changes_course = partial(folder.read, healthy), True
            checkpoint = for_all_workers(self._read, state.model)
        if checkpoint is None and fork_from is not None:
            self._read, self._place = partial(read_checkpoint, fork_from), fork_from
            self.is_fork = self.changes_course = True
            checkpoint = for_all_workers(self._read, state.model)
        self.resumed = checkpoint is not None
        if checkpoint is not None:
            self._open(migrations.decode(checkpoint), folder)

    def begin_training(self) -> None:
        if self._has_begun:
            return
        state, self._has_begun = self._state, True
        state.sharding.reshard()
        state.optimizers.may_regroup = True
        if self.is_replaying or state.optimizers.is_incomplete:
            checkpoint = for_all_workers(self._read, state.model)
            assert checkpoint is not None
            self._load_trained(migrations.decode(checkpoint))
        state.sharding.check_initialised()
        state.modes.begin(replayed=self.is_replaying)
        state.health.begin(state.trained_parameters().values())
        self.is_replaying = False

    def note_skipped_fit(self) -> None:
        self.is_replaying = not self._has_begun

    def _open(self, saved: Saved, folder: RunFolder | None) -> None:
        state = self._state
        changes = self._changes(saved)
        self._load_trained(saved)
        common = dict(saved.common)
        state.clock = Clock(**common.pop("clock"))
        state.common.load_state_dict(common)
        state.generators.load_state_dict(self._own(saved)["generators"])
        if self.is_fork:  # the other run's checkpoints stay in its own folder
            state.scores.forget()
            state.health.forget_checkpoints()
        elif folder is not None:
            folder.rewind_logs(saved.logs)
        for learner, group, name, old, new in state.optimizers.edited_options()[:1]:
            cure = "set the learner's scale" if name == "initial_lr" else f"write sw.Learner(optimizer, {name}=...)"
            changes.append(
                f"{type(learner.optimizer).__name__} was built with {name}={new!r} in group {group}, but the run began "
                f"with {old!r}, and goes on with the checkpoint's value; to change it, {cure}"
            )
        for change in changes if state.learners and self._workers.is_leader else ():
            warn(change)

    def _load_trained(self, saved: Saved) -> None:
        """Load all that a script can change: the model, the learners, and what it gave as `state`."""
        state, own = self._state, self._own(saved)
        learned = dict(own.get("learned", saved.workers[0]["learned"]))
        # On another number of workers, local updates go on from the mean of the old ones' weights.
        takes_mean = state.has_local_updates and len(saved.workers) != self._workers.count and not state.average
        weights = learned.pop("weights")
        weights = weights if weights and state.learners and not takes_mean else saved.weights
        if self._has_begun or state.structure.is_built_as(saved.common["structure"]):
            state.structure.grow_into(saved.common["structure"], weights)
        problems = differences(model_state(state.model), weights)
        if state.learners:
            free = ("precision", "seed") if self.is_fork else ("precision",)
            problems |= conflicts({k: v for k, v in saved.definition.items() if k not in free}, state.definition())
            problems = problems or state.optimizers.conflicts(learned["optimizers"])
        if problems:
            raise UserError(
                f"{self._place} holds another run than this one:{listing(problems)}\n"
                "build the model and the optimizer as the run has them, or train in another folder"
            )
        restore_weights(state.model, weights)
        state.follow_model()
        if state.learners:
            state.learned.load_state_dict(learned)
            if self.changes_course and not state.optimizers.is_incomplete:
                state.optimizers.follow_script()
        state.user.load_state_dict(own["user"])

    def _own(self, saved: Saved) -> dict[str, Any]:
        return saved.workers[self._workers.rank % len(saved.workers)]

    def _changes(self, saved: Saved) -> list[str]:
        """Describe what the run goes on with, although it differs from the checkpoint."""
        state, changes, count = self._state, [], len(saved.workers)
        per_worker = [name for name, part in state.user.parts.items() if not getattr(part, "same_on_all_workers", 0)]
        if per_worker and count != self._workers.count:
            changes.append(
                f"the state {per_worker} was saved by {count} workers, not {self._workers.count}; "
                f"each worker takes that of its rank modulo {count}"
            )
        pairs: list[tuple[str, object, object]] = [
            ("precision", saved.definition.get("precision", state.precision.name), state.precision.name)
        ]
        pairs += [
            (f"type of {name}", theirs.dtype, ours.dtype)
            for name, ours in model_state(state.model).items()
            if isinstance(ours, Tensor) and isinstance(theirs := saved.weights.get(name), Tensor)
        ]
        for what, old, new in [pair for pair in pairs if pair[1] != pair[2] and not self.changes_course][:1]:
            changes.append(
                f"the {what} was {old} in the run, which goes on in {new}, to other weights than it would have "
                f"reached; if that is not meant, go back to {old}"
            )
        return changes


def _last_healthy(folder: RunFolder) -> str | None:
    summary = folder.summary()
    name = summary.get("healthy_checkpoint") if summary.get("status") == "diverged" else None
    return str(name) if name in folder.checkpoints.names() else None
