"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samplewise.recipes._shared.text import prediction
from samplewise.recipes._shared.text.settings import TextFacts, TextSettings


@dataclass(frozen=True)
class Settings(TextSettings):
    """Predict the next character. --data is a text file or a table, or a folder with train, valid and test files."""

    presets: ClassVar = {"cntk": {"optimizer": "cntk-momentum", "lr": 0.001, "max_grad_norm": 5.0}}

    preset: Literal["cntk"] | None = None
    """Train as the CNTK original does: momentum SGD, a learning rate per sample, and gradient clipping by value."""
    width: int = 256
    """Units per layer."""
    embedding: int | None = 64
    """The size of a character's embedding."""
    tied: bool = False
    """Tie the weights of the input embedding and the output layer."""
    dropout: float = 0.2
    """The share of units dropped around each layer."""
    batch: int = 32
    """The batch size, over all workers: the text is cut into this many lanes, which are read in parallel."""
    window: int = 48
    """Characters of each lane per step: the length of truncated backpropagation. The hidden state carries over."""
    weight_decay: float = 0.1
    """AdamW's weight decay. The embeddings have none."""
    schedule: str = "16 epochs"
    """The length of the run, over which the learning rate falls linearly to 0."""


@dataclass(frozen=True)
class PredictOptions(prediction.GenerationOptions):
    """Continue each prompt, or with none, generate from the start of a line."""

    inputs_are = "Prompts, text files that each hold one, or - for standard input."

    length: int = 500
    """Characters to generate."""


Facts = TextFacts
