"""Skipped updates, divergence, and the last checkpoint from before either."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samplewise.clock import Clock
from samplewise.errors import RunError, warn
from samplewise.objective.totals import LOSS, Sums
from samplewise.parallel.workers import Workers
from samplewise.tensors import local, tensors_in

MOST_SKIPS_IN_A_ROW = 20
# A diverging run's loss is finite for a long time, while its weights are already beyond repair.
_MOST_GROWTH = 100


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
        self._latest: dict[str, Sums] = {}
        self._never_finite: set[Tensor] = set()
        self._workers = workers

    def begin(self, parameters: Iterable[Tensor]) -> None:
        """Some parameters hold infinities on purpose, as a CRF's forbidden transitions do."""
        self._never_finite = {parameter for parameter in parameters if not _is_finite(parameter)}

    def note_update(self, prefix: str, sums: Sums) -> None:
        self._latest[prefix] = sums
        if self.skips or self._candidate or prefix not in self._first_losses:
            self.skips.pop(prefix, None)
            self._first_losses.setdefault(prefix, max(1.0, abs(sums.mean(LOSS))))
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
            raise self._diverged(f"{problem}, and that makes {MOST_SKIPS_IN_A_ROW} updates in a row", "those examples")
        if self._workers.is_leader:
            warn(f"{problem}; the update is skipped")

    def note_checkpoint(self, name: str, *, replaces_all: bool) -> str | None:
        """Return the earlier checkpoint that must be kept, if this one does not look healthy."""
        self._candidate = name if self._looks_healthy() else None
        if self._candidate and replaces_all:
            self.healthy_checkpoint = name
        return None if self._candidate else self.healthy_checkpoint

    def check(self, parameters: Mapping[str, Tensor], optimizers: Iterable[Optimizer], clock: Clock) -> None:
        """Raise on all workers if an update has left something that must not be saved or used."""
        states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
        culprits = []
        for name, parameter in parameters.items():
            if parameter not in self._never_finite:
                if not _is_finite(parameter):
                    culprits.append(name)
                elif any(
                    not _is_finite(each) and local(each).isnan().any() for each in tensors_in(states.get(parameter))
                ):
                    culprits.append(f"the optimizer's state for {name}")
        if culprit := next(filter(None, self._workers.gather(culprits[:1])), None):
            problem = f"{culprit[0]} is not finite after step {clock.steps:,}, so it was not saved"
            raise self._diverged(problem, "the optimizer's options and schedules")

    def state_dict(self) -> dict[str, Any]:
        checkpoints = {"healthy_checkpoint": self.healthy_checkpoint, "candidate": self._candidate}
        return {"skips": self.skips, "first_losses": self._first_losses} | checkpoints

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips, self._first_losses = state["skips"], state["first_losses"]
        self.healthy_checkpoint, self._candidate = state["healthy_checkpoint"], state["candidate"]

    def forget_checkpoints(self) -> None:
        self.healthy_checkpoint = self._candidate = None

    def _looks_healthy(self) -> bool:
        growths = (abs(sums.mean(LOSS)) / self._first_losses[prefix] for prefix, sums in self._latest.items())
        return not self.skips and not any(growth > _MOST_GROWTH for growth in growths)

    def _diverged(self, problem: str, suspects: str) -> Diverged:
        cure = f"{problem}; look for NaN in {suspects}, or lower the learning rate"
        if self.healthy_checkpoint is None:
            return Diverged(f"{cure} and start a new run")
        return Diverged(f"{cure}. The run will go on from its last healthy checkpoint, {self.healthy_checkpoint}")


def _is_finite(tensor: Tensor) -> bool:
    """The sum is several times faster to find, and seldom overflows."""
    if tensor.is_sparse or not (tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)):
        return True
    own = local(tensor).detach()
    return bool(own.sum().isfinite() or own.isfinite().all())
