"""Where a run stands, apart from its weights and its clock."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Standing:
    """Every field is checkpointed under its own name."""

    status: str = "running"
    """Or: finished, out of time, stopped early, out of data, interrupted."""
    until: str = ""
    ended_at: int = -1
    """The step at which a loop last reached its end."""

    earlier: list[list[str]] = field(default_factory=list)
    """The data and `until` of each `fit` that the run has left behind. A script that is run again skips them."""
    data: str = ""
    position: tuple[Any, ...] | None = None

    validated_at: int = -1
    validation: dict[str, float] = field(default_factory=dict)
    training: dict[str, float] = field(default_factory=dict)
    goal: str = ""
    best: dict[str, Any] | None = None
    """The clock and metrics of the best validation."""
    best_checkpoint: str | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)

    seconds: float = 0.0
    time: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("data", "compute", "communication", "validation", "checkpoints"), 0.0)
    )

    def forget_validation(self) -> None:
        self.validation, self.validated_at, self.best, self.best_checkpoint = {}, -1, None, None
