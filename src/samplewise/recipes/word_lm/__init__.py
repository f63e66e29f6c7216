"""A recurrent language model of words, trained with a full or a sampled softmax."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

import samplewise as sw
from samplewise.recipes._shared.sentences.lines import LineOptions, with_text
from samplewise.recipes._shared.sentences.outputs import write_rows
from samplewise.recipes._shared.text import prediction, training
from samplewise.recipes._shared.text.model import LanguageModel
from samplewise.recipes._shared.text.parts import frequencies, training_text, vocabulary_of
from samplewise.recipes._shared.text.sampled_softmax import SampledSoftmax
from samplewise.recipes._shared.text.units import WORDS
from samplewise.recipes.word_lm.settings import Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def train(run: sw.Run[Settings]) -> None:
    text = training_text(run, WORDS)
    objective = build_objective(run.settings, frequencies(text.training, len(text.vocabulary)))
    training.fit(run, build_model(run), objective, text, WORDS, sample_length=40)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    return training.score(run, build_model(run), WORDS)


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    if options.inputs and options.prompt is not None:
        raise sw.UserError("inputs are scored, and --prompt is continued; give one or the other")
    model = run.load(build_model(run))
    if options.inputs:
        lines = with_text(LineOptions(options.inputs, text_column=options.text_column).lines(run.settings.text_column))
        rows = prediction.score_rows(run.evaluator(model), vocabulary_of(run), WORDS, lines)
        write_rows(options.out, prediction.SCORE_COLUMNS, rows, inputs=lines)
    else:
        options.write(prediction.continuations(run, model, WORDS, [options.prompt_lines()], options))


def export(run: sw.Run[Settings]) -> sw.Export:
    return training.deployed(run, build_model(run), WORDS)


def build_model(run: sw.Run[Settings]) -> LanguageModel:
    return LanguageModel(run.settings, len(run.facts["vocabulary"]), sparse=run.settings.softmax == "sampled")


def build_objective(settings: Settings, word_frequencies: np.ndarray) -> Callable[..., dict[str, Any]]:
    if settings.softmax == "full":
        return training.full_softmax
    softmax = SampledSoftmax(word_frequencies, settings.draws, settings.seed)

    def objective(
        model: LanguageModel, batch: tuple[Tensor, Tensor], state: Tensor | None, clock: sw.Clock
    ) -> dict[str, Any]:
        if not model.training:
            return training.full_softmax(model, batch, state)
        hidden, state = model.encode(batch[0], state)
        return {"loss": softmax.losses(model, hidden.flatten(0, 1), batch[1].flatten(), clock.steps), "state": state}

    return objective
