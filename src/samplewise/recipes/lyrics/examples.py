"""Songs as the network takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.language.songs import Song
from samplewise.recipes.lyrics.features import LINE_FEATURES, line_features, similarity_matrices, without_marks
from samplewise.recipes.lyrics.settings import Settings

NO_GAP = -1
_KEPT_BYTES = 64 << 20
_CELLS_AT_ONCE = 1 << 13


class Batch(NamedTuple):
    similarities: Tensor
    features: Tensor
    counts: Tensor
    ends: Tensor
    """[songs, lines]: 1 where a stanza ends, and NO_GAP from the last line on."""


class _Example(NamedTuple):
    similarities: np.ndarray
    features: np.ndarray
    ends: np.ndarray


class Songs:
    """A matrix is quadratic in size, so only those of the songs that are asked for first are kept."""

    def __init__(self, chosen: Sequence[Song], settings: Settings, *, half_bare: bool = False) -> None:
        """With `half_bare`, every other song loses the punctuation at the ends of its lines."""
        require("rapidfuzz", extra="text")
        self.songs, self.kinds = chosen, settings.similarities
        self.bare_every = 1 if not settings.punctuation else 2 if half_bare else None
        self._kept: dict[int, _Example] = {}
        self._room = _KEPT_BYTES

    def __len__(self) -> int:
        return len(self.songs)

    def get_batch(self, indices: Sequence[int]) -> Batch:
        chosen = [self._example(index) for index in indices]
        counts = [len(each.features) for each in chosen]
        similarities = np.zeros((len(chosen), len(self.kinds), max(counts), max(counts)), np.float32)
        features = np.zeros((len(chosen), max(counts), LINE_FEATURES), np.float32)
        ends = np.full((len(chosen), max(counts)), NO_GAP)
        for row, (example, count) in enumerate(zip(chosen, counts, strict=True)):
            similarities[row, :, :count, :count], features[row, :count], ends[row, : count - 1] = example
        return Batch(*map(torch.from_numpy, (similarities, features, np.array(counts), ends)))

    def _example(self, index: int) -> _Example:
        if index in self._kept:
            return self._kept[index]
        song = bare(self.songs[index]) if self.bare_every and index % self.bare_every == 0 else self.songs[index]
        lines = song.lines()
        example = _Example(similarity_matrices(lines, self.kinds), line_features(lines), np.array(song.ends()))
        if self._room > 0:
            self._kept[index] = example
            self._room -= sum(each.nbytes for each in example)
        return example


def bare(song: Song) -> Song:
    return song._replace(text="\n".join(map(without_marks, song.text.split("\n"))))


def by_length(chosen: Sequence[Song], settings: Settings) -> tuple[sw.Batches, np.ndarray]:
    """Return batches of songs of like length, and each song's place in them."""
    cells = np.array([len(song.lines()) ** 2 for song in chosen])
    order = cells.argsort(kind="stable")
    songs = Songs([chosen[index] for index in order], settings)
    return sw.Batches(songs, lengths=cells[order], total_length=_CELLS_AT_ONCE), order.argsort()
