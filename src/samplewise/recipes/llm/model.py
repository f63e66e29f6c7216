"""The model and its tokenizer, from the Hub or from a folder. No code of theirs is ever run."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import samplewise as sw
from samplewise.errors import require, suggest
from samplewise.formats.paths import existing
from samplewise.formats.text import read_text
from samplewise.recipes.llm.settings import Settings

_USUAL_LENGTH = 512
# A config may name kernels on the Hub here, which transformers would download and run.
_OWN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
PLAIN_CHAT = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def load_config(settings: Settings) -> Any:
    transformers = require("transformers", extra="huggingface")
    with _loading("--model", settings.model):
        config = transformers.AutoConfig.from_pretrained(
            settings.model, revision=settings.revision, trust_remote_code=False, **_OWN_KERNELS
        )
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    # BERT and its kin have a causal head too, but look at the token to be predicted unless they are decoders.
    if not is_causal or (
        type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    ):
        raise sw.UserError(
            f"{settings.model} is a {config.model_type} model, not a causal language model; "
            "give --model one such as distilbert/distilgpt2"
        )
    if getattr(config, "quantization_config", None):
        raise sw.UserError(f"{settings.model} is quantized, which cannot be trained here; give --model its original")
    return config


def window_length(settings: Settings, config: Any) -> int:
    limit = context_limit(config)
    if limit and (settings.max_length or 0) > limit:
        raise sw.UserError(
            f"--max-length={settings.max_length} exceeds this model's context length; give at most {limit}"
        )
    return settings.max_length or min(_USUAL_LENGTH, limit or _USUAL_LENGTH)


def context_limit(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def load_tokenizer(settings: Settings, config: Any) -> Any:
    transformers = require("transformers", extra="huggingface")
    name, revision = (settings.tokenizer, None) if settings.tokenizer else (settings.model, settings.revision)
    with _loading("--tokenizer" if settings.tokenizer else "--model", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # With no files to read, transformers makes an empty tokenizer.
    if not tokenizer.is_fast or tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise sw.UserError(f"{name} has no tokenizer.json with an end token; name one that has with --tokenizer")
    if len(tokenizer) > (rows := config.get_text_config().vocab_size):
        raise sw.UserError(
            f"the tokenizer of {name} has {len(tokenizer):,} tokens, and the model only {rows:,}; "
            "name the model's own with --tokenizer, or raise vocab_size in the config for --from-scratch"
        )
    if settings.chat_template is not None:
        tokenizer.chat_template = read_text(existing(settings.chat_template), normalize=False)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT
    return tokenizer


def set_dropout(config: Any, rate: float) -> None:
    text_config = config.get_text_config()
    for name, value in text_config.to_dict().items():
        if re.search("dropout|pdrop", name) and type(value) in (int, float):
            setattr(text_config, name, rate)


def starting_model(run: sw.Run[Settings], config: Any) -> Any:
    """Return the model before training. New adapters add nothing to its output."""
    settings, kind = run.settings, require("transformers", extra="huggingface").AutoModelForCausalLM
    # Small updates vanish in bfloat16, so only frozen weights are kept in it.
    dtype = torch.bfloat16 if settings.lora and settings.precision == "bf16" else torch.float32
    options = {"dtype": dtype, "trust_remote_code": False, **_OWN_KERNELS}
    torch.manual_seed(settings.seed)
    with _loading("--model", settings.model):
        if settings.from_scratch:
            return kind.from_config(config, **options)
        options["use_kernels"] = False  # or else, once on a GPU, the model fetches layers from the Hub and runs them
        model, report = kind.from_pretrained(
            settings.model, config=config, revision=settings.revision, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise sw.UserError(
            f"{settings.model} has no weights for {missing[0]} ({len(missing)} in all), so it is not a complete "
            "language model; give --model one, or start from random weights with --from-scratch"
        )
    _recognise(run, model)
    return _with_adapters(model, settings) if settings.lora else model


def _recognise(run: sw.Run[Settings], model: Any) -> None:
    """A name on the Hub may come to mean other weights, which would give another baseline."""
    samples = torch.cat([parameter.detach().flatten()[:64].float() for parameter in model.parameters()])
    checksum = zlib.crc32(samples.numpy().tobytes())
    if run.facts.get("starting_weights", checksum) != checksum:
        raise sw.UserError(
            f"{run.settings.model} is not the model that {run.folder} started from; name that one with --model "
            "and --revision, or choose another folder with --run"
        )
    run.remember(starting_weights=checksum)


def _with_adapters(model: Any, settings: Settings) -> Any:
    peft, transformers = require("peft", extra="huggingface"), require("transformers", extra="huggingface")
    names = {name.rpartition(".")[2] for name, layer in model.named_modules() if hasattr(layer, "weight")}
    if unknown := [target for target in settings.lora_targets if target.rpartition(".")[2] not in names]:
        raise sw.UserError(
            f"--lora-targets: the model has no layer {unknown[0]!r}; {suggest(unknown[0], sorted(names))}"
        )
    assert settings.lora is not None
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora,
        lora_alpha=2 * settings.lora,
        target_modules=list(settings.lora_targets) or "all-linear",
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in model.modules()),
        revision=settings.revision,
    )
    try:
        return peft.get_peft_model(model, adapters)
    except ValueError as error:
        raise sw.UserError(
            f"LoRA does not fit these layers ({error!s:.300}); name others with --lora-targets"
        ) from error


@contextmanager
def _loading(flag: str, name: str) -> Iterator[None]:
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
