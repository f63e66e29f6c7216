"""The settings of both recipes, and what follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NotRequired

from torch import nn

import samplewise as sw
from samplewise.formats.language.vocabulary import SPECIALS, Vocabulary
from samplewise.recipes._shared.learners import AdamWSettings, build_learner, decay_groups
from samplewise.recipes._shared.splits import (
    Grouping,
    SplitFacts,
)


@dataclass(frozen=True)
class SentenceSettings(Grouping, AdamWSettings):
    may_change: ClassVar[tuple[str, ...]] = ("max_length",)
    old_names: ClassVar[Mapping[str, str]] = {"clip": "max_grad_norm"}

    vocab: Path | None = None
    """A fixed vocabulary, one token a line. By default it is made from the training text."""
    vocab_size: int = 30_000
    """The most tokens in a vocabulary that is made. The rarest become <unk>."""
    min_count: int = 1
    """A token that occurs less often becomes <unk>."""
    max_length: int = 256
    """The most tokens in a line. A longer one is refused, or left out under --skip-bad."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    lr: float = 3e-3
    weight_decay: float = 0.1
    """AdamW's weight decay. Biases and norm layers have none."""
    max_grad_norm: float = 1.0
    """Gradient clipping: the largest global norm."""
    schedule: str = "8 epochs"
    """The length of the run, over which the learning rate falls linearly to 0."""
    warmup: str | None = None
    """The learning rate's warm-up, as in '500 steps'. By default, a twentieth of --schedule."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("min_count", "max_length")
        self.check_range("vocab_size", len(SPECIALS) + 1)
        self.check_range("weight_decay", 0)
        self.check_range("max_grad_norm", 1e-12)
        if self.warmup is not None:
            sw.Span.parse(self.warmup, "--warmup", wall_time=False)

    def vocabulary_of(self, counts: Mapping[str, int]) -> Vocabulary:
        return Vocabulary.from_counts(counts, min_count=self.min_count, max_size=self.vocab_size)

    def learner(self, model: nn.Module) -> sw.Learner:
        groups = decay_groups(model.parameters(), self.weight_decay)
        rate = sw.linear(self.lr, over=self.schedule, warmup=self.warmup or "5%")
        clip = sw.GlobalNorm(self.max_grad_norm)
        return build_learner(self.optimizer, groups, peak=self.lr, lr=rate, clip=clip, adam={"betas": (0.9, 0.98)})


class SentenceFacts(SplitFacts):
    text: NotRequired[str]
    """The digest of the text that the splits are cut from."""
