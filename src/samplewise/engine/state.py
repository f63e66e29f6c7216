"""The state of a run, as named parts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.engine.average import MovingAverage
from samplewise.engine.buffers import Buffers, OrderedBuffers, is_continuous
from samplewise.engine.goals import Scores
from samplewise.engine.health import Health
from samplewise.engine.optimizers import Optimizers
from samplewise.engine.parts import Carried, Generators, Named, Stateful, Stopwatch, Window
from samplewise.engine.precision import Precision
from samplewise.engine.resume import Progress
from samplewise.engine.signals import Votes
from samplewise.engine.structure import Modes, Structure, named_parameters
from samplewise.errors import UserError
from samplewise.learners.learner import Learner
from samplewise.learners.units import HalfLife
from samplewise.parallel.all_reduce import average
from samplewise.parallel.process import current_workers
from samplewise.parallel.sharded.model import Sharding
from samplewise.parallel.sharded.rows import is_sharded
from samplewise.runs.weights import model_state


class TrainState:
    """All that a step reads and changes. The names of the parts are keys of the checkpoint."""

    def __init__(
        self,
        model: nn.Module,
        sharding: Sharding,
        learners: list[Learner],
        seed: int,
        device: torch.device,
        precision: str,
        half_life: HalfLife | None,
        user: Mapping[str, Stateful],
    ) -> None:
        for name, part in user.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise UserError(f"state[{name!r}] cannot be saved; give it the methods state_dict and load_state_dict")
        self.model, self.learners, self.seed, self.device = model, learners, seed, device
        self.workers = workers = current_workers()
        self.sharding, self.is_sharded = sharding, bool(sharding.units)
        self.is_ordered = _is_ordered(learners)
        self.always_splits = workers.count > 1 or self.is_ordered or self.is_sharded
        """Whether every update goes through a reducer, even if the batch is one micro-batch."""
        self.buffers, self.votes = (OrderedBuffers if self.is_ordered else Buffers)(model, workers), Votes(workers)
        self.seeder = seeds.Seeder(seeds.CPU if device.type == "cpu" else device, may_skip=workers.count == 1)
        self.is_stale = True
        """Set this after the user's code has run. The next step then checks what it had decided once."""
        self.may_read_late = self.needs_samples = False
        """Whether a loop is running that calls `catch_up`, and whether a step depends on the latest one's samples."""
        self.unread: Callable[[], None] | None = None
        """Takes note of the latest update, if the host has not waited for it."""
        self.refreshes = self.revision = 0
        """`revision` counts the changes to the model's structure and to the learners' parameters."""
        self._trained: list[int] | None = None
        self._is_lent = False

        self.clock = Clock()
        self.precision, self.health = Precision(precision, device, is_sharded=sharding.is_wanted), Health(workers)
        self.progress, self.scores, self.window = Progress(), Scores(), Window()
        self.structure, self.modes, self.optimizers = Structure(model), Modes(model), Optimizers(model, learners)
        self.carried, self.callbacks, self.stopwatch = Carried(workers, device), Named({}), Stopwatch()
        self.generators, self.user = Generators(device), Named(user)
        self.average = None if half_life is None else MovingAverage(self.buffers, half_life, workers)
        self.common = Named(
            {
                "structure": self.structure,
                "modes": self.modes,
                "precision": self.precision,
                "health": self.health,
                "progress": self.progress,
                "validation": self.scores,
                "training": self.window,
                "carried": self.carried,
                "callbacks": self.callbacks,
                "seconds": self.stopwatch,
            }
        )
        """The same on all workers."""
        self.own = Named({"user": self.user, "generators": self.generators})
        """Saved by each worker."""
        self.learned = Named({"optimizers": self.optimizers} | ({"average": self.average} if self.average else {}))
        """Saved by the leader, or by each worker where it is sharded or updates are local."""
        workers.broadcast_(
            [each for each in (*self.parameters().values(), *self.buffers.current()) if not is_sharded(each)]
        )
        self.follow_model()

    def parameters(self) -> dict[str, Tensor]:
        return named_parameters(self.model) | self.optimizers.outside()

    def trained_parameters(self) -> dict[str, Tensor]:
        trained = {parameter for learner in self.learners for parameter in learner.parameters}
        return {name: each for name, each in self.parameters().items() if each in trained and each.requires_grad}

    def refresh(self) -> None:
        """Get ready for a step."""
        self.refreshes += 1
        self.follow_model()
        for learner in self.learners:
            learner.refresh()
        self.is_stale = not self.clock.steps  # a first forward pass may add buffers

    def catch_up(self) -> Clock:
        """Wait for the latest update, so that the whole state is exact."""
        unread, self.unread = self.unread, None
        if unread is not None:
            unread()
        return self.clock

    def follow_model(self) -> None:
        if self.is_sharded:
            self.sharding.reshard()
            self.sharding.follow(learner.optimizer for learner in self.learners)
        trained = [id(parameter) for learner in self.learners for parameter in learner.parameters]
        if self.structure.has_changed() or trained != self._trained:
            self._trained, self.revision = trained, self.revision + 1
            self.buffers.follow()
            if self.average is not None:
                self.average.follow(named_parameters(self.model), self.optimizers.outside())

    def check_finite(self) -> None:
        self.sharding.reshard()
        self.health.check(self.trained_parameters(), [learner.optimizer for learner in self.learners], self.clock)

    def merge(self, learner: Learner) -> None:
        learner.merge(self.workers)
        self.buffers.average()

    def merge_drifted(self) -> bool:
        """Give all workers the same weights. Say whether they had made local updates."""
        drifted = [learner for learner in self.learners if learner.sync.has_drifted()]
        for learner in drifted:
            self.merge(learner)
        return bool(drifted)

    @contextmanager
    def weights_for_use(self) -> Iterator[None]:
        """Lend the model the weights to evaluate.

        They are the moving average, or a schedule-free optimizer's own; after local updates, the workers' mean.
        """
        if self._is_lent or not self._trains_on_other_weights():
            yield
            return
        self.follow_model()
        tensors = [each.detach() for each in (*self.parameters().values(), *self.buffers.current())]
        tensors = [*filter(is_continuous, tensors)]
        originals, switched = [tensor.clone() for tensor in tensors], []
        self._is_lent = self.is_stale = True
        try:
            if self.average is not None and self.average.mass:
                self.average.put_into(self.model)
            else:
                switched = [learner for learner in self.learners if learner.switch_to_eval()]
            if self.has_local_updates and self.workers.count > 1:
                _copy(tensors, average(tensors, self.workers))
            yield
        finally:
            self._is_lent = False
            for learner in switched:
                learner.refresh()
            _copy(tensors, originals)  # the way back through the optimizer would round

    @property
    def has_local_updates(self) -> bool:
        return any(learner.sync.has_local_updates for learner in self.learners)

    def definition(self) -> dict[str, Any]:
        """Return what a resumed run should have in common with the saved one, besides its parameters."""
        return {
            "seed": self.seed,
            "precision": self.precision.name,
            "optimizers": [type(learner.optimizer).__name__ for learner in self.learners],
            "schedulers": [learner.scheduler and type(learner.scheduler).__name__ for learner in self.learners],
            "local_updates": [learner.sync.has_local_updates for learner in self.learners],
            "moving_average": self.average is not None,
            "state": sorted(self.user.parts),
        }

    def state_dicts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the common state and this worker's own. All workers call this."""
        self.follow_model()
        own = self.own.state_dict()
        if self.workers.is_leader or self.has_local_updates or self.is_sharded:
            weights = model_state(self.model) if self._trains_on_other_weights() else None
            own["learned"] = {"weights": weights} | self.learned.state_dict()
        return {"clock": self.clock._asdict()} | self.common.state_dict(), own

    def _trains_on_other_weights(self) -> bool:
        has_drifted = self.workers.count > 1 and any(learner.sync.has_drifted() for learner in self.learners)
        return has_drifted or bool(self.average and self.average.mass) or any(each.has_modes for each in self.learners)


def _is_ordered(learners: list[Learner]) -> bool:
    if len(kinds := {learner.sync.is_ordered for learner in learners}) > 1:
        raise UserError("only some learners have sync=sw.Ordered(), so the bits would still differ; give it to all")
    return any(kinds)


def _copy(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, each in zip(tensors, values, strict=True):
        tensor.copy_(each)
