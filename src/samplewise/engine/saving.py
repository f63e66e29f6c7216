"""What goes into a checkpoint, and how a trainer goes on from one."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from samplewise import seeds, torch_private
from samplewise.clock import Clock
from samplewise.engine.standing import Standing
from samplewise.engine.stepper import Stepper
from samplewise.errors import UserError, warn
from samplewise.runs import encoding
from samplewise.runs.checkpoints import Checkpoint
from samplewise.runs.folder import RunFolder
from samplewise.runs.logs import as_json
from samplewise.runs.weights import differences, listing
from samplewise.tensors import to_device


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Saver:
    """All workers call these methods, and the leader alone touches the folder, so it need not be shared."""

    def __init__(self, stepper: Stepper, folder: RunFolder | None, user_state: Mapping[str, Stateful]) -> None:
        for name, part in user_state.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise UserError(f"state[{name!r}] cannot be saved; give it the methods state_dict and load_state_dict")
        self.folder = folder
        self.standing = Standing()
        self.driver = "script"
        """Who makes the steps: "fit", "rounds", or a loop in the user's "script"."""
        self.has_looped = False
        """Whether this trainer has been through a `fit` or `rounds`."""
        self._generators_for_rounds: dict[str, Any] | None = None
        self._stepper = stepper
        self._workers = stepper.context.workers
        self._user_state = dict(user_state)
        self._is_held = self._was_held = False

    def hold(self) -> None:
        if (folder := self.folder) is not None and not self._is_held:
            if not self._was_held:  # state that cannot be saved should not cost a run
                encoding.encode({name: part.state_dict() for name, part in self._user_state.items()}, {})
            self._workers.from_leader(lambda: folder.hold() and None)
            self._is_held = self._was_held = True

    def release(self) -> None:
        self._is_held = False
        if self.folder is not None:
            self.folder.release()

    def save(self, *, is_best: bool = False) -> Checkpoint | None:
        """Copy the whole state, and start writing it. The leader gets the copy."""
        if self.folder is None:
            return None
        self.hold()
        stepper, standing, leads = self._stepper, self.standing, self._workers.is_leader
        name = self.folder.checkpoints.next_name(stepper.clock.steps) if leads else ""  # waits for the last write
        with stepper.weights_for_use():
            weights = self.weights() if leads else {}
        tensors: dict[str, Tensor] = {}
        own = encoding.encode(self._own_state(), tensors, f"worker{self._workers.rank}")
        shares = self._workers.gather_on_leader((own, tensors))
        if not leads:
            return None
        logs = self.folder.hold()
        standing.best_checkpoint = name if is_best else standing.best_checkpoint
        tensors = {key: tensor for _, share in shares for key, tensor in share.items()}
        common = encoding.encode(self._common_state() | {"logs": logs.lengths()}, tensors, "common")
        state = {"common": common, "workers": [own for own, _ in shares]}
        checkpoint = Checkpoint(name, standing.best_checkpoint, weights, state, tensors)
        self.folder.checkpoints.write(checkpoint, logs.paths())
        return checkpoint

    def publish(self, checkpoint: Checkpoint | None) -> None:
        """Finish the write, and then give the folder its `model.safetensors` and `summary.json`."""
        if (folder := self.folder) is None:
            return

        def write() -> None:
            assert checkpoint is not None
            folder.checkpoints.wait()
            folder.write_model(checkpoint.weights)
            folder.write_summary(self.summary())

        self._workers.from_leader(write)

    def is_published(self) -> bool:
        """A kill can fall between a run's last checkpoint and the files that follow it."""
        if (folder := self.folder) is None:
            return True
        expected = (self.standing.status, self._stepper.clock._asdict())
        return self._workers.from_leader(
            lambda: folder.has_model() and tuple(map(folder.summary().get, ("status", "clock"))) == expected
        )

    def summary(self) -> dict[str, Any]:
        standing = self.standing
        return {
            "status": standing.status,
            "clock": self._stepper.clock._asdict(),
            "metrics": as_json(standing.validation or standing.training),
            "best": standing.best and standing.best | {"metrics": as_json(standing.best["metrics"])},
            "seconds": {"total": standing.seconds, **standing.time},
        }

    def weights(self) -> dict[str, Tensor]:
        """Tied weights are copied apart, so that the file fits a plain `load_state_dict`."""
        state = self._stepper.context.model.state_dict()
        return {name: encoding.snapshot(value) for name, value in state.items() if encoding.is_plain(value)}

    def resume(self) -> bool:
        """Go on from the folder's newest whole checkpoint. Say whether there was one."""
        if self.folder is None or (checkpoint := self._workers.from_leader(self.folder.read)) is None:
            return False
        stepper, context = self._stepper, self._stepper.context
        common = encoding.decode(checkpoint.state["common"], checkpoint.tensors)
        saved_workers = encoding.decode(checkpoint.state["workers"], checkpoint.tensors)
        own = saved_workers[self._workers.rank % len(saved_workers)]
        learned = own.get("learned", saved_workers[0]["learned"])
        problems = differences(context.model.state_dict(), checkpoint.weights | learned["extras"])
        here = self._identity()
        problems |= {
            name: f"{saved} in the run, {here[name]} here"
            for name, saved in common["identity"].items()
            if saved != here[name] and stepper.learners
        }
        if problems:
            raise UserError(
                f"{self.folder.path} holds another run than this one:{listing(problems)}\n"
                "restore those, or train in another folder"
            )

        same_workers = len(saved_workers) == self._workers.count
        if not stepper.learners:
            context.model.load_state_dict(checkpoint.weights | learned["extras"])
        else:
            # On another number of workers, a block goes on from the mean of the old ones' weights.
            weights = learned["model"] if same_workers or stepper.average else None
            context.model.load_state_dict((weights or checkpoint.weights) | learned["extras"])
            self._load_learned(learned)
        stepper.clock = Clock(**common["clock"])
        for prefix, tally in stepper.tallies.items():
            tally.sums = common["tallies"].get(prefix, {})
        stepper.skips |= common["skips"]
        context.precision.load_state_dict(common["precision"])
        for worker in saved_workers:
            for prefix, states in worker["carried"].items():
                mine = {k: state for k, state in states.items() if k % self._workers.count == self._workers.rank}
                stepper.carried.setdefault(prefix, {}).update(to_device(mine, context.device))
        self.standing = Standing(**common["standing"])
        self.folder.rewind_logs(common["logs"])
        per_worker = [
            name for name, part in self._user_state.items() if not getattr(part, "same_on_all_workers", False)
        ]
        if per_worker and not same_workers and self._workers.is_leader:
            warn(
                f"the state {per_worker} was saved by {len(saved_workers)} workers, not {self._workers.count}; "
                f"each worker takes that of its rank modulo {len(saved_workers)}"
            )
        for name, part in self._user_state.items():
            if name in own["user"]:
                part.load_state_dict(own["user"][name])
        if "script" in own["generators"]:
            seeds.restore(own["generators"]["script"], context.device)
        self._generators_for_rounds = own["generators"].get("rounds")
        return True

    def resume_rounds(self) -> None:
        """Restore the generators only now, since the script may draw its data after building the trainer."""
        if self._generators_for_rounds is not None:
            seeds.restore(self._generators_for_rounds, self._stepper.context.device)
            self._generators_for_rounds = None

    def _identity(self) -> dict[str, Any]:
        """What a resumed run must have in common with the saved one, besides the model's shapes."""
        stepper = self._stepper
        return {
            "seed": stepper.context.seed,
            "optimizers": [type(learner.optimizer).__name__ for learner in stepper.learners],
            "parameters per group": [
                [len(group["params"]) for group in learner.optimizer.param_groups] for learner in stepper.learners
            ],
            "block momentum": [learner in stepper.block_learners for learner in stepper.learners],
            "moving average": stepper.average is not None,
            "state": sorted(self._user_state),
        }

    def _common_state(self) -> dict[str, Any]:
        stepper = self._stepper
        return {
            "identity": self._identity(),
            "clock": stepper.clock._asdict(),
            "tallies": {prefix: tally.sums for prefix, tally in stepper.tallies.items()},
            "skips": stepper.skips,
            "precision": stepper.context.precision.state_dict(),
            "standing": {each.name: getattr(self.standing, each.name) for each in dataclasses.fields(Standing)},
        }

    def _own_state(self) -> dict[str, Any]:
        stepper = self._stepper
        state = {
            # `fit` leaves the generators alone, so a rerun script must find them as its own seed left them.
            "generators": {} if self.driver == "fit" else {self.driver: seeds.capture(stepper.context.device)},
            "carried": stepper.carried,
            "user": {name: part.state_dict() for name, part in self._user_state.items()},
        }
        if self._workers.is_leader or stepper.block_learners:  # otherwise all workers have learned the same
            model = stepper.context.model.state_dict()
            state["learned"] = {
                "model": model if stepper.trains_on_other_weights else None,
                "extras": {name: value for name, value in model.items() if not encoding.is_plain(value)},
                "outside": stepper.outside_parameters,
                "learners": [learner.state_dict() for learner in stepper.learners],
                "average": stepper.average and stepper.average.state_dict(),
            }
        return state

    def _load_learned(self, learned: dict[str, Any]) -> None:
        stepper = self._stepper
        if stepper.outside_parameters:
            with torch.no_grad():
                torch_private.copy_(stepper.outside_parameters, learned["outside"])
        for learner, state in zip(stepper.learners, learned["learners"], strict=True):
            learner.load_state_dict(state)
        if stepper.average is not None:
            stepper.average.load_state_dict(learned["average"])
