"""Batches of frames or of utterances, with each frame's context spliced on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.formats.speech.speech_targets import scratch_array

UNKNOWN = -1
"""The target of padding, and of a speaker who was not in training."""
EVALUATION_FRAMES = 4096


class Batch(NamedTuple):
    windows: Tensor
    """[examples, time, 2 * context + 1, columns]"""
    lengths: Tensor
    """[examples]"""
    states: Tensor
    """[examples, time]"""
    speakers: Tensor
    """[examples]"""


def splice(features: np.ndarray, centres: np.ndarray, first: np.ndarray, last: np.ndarray, context: int) -> Tensor:
    """Gather the rows around `centres`. Beyond an utterance's `first` or `last` row, that row is repeated.

    >>> splice(np.arange(5.0)[:, None], np.array([2]), np.array([2]), np.array([4]), 1).flatten().tolist()
    [2.0, 2.0, 3.0]
    """
    rows = centres[..., None] + np.arange(-context, context + 1)
    return torch.from_numpy(features.take(np.minimum(np.maximum(rows, first[..., None]), last[..., None]), axis=0))


def runs_of(lengths: np.ndarray, frames: int) -> list[np.ndarray]:
    """Divide utterances, in their order, into runs of about so many frames.

    >>> [each.tolist() for each in runs_of(np.array([3, 3, 9, 1]), 5)]
    [[0, 1], [2], [3]]
    """
    starts = lengths.cumsum() - lengths
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(starts // frames)) + 1)


class Utterances:
    """Whole utterances, read from the corpus's own files when a batch needs them, and padded."""

    def __init__(self, corpus: Corpus, context: int, speakers: Sequence[int] | None = None) -> None:
        self.corpus = corpus
        self.context = context
        self.lengths = corpus.lengths
        self.speakers = np.full(len(corpus), UNKNOWN) if speakers is None else np.array(speakers, np.int64)

    def __len__(self) -> int:
        return len(self.corpus)

    def get_batch(self, indices: np.ndarray) -> Batch:
        lengths = self.lengths[indices]
        features = np.concatenate([self.corpus.features(index) for index in indices])
        ends = np.cumsum(lengths)[:, None]
        starts, time = ends - lengths[:, None], np.arange(lengths.max())
        states = np.full((len(indices), len(time)), UNKNOWN)
        if self.corpus.all_targets is not None:
            states[time < lengths[:, None]] = np.concatenate([self.corpus.targets(index) for index in indices])
        windows = splice(features, starts + time, starts, ends - 1, self.context)
        return Batch(windows, *map(torch.from_numpy, (lengths, states, self.speakers[indices])))

    def in_order(self) -> sw.Batches:
        return sw.Batches(self, shuffle=False, lengths=self.lengths, total_length=EVALUATION_FRAMES)


class Frames:
    """Single frames from anywhere in the corpus, as utterances of length 1.

    A batch touches hundreds of utterances, too many to open and unpack one by one. So the features are
    unpacked once into a temporary file, and gathered from its memory map.
    """

    def __init__(self, corpus: Corpus, context: int) -> None:
        self.context = context
        self.edges = np.cumsum([0, *corpus.lengths])
        self.features = scratch_array((len(self), corpus.columns), np.float32)
        self.states = scratch_array((len(self),), np.int32)
        for number in range(len(corpus)):
            rows = slice(self.edges[number], self.edges[number + 1])
            self.features[rows], self.states[rows] = corpus.features(number), corpus.targets(number)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def get_batch(self, indices: np.ndarray) -> Batch:
        centres = indices[:, None]
        following = self.edges.searchsorted(centres, side="right")
        windows = splice(self.features, centres, self.edges[following - 1], self.edges[following] - 1, self.context)
        ones = np.ones(len(indices), np.int64)
        return Batch(windows, *map(torch.from_numpy, (ones, self.states[centres].astype(np.int64), ones * UNKNOWN)))
