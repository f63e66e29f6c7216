"""All that a checkpoint holds of a run, as named parts. The names are the checkpoint's keys."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data.content import Content, are_same
from samplewise.data.source import Identity, Position
from samplewise.engine.context import Context
from samplewise.engine.persistence.optimizers import Optimizers
from samplewise.engine.persistence.structure import Modes, Structure
from samplewise.errors import RunError, UserError, warn
from samplewise.objective.totals import LOSS, Name, Sum, Sums
from samplewise.parallel.workers import Workers
from samplewise.tensors import to_device
from samplewise.torch_private import label

_MOST_WAITING = 64
MOST_SKIPS_IN_A_ROW = 20

_MOST_GROWTH = 100


class SavedGenerator:
    """Gives a `torch.Generator` the methods of a part."""

    same_on_all_workers = True

    def __init__(self, generator: torch.Generator) -> None:
        self.state_dict, self.load_state_dict = generator.get_state, generator.set_state


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class RunState:
    """`common` and `learned` are further parts that other rooms own, such as the loss scale and the moving average."""

    def __init__(
        self,
        context: Context,
        user: Mapping[str, Any],
        *,
        common: Mapping[str, Stateful],
        learned: Mapping[str, Stateful],
    ) -> None:
        user = {
            name: SavedGenerator(each) if isinstance(each, torch.Generator) else each for name, each in user.items()
        }
        for name, part in user.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise UserError(f"state[{name!r}] cannot be saved; give it the methods state_dict and load_state_dict")
        self.clock = Clock()
        self.course = Course()
        self.structure = Structure(context.model)
        self.modes = Modes(context.model)
        self.health = Health(context.workers)
        self.validations = Validations()
        self.window = Window()
        self.carried = Carried(context.workers, context.device)
        self.callbacks = Parts({})
        self.stopwatch = Stopwatch()
        self.optimizers = Optimizers(context.inventory, context.learners)
        self.generators = Generators(context.device)
        self.user = Parts(user)
        self.common = Parts(
            {
                "structure": self.structure,
                "modes": self.modes,
                "health": self.health,
                "progress": self.course,
                "validation": self.validations,
                "training": self.window,
                "carried": self.carried,
                "callbacks": self.callbacks,
                "seconds": self.stopwatch,
                **common,
            }
        )
        """The same on all workers."""
        self.learned = Parts({"optimizers": self.optimizers, **learned})
        """Saved by each worker that holds some of it alone, as the strategy says."""
        self.own = Parts({"user": self.user, "generators": self.generators})
        """Saved by every worker."""


class Call(NamedTuple):
    """What tells one call of `fit` in a script from another."""

    data: Identity | None = None
    until: str = ""
    content: Content = ()
    job: str = ""
    """The digest of the objective and the model's code."""

    def has_data_of(self, other: "Call") -> bool:
        return self.data == other.data and are_same(self.content, other.content)

    def is_like(self, other: "Call") -> bool:
        return self.until == other.until and self.has_data_of(other)


@dataclass
class Course:
    """How far the run has come through its script and its data."""

    status: str = "running"
    """Or: finished, out of time, stopped early, out of data, interrupted, diverged."""
    call: Call = field(default_factory=Call)
    position: Position | None = None
    ended_at: int | None = None
    """The step at which a loop last reached its end."""
    earlier: list[Call] = field(default_factory=list)
    """The calls that the run has left behind. A script that is run again skips them."""
    unfinished: tuple[Clock, bool] | None = None
    """If a validation was cut short: the clock before its step, and whether the loop had been asked to stop."""
    micro_size: int | None = None
    """What "auto" has come to mean for these data."""

    def has_other_data(self, call: Call) -> bool:
        return self.call.data not in (None, call.data)

    def take_up(self, call: Call, steps: int) -> None:
        if self.ended_at == steps and not call.is_like(self.call):
            self.earlier.append(self.call)
        if self.has_other_data(call):
            self.position = self.micro_size = None
        self.call, self.status = call, "running"

    def state_dict(self) -> dict[str, Any]:
        calls = [call._asdict() for call in (*self.earlier, self.call)]
        place = {"position": self.position, "ended_at": self.ended_at, "unfinished": self.unfinished}
        return {"status": self.status, "calls": calls, "micro_size": self.micro_size} | place

    def load_state_dict(self, state: dict[str, Any]) -> None:
        *self.earlier, self.call = (Call(**call) for call in state["calls"])
        self.status, self.ended_at, self.micro_size = state["status"], state["ended_at"], state["micro_size"]
        self.position = state["position"] and Position(*state["position"])
        self.unfinished = state["unfinished"] and (Clock(*state["unfinished"][0]), state["unfinished"][1])


class Validations:
    """The latest validation, and the best."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.latest: dict[str, float] = {}
        self.latest_step: int | None = None
        self.goal = ""
        self.sets: dict[str, tuple[Any, Content]] = {}
        """The identity and the content of what is validated on, by name."""
        self.best: dict[str, Any] | None = None
        """Its clock and metrics."""
        self.best_checkpoint: str | None = None

    def are_on(self, sets: Mapping[str, tuple[Any, Content]]) -> bool:
        """Say whether the scores so far may be compared with those on these sets."""
        common = (self.sets[name] + sets[name] for name in self.sets.keys() & sets.keys())
        return all(then == now and are_same(old, new) for then, old, now, new in common)

    def add(
        self, metrics: dict[str, float], clock: Clock, goal: str, cost: Callable[[Mapping[str, float]], float]
    ) -> bool:
        """Say whether this is the best so far. A tie goes to the later one."""
        own_cost = cost(metrics)
        is_best = self.best is None or self.goal != goal or own_cost <= cost(self.best["metrics"])
        if is_best:
            self.goal, self.best = goal, {"clock": clock._asdict(), "metrics": metrics}
        self.latest, self.latest_step = metrics, clock.steps
        return is_best

    def state_dict(self) -> dict[str, Any]:
        latest = {"metrics": self.latest, "step": self.latest_step, "sets": self.sets}
        return latest | {"goal": self.goal, "best": self.best, "best_checkpoint": self.best_checkpoint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.latest_step, self.sets = state["metrics"], state["step"], state["sets"]
        self.goal, self.best, self.best_checkpoint = state["goal"], state["best"], state["best_checkpoint"]


class Parts:
    """Several parts as one. What was saved under a name waits for the part of that name."""

    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        self.parts = dict(parts)
        self.unclaimed: dict[str, Any] = {}

    def adopt(self, parts: Mapping[str, Stateful], afresh: Collection[str] = ()) -> None:
        """Take on parts that come later than the checkpoint, as callbacks do, and restore all but those `afresh`."""
        self.parts = dict(parts)
        self.load_state_dict({name: saved for name, saved in self.unclaimed.items() if name not in afresh})

    def let_go(self) -> None:
        self.unclaimed, self.parts = {name: part.state_dict() for name, part in self.parts.items()}, {}

    def state_dict(self) -> dict[str, Any]:
        return self.unclaimed | {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self.parts.items():
            if name in state:
                part.load_state_dict(state[name])
        self.unclaimed = {name: saved for name, saved in state.items() if name not in self.parts}


class Window:
    """Each phase's sums since the last report, by the prefix of its metrics."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Sums] = defaultdict(Sums)
        self._waiting: list[tuple[str, Sums]] = []
        self.reported: dict[str, float] = {}
        """The metrics of the last report."""

    def add(self, prefix: str, sums: Sums) -> None:
        """Many are added at a time, which is faster than one between two steps."""
        self._waiting.append((prefix, sums))
        if len(self._waiting) >= _MOST_WAITING:
            self.sums()

    def sums(self) -> defaultdict[str, Sums]:
        for prefix, sums in self._waiting:
            self._sums[prefix].add(sums)
        self._waiting.clear()
        return self._sums

    def clear(self) -> None:
        self._waiting.clear()
        self._sums.clear()

    def state_dict(self) -> dict[str, Any]:
        means = [
            [prefix, name.metric, name.argument, [[term.total, term.count] for term in terms]]
            for prefix, sums in (*self._sums.items(), *self._waiting)
            for name, terms in sums.means.items()
        ]
        return {"means": means, "reported": self.reported}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self.reported = state["reported"]
        for prefix, metric, argument, terms in state["means"]:
            self.add(prefix, Sums(means={Name(metric, argument): [Sum(*term) for term in terms]}))


class Carried(dict[str, dict[int, Any]]):
    """What the objective carries from batch to batch, by phase and micro-batch. Any number of workers can load it."""

    def __init__(self, workers: Workers, device: torch.device) -> None:
        self._workers, self._device = workers, device

    def state_dict(self) -> list[dict[str, dict[int, Any]]]:
        return self._workers.gather_on_leader(to_device(dict(self), seeds.CPU))

    def load_state_dict(self, shares: list[dict[str, dict[int, Any]]]) -> None:
        self.clear()
        for prefix, states in (item for share in shares for item in share.items()):
            mine = {k: state for k, state in states.items() if k % self._workers.count == self._workers.rank}
            self.setdefault(prefix, {}).update(to_device(mine, self._device))


class Generators:
    """The caller's random generators. `fit` leaves them alone, so a rerun must find them as its own seed left them."""

    def __init__(self, device: torch.device) -> None:
        self.driver = "script"
        """Who makes the steps: "fit", "rounds", or a loop in the user's "script"."""
        self._device = device
        self._saved: dict[str, Any] = {}

    def restore_for(self, driver: str) -> None:
        """Those of `rounds` wait for it, since the script may draw its data after building the trainer."""
        if driver in self._saved:
            seeds.restore(self._saved.pop(driver), self._device)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.driver == "fit" else {self.driver: seeds.capture(self._device)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
        self.restore_for("script")


class Stopwatch:
    """The run's wall time over all resumes, and what it was spent on."""

    def __init__(self) -> None:
        self.spent = dict.fromkeys(("data", "compute", "communication", "validation", "checkpoints"), 0.0)
        self._total = 0.0
        self._started: float | None = None

    @property
    def total(self) -> float:
        return self._total + (0.0 if self._started is None else perf_counter() - self._started)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._started = perf_counter()
        try:
            yield
        finally:
            self._total, self._started = self.total, None

    @contextmanager
    def timing(self, use: str) -> Iterator[None]:
        started = perf_counter()
        with label(f"samplewise/{use}"):
            yield
        self.spent[use] += perf_counter() - started

    def state_dict(self) -> dict[str, float]:
        return {"total": self.total, **self.spent}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._total = state["total"]
        self.spent |= {use: state[use] for use in self.spent}


class Diverged(RunError):
    pass


class Health:
    """A checkpoint counts as healthy once the update after it has had a finite loss, not far above the first."""

    def __init__(self, workers: Workers) -> None:
        self.skips: dict[str, int] = {}
        """How many updates in a row were skipped, by the prefix of each phase whose latest one was."""
        self.healthy_checkpoint: str | None = None
        self._candidate: str | None = None
        self._first_losses: dict[str, float] = {}
        self._latest_losses: dict[str, float] = {}
        self.never_finite: set[Tensor] = set()
        """Parameters that hold infinities on purpose, as a CRF's forbidden transitions do."""
        self._workers = workers

    def note_update(self, prefix: str, sums: Sums) -> None:
        self._latest_losses[prefix] = loss = abs(sums.mean(LOSS))
        if self.skips or self._candidate or prefix not in self._first_losses:
            self.skips.pop(prefix, None)
            self._first_losses.setdefault(prefix, max(1.0, loss))
            if self._candidate and self._looks_healthy():
                self.healthy_checkpoint = self._candidate
            self._candidate = None

    def note_skip(self, prefix: str, culprit: str, clock: Clock, examples: int, indices: Any) -> None:
        self.skips[prefix], self._candidate = self.skips.get(prefix, 0) + 1, None
        batch = f"the run's examples {clock.examples:,} to {clock.examples + examples - 1:,}"
        if indices is not None:
            batch = f"the data set's examples {', '.join(map(str, indices[:32]))}{', ...' * (len(indices) > 32)}"
        problem = f"the {prefix}{culprit} is not finite at step {clock.steps + 1:,}, on {batch}"
        if self.skips[prefix] >= MOST_SKIPS_IN_A_ROW:
            raise self.diverged(f"{problem}, and that makes {MOST_SKIPS_IN_A_ROW} updates in a row", "those examples")
        if self._workers.is_leader:
            warn(f"{problem}; the update is skipped")

    def note_checkpoint(self, name: str, *, keep: int, is_last: bool) -> str | None:
        """Return the earlier checkpoint that must be kept, in case the weights in this one are ruined."""
        self._candidate = name if self._looks_healthy() else None
        if self._candidate and keep == 1 and is_last:
            self.healthy_checkpoint = name
        return None if self._candidate and (keep > 1 or is_last) else self.healthy_checkpoint

    def state_dict(self) -> dict[str, Any]:
        checkpoints = {"healthy_checkpoint": self.healthy_checkpoint, "candidate": self._candidate}
        return {"skips": self.skips, "first_losses": self._first_losses} | checkpoints

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips, self._first_losses = state["skips"], state["first_losses"]
        self.healthy_checkpoint, self._candidate = state["healthy_checkpoint"], state["candidate"]

    def forget_checkpoints(self) -> None:
        self.healthy_checkpoint = self._candidate = None

    def _looks_healthy(self) -> bool:
        growths = (loss / self._first_losses[prefix] for prefix, loss in self._latest_losses.items())
        return not self.skips and not any(growth > _MOST_GROWTH for growth in growths)

    def diverged(self, problem: str, suspects: str) -> Diverged:
        cure = f"{problem}; look for NaN in {suspects}, or lower the learning rate"
        if self.healthy_checkpoint is None:
            return Diverged(f"{cure} and start a new run")
        return Diverged(f"{cure}. The run will go on from its last healthy checkpoint, {self.healthy_checkpoint}")
