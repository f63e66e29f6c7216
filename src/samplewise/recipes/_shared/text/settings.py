"""The settings of a recurrent language model. Each recipe fills in its own defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired, TypedDict

import samplewise as sw
from samplewise.recipes._shared.learners import CNTK, RATES, AdamWSettings


@dataclass(frozen=True)
class TextSettings(AdamWSettings):
    may_change = ("sample_every", "text_column")
    old_names: ClassVar = {"cell": "model", "clip": "max_grad_norm"}
    rates: ClassVar = RATES | {"sgd": 5.0, "momentum": 0.5, "nesterov": 0.5}

    vocab: Path | None = None
    """A fixed vocabulary, one token a line. By default, it is counted from the training text."""
    min_count: int | None = None
    """Rarer tokens become <unk>. By default 2, or 1 for characters and for a text that already has <unk>."""
    vocab_size: int | None = None
    """Keep at most this many tokens, the commonest, with <unk> and <eos>."""
    validation_share: float = 0.03
    """With no validation file, this share of the text, from its start, is used to validate."""
    test_share: float = 0.1
    """With no test file, this share of the text, from its end, is kept for `eval`."""
    model: Literal["lstm", "gru"] = "lstm"
    """The recurrent layer."""
    layers: int = 2
    """Recurrent layers."""
    width: int = 200
    """Units per layer."""
    embedding: int | None = None
    """The size of a token's embedding. By default, --width."""
    tied: bool = True
    """Tie the weights of the input embedding and the output layer."""
    dropout: float = 0.25
    """The share of units dropped around each layer."""
    batch: int = 20
    """The batch size, over all workers: the text is cut into this many lanes, which are read in parallel."""
    window: int = 35
    """Tokens of each lane per step: the length of truncated backpropagation. The hidden state carries over."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    lr: float = 4e-3
    weight_decay: float = 0.05
    """AdamW's weight decay. The embeddings have none."""
    max_grad_norm: float = 1.0
    """Gradient clipping: the largest global norm."""
    schedule: str = "10 epochs"
    """The length of the run, over which the learning rate falls linearly to 0."""
    average: str | None = None
    """Validate and predict with a moving average (EMA) of the weights that has this half-life, as in '100 steps'."""
    sample_every: str | None = "1 epoch"
    """How often to print generated text."""
    text_column: str | None = None
    """A table's column of text, by header or number from 1, or 0 for whole lines. By default, the one called text."""
    variational_dropout: bool = True
    """Use one dropout mask for a whole window, and not a new one for each token."""
    init_range: float | None = None
    """Initialize all weights uniformly between minus and plus this. By default, the model starts as a unigram one."""
    decay_after: str | None = None
    """In place of the linear decay: hold the learning rate for this long, then multiply it by 0.8 each epoch."""
    momentum_samples: float = 1100.0
    """The time constant of the momentum of CNTK's optimizers, in tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("min_count", "vocab_size", "layers", "width", "embedding", "window")
        for name in ("validation_share", "test_share", "dropout"):
            self.check_range(name, 0, 1)
        for name in ("lr", "weight_decay", "init_range", "momentum_samples"):
            self.check_range(name, 0)
        self.check_range("max_grad_norm", 1e-12)
        if self.validation_share + self.test_share >= 1:
            raise sw.UserError("--validation-share and --test-share leave no text to train on; lower them")
        if self.vocab is not None and (self.min_count or self.vocab_size):
            raise sw.UserError("--vocab fixes the vocabulary; leave out --min-count and --vocab-size")
        self.check_spans("average", "sample_every", "decay_after")
        if self.decay_after is not None and sw.Span.parse(self.decay_after).unit != "epochs":
            raise sw.UserError(f"--decay-after={self.decay_after!r} must count epochs; write, say, '6 epochs'")
        if self.decay_after is not None and self.optimizer in CNTK:
            raise sw.UserError(f"the learning rate of {self.optimizer} is constant; leave out --decay-after")


class TextFacts(TypedDict):
    vocabulary: list[str]
    tokens: int
    checksum: int
    test_start: int
    reads_tables: bool
    trained_lines: NotRequired[dict[str, Any]]
    """The `sw.HoldOut` that knows the lines of the training split."""
