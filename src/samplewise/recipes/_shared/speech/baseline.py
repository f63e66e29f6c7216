"""The baselines: linear discriminant analysis, of spliced frames for the states and of statistics for the speakers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import samplewise as sw
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.recipes._shared.baselines import if_possible
from samplewise.recipes._shared.speech.batches import splice
from samplewise.recipes._shared.speech.parts import Speakers, stored_part

_CONTEXT = 5
_MOST_UTTERANCES = 5000

Rows = Iterable[tuple[np.ndarray, np.ndarray]]
"""Blocks of examples, each with their classes."""


def baseline_accuracies(run: sw.Run[Any], scored: Corpus, speakers: Speakers) -> dict[str, float]:
    metrics = {}
    with if_possible():
        training = stored_part(run, "train", speakers)
        if training.lengths.sum() != sum(run.facts["state_counts"]):
            raise sw.UserError(f"{training.files.features} is not what the run was trained on")
        if len(training) > _MOST_UTTERANCES:
            training = training.sample(_MOST_UTTERANCES)
        states = len(run.facts["state_counts"])
        metrics["baseline_frame_accuracy"] = _accuracy(_frames(training), _frames(scored), states)
        names = run.facts["speakers"] if speakers == "labels" else []
        if names and (known := list(_utterances(scored, names))):
            metrics["baseline_speaker_accuracy"] = _accuracy(_utterances(training, names), known, len(names))
    return metrics


def _accuracy(training: Rows, scored: Rows, classes: int) -> float:
    """Fit a Gaussian to each class, with one covariance for all, in a single pass."""
    counts, sums, squares = np.zeros(classes), np.zeros(0), np.zeros(1)
    for rows, labels in training:
        sums = sums if sums.size else np.zeros((classes, rows.shape[1]))
        np.add.at(counts, labels, 1)
        np.add.at(sums, labels, rows)
        squares = squares + rows.T @ rows
    means = sums / counts.clip(min=1)[:, None]
    covariance = (squares - sums.T @ means) / counts.sum()
    # A little more variance keeps it invertible where a column is constant, or there are few examples.
    weights = np.linalg.solve(covariance + np.diag(1e-3 * covariance.diagonal() + 1e-9), means.T)
    biases = np.where(counts > 0, np.log(counts.clip(min=1)) - (means * weights.T).sum(1) / 2, -np.inf)
    return float(np.concatenate([(rows @ weights + biases).argmax(1) == labels for rows, labels in scored]).mean())


def _frames(corpus: Corpus) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for number in range(len(corpus)):
        features = corpus.features(number).astype(np.float64)
        times = np.arange(len(features))
        yield splice(features, times, times[:1], times[-1:], _CONTEXT).flatten(1).numpy(), corpus.targets(number)


def _utterances(corpus: Corpus, names: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the mean and the deviation of each utterance by one of the speakers in `names`."""
    numbers = {name: number for number, name in enumerate(names)}
    for number, speaker in enumerate(corpus.speakers()):
        if speaker in numbers:
            features = corpus.features(number).astype(np.float64)
            yield np.r_[features.mean(0), features.std(0)][None], np.array([numbers[speaker]])
