"""Which passes become CUDA graphs, and who hears of those that do not."""

from enum import Enum, auto

import torch

from samplewise import capture
from samplewise.engine.context import Context
from samplewise.errors import warn
from samplewise.objective.calling import Objective


class Capturing(Enum):
    NONE = auto()
    WHOLE_BATCHES = auto()
    """The passes of a batch that is not split. One that cannot be captured is an error."""
    ALL_THAT_CAN = auto()
    WHERE_HARMLESS = auto()
    """Those that can, if that costs no scarce memory, no overlap of communication and no promise. It never warns."""

    def is_possible(self, context: Context, objective: Objective) -> bool:
        # A capture may take another path through the model than a plain pass, and round differently.
        may_harm = context.workers.count > 1 or torch.are_deterministic_algorithms_enabled()
        if self is Capturing.NONE or (self is Capturing.WHERE_HARMLESS and may_harm):
            return False
        if talks := objective.is_coupled or context.strategy.talks_during_passes:
            self.excuse(context, "the workers communicate during its passes")
        return not talks

    def affords_graph(self, device: torch.device) -> bool:
        return self is not Capturing.WHERE_HARMLESS or capture.has_room(device)

    def excuse(self, context: Context, reason: str, *, is_surprise: bool = False) -> None:
        """Say why there are no graphs, to a user who expects them."""
        expects = self is Capturing.ALL_THAT_CAN or (is_surprise and self is Capturing.WHOLE_BATCHES)
        if expects and context.workers.is_leader:
            warn(f"the objective runs without CUDA graphs, because {reason}")
