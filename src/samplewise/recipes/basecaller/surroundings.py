"""What the bases around a k-mer do to its signal, beyond what a table of k-mers holds.

In R9.4 reads, the bases that have passed the pore shift the level, and those in the motor, about ten ahead, set the
dwell time. Each effect is a sum over short words at fixed distances, fitted by ridge regression.
"""

import numpy as np

from samplewise.formats.nanopore.sequences import kmer_numbers

BEHIND, AHEAD = 16, 14
# The length of a word, and the first and last base that such words cover.
_SPANS = ((2, -BEHIND, -8), (3, -8, AHEAD), (4, -6, 6), (6, -4, 4))
_LENGTHS, _ENDS = np.array([(size, end) for size, first, last in _SPANS for end in range(first + size - 1, last + 1)]).T
_ENTRIES = 4 ** int(_LENGTHS.max())
_SHIFTS, _MASKS = 2 * (AHEAD - _ENDS[:, None]), 4 ** _LENGTHS[:, None] - 1
_TABLE_STARTS = _ENTRIES * np.arange(len(_ENDS))[:, None]
_RIDGE = 300
_SWEEPS = 6
_SHARED = 0.1
"""The share of a reading's variance that all readings of its place have in common, so that repeats count for less."""
_PLACES_AT_ONCE = 1 << 17


def places_of(bases: np.ndarray) -> np.ndarray:
    """Give each base a number that spells its surroundings. Past one end, the other end stands in."""
    wrapped = bases.take(np.arange(-BEHIND, len(bases) + AHEAD), mode="wrap")
    return kmer_numbers(wrapped, BEHIND + 1 + AHEAD)


class Surroundings:
    """Fitted to the levels' residuals and the dwell times of bases at `places`."""

    def __init__(self, places: np.ndarray, residuals: np.ndarray, dwells: np.ndarray) -> None:
        distinct, which = np.unique(places, return_inverse=True)
        some = slice(None, None, -(-len(distinct) // _PLACES_AT_ONCE))
        words = _words(distinct[some])

        def fitted(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            total = np.bincount(which, weights)[some]
            return _ridge(words, np.bincount(which, weights * values)[some] / total, total / (1 + _SHARED * total))

        # A short or misplaced base says little about its level.
        levels = fitted(residuals.clip(-0.4, 0.4), dwells / (dwells + 4))
        self._tables = np.stack([levels, fitted(np.log(dwells), np.ones(len(dwells)))], axis=1)
        parts = np.array_split(distinct, some.step)
        self.own = np.concatenate([self.effects(part) for part in parts])[which]
        """The effects at `places`."""

    def effects(self, places: np.ndarray) -> np.ndarray:
        """Return [places, 2]: what is added to the level, and to the logarithm of the dwell time."""
        effects: np.ndarray = self._tables.take(_words(places), axis=0).sum(0)
        return effects


def _words(places: np.ndarray) -> np.ndarray:
    """Return [words, places]: each word's entry in the tables."""
    words: np.ndarray = (places >> _SHIFTS) & _MASKS | _TABLE_STARTS
    return words


def _ridge(words: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Solve by backfitting: each word's table in turn takes up what the others leave."""
    left, tables = values - np.average(values, weights=weights), np.zeros((len(words), _ENTRIES), np.float32)
    entries = words % _ENTRIES
    counts = [np.bincount(entry, weights, _ENTRIES) for entry in entries]
    for _ in range(_SWEEPS):
        for entry, table, count in zip(entries, tables, counts, strict=True):
            change = (np.bincount(entry, weights * left, _ENTRIES) - _RIDGE * table) / (count + _RIDGE)
            table += change
            left -= change[entry]
    return tables.ravel()
