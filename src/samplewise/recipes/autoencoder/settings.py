"""The autoencoder's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import samplewise as sw
from samplewise.recipes._shared.sentences.lines import LineOptions
from samplewise.recipes._shared.sentences.settings import SentenceFacts, SentenceSettings

_EDITOR = {"optimizer": "adamw", "lr": 6e-3, "width": 128, "schedule": "12 epochs"}


@dataclass(frozen=True)
class Settings(SentenceSettings):
    """Learn sentence embeddings. --data is a text file with a sentence on each line, a table, or a folder of such."""

    may_change = (*SentenceSettings.may_change, "omit", "swap", "sample_every", "text_column")
    old_names: ClassVar = {"hidden": "recurrent_width", "show_every": "sample_every"}

    omit: float = 0.1
    """The probability that a word is left out of the input."""
    swap: float = 0.1
    """The probability that a pair of neighbours is swapped."""
    width: int = 256
    """The size of the word and sentence embeddings."""
    recurrent_width: int = 256
    """Units in each of the two GRUs."""
    sample_every: str = "500 steps"
    """How often to print the input, target and output of two validation sentences."""
    lr: float = 4e-3
    schedule: str = "4 epochs"
    """The length of the run, over which the learning rate falls linearly to 0."""
    text_column: str | None = None
    """A table's column of text, by header or number from 1, or 0 for whole lines. By default, the one called text."""
    model: Literal["sum", "final-state", "editor"] = "sum"
    """'sum' and 'final-state' are GRUs, named for how they embed. 'editor' restores sentences far better."""

    def other_defaults(self) -> Mapping[str, Any]:
        return _EDITOR if self.model == "editor" else {}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("width", "recurrent_width")
        self.check_range("omit", 0, 1)
        if not 0 <= self.swap <= 1:
            raise sw.UserError(f"--swap={self.swap!r} is not a probability; give a number from 0 to 1")
        self.check_spans("sample_every")


@dataclass(frozen=True)
class PredictOptions(LineOptions):
    """Restore sentences. With --out NAME.npy, write their embeddings. With --nearest, find others like them."""

    nearest: Path | None = None
    """A text file in which to find each sentence's nearest."""
    top: int = 3
    """How many of the nearest to list."""


class Facts(SentenceFacts):
    vocabulary: list[str]
    reads_tables: bool
