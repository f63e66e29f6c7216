"""A model's config and tokenizer, from the Hub or from a folder. No code of theirs is ever run."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

import torch

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.paths import existing
from samplewise.formats.text import read_text
from samplewise.integrations.huggingface import Encoder
from samplewise.integrations.huggingface.sampling import context_limit
from samplewise.recipes._shared.language.settings import LanguageSettings
from samplewise.runs.migrations import language as version_2

# A config may name kernels on the Hub here, which transformers would download and run.
OWN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
PLAIN_CHAT = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def load_config(name: str, revision: str | None = None, flag: str = "--model") -> Any:
    transformers = require("transformers", extra="huggingface")
    if Path(name, "checkpoints").is_dir():
        raise sw.UserError(f"{name} is a run folder; give it as --init-from, or give {flag} its export")
    with loading(flag, name):
        config = transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False, **OWN_KERNELS
        )
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    # BERT and its kin have a causal head too, but look at the token to be predicted unless they are decoders.
    if not is_causal or (
        type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    ):
        raise sw.UserError(
            f"{name} is a {config.model_type} model, not a causal language model; "
            f"give {flag} one such as distilbert/distilgpt2"
        )
    if (method := quantization_of(config)) not in (None, "bitsandbytes"):
        raise sw.UserError(f"{name} is quantized with {method}, not bitsandbytes; give {flag} its original")
    return config


def quantization_of(config: Any) -> str | None:
    stored = getattr(config, "quantization_config", None)
    return str(stored.get("quant_method", "bitsandbytes")) if stored else None


def longest_example(settings: LanguageSettings, config: Any) -> int | None:
    limit = context_limit(config)
    if limit and (settings.max_length or 0) > limit:
        raise sw.UserError(
            f"--max-length={settings.max_length} exceeds this model's context length; give at most {limit}"
        )
    return settings.max_length or limit


def padding(device: torch.device, config: Any) -> sw.pad:
    """For tokens and their labels. On a GPU, few lengths make few graphs, but none may exceed the model's context."""
    return sw.pad(0, -100, multiple=1 if device.type == "cpu" else math.gcd(64, context_limit(config) or 0))


def load_tokenizer(name: str, revision: str | None = None, flag: str = "--model") -> Any:
    transformers = require("transformers", extra="huggingface")
    with loading(flag, name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # With no files to read, transformers makes an empty tokenizer.
    if not tokenizer.is_fast or tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise sw.UserError(f"{name} has no tokenizer.json with an end token; name one that has with --tokenizer")
    return tokenizer


def load_encoder(run: sw.Run[Any], config: Any) -> Encoder:
    """Return the run's tokenizer, with its template, its new tokens and its date."""
    settings: LanguageSettings = run.settings
    origin = (settings.tokenizer, None, "--tokenizer") if settings.tokenizer else (settings.model, settings.revision)
    tokenizer, rows = load_tokenizer(*origin), config.get_text_config().vocab_size
    # Special tokens may lie beyond the table, as Gemma 3's for pictures does. A text that uses one is refused.
    if any(number not in tokenizer.added_tokens_decoder for number in range(rows, len(tokenizer))):
        raise sw.UserError(
            f"the tokenizer of {origin[0]} has {len(tokenizer):,} tokens, and the model only {rows:,}; "
            "name the model's own with --tokenizer, or raise vocab_size in the config for --from-scratch"
        )
    tokenizer.add_tokens([*settings.special_tokens], special_tokens=True)
    if settings.chat_template is not None:
        tokenizer.chat_template = read_text(existing(settings.chat_template), normalize=False)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT
    if "date" not in run.facts:
        day = run.workers.from_leader(lambda: (run.resumes and version_2.first_day(run.folder)) or date.today())
        run.remember(date=day.isoformat())
    return Encoder(tokenizer, _end_tokens(settings, config), date.fromisoformat(run.facts["date"]))


def vocabulary_size(settings: LanguageSettings, config: Any, tokenizer: Any) -> int:
    added = tokenizer.convert_tokens_to_ids([*settings.special_tokens])
    return int(max(config.get_text_config().vocab_size, 0, *(number + 1 for number in added)))


def _end_tokens(settings: LanguageSettings, config: Any) -> list[int]:
    owners, kind = [config, config.get_text_config()], require("transformers", extra="huggingface").GenerationConfig
    with suppress(OSError, ValueError):  # most base models have none
        owners.append(kind.from_pretrained(settings.model, revision=settings.revision))
    ends = [getattr(owner, "eos_token_id", None) for owner in owners]
    return [end for each in ends for end in (each if isinstance(each, list) else [each]) if end is not None]


def set_dropout(config: Any, rate: float) -> None:
    text_config = config.get_text_config()
    for name, value in text_config.to_dict().items():
        if re.search("dropout|pdrop", name) and type(value) in (int, float):
            setattr(text_config, name, rate)


@contextmanager
def loading(flag: str, name: str) -> Iterator[None]:
    require("transformers", extra="huggingface").logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # transformers passes on whatever the Hub, JSON, safetensors and tokenizers raise
        if "trust_remote_code" in str(error):
            raise sw.UserError(
                f"{name} needs code of its own, which is never run; give {flag} one that transformers itself has"
            ) from error
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise sw.UserError(f"{name} is not a folder; give {flag} its current path") from error
        reason = str(error).strip().partition("\n")[0]
        raise sw.UserError(
            f"{name} cannot be loaded ({reason:.300}); give {flag} a name on the Hugging Face Hub, "
            "or a folder that save_pretrained wrote"
        ) from error
