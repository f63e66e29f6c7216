"""The settings of `lyrics`."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NotRequired

import samplewise as sw
from samplewise.recipes._shared.learners import AdamWSettings
from samplewise.recipes._shared.splits import (
    Grouping,
    SplitFacts,
)
from samplewise.recipes._shared.table_flags import TextColumn
from samplewise.recipes.lyrics.features import Similarity


@dataclass(frozen=True)
class Settings(Grouping, TextColumn, AdamWSettings):
    """Find stanza breaks. --data is a .txt file per song in a folder, or a table; blank lines part the stanzas."""

    may_change = ("subset", "punctuation")
    old_names: ClassVar = {"hidden": "width", "filters": "channels", "window": "context"}

    batch: int = 8
    """Songs per optimizer step, over all workers. They are of about the same length."""
    similarities: tuple[Similarity, ...] = ("string", "rhyme", "length")
    """The channels of the matrix: the ways in which two lines may be alike."""
    line_features: bool = True
    """Give the network each line's length, punctuation and position, besides the matrix of similarities."""
    context: int = 3
    """The lines on either side of a gap whose rows and features decide on it."""
    channels: int = 32
    """The channels of the two convolutions."""
    width: int = 128
    """Units in the two dense layers."""
    dropout: float = 0.2
    """The share of the dense layers' units that are dropped in training."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    lr: float = 3e-3
    schedule: str = "8 epochs"
    subset: tuple[str, ...] = ()
    """For eval: score these songs apart too, as in genre=rock, or genre for each. By default has_chorus, if known."""
    model: Literal["local", "periodic"] = "periodic"
    """'periodic' also reads the whole song, and trains half without punctuation. 'local' suits a few irregular ones."""
    punctuation: bool = True
    """--no-punctuation removes the marks at the ends of lines. In eval, that shows how far a model relies on them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("channels", "width")
        self.check_range("context", 2)
        self.check_range("dropout", 0, 1)
        if not self.similarities:
            raise sw.UserError("--similarities is empty; give one or more of string, rhyme and length")


@dataclass(frozen=True)
class PredictOptions(TextColumn, sw.StandardPredictOptions):
    """Print a song with its stanza breaks, or write it to --out: a file, or for several a folder or a table."""

    inputs_are = "Text files of one song each, folders of them, or tables. Blank lines in them are ignored."


class Facts(SplitFacts):
    breaks: NotRequired[str]
    """The digest of the training and validation songs, with their stanzas."""
