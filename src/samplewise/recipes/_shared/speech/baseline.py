"""The baselines: linear discriminant analysis, of spliced frames for the states and of statistics for the speakers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

import samplewise as sw
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.recipes._shared.baselines import if_possible
from samplewise.recipes._shared.speech.batches import runs_of, splice
from samplewise.recipes._shared.speech.parts import Speakers, stored_part

_CONTEXT = 5
_MOST_UTTERANCES = 5000
_FRAMES_AT_ONCE = 2048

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
        if names and (known := _utterances(scored, names)):
            metrics["baseline_speaker_accuracy"] = _accuracy(_utterances(training, names), known, len(names))
    return metrics


def _accuracy(training: Rows, scored: Rows, classes: int) -> float:
    """Fit a Gaussian to each class, with one covariance for all, in a single pass."""
    counts, sums, squares = np.zeros(classes), np.zeros(0), np.zeros(1)
    for rows, labels in training:
        sums = sums if sums.size else np.zeros((classes, rows.shape[1]))
        counts += np.bincount(labels, minlength=classes)
        torch.from_numpy(sums).index_add_(0, torch.from_numpy(labels), torch.from_numpy(rows))
        squares = squares + rows.T @ rows
    means = sums / counts.clip(min=1)[:, None]
    covariance = (squares - sums.T @ means) / counts.sum()
    # A little more variance keeps it invertible where a column is constant, or there are few examples.
    weights = np.linalg.solve(covariance + np.diag(1e-3 * covariance.diagonal() + 1e-9), means.T)
    biases = np.where(counts > 0, np.log(counts.clip(min=1)) - (means * weights.T).sum(1) / 2, -np.inf)
    return float(np.concatenate([(rows @ weights + biases).argmax(1) == labels for rows, labels in scored]).mean())


def _frames(corpus: Corpus) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    lengths = corpus.lengths
    for numbers in runs_of(lengths, _FRAMES_AT_ONCE):
        features = np.concatenate([corpus.features(number) for number in numbers], dtype=np.float64)
        states = np.concatenate([corpus.targets(number) for number in numbers], dtype=np.int64)
        own = lengths[numbers]
        ends = own.cumsum().repeat(own)
        yield (
            splice(features, np.arange(len(ends)), ends - own.repeat(own), ends - 1, _CONTEXT).flatten(1).numpy(),
            states,
        )


def _utterances(corpus: Corpus, names: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, as one block or none, the mean and the deviation of each utterance by a speaker in `names`."""
    numbers = {name: number for number, name in enumerate(names)}
    rows, labels = [], []
    for number, speaker in enumerate(corpus.speakers()):
        if speaker in numbers:
            features = corpus.features(number).astype(np.float64)
            mean = features.sum(0) / len(features)
            rows.append([mean, np.sqrt(np.square(features - mean).sum(0) / len(features))])
            labels.append(numbers[speaker])
    return [(np.reshape(rows, (len(rows), -1)), np.array(labels, np.int64))] if rows else []
