"""The settings of preference tuning."""

from dataclasses import dataclass
from typing import Literal

import samplewise as sw
from samplewise.recipes._shared.language.settings import LanguageFacts, LanguageSettings


@dataclass(frozen=True)
class Settings(LanguageSettings):
    """Train a causal model of transformers to prefer the chosen answer of each pair to the rejected one."""

    usual_rates = (1e-6, 5e-5)

    batch: int = 8
    """Pairs per optimizer step, over all workers."""
    columns: tuple[str, ...] = ()
    """The columns of the prompt, if it has one, and of the chosen and rejected answers, if they have other names."""
    loss: Literal["dpo", "ipo", "simpo"] = "dpo"
    """'ipo' pulls the margin per token to a fixed size. 'simpo' needs no reference model."""
    beta: float | None = None
    """Scales the rewards. Higher keeps the model closer to where it started. By default 0.1, or 2 for simpo."""
    target_margin: float = 0.5
    """For simpo: the margin by which the chosen answer should win."""
    lr: float | None = None
    """The peak learning rate. For AdamW, by default 1e-6, or 5e-5 with --lora."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_range("beta", 1e-12)
        self.check_range("target_margin", 0)
        if len(self.columns) not in (0, 2, 3):
            raise sw.UserError("--columns takes the prompt's column, if there is one, and those of the two answers")

    def reward_scale(self) -> float:
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)


class Facts(LanguageFacts):
    digests: list[str]
    """Of each source's training files."""
