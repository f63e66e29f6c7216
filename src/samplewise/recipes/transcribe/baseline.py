"""Transcribing with no network: copy the transcript of the training utterance that sounds most alike."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from samplewise.formats.speech.audio import Audio
from samplewise.formats.speech.audio_features import Extractor
from samplewise.formats.speech.transcripts import Spoken

MOST_TEMPLATES = 5000
MOST_SECONDS = 30
_FRAMES = 32
_SHORTLIST = 200
_VOTERS = 5
_AT_ONCE = 256


def nearest_transcripts(training: Sequence[Spoken], recordings: Sequence[Audio], rate: int) -> Iterator[str]:
    """Yield for each recording the commonest transcript among its nearest neighbours by dynamic time warping."""
    training = training[:: -(-len(training) // MOST_TEMPLATES)]
    extractor = Extractor("mfcc", {"sample-frequency": rate, "snip-edges": False})
    templates = _templates([each.audio for each in training], extractor)
    scale = templates.std((0, 1)).clamp(min=1e-3)
    templates /= scale
    for start in range(0, len(recordings), _AT_ONCE):
        heard = _templates(recordings[start : start + _AT_ONCE], extractor) / scale
        distances = torch.cdist(heard.flatten(1), templates.flatten(1))
        for one, near in zip(heard, distances.argsort(stable=True)[:, :_SHORTLIST], strict=True):
            voters = near[warped_distances(one, templates[near]).argsort(stable=True)[:_VOTERS]]
            yield Counter(training[number].text for number in voters.tolist()).most_common(1)[0][0]


def warped_distances(heard: Tensor, templates: Tensor) -> Tensor:
    """Return the cost of the best alignment with each template. A step goes on by 0, 1 or 2 of its frames."""
    count, frames, _ = templates.shape
    costs = torch.cdist(heard, templates.transpose(0, 1).flatten(0, 1)).view(-1, frames, count).numpy()
    totals = np.full((2 + frames, count), np.inf, np.float32)  # two frames that no alignment reaches come first
    totals[2] = costs[0, 0]
    for cost in costs[1:]:
        totals[2:] = cost + np.minimum(totals[2:], np.minimum(totals[1:-1], totals[:-2]))
    return torch.from_numpy(totals[-1])


def _templates(recordings: Sequence[Audio], extractor: Extractor) -> Tensor:
    """Return the MFCCs and their changes, stretched to one length."""
    stretched = []
    for audio in recordings:
        samples = audio._replace(stop=min(audio.stop, audio.start + MOST_SECONDS * audio.rate)).read(extractor.rate)
        missing = extractor.rate // 25 - len(samples)
        cepstra = extractor(np.pad(samples, (0, missing)) if missing > 0 else samples)
        stretched.append(_stretching(len(cepstra)) @ cepstra)
    values = torch.from_numpy(np.stack(stretched))
    return torch.cat([values, torch.gradient(values, dim=1)[0]], dim=2)


@lru_cache(256)
def _stretching(frames: int) -> np.ndarray:
    """Return the matrix that takes away the mean of so many frames, and averages them to `_FRAMES`."""
    edges, time = np.arange(_FRAMES + 1)[:, None] * frames / _FRAMES, np.arange(frames)
    is_covered = (np.floor(edges[:-1]) <= time) & (time < edges[1:])
    matrix: np.ndarray = (is_covered / is_covered.sum(1, keepdims=True) - 1 / frames).astype(np.float32)
    return matrix
