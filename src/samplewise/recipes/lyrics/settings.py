"""The settings of `lyrics`."""

from dataclasses import dataclass

import samplewise as sw
from samplewise.recipes.lyrics.features import Similarity


@dataclass(frozen=True)
class Settings(sw.Settings):
    """Find stanza breaks. --data is a folder with a .txt file per song, and a blank line between its stanzas."""

    may_change = ("subset",)

    batch: int = 8
    """Songs per update, over all workers. They are of about the same length."""
    similarities: tuple[Similarity, ...] = ("string", "rhyme", "length")
    """The channels of the matrix: the ways in which two lines may be alike."""
    line_features: bool = True
    """Join each line's length, punctuation and place after the convolution. Without, the matrix is all there is."""
    window: int = 3
    """The lines on either side of a gap whose rows and features decide on it."""
    filters: int = 32
    """The channels of the two convolutions."""
    hidden: int = 128
    """Units in the two dense layers."""
    dropout: float = 0.2
    """The share of the dense layers' units that are dropped in training."""
    lr: float = 3e-3
    """AdamW's peak rate."""
    schedule: str = "8 epochs"
    """The length of the rate's cosine decay, and so of the run."""
    subset: tuple[str, ...] = ()
    """For eval: score these songs apart too, as in genre=rock, or genre for each. By default has_chorus, if known."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("filters", "hidden")
        self.check_range("window", 2)
        self.check_range("lr", 0)
        self.check_range("dropout", 0, 1)
        self.check_spans("schedule")
        if not self.similarities:
            raise sw.UserError("--similarities is empty; give one or more of string, rhyme and length")


@dataclass(frozen=True)
class PredictOptions(sw.PredictOptions):
    """Print a song with its stanza breaks, or write it to the file --out. For several songs, --out is a folder."""

    inputs_are = "Text files of one song each, or folders of them. Blank lines in them are ignored."
