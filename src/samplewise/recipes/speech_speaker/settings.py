"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samplewise.recipes._shared.learners import LearnerSettings
from samplewise.recipes._shared.speech.predictions import OutputOptions
from samplewise.recipes._shared.speech.settings import CorpusSettings, SpeechFacts


@dataclass(frozen=True)
class Settings(CorpusSettings, LearnerSettings):
    """Learn HMM states and speakers together. --data is a Kaldi or HTK corpus."""

    old_names: ClassVar = {"trunk": "model"}

    batch: int = 16
    """Utterances of similar length per optimizer step, over all workers."""
    model: Literal["dnn", "lstm", "blstm"] = "blstm"
    """The layers that both heads share: dense, LSTM or bidirectional LSTM."""
    layers: int = 2
    """Layers in the trunk."""
    width: int = 128
    """Units per layer and direction."""
    context: int = 2
    """Frames spliced on at each side."""
    embedding: int = 64
    """The size of a speaker embedding."""
    dropout: float = 0.2
    """The share of the trunk's units that are dropped in training."""
    alpha: float = 1.0
    """The weight of the states' loss, a mean over frames."""
    final_alpha: float | None = None
    """If given, alpha moves to this in a straight line over --schedule."""
    beta: float = 0.1
    """The weight of the speakers' loss, a mean over utterances."""
    updates: Literal["joint", "speech", "speaker", "alternating"] = "joint"
    """Train on both losses at once, on one of them, or on each in turn."""
    lr: float = 5e-3
    schedule: str = "15 epochs"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("layers", "width", "embedding")
        for name in ("context", "alpha", "final_alpha", "beta", "lr"):
            self.check_range(name, 0)
        self.check_range("dropout", 0, 1)


@dataclass(frozen=True)
class PredictOptions(OutputOptions):
    """Print each utterance's speaker. The folder --out gets that list, the state scores and the embeddings."""

    output: Literal["log-likelihoods", "log-posteriors"] = "log-likelihoods"
    """The state scores. Log-likelihoods have the priors divided out, as a decoder needs them."""


class Facts(SpeechFacts):
    speakers: list[str]
