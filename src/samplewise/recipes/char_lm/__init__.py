"""A recurrent language model of characters, which prints samples as it trains."""

import math

import samplewise as sw
from samplewise.recipes._shared.text import prediction, training
from samplewise.recipes._shared.text.model import LanguageModel
from samplewise.recipes._shared.text.parts import training_text
from samplewise.recipes._shared.text.units import CHARACTERS
from samplewise.recipes.char_lm.settings import Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def train(run: sw.Run[Settings]) -> None:
    text = training_text(run, CHARACTERS)
    training.fit(run, build_model(run), training.full_softmax, text, CHARACTERS, sample_length=200)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    metrics = training.score(run, build_model(run), CHARACTERS)
    losses = {name: value for name, value in metrics.items() if "loss" in name}
    return metrics | {name.replace("loss", "bits_per_character"): loss / math.log(2) for name, loss in losses.items()}


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    prompts = options.input_lines()
    if options.prompt is not None or not prompts:
        prompts.append(options.prompt_lines())
    model = run.load(build_model(run))
    options.write(prediction.continuations(run, model, CHARACTERS, prompts, options))


def export(run: sw.Run[Settings]) -> sw.Export:
    return training.deployed(run, build_model(run), CHARACTERS)


def build_model(run: sw.Run[Settings]) -> LanguageModel:
    return LanguageModel(run.settings, len(run.facts["vocabulary"]))
