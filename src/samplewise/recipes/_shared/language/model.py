"""The model that a run starts from, its trainer, and the frozen models beside it."""

import copy
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.integrations.huggingface import Encoder, log_probs
from samplewise.integrations.huggingface.lean.adapters import without_adapters
from samplewise.integrations.huggingface.piecewise import unread_model
from samplewise.integrations.huggingface.ways import in_eval_mode
from samplewise.recipes._shared.language.adapters import load_adapters, omit_frozen_weights, with_adapters
from samplewise.recipes._shared.language.loading import (
    OWN_KERNELS,
    loading,
    quantization_of,
    set_dropout,
    vocabulary_size,
)
from samplewise.recipes._shared.language.settings import LanguageSettings
from samplewise.recipes._shared.learners import build_learner, decay_groups


def starting_model(
    run: sw.Run[Any],
    config: Any,
    encoder: Encoder,
    *,
    initialises: bool = True,
    in_pieces: bool = True,
    is_wide: bool = False,
) -> Any:
    """Return the model before training. With `initialises`, it has the weights of `--init-from`.

    Under `--shard` its layers are read only by the trainer, unless it may not come `in_pieces`. If it `is_wide`, frozen
    weights are not rounded to the run's precision.
    """
    settings, config = run.settings, copy.deepcopy(config)
    merges = initialises and settings.init_from and (settings.init_from / "adapter_config.json").is_file()
    in_pieces = in_pieces and bool(settings.sharding()) and not (merges and not settings.lora)
    set_dropout(config, getattr(settings, "dropout", 0.0))
    torch.manual_seed(settings.seed)
    if quantization_of(config) and not settings.lora:
        raise sw.UserError(
            f"{settings.model} is quantized, so only adapters can be trained; give --lora, as in --lora 16"
        )
    if getattr(settings, "from_scratch", False):
        kind = require("transformers", extra="huggingface").AutoModelForCausalLM
        with loading("--model", settings.model), torch.device("meta" if in_pieces and run.workers.count > 1 else "cpu"):
            model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False, **OWN_KERNELS)
    else:
        is_frozen = bool(settings.lora) and not (is_wide and not settings.quantize and not quantization_of(config))
        model = pretrained(run, settings.model, config, settings.revision, is_frozen=is_frozen, in_pieces=in_pieces)
        recognise(run, model, "starting_weights", "--model")
    if (size := vocabulary_size(settings, config, encoder.tokenizer)) > config.get_text_config().vocab_size:
        _grow(model, size)
    if settings.lora:
        model = with_adapters(run, model, encoder)
        if not (settings.keep_base or run.facts.get("stores_base")):
            omit_frozen_weights(model)
    if initialises and settings.init_from is not None:
        model = _initialised(run, model)
    return model


def pretrained(
    run: sw.Run[Any],
    name: str,
    config: Any,
    revision: str | None = None,
    *,
    is_frozen: bool,
    in_pieces: bool,
    flag: str = "--model",
) -> Any:
    transformers, settings = require("transformers", extra="huggingface"), run.settings
    # Small updates vanish in bfloat16, so only frozen weights are kept in it.
    dtype = torch.bfloat16 if is_frozen and settings.precision == "bf16" else torch.float32
    # With `use_kernels`, a model on a GPU fetches layers from the Hub and runs them.
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False, "use_kernels": False, **OWN_KERNELS}
    if settings.quantize or quantization_of(config):
        require("bitsandbytes", extra="quantize")
        options["device_map"] = {"": run.device}
    if settings.quantize and not quantization_of(config):
        bits = {f"load_in_{settings.quantize}bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**bits)
    with loading(flag, name):
        if in_pieces and "device_map" not in options:
            del options["use_kernels"]
            model, missing = unread_model(name, config, revision=revision, **options)
        else:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, config=config, revision=revision, output_loading_info=True, **options
            )
            missing = sorted(report["missing_keys"])
    if missing:
        raise sw.UserError(
            f"{name} has no weights for {missing[0]} ({len(missing)} in all), so it is not a complete "
            f"language model; give {flag} one, or start from random weights with --from-scratch"
        )
    return model


def recognise(run: sw.Run[Any], model: Any, fact: str, flag: str) -> None:
    """A name on the Hub may come to mean other weights. Frozen ones may be loaded in 16 bits, so all are rounded."""
    starts = []
    for each in model.parameters():
        rows = -(-64 * len(each) // each.numel()) if each.ndim else None
        starts.append(sw.whole(each, rows=rows).flatten()[:64].cpu().float())
    samples = torch.cat(starts)
    rounded, as_loaded = (zlib.crc32(each.numpy().tobytes()) for each in (samples.bfloat16().float(), samples))
    if fact not in run.facts:
        run.remember(**{fact: rounded})
    elif run.facts[fact] not in (rounded, as_loaded):  # format version 2 stored the latter
        raise sw.UserError(
            f"{model.name_or_path} is not the model that {run.folder} started from; name that one with {flag}, "
            "or choose another folder with --run"
        )


def trainer_of(run: sw.Run[Any], model: Any, objective: Callable[..., Any], steps: float, **options: Any) -> sw.Trainer:
    """`steps` make an epoch."""
    settings: LanguageSettings = run.settings
    if settings.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise sw.UserError(f"a {model.config.model_type} model has no --activation-checkpointing; leave it out")
        model.activation_checkpointing_enable({"use_reentrant": False})
    groups = decay_groups((each for each in model.parameters() if each.requires_grad), settings.weight_decay)
    learner = build_learner(
        settings.optimizer,
        [group for group in groups if group["params"]],
        peak=settings.peak_rate(),
        lr=settings.learning_rate(steps),
        clip=sw.GlobalNorm(settings.max_grad_norm),
        adam={"betas": (0.9, 0.95)},
    )
    return run.trainer(model.train(), objective, learner, is_initialised=True, **options)


def frozen(run: sw.Run[Any], model: Any) -> Any:
    """Return a model that is only consulted, on the device. It is sharded as the trained one is."""
    model.requires_grad_(False)
    if sharding := run.settings.sharding():
        return sw.Trainer(model, shard=sharding).model
    return model if run.settings.quantize else model.to(run.device)


class Reference:
    """The starting model's log-probabilities. Make it before the trainer, which may load later weights."""

    def __init__(self, run: sw.Run[Any], model: Any) -> None:
        self._frozen = None
        if not run.settings.lora or run.settings.init_from is not None:
            shared = {id(each): each for each in model.parameters() if not each.requires_grad}
            self._frozen = frozen(
                run, copy.deepcopy(model, {} if run.settings.sharding() and not run.settings.quantize else shared)
            )

    @torch.no_grad()
    def __call__(self, model: Any, batch: Mapping[str, Tensor], temperature: float = 1.0) -> Tensor:
        """New adapters add nothing, so without them the model is its own reference."""
        start = model if self._frozen is None else self._frozen
        with in_eval_mode(start), without_adapters(model) if self._frozen is None else nullcontext():
            return log_probs(start, batch, temperature=temperature)


def _grow(model: Any, size: int) -> None:
    """A new token starts as the mean of the others, which changes the model's predictions least."""
    known = model.get_input_embeddings().num_embeddings
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[known:] = layer.weight.data[:known].mean(0)


def _initialised(run: sw.Run[Any], model: Any) -> Any:
    origin = run.settings.init_from
    if run.settings.lora:
        load_adapters(run, model)
    elif (origin / "adapter_config.json").is_file():
        with loading("--init-from", str(origin)):
            adapted = require("peft", extra="huggingface").PeftModel.from_pretrained(model, origin)
        return adapted.merge_and_unload().requires_grad_()
    else:
        run.initialise(model)
    return model
