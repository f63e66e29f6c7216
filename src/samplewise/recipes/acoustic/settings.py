"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import samplewise as sw
from samplewise.recipes._shared import learners
from samplewise.recipes._shared.speech.parts import Speakers
from samplewise.recipes._shared.speech.predictions import OutputOptions
from samplewise.recipes._shared.speech.settings import CorpusSettings, SpeechFacts

_FRAME_LEVEL = {"layers": 3, "width": 512, "context": 10, "dropout": 0.1, "batch": 512, "lr": 2e-3}


_RECURRENT = {"layers": 2, "width": 128, "context": 2, "dropout": 0.2, "batch": 16, "lr": 5e-3}


_PER_UPDATE, _PER_SAMPLE = {"max_grad_norm": 5.0, "decay": "cosine"}, {"max_grad_norm": 15.0, "decay": "none"}


_CNTK = {"model": "lstm", "layers": 3, "width": 256, "context": 2, "dropout": 0.0, "optimizer": "fsadagrad"}


_CNTK_BATCH_FRAMES = 640


@dataclass(frozen=True)
class Settings(CorpusSettings):
    """Score HMM states. --data is a Kaldi or HTK corpus. Many defaults follow from --model and --preset."""

    may_change = (*CorpusSettings.may_change, "batch_frames")
    old_names: ClassVar = {"clip": "max_grad_norm"}

    preset: Literal["cntk"] | None = None
    """CNTK's HTK example: three LSTM layers of 256, context 2, FSAdaGrad with per-sample clipping, 640 frames."""
    model: Literal["dnn", "bottleneck", "lstm", "blstm"] | None = None
    """A frame-level DNN, one with a bottleneck, an LSTM, or by default a bidirectional LSTM."""
    layers: int | None = None
    """Hidden layers: 3 in a DNN, 2 in an LSTM."""
    width: int | None = None
    """Units per layer and direction: 512 in a DNN, 128 in an LSTM."""
    bottleneck: int = 40
    """Units in the bottleneck model's narrow layer."""
    context: int | None = None
    """Frames spliced on at each side: 10 for a DNN, 2 for an LSTM."""
    dropout: float | None = None
    """The share of hidden units dropped in training: 0.1 in a DNN, 0.2 in an LSTM."""
    normalize: Literal["global", "speaker"] = "global"
    """Standardise the features over the training split, or per speaker before that."""
    batch: int | None = None  # type: ignore[assignment]
    """Examples per optimizer step, over all workers: 512 frames for a DNN, 16 utterances for an LSTM."""
    batch_frames: int | None = None
    """In place of --batch: the most frames per optimizer step, padding included."""
    optimizer: learners.OptimizerName | None = None
    """The optimizer: Adam by default. SGD has momentum 0.9 here."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. By default 0.002 (DNN) or 0.005 (LSTM) for Adam, 0.001 per sample for CNTK's optimizers,
    and each other optimizer's own."""
    max_grad_norm: float | None = None
    """Gradient clipping: the largest norm (5), or for CNTK's optimizers the largest value (15)."""
    decay: Literal["cosine", "newbob", "none"] | None = None
    """The learning rate's decay: by default cosine, or none for CNTK's optimizers.
    Newbob halves it after a validation with no gain, and stops the run after 3 of those in a row."""
    newbob_gain: float = 0.005
    """The smallest drop in the validation loss that newbob counts as a gain."""
    schedule: str = "15 epochs"
    block_size: str | None = None
    """Use block momentum in place of all-reduce: workers merge their weights this often, as in '20k samples'."""
    block_momentum: float | None = None
    """The momentum of the merges under --block-size. By default, 1 - 1/workers."""

    def __post_init__(self) -> None:
        self._fill(_CNTK if self.preset else {})
        self._fill({"model": "blstm", "optimizer": "adam"})
        self._fill(_PER_SAMPLE if self.optimizer in learners.CNTK else _PER_UPDATE)
        self._fill({"lr": learners.RATES.get(str(self.optimizer))})
        if self.preset and self.batch is None:
            self._fill({"batch_frames": _CNTK_BATCH_FRAMES})
        if self.batch is not None and self.batch_frames is not None:
            raise sw.UserError("--batch and --batch-frames both set the batch size; give one, and None for the other")
        by_model = _RECURRENT if self.is_recurrent else _FRAME_LEVEL
        self._fill(by_model | ({} if self.batch_frames is None else {"batch": None}))

        super().__post_init__()
        self.check_sizes("layers", "width", "bottleneck", "batch_frames")
        for name in ("context", "lr", "newbob_gain"):
            self.check_range(name, 0)
        self.check_range("max_grad_norm", 1e-12)
        for name in ("dropout", "block_momentum"):
            self.check_range(name, 0, 1)
        self.check_spans("block_size")
        if self.optimizer in learners.CNTK and self.decay == "cosine":
            raise sw.UserError(f"CNTK's {self.optimizer} has no cosine schedule; give --decay newbob or none")
        if self.block_size is None and self.block_momentum is not None:
            raise sw.UserError("--block-momentum needs blocks; add, say, --block-size '20k samples'")

    @property
    def is_recurrent(self) -> bool:
        return self.model in ("lstm", "blstm")

    @property
    def speakers(self) -> Speakers:
        return "normalisation" if self.normalize == "speaker" else None

    def _fill(self, defaults: dict[str, Any]) -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PredictOptions(OutputOptions):
    """Score the HMM states of each frame. Without --out, print a text archive."""

    output: Literal["log-likelihoods", "log-posteriors", "bottleneck"] = "log-likelihoods"
    """Log-likelihoods have the states' priors divided out, as a decoder needs them."""


Facts = SpeechFacts
