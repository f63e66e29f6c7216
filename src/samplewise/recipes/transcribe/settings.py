"""The transcriber's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import samplewise as sw
from samplewise.formats.speech.audio import HIGHEST_RATE, LOWEST_RATE
from samplewise.recipes._shared.hub import resolved
from samplewise.recipes._shared.learners import AdamWSettings
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes._shared.splits import Grouping, SplitFacts
from samplewise.recipes._shared.table_flags import PathColumn, TextColumn

_FROM_SCRATCH = {"lr": 4e-3, "dropout": 0.1, "schedule": "15 epochs", "lm_weight": 1.0}
_PRETRAINED = {"lr": 5e-5, "dropout": 0.0, "schedule": "3 epochs", "lm_weight": 0.5}


@dataclass(frozen=True)
class Settings(Grouping, PathColumn, TextColumn, AdamWSettings):
    """Turn speech into text. --data holds Kaldi data folders, or tables with the columns audio and text."""

    may_change = ("backbone", "beam", "lm_weight", "loaders")
    old_names: ClassVar = {"model": "backbone"}  # other recipes know a pretrained network by either name

    batch: int = 16
    """Utterances of similar length per optimizer step, over all workers."""
    validation_data: Path | None = None
    """A Kaldi data folder or a table to validate on, in place of the one in --data."""
    test_data: Path | None = None
    """A Kaldi data folder or a table for `eval` to score, in place of the one in --data."""
    validation_speakers: tuple[str, ...] = ()
    """Validate on all that these speakers say, and train on none of it."""
    test_speakers: tuple[str, ...] = ()
    """Keep all that these speakers say for `eval`, and train on none of it."""
    validation_share: float = 0.05
    """The share of the training utterances that is held out, if there is no validation split."""
    verbatim: bool = False
    """Keep the transcripts' capitals, punctuation and [tags]."""
    max_length: float = 30.0
    """The most seconds that the model hears at once. A longer utterance is cut at pauses, and cannot be trained on."""
    backbone: str | None = None
    """Fine-tune this Whisper or wav2vec2 model: a name on the Hugging Face Hub, or a folder."""
    language: str | None = None
    """The language that Whisper is told, as in 'de'. By default, the one that it hears in the training audio."""
    window: Literal["auto", "whole", "clip"] = "auto"
    """What Whisper's encoder hears: a whole window of 30 s, as in pretraining, or only the clip, which is much faster.
    'auto' is the clip if there are 500 or more to learn from, and their mean is under 10 s."""
    sample_rate: int | None = None
    """Resample all audio to this. By default the backbone's rate, or the commonest in training, up to 16000."""
    layers: int = 1
    """Bidirectional LSTM layers, if there is no backbone."""
    width: int = 128
    """Units per LSTM layer and direction."""
    channels: int = 32
    """The channels of the convolutions before the LSTM."""
    dropout: float | None = None
    """The share of hidden units dropped in training: 0.1, or 0 in a backbone."""
    augment: bool = True
    """Change each training utterance's speed at random, and except for wav2vec2 also its spectrum and its noise."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate: 0.004, or 5e-5 for a backbone."""
    weight_decay: float = 0.05
    """AdamW's weight decay. Biases and norm layers have none."""
    max_grad_norm: float = 1.0
    """Gradient clipping: the largest global norm."""
    schedule: str = AUTO
    """The length of the run, and of the learning rate's cosine decay: 15 epochs, or 3 for a backbone."""
    warmup: str = "10%"
    """The learning rate's warm-up, as in '500 steps', or as a percentage of --schedule."""
    loaders: int = 0
    """Background processes that read and augment audio, like a DataLoader's num_workers."""
    beam: int = 16
    """The beam width of CTC decoding. Whisper is decoded greedily."""
    lm_weight: float | None = None
    """The weight in decoding of a character n-gram model of the training transcripts: 1, or 0.5 for a backbone."""

    def __post_init__(self) -> None:
        defaults: dict[str, Any] = _PRETRAINED if self.backbone else _FROM_SCRATCH
        for name, value in defaults.items():
            if getattr(self, name) in (None, AUTO):
                object.__setattr__(self, name, value)
        object.__setattr__(self, "backbone", resolved(self.backbone))

        super().__post_init__()
        self.check_sizes("layers", "width", "channels", "beam")
        for name in ("lr", "weight_decay", "lm_weight", "loaders"):
            self.check_range(name, 0)
        for name in ("dropout", "validation_share"):
            self.check_range(name, 0, 1)
        self.check_range("max_grad_norm", 1e-12)
        self.check_range("max_length", 1)
        self.check_range("sample_rate", LOWEST_RATE, HIGHEST_RATE)
        self.learning_rate()
        if self.backbone and self.sample_rate:
            raise sw.UserError("a backbone has its own sample rate; leave out --sample-rate")
        if both := sorted({*self.validation_speakers} & {*self.test_speakers}):
            raise sw.UserError(f"{both[0]!r} is in --validation-speakers and --test-speakers; remove one")
        if self.validation_data and self.validation_speakers:
            raise sw.UserError("--validation-data and --validation-speakers both name the validation split; give one")

    def other_defaults(self) -> Mapping[str, Any]:
        """The network from scratch is too small to gain from bfloat16."""
        return {"precision": "auto"} if self.backbone else {}

    def learning_rate(self) -> sw.Schedule:
        assert self.lr is not None
        return sw.cosine(self.lr, over=self.schedule, warmup=self.warmup)


@dataclass(frozen=True)
class PredictOptions(PathColumn, sw.StandardPredictOptions):
    """Print each recording's name and words. --out is a table, or a Kaldi file if it is called text."""

    inputs_are = "Audio files, folders of them, Kaldi data folders, or tables with a column audio."

    beam: int | None = None
    """The beam width of decoding. By default, the run's."""
    lm_weight: float | None = None
    """The weight of the character n-gram model. By default, the run's."""


class Facts(SplitFacts):
    alphabet: list[str]
    sample_rate: int
    backbone: dict[str, Any] | None
    utterances: int
    """Their checksum."""
    ngrams: dict[str, int]
