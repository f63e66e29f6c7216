"""Other voices, microphones and rooms, made from the ones in training. The engine seeds NumPy for each example."""

from functools import cache

import numpy as np
from numpy.random import normal, randint, standard_normal, uniform

from samplewise.formats.speech.audio import resample

_SPEEDS = (9, 10, 11)
"""In tenths, as in Kaldi's recipes."""
_TEMPO = 0.25
_MOST_TRIMMED = 6
_MOST_QUIET = 10
_FRAMES_PER_MASK = 40
_ORDERS = 5


def other_speed(samples: np.ndarray) -> np.ndarray:
    return resample(samples, np.random.choice(_SPEEDS), 10)


def other_spectrogram(energies: np.ndarray) -> np.ndarray:
    """Change log mel energies of shape [frames, bins]."""
    frames, bins = energies.shape
    most = min(_MOST_TRIMMED, frames // 8)
    first, last = uniform(0, most) * randint(2), frames - 1 - uniform(0, most) * randint(2)
    count = max(1, round((last - first + 1) * np.exp(uniform(-_TEMPO, _TEMPO))))
    energies = _interpolated(energies, np.linspace(first, last, count))
    # A longer or shorter vocal tract moves the formants.
    energies = _interpolated(energies.T, np.arange(bins) * uniform(0.9, 1.1) + _curve(bins, 0.5)).T

    quiet = np.full((_MOST_QUIET, bins), energies.min(0))
    before, after = (most * randint(2) for most in (randint(_MOST_QUIET + 1), randint(_MOST_QUIET + 1)))
    energies = np.concatenate([quiet[:before], energies, quiet[:after]])
    noise = energies.max() - uniform(4, 14) + _curve(bins, 1.0) + normal(0, 0.5, energies.shape)
    # Several times as fast as logaddexp, and no energy overflows float64.
    energies = np.log(np.exp(energies) + np.exp(noise)) + _curve(bins, 0.8)
    return _masked(energies).astype(np.float32)


def _interpolated(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    places = np.minimum(np.maximum(places, 0), len(rows) - 1)
    below = places.astype(int)
    shares = (places - below)[:, None]
    between: np.ndarray = rows[below] * (1 - shares) + rows[np.minimum(below + 1, len(rows) - 1)] * shares
    return between


def _curve(bins: int, deviation: float) -> np.ndarray:
    """Return a smooth random function of frequency."""
    curve: np.ndarray = _cosines(bins) @ (deviation * standard_normal(_ORDERS))
    return curve


@cache
def _cosines(bins: int) -> np.ndarray:
    orders = np.arange(1, _ORDERS + 1)
    cosines: np.ndarray = np.cos(np.linspace(0, np.pi, bins)[:, None] * orders) / np.sqrt(orders)
    return cosines


def _masked(energies: np.ndarray) -> np.ndarray:
    """SpecAugment: hide two bands, and a short stretch in every 0.4 s."""
    (frames, bins), mean = energies.shape, energies.mean(0)
    for _ in range(2):
        band = _stretch(bins, bins // 8)
        energies[:, band] = mean[band]
    for _ in range(max(1, frames // _FRAMES_PER_MASK)):
        energies[_stretch(frames, min(frames, _FRAMES_PER_MASK) // 6)] = mean
    return energies


def _stretch(size: int, most: int) -> slice:
    length = randint(most + 1)
    start = randint(size - length + 1)
    return slice(start, start + length)
