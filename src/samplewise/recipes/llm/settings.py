"""The language model's settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

import samplewise as sw
from samplewise.recipes._shared.hub import resolved
from samplewise.recipes._shared.learners import AdamWSettings


@dataclass(frozen=True)
class Settings(AdamWSettings):
    """Pretrain or fine-tune a causal model of transformers, on text, on prompts and completions, or on chats."""

    # A model may move. It is recognised by its weights, and a tokenizer by the tokens that it gives.
    may_change = ("model", "revision", "tokenizer", "activation_checkpointing")

    data: tuple[Path, ...] = ()  # type: ignore[assignment]
    """One or more sources. Each is a text file or a table, or a folder of them, with train, valid and test files."""
    batch: int = 8
    """Windows of --max-length tokens per optimizer step, over all workers."""
    model: str = "distilbert/distilgpt2"
    """A name on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub. By default, main."""
    tokenizer: str | None = None
    """A name or a folder, if the tokenizer is not the model's own."""
    from_scratch: bool = False
    """Take only the architecture, and start from random weights."""
    lora: int | None = None
    """Freeze the model, and train LoRA adapters of this rank."""
    lora_targets: tuple[str, ...] = ()
    """The names of the layers that get an adapter. By default, all linear ones but the output layer."""
    weights: tuple[float, ...] = ()
    """The sampling weight of each source in --data, as in 3 1. By default, in proportion to their sizes."""
    columns: tuple[str, ...] = ()
    """The column of texts or chats, or the two of prompts and completions, if they have other names than usual."""
    chat_template: Path | None = None
    """A Jinja file that lays out a chat. By default, the tokenizer's template, or else a plain one."""
    max_length: int | None = None
    """The sequence length: tokens per packed window. By default 512, or the model's limit if that is lower."""
    separate_documents: bool = True
    """Keep attention from crossing between the documents that share a window."""
    validation_share: float = 0.03
    """With no validation file, this share of a source, from its start, is used to validate."""
    test_share: float = 0.1
    """With no test file, this share of a source, from its end, is kept for `eval`."""
    cache: Path | None = None
    """The folder for tokenized data. By default, samplewise/tokens in your cache folder."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. For AdamW, by default 5e-5, or 1e-3 with --lora, or 6e-4 with --from-scratch."""
    weight_decay: float = 0.01
    """AdamW's weight decay. Biases and norm layers have none."""
    max_grad_norm: float = 1.0
    """Gradient clipping: the largest global norm."""
    dropout: float = 0.0
    """Replaces each dropout rate in the model's config. Above 0, the run depends on --micro-batch."""
    schedule: str = "1 epoch"
    """The length of the run, over which the learning rate falls to a tenth along a cosine."""
    warmup: str = "3%"
    """The learning rate's warm-up, as in '500 steps', or as a percentage of --schedule."""
    activation_checkpointing: bool = False
    """Gradient checkpointing: save memory by computing each layer again in the backward pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("lora", "max_length")
        for name in ("validation_share", "test_share", "dropout"):
            self.check_range(name, 0, 1)
        for name in ("lr", "weight_decay"):
            self.check_range(name, 0)
        self.check_range("max_grad_norm", 1e-12)
        self.learning_rate()
        if self.max_length == 1:
            raise sw.UserError("--max-length=1 leaves no room for a token and the next; give 2 or more")
        if self.validation_share + self.test_share >= 1:
            raise sw.UserError("--validation-share and --test-share leave no text to train on; lower them")
        if self.lora and self.from_scratch:
            raise sw.UserError("--lora would freeze the random weights of --from-scratch; leave out one of them")
        if self.lora_targets and not self.lora:
            raise sw.UserError("--lora-targets needs adapters; give their rank too, as in --lora 16")
        if not all(0 < weight < math.inf for weight in self.weights):
            raise sw.UserError(f"--weights={self.weights} is out of range; give numbers above 0")
        if len(self.columns) > 2:
            raise sw.UserError("--columns names too many; give one of texts or chats, or a prompt's and a completion's")
        for name in ("model", "tokenizer"):
            object.__setattr__(self, name, resolved(getattr(self, name)))

    def peak_rate(self) -> float:
        usual = 1e-3 if self.lora else 6e-4 if self.from_scratch else 5e-5
        return usual if self.lr is None else self.lr

    def learning_rate(self, windows: float = math.inf) -> sw.Schedule:
        """A warm-up of one step or less is left out: it would only waste that step, which may be the whole run."""
        rising = sw.cosine(1, over=self.schedule, final=1, warmup=self.warmup)
        is_warm = rising(sw.Clock(steps=1, examples=self.batch, epochs=self.batch / windows)) == 1
        peak = self.peak_rate()
        return sw.cosine(peak, over=self.schedule, final=peak / 10, warmup=None if is_warm else self.warmup)


class Facts(TypedDict):
    tokens: list[int]
    checksums: list[int]
    """Of each source's training split."""
    chats: bool
    starting_weights: NotRequired[int]
