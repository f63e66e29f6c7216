"""Training, scoring and exporting a language model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.compat import cntk
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.intervals import bounds, known, loss_bounds, stretches
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes._shared.text.generation import Sampling, generate
from samplewise.recipes._shared.text.model import LanguageModel
from samplewise.recipes._shared.text.ngrams import kneser_ney_loss
from samplewise.recipes._shared.text.parts import Text, frequencies, scored_text, trained_text, vocabulary_of
from samplewise.recipes._shared.text.settings import TextSettings
from samplewise.recipes._shared.text.units import Unit
from samplewise.recipes._shared.usage import tokens_are

IGNORE = -100
SCORED_LANES, SCORED_WINDOW = 10, 50
"""Fixed, so that a score does not depend on how the model was trained."""
NGRAM_TOKENS = 5_000_000
"""Counting takes about 100 bytes a token."""
DECAY_PER_EPOCH = 0.8


def full_softmax(
    model: LanguageModel, batch: tuple[Tensor, Tensor], state: Tensor | None, *, bounded: bool = False
) -> dict[str, Any]:
    (hidden, state), targets = model.encode(batch[0], state), batch[1].flatten()
    choice, real = model.choice(hidden.flatten(0, 1), targets.clamp(min=0)), targets != IGNORE
    losses, is_right = choice.losses * real, choice.is_likeliest & real
    loss = sw.mean(losses, mask=real)
    metrics = {"loss": loss, "perplexity": sw.perplexity(loss), "state": state}
    if not model.training:
        metrics["accuracy"] = sw.mean(is_right, mask=real)
        if bounded:
            metrics |= _bounds(*(each.view_as(batch[1]).sum(1) for each in (losses, is_right, real)))
    return metrics


def _bounds(losses: Tensor, right: Tensor, tokens: Tensor) -> dict[str, Any]:
    """The arguments have a sum for each lane. Rows arrive a window at a time, and the text runs along the lanes."""

    def groups(rows: Tensor) -> np.ndarray:
        return stretches(rows).reshape(len(tokens), -1).T.ravel()

    return loss_bounds(losses, tokens, groups=groups) | bounds("accuracy", right, tokens, groups=groups, most=1)


def fit(
    run: sw.Run[Any], model: LanguageModel, objective: Callable[..., Any], text: Text, unit: Unit, sample_length: int
) -> None:
    settings, vocabulary = run.settings, text.vocabulary
    with torch.no_grad():
        if settings.init_range is None:  # start as the unigram model
            model.bias.weight[:, 0] = torch.from_numpy(frequencies(text.training, len(vocabulary))).log()
        else:
            for parameter in model.parameters():
                parameter.uniform_(-settings.init_range, settings.init_range)

    def print_sample(trainer: sw.Trainer) -> None:
        if trainer.workers.is_leader:
            with trainer.evaluating():
                [tokens] = generate(model, vocabulary, [], Sampling(length=sample_length, seed=trainer.clock.steps))
            trainer.log.text("sample", unit.join(tokens))

    with_fast_dropout(model, run)
    trainer = run.trainer(model, objective, build_learners(model, settings), average=settings.average)
    run.fit(
        trainer,
        sw.Streams(text.training, settings.batch, settings.window, settings.fixed_micro_batch()),
        until=settings.schedule,
        validation=None if text.validation is None else scored_streams(text.validation),
        callbacks=[sw.Every(settings.sample_every, print_sample)] if settings.sample_every else [],
    )


def build_learners(model: LanguageModel, settings: TextSettings) -> list[sw.Learner]:
    """Under Adam the tables have a learner of their own, which with sparse gradients touches only the rows used."""
    rate, clip = learning_rate(settings), sw.GlobalNorm(settings.max_grad_norm)
    if settings.optimizer not in ("adam", "adamw"):
        momentum = {"momentum": cntk.momentum_as_time_constant_schedule(settings.momentum_samples)}
        return [
            build_learner(
                settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, clip=clip, cntk_options=momentum
            )
        ]
    tables = model.tables()
    others = [parameter for parameter in model.parameters() if parameter not in set(tables)]
    optimizers = [
        torch.optim.AdamW(others, weight_decay=settings.weight_decay if settings.optimizer == "adamw" else 0.0),
        torch.optim.SparseAdam(tables) if model.embedding.sparse else torch.optim.Adam(tables),
    ]
    return [sw.Learner(optimizer, lr=rate, clip=clip) for optimizer in optimizers]


def learning_rate(settings: TextSettings) -> sw.Schedule:
    if settings.decay_after is None:
        return sw.linear(settings.lr, over=settings.schedule, warmup="2%")
    held = sw.Span.parse(settings.decay_after).amount
    return lambda clock: settings.lr * math.pow(DECAY_PER_EPOCH, max(0, math.floor(clock.epochs - held) + 1))


def scored_streams(tokens: np.ndarray) -> sw.Streams:
    """Each lane starts with no memory, so a short text is not cut at all."""
    lanes = SCORED_LANES if len(tokens) > 1000 * SCORED_LANES else 1
    return sw.Streams(tokens, lanes, SCORED_WINDOW, ignore=IGNORE)


def score(run: sw.Run[Any], model: LanguageModel, unit: Unit) -> dict[str, float]:
    tokens = scored_text(run, unit)
    metrics = known(
        run.evaluator(run.load(model), partial(full_softmax, bounded=True)).evaluate(scored_streams(tokens))
    )
    metrics["unknown_rate"] = float(np.mean(tokens[1:] == vocabulary_of(run).unknown))

    def ngram_scores(trained: sw.Run[Any]) -> Scores | None:
        if (text := trained_text(trained, unit)) is None:
            return None
        counted = text[-NGRAM_TOKENS:]
        loss = kneser_ney_loss(counted, tokens, len(run.facts["vocabulary"]), unit.ngram_order)
        name = f"Kneser-Ney {unit.ngram_order}-grams of {len(counted):,} {unit.name}"
        return {name: {"loss": loss, "perplexity": math.exp(loss)}}

    return metrics | strongest(fitted_to_training(run, ngram_scores), lower=["loss", "perplexity"])


def deployed(run: sw.Run[Any], model: LanguageModel, unit: Unit) -> sw.Export:
    """The state is an input and an output, so that a caller can generate a token at a time."""
    vocabulary = vocabulary_of(run)
    tokens = torch.randint(len(vocabulary), (2, 8), device=run.device)
    with torch.no_grad():
        _, state = run.load(model)(tokens)
    return sw.Export(
        model,
        inputs={"tokens": tokens, "state": state.contiguous()},
        outputs=["logits", "next_state"],
        dynamic={"tokens": {0: "batch", 1: "time"}, "state": {0: "batch"}},
        documents={"vocabulary.txt": vocabulary.as_text()},
        instructions=(
            f"- {tokens_are(unit.name)}\n"
            "- `tokens` begins with `<eos>`, which also stands for the end of each line.\n"
            "- `state` is all zeros at the start of a text. To go on, pass `next_state` back.\n"
            "- `logits` scores the token after each of `tokens`."
        ),
    )
