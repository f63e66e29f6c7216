"""Audio of any length to text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import samplewise as sw
from samplewise.formats.speech.audio import Audio
from samplewise.recipes.transcribe.backbone import Backbone
from samplewise.recipes.transcribe.decoding import Decoder, best_path
from samplewise.recipes.transcribe.examples import SECONDS_AT_ONCE, FrontEnd
from samplewise.recipes.transcribe.model import Network
from samplewise.recipes.transcribe.settings import Settings

_PAUSE = 0.1
"""The seconds over which loudness is measured, in looking for a place to cut."""


Model = Network | Backbone


@dataclass(frozen=True)
class Transcriber:
    model: Model
    front_end: FrontEnd
    decoder: Decoder
    max_length: float

    def __call__(self, recordings: Sequence[Audio]) -> Iterator[tuple[str, str]]:
        """Yield the text of each, by beam search and by the best path."""
        for _, pieces in groupby(self._scores(recordings), itemgetter(0)):
            texts = [(self.decoder(scores), best_path(scores, self.decoder.alphabet)) for _, scores in pieces]
            searched, greedy = (" ".join(filter(None, each)) for each in zip(*texts, strict=True))
            yield searched, greedy

    @torch.no_grad()
    def _scores(self, recordings: Sequence[Audio]) -> Iterator[tuple[int, np.ndarray]]:
        device = next(self.model.parameters()).device
        for batch in self._batches(recordings):
            inputs = [torch.from_numpy(self.front_end(piece)) for _, piece in batch]
            lengths = torch.tensor([len(each) for each in inputs], device=device)
            scores, frames = self.model(pad_sequence(inputs, batch_first=True).to(device), lengths)
            for (number, _), rows, count in zip(batch, scores.cpu().numpy(), frames.tolist(), strict=True):
                yield number, rows[:count]

    def _batches(self, recordings: Sequence[Audio]) -> Iterator[list[tuple[int, Audio]]]:
        batch: list[tuple[int, Audio]] = []
        longest = 0.0
        for number, audio in enumerate(recordings):
            for piece in cut_at_pauses(audio, self.max_length):
                longest = max(longest, piece.seconds)
                if batch and longest * (len(batch) + 1) > SECONDS_AT_ONCE:
                    yield batch
                    batch, longest = [], piece.seconds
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


def trained(run: sw.Run[Settings]) -> tuple[Model, FrontEnd]:
    """Return the model with its best weights, and what makes its input."""
    description, symbols = run.facts["backbone"], len(run.facts["alphabet"]) + 1
    model: Model = Backbone(description, symbols) if description else Network(run.settings, symbols)
    return run.load(model), FrontEnd(run.facts["sample_rate"], raw=bool(description))
