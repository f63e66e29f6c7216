"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samplewise.recipes._shared.text import prediction
from samplewise.recipes._shared.text.settings import TextFacts, TextSettings

WIDE = {
    "optimizer": "adamw",
    "lr": 0.005,
    "weight_decay": 0.15,
    "layers": 1,
    "width": 400,
    "dropout": 0.4,
    "batch": 32,
    "draws": 1024,
    "schedule": "16 epochs",
}


CNTK_EXAMPLE = {
    "optimizer": "cntk-momentum",
    "lr": 0.002,
    "momentum_samples": 10_000.0,
    "max_grad_norm": 5.0,
    "batch": 10,
    "window": 40,
    "draws": 500,
    "tied": False,
    "dropout": 0.0,
}


ZAREMBA_MEDIUM = {
    "width": 650,
    "tied": False,
    "softmax": "full",
    "dropout": 0.5,
    "variational_dropout": False,
    "init_range": 0.05,
    "optimizer": "sgd",
    # Their rate of 1 and norm of 5 apply to a loss that is summed over the 35 words of a window.
    "lr": 35.0,
    "max_grad_norm": 5 / 35,
    "decay_after": "6 epochs",
    "schedule": "39 epochs",
}


@dataclass(frozen=True)
class Settings(TextSettings):
    """Predict the next word. --data is a text file or a table, or a folder with train, valid and test files."""

    presets: ClassVar = {"wide": WIDE, "cntk": CNTK_EXAMPLE, "zaremba-medium": ZAREMBA_MEDIUM}

    preset: Literal["wide", "cntk", "zaremba-medium"] | None = None
    """'wide' is slower and better than the defaults. The others are CNTK's example and Zaremba's medium LSTM."""
    softmax: Literal["sampled", "full"] = "sampled"
    """What training uses. Validation and `eval` always use the full softmax."""
    draws: int = 512
    """Words drawn per update for the sampled softmax."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("draws")


@dataclass(frozen=True)
class PredictOptions(prediction.GenerationOptions):
    """Score sentences, or with none, generate text."""

    inputs_are = "Sentences to score, text files with one a line, or - for standard input."


Facts = TextFacts
