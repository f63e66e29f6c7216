"""What the models hear, and batches of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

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


class FrontEnd(Protocol):
    """Turns audio at `rate` into a model's input, which has `per_second` rows for each second."""

    rate: int
    per_second: int
    pads_to: int
    """The seconds to which the model pads every clip, and so what one costs."""

    def length(self, audio: Audio) -> int: ...

    def __call__(self, audio: Audio) -> np.ndarray: ...

    def augment(self, inputs: np.ndarray, /) -> np.ndarray: ...


class Samples:
    """For wav2vec2. A very short clip is padded, since a frame needs 25 ms at any speed."""

    augment = staticmethod(other_speed)
    pads_to = 0

    def __init__(self, rate: int) -> None:
        self.rate = self.per_second = rate

    def length(self, audio: Audio) -> int:
        return max(audio.length(self.rate), self.rate // 25)

    def __call__(self, audio: Audio) -> np.ndarray:
        samples = audio.read(self.rate)
        missing = self.length(audio) - len(samples)
        return np.pad(samples, (0, missing)) if missing else samples


class Filterbank:
    """Log mel energies, for the network from scratch."""

    augment = staticmethod(other_spectrogram)
    pads_to = 0

    def __init__(self, rate: int) -> None:
        self.rate, self.per_second, self._samples = rate, 100, Samples(rate)
        self.extractor = Extractor("fbank", {"sample-frequency": rate, "num-mel-bins": MEL_BINS})

    def length(self, audio: Audio) -> int:
        return self.extractor.frames(self._samples.length(audio))

    def __call__(self, audio: Audio) -> np.ndarray:
        return self.extractor(self._samples(audio))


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
        self,
        spoken: Sequence[Spoken],
        front_end: FrontEnd,
        symbols: Callable[[str], list[int]],
        *,
        augment: bool = False,
    ) -> None:
        self.spoken, self.front_end, self.augment = spoken, front_end, augment
        self.lengths = [front_end.length(each.audio) for each in spoken]
        self._symbols = [np.array(symbols(each.text), np.int64) for each in spoken]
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
        symbols = torch.from_numpy(self._symbols[index])
        return Example(torch.from_numpy(inputs), torch.tensor(len(inputs)), symbols, torch.tensor(len(symbols)), text)

    def in_order(self) -> sw.Batches:
        total = SECONDS_AT_ONCE * self.front_end.per_second
        lengths = np.maximum(self.lengths, self.front_end.pads_to * self.front_end.per_second)
        return sw.Batches(self, shuffle=False, lengths=lengths, total_length=total, collate=sw.pad())
