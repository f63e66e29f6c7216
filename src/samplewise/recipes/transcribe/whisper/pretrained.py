"""Loading Whisper from the Hub or a folder, and describing it so that a run needs neither again."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

import samplewise as sw
from samplewise.errors import require
from samplewise.recipes._shared.hub import architecture, check_complete, loading
from samplewise.recipes.transcribe.whisper.features import HOP, RATE

START, END, TRANSCRIBE, NO_TIMES = "<|startoftranscript|>", "<|endoftext|>", "<|transcribe|>", "<|notimestamps|>"
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
# Naming the kernel keeps a config from naming one on the Hub, which transformers would download and run.
_ATTENTION = "sdpa"
_WANTED = "a Whisper model and its processor"


class Description(TypedDict):
    """All that is needed to build the model again, as JSON data."""

    config: dict[str, Any]
    tokenizer: str
    """The text of tokenizer.json."""
    language: str | None
    """None for a model that knows only English."""
    pads: bool


def config_of(values: Mapping[str, Any], dropout: float = 0.0) -> Any:
    values = architecture(values, "whisper") | {"dropout": dropout, "attention_dropout": 0.0, "activation_dropout": 0.0}
    values |= {"suppress_tokens": None, "begin_suppress_tokens": None}
    return require("transformers", extra="huggingface").WhisperConfig(**values, attn_implementation=_ATTENTION)


def window_of(config: Any) -> int:
    """Return the seconds that the model can hear at once."""
    seconds: int = 2 * config.max_source_positions * HOP // RATE
    return seconds


def languages_of(tokenizer: Any) -> dict[str, int]:
    """Return the token of each language, by its code."""
    added = tokenizer.get_added_tokens_decoder().items()
    return {match[1]: number for number, token in sorted(added) if (match := _LANGUAGE.fullmatch(token.content))}


def load(name: str, values: Mapping[str, Any], dropout: float = 0.0) -> tuple[Any, Any, bool]:
    """Return the network whose config has these values, its tokenizer, and whether it is multilingual."""
    transformers = require("transformers", extra="huggingface")
    if values.get("quantization_config"):
        raise sw.UserError(f"{name} has quantized weights; give --backbone a plain model such as openai/whisper-tiny")
    with loading(name, _WANTED):
        network, report = transformers.WhisperForConditionalGeneration.from_pretrained(
            name,
            config=config_of(values, dropout),
            attn_implementation=_ATTENTION,
            dtype=torch.float32,
            output_loading_info=True,
        )
        tokenizer = transformers.WhisperTokenizer.from_pretrained(name).backend_tokenizer
    check_complete(name, report["missing_keys"])
    if any(tokenizer.token_to_id(token) is None for token in (START, END, TRANSCRIBE, NO_TIMES)):
        raise sw.UserError(f"{name} lacks Whisper's tokenizer; give --backbone a folder with {_WANTED}")
    return network, tokenizer, network.generation_config.to_dict().get("is_multilingual", True)
