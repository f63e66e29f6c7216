"""The language model's settings."""

import math
from dataclasses import dataclass
from typing import Any, NotRequired

import samplewise as sw
from samplewise.recipes._shared.hub import resolved
from samplewise.recipes._shared.language.settings import LanguageFacts, LanguageSettings
from samplewise.recipes._shared.table_flags import TextColumn


@dataclass(frozen=True)
class Settings(TextColumn, LanguageSettings):
    """Pretrain or fine-tune a causal model of transformers, on text, on prompts and completions, or on chats."""

    may_change = (*LanguageSettings.may_change, "teacher")
    usual_rates = (5e-5, 1e-3)

    batch: int = 8
    """Windows of --max-length tokens per optimizer step, over all workers."""
    from_scratch: bool = False
    """Take only the architecture, and start from random weights."""
    weights: tuple[float, ...] = ()
    """The sampling weight of each source in --data, as in 3 1. By default, in proportion to their sizes."""
    columns: tuple[str, ...] = ()
    """The column of texts or chats, or the two of prompts and completions, if they have other names than usual."""
    max_length: int | None = None
    """Tokens per packed window. By default 512, or what the longest example needs, up to the model's limit."""
    separate_documents: bool = True
    """Keep the documents that share a window from seeing each other."""
    lr: float | None = None
    """The peak learning rate. For AdamW, by default 5e-5, or 1e-3 with --lora, or 6e-4 with --from-scratch."""
    dropout: float = 0.0
    """Replaces each dropout rate in the model's config. Above 0, the run depends on --micro-batch."""
    teacher: str | None = None
    """Distil this model, a name or a folder. It must have the same tokenizer."""
    teacher_weight: float = 0.5
    """The share of the loss that is the divergence from the teacher. The rest is the ordinary loss."""
    teacher_temperature: float = 1.0
    """Above 1, this softens both distributions before they are compared."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_range("dropout", 0, 1)
        self.check_range("teacher_weight", 0, math.nextafter(1, 2))
        self.check_range("teacher_temperature", 1e-3)
        if self.lora and self.from_scratch:
            raise sw.UserError("--lora would freeze the random weights of --from-scratch; leave out one of them")
        if not all(0 < weight < math.inf for weight in self.weights):
            raise sw.UserError(f"--weights={self.weights} is out of range; give numbers above 0")
        if self.columns and self.text_column:
            raise sw.UserError("--columns and --text-column both choose what is read; give one")
        if len(self.columns) > 2:
            raise sw.UserError("--columns names too many; give one of texts or chats, or a prompt's and a completion's")
        object.__setattr__(self, "teacher", resolved(self.teacher))

    def peak_rate(self) -> float:
        return 6e-4 if self.from_scratch and self.lr is None else super().peak_rate()


class Facts(LanguageFacts):
    tokens: list[int]
    checksums: list[int]
    """Of each source's training split."""
    trained_lines: NotRequired[list[dict[str, Any]]]
    """For each source, the rule that knows the lines of its prose."""
    window: int
    distils: bool
    teacher_weights: NotRequired[int]
    reading: NotRequired[int]
    """The format version whose way of reading rows this run keeps."""
