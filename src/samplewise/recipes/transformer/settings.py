"""The Transformer's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NotRequired

import samplewise as sw
from samplewise.recipes._shared.hub import resolved
from samplewise.recipes._shared.sentences.lines import LineOptions
from samplewise.recipes._shared.sentences.settings import SentenceFacts, SentenceSettings

Unit = Literal["words", "characters", "subwords"]

_BATCH_TOKENS = 1024
_FINE_TUNING = {"optimizer": "adamw", "lr": 3e-4, "weight_decay": 0.01, "schedule": "3 epochs", "precision": "fp32"}
_FROM_SCRATCH = (
    "vocab",
    "vocab_size",
    "min_count",
    "subwords",
    "width",
    "heads",
    "feed_forward",
    "encoder_layers",
    "decoder_layers",
)


@dataclass(frozen=True)
class Settings(SentenceSettings):
    """Turn one line into another. --data is a table of pairs, or a folder of such or of line-aligned files."""

    may_change = (
        *SentenceSettings.may_change,
        "batch_tokens",
        "beam",
        "length_penalty",
        "source",
        "target",
        "columns",
        "backbone",
    )

    source: str | None = None
    """The ending of the source files, as in 'en'. For tables, a column's number or header."""
    target: str | None = None
    """The same for the target."""
    columns: tuple[str, ...] = ()
    """A table's columns of sources and of targets, by header or number from 1."""
    tokens: Unit = "words"
    """Words are cut at white space. Subwords are learnt from the training text, and suit running text."""
    source_tokens: Unit | None = None
    """The source's unit, if it differs: characters, say, for spellings with no spaces in them."""
    subwords: int = 8000
    """How many subwords to learn, for both sides together."""
    width: int = 128
    """The model's hidden size, d_model."""
    heads: int = 4
    """Attention heads."""
    feed_forward: int = 512
    """Hidden units in each feed-forward block."""
    encoder_layers: int = 3
    """Layers that read the source."""
    decoder_layers: int = 2
    """Layers that write the target."""
    dropout: float = 0.0
    """The share of each block's output that is dropped in training. Small corpora need 0.1 to 0.3."""
    label_smoothing: float = 0.1
    """The share of each target's probability that is spread over the vocabulary."""
    batch: int | None = None  # type: ignore[assignment]
    """In place of --batch-tokens: pairs per optimizer step, over all workers."""
    batch_tokens: int | None = None
    """The most source or target tokens per optimizer step, padding included. By default 1024."""
    beam: int = 4
    """The beam width. 1 is greedy."""
    length_penalty: float = 1.0
    """Hypotheses are ranked by log-probability over length to this power."""
    backbone: str | None = None
    """Fine-tune this encoder-decoder, with its own tokenizer: a name on the Hugging Face Hub, or a folder."""
    prefix: str = ""
    """Text that a backbone reads before each source, such as T5's 'translate English to German: '."""

    def other_defaults(self) -> Mapping[str, Any]:
        return _FINE_TUNING if self.backbone else {}

    def __post_init__(self) -> None:
        if self.batch is not None and self.batch_tokens is not None:
            raise sw.UserError("--batch and --batch-tokens both set the batch size; give one, and None for the other")
        if self.batch is None and self.batch_tokens is None:
            object.__setattr__(self, "batch_tokens", _BATCH_TOKENS)
        super().__post_init__()
        self.check_sizes("subwords", "width", "heads", "feed_forward", "encoder_layers", "decoder_layers")
        self.check_sizes("batch_tokens", "beam")
        self.check_range("dropout", 0, 1)
        self.check_range("label_smoothing", 0, 1)
        self.check_range("length_penalty", 0, 10)
        if self.width % 2 or self.width % self.heads:
            raise sw.UserError(f"--width={self.width} must be even, and a multiple of --heads={self.heads}; change one")
        if (self.source is None) != (self.target is None) or (self.source is not None and self.source == self.target):
            raise sw.UserError("--source and --target name two sides; give both, as in --source en --target de")
        if self.columns and (self.source is not None or len(self.columns) != 2 or len({*self.columns}) != 2):
            raise sw.UserError("--columns names two sides, in place of --source and --target; write --columns en de")
        if self.prefix and not self.backbone:
            raise sw.UserError("--prefix tells a pretrained model its task; give --backbone too, or leave it out")
        for name in _FROM_SCRATCH if self.backbone else ():
            if getattr(self, name) != getattr(Settings, name):
                raise sw.UserError(f"--backbone brings its own layers and tokens; leave out --{name.replace('_', '-')}")
        object.__setattr__(self, "backbone", resolved(self.backbone))

    @property
    def sides(self) -> tuple[str, str] | None:
        if self.columns:
            return self.columns[0], self.columns[1]
        return None if self.source is None or self.target is None else (self.source, self.target)

    @property
    def units(self) -> tuple[Unit, Unit]:
        return self.source_tokens or self.tokens, self.tokens


@dataclass(frozen=True)
class PredictOptions(LineOptions):
    """Translate lines. The output has a line for each line of the input."""

    beam: int | None = None
    """The beam width. 1 is greedy. By default, as in the run's settings."""
    length_penalty: float | None = None
    """Higher values favour longer outputs. By default, as in the run's settings."""
    scores: bool = False
    """Follow each output with a tab and the score that it was ranked by."""
    backbone: str | None = None
    """The pretrained model that the run started from, if it has moved."""


class Facts(SentenceFacts):
    vocabulary: NotRequired[list[str]]
    growth: NotRequired[float]
    """How much longer a target may be than its source."""
    backbone: NotRequired[int]
    """Its checksum."""
