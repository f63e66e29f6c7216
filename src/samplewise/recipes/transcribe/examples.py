"""What the models hear, and batches of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.speech.audio import Audio
from samplewise.formats.speech.audio_features import Extractor
from samplewise.formats.speech.transcripts import Spoken
from samplewise.recipes.transcribe.augmentation import other_spectrogram, other_speed
from samplewise.recipes.transcribe.model import MEL_BINS

SECONDS_AT_ONCE = 30
"""The audio in a batch that is not trained on, padding included."""
_CACHED_BYTES = 1 << 29


class FrontEnd:
    """Turns audio into a model's input: log mel energies, or samples for a backbone."""

    def __init__(self, rate: int, *, raw: bool) -> None:
        self.rate = rate
        self.extractor = None if raw else Extractor("fbank", {"sample-frequency": rate, "num-mel-bins": MEL_BINS})
        self.per_second = rate if raw else 100
        self.augment: Callable[[np.ndarray], np.ndarray] = other_speed if raw else other_spectrogram

    def length(self, audio: Audio) -> int:
        samples = max(audio.length(self.rate), self._fewest)
        return self.extractor.frames(samples) if self.extractor else samples

    def __call__(self, audio: Audio) -> np.ndarray:
        samples = audio.read(self.rate)
        samples = np.pad(samples, (0, max(0, self._fewest - len(samples))))
        return self.extractor(samples) if self.extractor else samples

    @property
    def _fewest(self) -> int:
        """Both models need 25 ms for a frame, at any speed."""
        return self.rate // 25


class Example(NamedTuple):
    """An utterance, or a padded batch of them."""

    inputs: Tensor
    lengths: Tensor
    symbols: Tensor
    symbol_counts: Tensor
    texts: str | list[str]


class Examples:
    """Audio is read when a batch needs it. What fits in half a gigabyte is kept for the next epoch."""

    def __init__(
        self, spoken: Sequence[Spoken], front_end: FrontEnd, alphabet: Sequence[str], *, augment: bool = False
    ) -> None:
        self.spoken, self.front_end, self.augment = spoken, front_end, augment
        self.lengths = [front_end.length(each.audio) for each in spoken]
        self._symbols = {letter: number for number, letter in enumerate(alphabet, 1)}
        self._cache: dict[int, np.ndarray] = {}
        self._room = _CACHED_BYTES

    def __len__(self) -> int:
        return len(self.spoken)

    def __getitem__(self, index: int) -> Example:
        inputs, text = self._cache.get(index), self.spoken[index].text
        if inputs is None:
            inputs = self.front_end(self.spoken[index].audio)
            if inputs.nbytes <= self._room:
                self._cache[index], self._room = inputs, self._room - inputs.nbytes
        if self.augment:
            inputs = self.front_end.augment(inputs)
        # A letter that training never saw has no loss, but counts as an error.
        symbols = torch.tensor([self._symbols[letter] for letter in text if letter in self._symbols], dtype=torch.long)
        return Example(torch.from_numpy(inputs), torch.tensor(len(inputs)), symbols, torch.tensor(len(symbols)), text)

    def in_order(self) -> sw.Batches:
        total = SECONDS_AT_ONCE * self.front_end.per_second
        return sw.Batches(self, shuffle=False, lengths=self.lengths, total_length=total, collate=sw.pad())
