"""The settings that every built-in recipe has. A recipe only gives them its own defaults."""

from dataclasses import dataclass
from typing import ClassVar

import samplewise as sw

AUTO = "auto"
"""As a default: the recipe works the value out from its data or its other settings."""


@dataclass(frozen=True)
class RecipeSettings(sw.StandardSettings):
    # A flag has one name in all recipes, so these hold for whichever has it.
    outputs = ("confusion",)
    caches = ("cache",)
    needs_trust: ClassVar = {
        "env": ("train", "eval", "predict", "export"),
        "reward": ("train", "eval"),
        "chat_template": ("export",),
    }

    lr: float = 1e-3
    """The peak learning rate."""
    schedule: str = AUTO
    """The length of the run, and of the learning rate's decay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_range("lr", 0)
        if not self.schedule == type(self).schedule == AUTO:
            self.check_spans("schedule")
