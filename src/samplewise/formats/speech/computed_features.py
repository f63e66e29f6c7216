"""A corpus's features, computed from its audio once and kept in a temporary file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplewise.formats.bad_items import BadItems
from samplewise.formats.speech.audio import Audio, audio_keys
from samplewise.formats.speech.audio_features import Extractor
from samplewise.formats.speech.speech_targets import scratch_array
from samplewise.formats.speech.speech_utterance import TEN_MILLISECONDS, Utterance


class _Computed(NamedTuple):
    path: Path
    values: np.ndarray

    def read_rows(self, rows: range) -> np.ndarray:
        return self.values[rows.start : rows.stop]


def compute_features(
    named: Iterable[tuple[str, Audio | None]], extractor: Extractor, bad: BadItems
) -> Iterator[Utterance]:
    """Yield an utterance for each stretch of audio. As Kaldi does, take the first channel unless one is named."""
    readable = []
    for name, audio in named:
        with bad.catching():
            if audio is not None:
                audio.check_size(extractor.rate)
                readable.append((name, audio._replace(channel=audio.channel or 0)))
    edges = np.cumsum([0, *(extractor.frames(audio.length(extractor.rate)) for _, audio in readable)]).tolist()
    values = scratch_array((max(1, edges[-1]), extractor.columns), np.float32)
    period = round(extractor["frame-shift"] * TEN_MILLISECONDS / 10)
    keys = audio_keys(audio for _, audio in readable).tolist()
    for (name, audio), key, start, stop in zip(readable, keys, edges, edges[1:], strict=False):
        with bad.catching():
            values[start:stop] = extractor(audio.read(extractor.rate))
            yield Utterance(
                name, _Computed(audio.path, values), range(start, stop), range(extractor.columns), period, key
            )
