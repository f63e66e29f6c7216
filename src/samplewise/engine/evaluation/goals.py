"""Which validation metric to watch, and which way is better."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from samplewise.errors import UserError, suggest

_LOWER = {"loss", "error", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "distance", "wer", "cer"}
_HIGHER = {
    "accuracy",
    "acc",
    "f1",
    "precision",
    "recall",
    "auc",
    "iou",
    "bleu",
    "identity",
    "return",
    "reward",
}

# These yield to the words above: less "dice_loss" is better.
_USUALLY_HIGHER = {"auroc", "auprc", "chrf", "rouge", "dice", "r2", "mcc"}


class UnknownMetric(UserError):
    pass


@dataclass(frozen=True)
class Goal:
    """A metric with its direction. Well-known names need no "min" or "max".

    >>> Goal.parse("frame_accuracy"), Goal.parse("min spread")
    (Goal(metric='frame_accuracy', sign=-1), Goal(metric='spread', sign=1))
    """

    metric: str
    sign: int
    """Makes the metric a cost, of which less is better."""

    @classmethod
    def parse(cls, text: str) -> "Goal":
        direction, _, name = text.partition(" ")
        if name and direction in ("min", "max"):
            return cls(name.strip(), 1 if direction == "min" else -1)
        words = set(re.split(r"[^a-z0-9]+", text.lower().rpartition("/")[2]))
        if bool(words & _LOWER) == bool(words & (_HIGHER if words & _LOWER else _HIGHER | _USUALLY_HIGHER)):
            raise UserError(f"cannot tell whether more {text!r} is better; write 'max {text}' or 'min {text}'")
        return cls(text, 1 if words & _LOWER else -1)

    def cost(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            raise UnknownMetric(f"validation has no metric {self.metric!r} to watch; {suggest(self.metric, metrics)}")
        return math.inf if math.isnan(metrics[self.metric]) else self.sign * metrics[self.metric]

    def __str__(self) -> str:
        return f"{'min' if self.sign > 0 else 'max'} {self.metric}"
