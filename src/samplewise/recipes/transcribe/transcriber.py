"""Audio of any length to text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from samplewise.formats.speech.audio import Audio
from samplewise.recipes.transcribe.examples import SECONDS_AT_ONCE
from samplewise.recipes.transcribe.recognisers import Recogniser

_PAUSE = 0.1
"""The seconds over which loudness is measured, in looking for a place to cut."""


@dataclass(frozen=True)
class Transcriber:
    recogniser: Recogniser
    max_length: float
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    """By default the words are those of float32, as in an export."""

    def __call__(self, recordings: Sequence[Audio]) -> Iterator[tuple[str, str]]:
        """Yield the text of each, by the best decoding and by the greedy one."""
        for _, pieces in groupby(self._pieces(recordings), itemgetter(0)):
            texts = zip(*(each for _, each in pieces), strict=True)
            searched, greedy = (" ".join(filter(None, each)) for each in texts)
            yield searched, greedy

    @torch.no_grad()
    def _pieces(self, recordings: Sequence[Audio]) -> Iterator[tuple[int, tuple[str, str]]]:
        device = next(self.recogniser.model.parameters()).device
        for batch in self._batches(recordings):
            inputs = [torch.from_numpy(self.recogniser.front_end(piece)) for _, piece in batch]
            lengths = torch.tensor([len(each) for each in inputs], device=device)
            with self.autocast():
                texts = list(self.recogniser.texts(pad_sequence(inputs, batch_first=True).to(device), lengths))
            yield from zip((number for number, _ in batch), texts, strict=True)

    def _batches(self, recordings: Sequence[Audio]) -> Iterator[list[tuple[int, Audio]]]:
        batch: list[tuple[int, Audio]] = []
        longest = 0.0
        for number, audio in enumerate(recordings):
            for piece in cut_at_pauses(audio, self.max_length):
                seconds = max(piece.seconds, self.recogniser.front_end.pads_to)
                longest = max(longest, seconds)
                if batch and longest * (len(batch) + 1) > SECONDS_AT_ONCE:
                    yield batch
                    batch, longest = [], seconds
                batch.append((number, piece))
        if batch:
            yield batch


def cut_at_pauses(audio: Audio, seconds: float) -> Iterator[Audio]:
    """Yield pieces of at most so many seconds, each ending at the quietest place in the second half of that time."""
    half, window = int(seconds * audio.rate / 2), int(_PAUSE * audio.rate)
    while audio.seconds > seconds:
        samples = audio._replace(start=audio.start + half, stop=audio.start + 2 * half).read(audio.rate)
        energy = np.cumsum(np.square(samples, dtype=np.float64))
        cut = audio.start + half + int((energy[window:] - energy[:-window]).argmin()) + window // 2
        yield audio._replace(stop=cut)
        audio = audio._replace(start=cut)
    yield audio
