"""The settings and facts of every recipe that trains a causal model of `transformers`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired, TypedDict

import torch

import samplewise as sw
from samplewise.recipes._shared.hub import resolved
from samplewise.recipes._shared.learners import AdamWSettings
from samplewise.recipes._shared.splits import Grouping

TOKENS_PER_PASS = 512, 768
"""For all weights, and under LoRA. They are halved in float32. These fit a laptop, and more gain little."""
_MORE_ON_A_GPU = 8


@dataclass(frozen=True)
class LanguageSettings(Grouping, AdamWSettings):
    # A model may move. It is recognised by its weights, and a tokenizer by the tokens that it gives.
    may_change: ClassVar[tuple[str, ...]] = ("model", "revision", "tokenizer", "activation_checkpointing")
    inherited = (
        *("model", "revision", "tokenizer", "chat_template", "special_tokens"),
        *("lora", "lora_alpha", "lora_targets", "train_embeddings", "quantize"),
    )
    usual_rates: ClassVar[tuple[float, float]]
    """The default of `lr`: for all weights, and under LoRA."""

    data: tuple[Path, ...] = ()  # type: ignore[assignment]
    """One or more sources. Each is a file, a folder with train, valid and test files, or a URL such as s3://..."""
    batch: int = 8
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: Literal["off", "on", "graphs", "max", "auto"] = "auto"
    model: str = "distilbert/distilgpt2"
    """A name on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub. By default, main."""
    tokenizer: str | None = None
    """A name or a folder, if the tokenizer is not the model's own."""
    special_tokens: tuple[str, ...] = ()
    """New tokens to add to the tokenizer and the model, as in '<tool>'. They are trained under --lora too."""
    chat_template: Path | None = None
    """A Jinja file that lays out a chat. By default, the tokenizer's template, or else a plain one."""
    lora: int | None = None
    """Freeze the model, and train LoRA adapters of this rank."""
    lora_alpha: float | None = None
    """An adapter's output is multiplied by this, and divided by its rank. By default, twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """The names of the layers that get an adapter. By default, the linear ones and experts, but no routers or head."""
    train_embeddings: bool = False
    """Train the embeddings and the output layer beside the adapters."""
    quantize: Literal[4, 8] | None = None
    """Hold the frozen weights in this many bits, with bitsandbytes. It needs --lora."""
    keep_base: bool = False
    """Under --lora, store the frozen weights in the run folder too."""
    max_length: int | None = None
    """The most tokens in an example. By default, the model's limit."""
    validation_share: float = 0.03
    """With no validation file, this share of a source is used to validate."""
    test_share: float = 0.1
    """With no test file, this share of a source is kept for `eval`."""
    cache: Path | None = None
    """The folder for tokenized and downloaded data. By default, samplewise/tokens in your cache folder."""
    lr: float | None = None  # type: ignore[assignment]
    weight_decay: float = 0.01
    """AdamW's weight decay. Biases and norm layers have none."""
    max_grad_norm: float = 1.0
    """Gradient clipping: the largest global norm."""
    schedule: str = "1 epoch"
    """The length of the run, over which the learning rate falls to a tenth along a cosine."""
    warmup: str = "3%"
    """The learning rate's warm-up, as in '500 steps', or as a percentage of --schedule."""
    activation_checkpointing: bool = False
    """Gradient checkpointing: save memory by computing each layer again in the backward pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("lora", "max_length")
        for name in ("validation_share", "test_share"):
            self.check_range(name, 0, 1)
        for name in ("lr", "weight_decay"):
            self.check_range(name, 0)
        for name in ("max_grad_norm", "lora_alpha"):
            self.check_range(name, 1e-12)
        self.learning_rate()
        if self.max_length == 1:
            raise sw.UserError("--max-length=1 leaves no room for a token and the next; give 2 or more")
        if self.validation_share + self.test_share >= 1:
            raise sw.UserError("--validation-share and --test-share leave no text to train on; lower them")
        for name in () if self.lora else ("lora_targets", "lora_alpha", "train_embeddings", "quantize"):
            if getattr(self, name):
                raise sw.UserError(f"--{name.replace('_', '-')} needs adapters; give their rank too, as in --lora 16")
        for name in ("model", "tokenizer"):
            object.__setattr__(self, name, resolved(getattr(self, name)))

    def peak_rate(self) -> float:
        return self.usual_rates[bool(self.lora)] if self.lr is None else self.lr

    def learning_rate(self, steps_per_epoch: float = math.inf) -> sw.Schedule:
        """A warm-up of one step or less is left out: it would only waste that step, which may be the whole run."""
        rising = sw.cosine(1, over=self.schedule, final=1, warmup=self.warmup)
        is_warm = rising(sw.Clock(steps=1, examples=self.batch, epochs=1 / steps_per_epoch)) == 1
        peak = self.peak_rate()
        return sw.cosine(peak, over=self.schedule, final=peak / 10, warmup=None if is_warm else self.warmup)

    def per_pass(self, device: torch.device, tokens: float, shared: int = 0) -> int | Literal["auto"]:
        """Return the micro-batch size for examples that each add `tokens` to a beginning of `shared` ones."""
        if self.micro_batch is not None:
            return self.micro_batch
        usual = TOKENS_PER_PASS[bool(self.lora)] // (2 if self.precision == "fp32" else 1)
        if device.type == "cuda":
            # With dropout, the run would depend on the card's memory. A sharded model cannot try sizes out.
            if not (getattr(self, "dropout", 0) or self.sharding() or self.same_bits):
                return "auto"
            usual *= _MORE_ON_A_GPU
        budget = max(usual, min(3 * shared, 2048))  # each pass computes the beginning again
        passes = math.ceil(self.batch / max(1, budget // max(tokens, 1)))
        return math.ceil(self.batch / passes)


class LanguageFacts(TypedDict):
    chats: bool
    hold_outs: list[dict[str, Any]]
    """For each source, the rule that split its rows."""
    date: str
    """What a chat template prints as today."""
    stops: list[int]
    """The tokens that end answers, besides the model's own end tokens."""
    trained_tokens: NotRequired[list[int]]
    """Those whose embeddings are trained beside the adapters."""
    starting_weights: NotRequired[int]
    stores_base: NotRequired[bool]
    layers: NotRequired[str]
    """The rule of `peft` by which this run chose the layers to adapt, if it was not the recipe's."""
