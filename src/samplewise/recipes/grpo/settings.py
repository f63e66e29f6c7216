"""The settings of reinforcement learning on a language model."""

import math
from dataclasses import dataclass

import samplewise as sw
from samplewise.recipes._shared.language.settings import LanguageFacts, LanguageSettings


@dataclass(frozen=True)
class Settings(LanguageSettings):
    """Train a causal model of transformers on its own answers, toward those that a reward function prefers."""

    may_change = (*LanguageSettings.may_change, "reward")
    usual_rates = (1e-6, 5e-5)

    batch: int = 8
    """Prompts per optimizer step, over all workers."""
    columns: tuple[str, ...] = ()
    """The column of prompts, if it has another name than usual."""
    reward: tuple[str, ...] = ()
    """One or more of FILE.py:FUNCTION, 'exact' and 'number'. The last two compare with the column answer."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward. By default, 1."""
    group: int = 8
    """Answers to draw for each prompt."""
    max_new_tokens: int = 256
    """An answer is cut off at this length."""
    temperature: float = 1.0
    """The sampling temperature."""
    updates: int = 1
    """Optimizer steps on each batch of answers."""
    clip_range: float = 0.2
    """How far a token's probability ratio may move from 1 on one batch of answers."""
    kl_weight: float = 0.0
    """The weight of the divergence from the starting model."""
    lr: float | None = None
    """The peak learning rate. For AdamW, by default 1e-6, or 5e-5 with --lora."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("max_new_tokens", "updates")
        self.check_range("group", 2)
        self.check_range("temperature", 1e-3)
        for name in ("clip_range", "kl_weight"):
            self.check_range(name, 0)
        if len(self.reward_weights) not in (0, len(self.reward)) or not all(map(math.isfinite, self.reward_weights)):
            raise sw.UserError(
                f"--reward-weights needs a number for each of the {len(self.reward)} rewards; give those"
            )
        if len(self.columns) > 1:
            raise sw.UserError("--columns names too many; give the column of prompts")


class Facts(LanguageFacts):
    digests: list[str]
    """Of each source's training files."""
    rewards: list[str]
