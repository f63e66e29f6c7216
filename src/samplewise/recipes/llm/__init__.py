"""Pretraining and fine-tuning of any causal language model of `transformers`."""

from functools import partial
from pathlib import Path
from typing import Any

import samplewise as sw
from samplewise.errors import warn
from samplewise.integrations.huggingface import keeps_documents_apart, objective
from samplewise.recipes._shared.learners import build_learner, decay_groups
from samplewise.recipes.llm.cache import TokenCache
from samplewise.recipes.llm.generation import PredictOptions, end_tokens, generated
from samplewise.recipes.llm.model import (
    PLAIN_CHAT,
    load_config,
    load_tokenizer,
    set_dropout,
    starting_model,
    window_length,
)
from samplewise.recipes.llm.settings import Facts, Settings
from samplewise.recipes.llm.sources import batches_of, scored_parts, training_parts

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def train(run: sw.Run[Settings]) -> None:
    settings, config = run.settings, load_config(run.settings)
    cache = _cache(settings, config)
    training, validation = training_parts(run, cache)

    set_dropout(config, settings.dropout)
    model = starting_model(run, config)
    if settings.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise sw.UserError(f"a {config.model_type} model has no --activation-checkpointing; leave it out")
        model.activation_checkpointing_enable({"use_reentrant": False})

    batches = partial(batches_of, run, training, cache.length, weights=settings.weights)
    trainer = run.trainer(model.train(), objective, _learner(model, settings, batches(separate=False).examples))
    separate = _separates(run, trainer)
    run.fit(
        trainer,
        batches(separate=separate),
        until=settings.schedule,
        validation=batches_of(run, validation, cache.length, separate=separate) if validation else None,
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    settings, config = run.settings, load_config(run.settings)
    cache = _cache(settings, config)
    parts, model = scored_parts(run, cache), starting_model(run, config)
    if settings.init_from is not None:
        sw.load_weights(model, settings.init_from, strict=False)
    trainer = run.evaluator(model, objective)
    batches = batches_of(run, parts, cache.length, separate=_separates(run, trainer))
    baseline = trainer.evaluate(batches)
    sw.load_weights(model, run.folder)
    return trainer.evaluate(batches) | {"baseline_perplexity": baseline["perplexity"]}


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    prompts = ["\n".join(lines) for lines in options.input_lines()]
    if options.prompt is not None or not prompts:
        prompts.append("\n".join(options.prompt_lines()))
    model, tokenizer = _trained(run)
    options.write(["\n\n".join(generated(model, tokenizer, prompts, options, chats=run.facts["chats"]))])


def export(run: sw.Run[Settings]) -> sw.ExportFolder:
    """Adapters are merged, so that `transformers` alone loads the folder. They also lie by themselves in `adapter`."""
    model, tokenizer = _trained(run)
    if tokenizer.chat_template == PLAIN_CHAT and not run.facts["chats"]:
        tokenizer.chat_template = None

    def write(folder: Path) -> None:
        if run.settings.lora:
            model.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
        whole = model.merge_and_unload() if run.settings.lora else model
        whole.generation_config.eos_token_id = end_tokens(whole, tokenizer)
        whole.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return sw.ExportFolder(write)


def _cache(settings: Settings, config: Any) -> TokenCache:
    tokenizer = load_tokenizer(settings, config)
    return TokenCache(settings.cache, tokenizer, window_length(settings, config), settings.columns)


def _trained(run: sw.Run[Settings]) -> tuple[Any, Any]:
    config = load_config(run.settings)
    return run.load(starting_model(run, config)), load_tokenizer(run.settings, config)


def _separates(run: sw.Run[Settings], trainer: sw.Trainer) -> bool:
    if not run.settings.separate_documents:
        return False
    model: Any = trainer.model
    with trainer.evaluating():
        can = keeps_documents_apart(model)
    if not can and run.workers.is_leader:
        warn(
            f"a {model.config.model_type} model cannot keep documents apart, so those in one window see each other; "
            "give --no-separate-documents to accept that"
        )
    return can


def _learner(model: Any, settings: Settings, windows: int) -> sw.Learner:
    groups = decay_groups((each for each in model.parameters() if each.requires_grad), settings.weight_decay)
    return build_learner(
        settings.optimizer,
        [group for group in groups if group["params"]],
        peak=settings.peak_rate(),
        lr=settings.learning_rate(windows),
        clip=sw.GlobalNorm(settings.max_grad_norm),
        adam={"betas": (0.9, 0.95)},
    )
