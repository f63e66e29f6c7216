"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samplewise.recipes._shared.text import prediction
from samplewise.recipes._shared.text.settings import TextFacts, TextSettings

SMALL = {
    "lr": 4e-3,
    "optimizer": "adamw",
    "weight_decay": 0.05,
    "layers": 2,
    "width": 200,
    "dropout": 0.25,
    "batch": 20,
    "draws": 512,
    "schedule": "10 epochs",
}


CNTK_EXAMPLE = SMALL | {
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


ZAREMBA_MEDIUM = SMALL | {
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

    presets: ClassVar = {"small": SMALL, "cntk": CNTK_EXAMPLE, "zaremba-medium": ZAREMBA_MEDIUM}

    preset: Literal["wide", "small", "cntk", "zaremba-medium"] | None = None
    """'wide' is the defaults, 'small' is quicker and worse. The others are CNTK's example and Zaremba's medium LSTM."""
    layers: int = 1
    """Recurrent layers."""
    width: int = 400
    """Units per layer."""
    dropout: float = 0.4
    """The share of units dropped around each layer."""
    batch: int = 32
    """The batch size, over all workers: the text is cut into this many lanes, which are read in parallel."""
    lr: float = 5e-3
    weight_decay: float = 0.15
    """AdamW's weight decay. The embeddings have none."""
    schedule: str = "16 epochs"
    """The length of the run, over which the learning rate falls linearly to 0."""
    softmax: Literal["sampled", "full"] = "sampled"
    """What training uses. Validation and `eval` always use the full softmax."""
    draws: int = 1024
    """Words drawn per update for the sampled softmax."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("draws")


@dataclass(frozen=True)
class PredictOptions(prediction.GenerationOptions):
    """Score sentences, or with none, generate text."""

    inputs_are = "Sentences to score, text files with one a line, or - for standard input."


Facts = TextFacts
