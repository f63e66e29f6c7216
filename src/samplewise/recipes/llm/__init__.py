"""Pretraining, fine-tuning and distillation of any causal language model of `transformers`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import samplewise as sw
from samplewise.integrations import huggingface
from samplewise.recipes._shared.intervals import known
from samplewise.recipes._shared.language.commands import PredictOptions, export, opened, predict, show
from samplewise.recipes._shared.language.loading import load_config, load_tokenizer
from samplewise.recipes._shared.language.model import frozen, pretrained, recognise, starting_model, trainer_of
from samplewise.recipes.llm.scores import scores
from samplewise.recipes.llm.settings import Facts, Settings
from samplewise.recipes.llm.sources import Corpus, first_documents

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def train(run: sw.Run[Settings]) -> None:
    settings, (config, encoder) = run.settings, opened(run)
    corpus = Corpus(run, config, encoder)
    training, validation = corpus.for_training()
    run.remember(distils=settings.teacher is not None)
    if run.is_dry:
        return show(encoder, first_documents(training[0]))

    batches = corpus.batches(training, settings.weights)
    objective = huggingface.objective if settings.teacher is None else _distillation(run, encoder.tokenizer)
    model = starting_model(run, config, encoder, initialises=not run.resumes)
    trainer = trainer_of(run, model, objective, batches.examples / settings.batch)
    run.fit(trainer, batches, until=settings.schedule, validation=corpus.batches(validation) if validation else None)
    return None


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    config, encoder = opened(run)
    corpus = Corpus(run, config, encoder)
    parts = corpus.to_score()
    batches, model = corpus.batches(parts, marks_openings=True), starting_model(run, config, encoder)
    trainer = run.evaluator(model, partial(scores, parts))
    baseline = trainer.evaluate(batches)
    sw.load_weights(model, run.folder)
    return known(trainer.evaluate(batches)) | {"baseline_perplexity": baseline["perplexity"]}


def _distillation(run: sw.Run[Settings], tokenizer: Any) -> Callable[..., Any]:
    settings, name = run.settings, str(run.settings.teacher)
    theirs, ours = load_tokenizer(name, flag="--teacher").get_vocab(), tokenizer.get_vocab()
    special = tokenizer.added_tokens_decoder
    if settings.special_tokens or any(
        theirs.get(token) != number for token, number in ours.items() if number not in special
    ):
        raise sw.UserError(f"{name} has other tokens than {settings.model}; give --teacher a model of the same family")
    config, in_pieces = load_config(name, flag="--teacher"), bool(settings.sharding())
    teacher = pretrained(run, name, config, is_frozen=True, in_pieces=in_pieces, flag="--teacher")
    recognise(run, teacher, "teacher_weights", "--teacher")
    teacher = frozen(run, teacher)
    return huggingface.distillation(teacher, weight=settings.teacher_weight, temperature=settings.teacher_temperature)
