"""Writing a run's state into its folder."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from samplewise.engine.context import Context
from samplewise.engine.persistence.state import Diverged, RunState
from samplewise.errors import UserError, WorkerLost
from samplewise.runs import bundles, encoding
from samplewise.runs.checkpoint_files import Checkpoint
from samplewise.runs.folder import RunFolder
from samplewise.runs.logs import as_json
from samplewise.runs.receipts import NEEDS_SHARED_FOLDER, Receipts
from samplewise.runs.weights import snapshot_weights
from samplewise.tensors import is_finite, is_sharded, local, model_state, plain_name, tensors_in


class OtherWeights(Protocol):
    """The weights to publish, in a run that may train on other ones."""

    def differ(self) -> bool: ...

    def lent(self) -> AbstractContextManager[None]: ...


class Saver:
    """All workers call these methods. The leader writes the files, and each worker its pieces of what is sharded.

    `definition` is what a resumed run must have in common with this one, besides its parameters.
    """

    def __init__(
        self,
        context: Context,
        state: RunState,
        folder: RunFolder | None,
        definition: Mapping[str, Any],
        other_weights: OtherWeights | None,
    ) -> None:
        self.folder = folder
        self._context, self._workers, self._state = context, context.workers, state
        self._definition, self._other_weights = definition, other_weights
        self._has_shards = any(map(is_sharded, context.model.parameters()))
        self._is_held = self._was_held = False

    def hold(self) -> None:
        if (folder := self.folder) is not None and not self._is_held:
            if not self._was_held:
                self._check_user_state()
            self._workers.from_leader(lambda: folder.hold() and None)
            if not self._was_held and self._has_shards:
                self._check_all_see(folder)
            self._is_held = self._was_held = True

    def release(self) -> None:
        self._is_held = False
        if self.folder is not None:
            self.folder.release()

    def save(self, *, is_best: bool = False, publish: bool = False) -> None:
        """Copy the whole state, and start writing it. To `publish` is to wait, and add the model file and summary."""
        self._context.inventory.refresh()
        self._check_finite()
        if (folder := self.folder) is None:
            return
        self.hold()
        checkpoint = self._start_writing(folder, is_best, publish)
        if publish:
            if checkpoint is None:  # the leader waits for this worker's shards
                folder.checkpoints.wait()
            self._workers.from_leader(lambda: self._publish(folder, checkpoint))

    def publish_if_missing(self) -> None:
        """A kill can fall between a run's last checkpoint and the files that follow it."""
        if (folder := self.folder) is None:
            return
        expected = (self._state.course.status, self._state.clock._asdict())
        if not self._workers.from_leader(
            lambda: folder.has_model() and tuple(map(folder.summary().get, ("status", "clock"))) == expected
        ):
            self.save(publish=True)
            self.release()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """After a divergence, the summary tells the next trainer to go back to the last healthy checkpoint."""
        try:
            yield
        except Diverged:
            self._state.course.status = "diverged"
            if self.folder is not None:
                self.hold()
                self.folder.checkpoints.wait()
                self.write_summary(healthy_checkpoint=self._state.health.healthy_checkpoint)
            raise
        except (Exception, WorkerLost):
            if self.folder is not None:
                self.folder.checkpoints.stop_waiting_for_shards()
            raise

    def written(self, waits: bool = False) -> list[Path]:
        """Return the checkpoints that have reached the disk since the last call, or raise a write's error."""
        if self.folder is None:
            return []
        self.folder.checkpoints.wait() if waits else self.folder.checkpoints.check()
        return self.folder.checkpoints.finished()

    def write_summary(self, **more: Any) -> None:
        state, best = self._state, self._state.validations.best
        if self.folder is not None and self._workers.is_leader:
            summary: dict[str, Any] = {"status": state.course.status, "clock": state.clock._asdict()}
            summary["metrics"] = as_json(state.validations.latest or state.window.reported)
            summary["best"] = best and best | {"metrics": as_json(best["metrics"])}
            summary["goal"] = state.validations.goal or None
            self.folder.write_summary(summary | {"seconds": state.stopwatch.state_dict()} | more)

    def _publish(self, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        assert checkpoint is not None
        folder.checkpoints.wait()
        if self._has_shards:
            folder.write_model_from_shards(checkpoint.name)
        else:
            folder.write_model(checkpoint.weights)
        self.write_summary()

    def _start_writing(self, folder: RunFolder, is_best: bool, is_last: bool) -> Checkpoint | None:
        """Return the copy that is being written, on the leader."""
        state, workers = self._state, self._workers
        name = workers.from_leader(lambda: folder.checkpoints.next_name(state.clock.steps))
        if is_best:
            state.validations.best_checkpoint = name
        healthy = state.health.note_checkpoint(name, keep=folder.checkpoints.keep, is_last=is_last)
        model, rank = self._context.model, workers.processes.rank
        layouts: bundles.Layouts = {}
        own_bundles: dict[str, Tensor] = {}
        with self._other_weights.lent() if self._other_weights else nullcontext():
            weights = snapshot_weights(model) if workers.is_leader or self._has_shards else {}
            if self._has_shards:
                parameters = model.named_parameters(remove_duplicate=False)
                frozen = {plain_name(name) for name, each in parameters if not each.requires_grad}
                layouts, own_bundles = bundles.take_out("weights", weights, rank, frozen)
        own, common = self._own_state(), {"clock": state.clock._asdict()} | state.common.state_dict()
        tensors: dict[str, Tensor] = {}
        learned = own.pop("learned") if self._has_shards else None
        encoded_own = encoding.encode(own, tensors, f"worker{workers.rank}")
        receipts = Receipts.agreed_by(workers.processes) if self._has_shards else None
        if receipts is not None:  # what a worker has learned is the leader's, but for its pieces
            encoded_learned = encoding.encode({"learned": learned}, found := dict[str, Tensor](), "worker0")
            packed = bundles.take_out("tensors", found, rank)
            layouts, own_bundles = layouts | packed.layouts, own_bundles | packed.bundles
            if workers.is_leader:
                encoded_own["dict"] += encoded_learned["dict"]
                tensors |= found
            else:
                folder.checkpoints.write_bundles(name, own_bundles, receipts)
        parcels = workers.gather_on_leader((encoded_own, {} if workers.is_leader else tensors))
        if not workers.is_leader:
            return None

        for _, their_tensors in parcels:
            tensors |= their_tensors
        rest = {"definition": self._definition, "common": common, "logs": folder.hold().lengths()}
        encoded = {key: encoding.encode(part, tensors, key) for key, part in rest.items()}
        encoded["workers"] = [theirs for theirs, _ in parcels]
        _refuse_shards(tensors, "a callback's state")
        checkpoint = Checkpoint(
            name, state.validations.best_checkpoint, weights, encoded, tensors, healthy, layouts=layouts
        )
        folder.checkpoints.write(checkpoint, folder.hold().paths(), own_bundles, receipts)
        return checkpoint

    def _own_state(self) -> dict[str, Any]:
        own = self._state.own.state_dict()
        if self._context.strategy.saves_learned_state:
            trains_on_others = self._other_weights is not None and self._other_weights.differ()
            weights = model_state(self._context.model) if trains_on_others else None
            own["learned"] = {"weights": weights} | self._state.learned.state_dict()
        return own

    def _check_finite(self) -> None:
        """Raise on all workers if an update has left something that must not be saved or used."""
        states = {
            parameter: state for each in self._context.learners for parameter, state in each.optimizer.state.items()
        }
        culprits = []
        for name, parameter in self._context.inventory.trained().items():
            if parameter not in self._state.health.never_finite:
                if not is_finite(parameter):
                    culprits.append(name)
                elif any(
                    not is_finite(each) and local(each).isnan().any() for each in tensors_in(states.get(parameter))
                ):
                    culprits.append(f"the optimizer's state for {name}")
        if culprit := next(filter(None, self._workers.processes.gather(culprits[:1])), None):
            problem = f"{culprit[0]} is not finite after step {self._state.clock.steps:,}, so it was not saved"
            raise self._state.health.diverged(problem, "the optimizer's options and schedules")

    def _check_user_state(self) -> None:
        """State that cannot be saved should not cost a run."""
        tensors: dict[str, Tensor] = {}
        encoding.encode(self._state.user.state_dict(), tensors)
        _refuse_shards(tensors, "state=")

    def _check_all_see(self, folder: RunFolder) -> None:
        def leave_mark() -> str:
            (mark := folder.path / f".{secrets.token_hex(8)}.partial").touch()
            return mark.name

        mark = folder.path / self._workers.from_leader(leave_mark)
        sees = self._workers.processes.gather(mark.exists())
        if self._workers.is_leader:
            mark.unlink()
        if not all(sees):
            self.release()
            raise UserError(
                f"worker {sees.index(False)} does not see the leader's {folder.path}; {NEEDS_SHARED_FOLDER}"
            )


def _refuse_shards(tensors: dict[str, Tensor], owner: str) -> None:
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            raise UserError(f"{owner} holds the sharded tensor {name}; save its to_local() or full_tensor() instead")
