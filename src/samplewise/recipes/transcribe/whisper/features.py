"""Whisper's log mel energies, of a clip's own frames only."""

import math

import numpy as np

from samplewise.errors import require
from samplewise.formats.speech.audio import Audio
from samplewise.recipes.transcribe.augmentation import other_spectrogram
from samplewise.recipes.transcribe.whisper.model import DYNAMIC_RANGE

RATE, HOP = 16_000, 160
_OVERHANG = 3
"""Frames that are centred after the last sample, and may still reach it."""
_NATS = 4 * math.log(10)
"""In one unit of the features."""


class LogMel:
    """A `FrontEnd` for a model with so many mel `bins`, whose window holds so many `seconds`."""

    rate, per_second = RATE, RATE // HOP

    def __init__(self, bins: int, seconds: int, *, pads: bool) -> None:
        self.extractor = require("transformers", extra="huggingface").WhisperFeatureExtractor(
            bins, chunk_length=seconds
        )
        self.pads_to = seconds if pads else 0
        self._most = seconds * self.per_second

    def length(self, audio: Audio) -> int:
        return min(self._most, audio.length(RATE) // HOP + _OVERHANG)

    def __call__(self, audio: Audio) -> np.ndarray:
        return self.of_samples(audio.read(RATE))

    def of_samples(self, samples: np.ndarray) -> np.ndarray:
        frames = min(self._most, len(samples) // HOP + _OVERHANG)
        features: np.ndarray = self.extractor(samples, sampling_rate=RATE, max_length=frames * HOP).input_features[0]
        return np.ascontiguousarray(features.T)

    def augment(self, features: np.ndarray) -> np.ndarray:
        features = other_spectrogram(features * _NATS) / _NATS
        if len(features) > self._most:  # it was slowed down, and no word may fall off the end
            features = features[np.linspace(0, len(features) - 1, self._most).round().astype(int)]
        floored: np.ndarray = np.maximum(features, features.max() - DYNAMIC_RANGE)
        return floored
