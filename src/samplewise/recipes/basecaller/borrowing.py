"""Simulated signal that is pieced together from real reads, with the pore's own noise, dwell times and transitions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import samplewise as sw
from samplewise.formats.nanopore.chiron import LabelledRead
from samplewise.formats.nanopore.sequences import kmer_numbers
from samplewise.recipes.basecaller.surroundings import Surroundings, places_of

_PACE_BASES = 41
_LEAST_CORRELATION = 0.7
_SHORTEST_STRETCHED = 5
"""A shorter base is all transition. The longer ones make up for it."""
_STRETCH = 1.2


class Borrowing(NamedTuple):
    piece: int
    """Bases in a row that are borrowed from one place."""
    fewest: int
    """The places that a piece is drawn from. If they are few, a network learns to tell the bases by their noise."""
    candidates: int
    is_centred: bool
    """Whether the bases that have to agree first are the piece's own, or the leftmost ones."""
    fits_surroundings: bool


LOOSE = Borrowing(piece=2, fewest=150, candidates=6, is_centred=True, fits_surroundings=True)
CLOSEST = Borrowing(piece=3, fewest=1, candidates=3, is_centred=False, fits_surroundings=False)
"""That of runs in formats 1 and 2."""


class Borrowed:
    """Each piece takes the samples of a place in a real read whose bases agree for as long as enough places' do.

    The table and the `Surroundings` make up the difference. A strand keeps its pace for a while, so of a few such
    places, the one is taken whose pace is nearest to that drawn for the window.
    """

    def __init__(self, levels: np.ndarray, k: int, reads: Sequence[LabelledRead], table: Path, way: Borrowing) -> None:
        self._levels, self._k, self._way = levels, k, way
        self.centre, correlation = _best_centre(levels, k, reads)
        if not correlation >= _LEAST_CORRELATION:
            raise sw.UserError(
                f"{table} does not describe these reads: its levels correlate with their signal at {correlation:.2f}; "
                "give the --pore-model of their chemistry, or --simulated 0"
            )
        context = np.arange(k + way.piece - 1)
        distances = np.abs(context - self.centre - (way.piece - 1) / 2) if way.is_centred else context
        self._prefixes = 4 ** np.arange(len(context) + 1)[:, None]
        self._place_values = 4 ** (len(context) - 1 - distances.argsort(kind="stable").argsort())
        residuals, scales, dwells, contexts, lenders, lent = [], [], [], [], [], 0
        for read in reads:
            signal, lengths = _of_kmers(read, k, self.centre)
            expected = np.repeat(levels[kmer_numbers(read.bases, k)], lengths)
            gain, shift = _scale(signal, expected)
            scales.append((gain, shift))
            residuals.append(((signal - shift) / gain - expected).astype(np.float32))
            dwells.append(lengths)
            contexts.append(self._contexts_of(read.bases))
            lenders.append(lent + np.arange(len(contexts[-1])))
            lent += len(lengths)
        self._residuals, self._dwells = np.concatenate(residuals), np.concatenate(dwells)
        self._starts = np.cumsum(self._dwells) - self._dwells
        self._paces = np.convolve(self._dwells, np.ones(_PACE_BASES), "same")
        self._gain, self._shift = np.median(scales, axis=0)
        self._lenders = np.concatenate(lenders)[np.argsort(np.concatenate(contexts), kind="stable")]
        self._contexts, counts = np.unique(np.concatenate(contexts), return_counts=True)
        self._lenders_before = np.cumsum([0, *counts])
        self._surroundings = self._fit_surroundings(reads) if way.fits_surroundings else None

    def __call__(self, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the signal of the k-mers of `bases`, and the samples of each."""
        lenders = self._choose(self._contexts_of(bases)[:: self._way.piece])
        levels = self._levels[kmer_numbers(bases, self._k)[: len(lenders)]]
        dwells = lent = self._dwells[lenders]
        if self._surroundings is not None:
            wanted = self._surroundings.effects(self._places(bases)[: len(lenders)])
            higher, slower = (wanted - self._surroundings.own[lenders]).T
            levels, dwells = levels + higher, _stretched(lent, slower)
        # Samples are left out or repeated in the middle of a base, where its signal is flat.
        owners = np.repeat(np.arange(len(dwells)), dwells)
        samples = np.arange(len(owners)) - (np.cumsum(dwells) - dwells)[owners]
        samples += self._starts[lenders][owners] + (samples >= dwells[owners] // 2) * (lent - dwells)[owners]
        return (levels[owners] + self._residuals[samples]) * self._gain + self._shift, dwells

    def _contexts_of(self, bases: np.ndarray) -> np.ndarray:
        """Number the bases of each piece's k-mers, so that sorting brings together those that are alike."""
        return np.correlate((bases - 1) & 3, self._place_values)

    def _choose(self, contexts: np.ndarray) -> np.ndarray:
        """Return the lender of each base, given the context of each piece."""
        first, pieces = contexts & -self._prefixes, np.arange(len(contexts))
        low, high = self._lenders_before[np.searchsorted(self._contexts, [first, first + self._prefixes])]
        longest = (high - low >= min(self._way.fewest, len(self._lenders))).argmax(0), pieces
        candidates = self._lenders[np.random.randint(low[longest], high[longest], (self._way.candidates, len(pieces)))]
        pace = self._paces[np.random.randint(len(self._paces))]
        chosen = candidates[np.abs(self._paces[candidates] - pace).argmin(0), pieces]
        return np.ravel(chosen[:, None] + np.arange(self._way.piece))

    def _places(self, bases: np.ndarray) -> np.ndarray:
        return places_of(bases)[self.centre : self.centre + len(bases) - self._k + 1]

    def _fit_surroundings(self, reads: Sequence[LabelledRead]) -> Surroundings:
        dwells = self._dwells.clip(1)
        sums = np.bincount(np.repeat(np.arange(len(dwells)), self._dwells), self._residuals, len(dwells))
        return Surroundings(np.concatenate([self._places(read.bases) for read in reads]), sums / dwells, dwells)


def _stretched(dwells: np.ndarray, slower: np.ndarray) -> np.ndarray:
    """Multiply by exp(`slower`) on average, but repeat no sample of a transition."""
    rounded = (dwells * np.exp(_STRETCH * slower) + np.random.random(len(dwells))).astype(np.int64)
    return np.where(dwells < _SHORTEST_STRETCHED, dwells, np.minimum(np.maximum(rounded, 4), 2 * dwells - 3))


def _of_kmers(read: LabelledRead, k: int, centre: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the signal of a read's whole k-mers, and the samples of each."""
    edges = read.edges[centre : centre + len(read.bases) - k + 2]
    return read.signal[edges[0] : edges[-1]], np.diff(edges)


def _best_centre(levels: np.ndarray, k: int, reads: Sequence[LabelledRead]) -> tuple[int, float]:
    """Return which base of a k-mer the labels name, and how well the levels then correlate with the signal."""
    some, correlations = reads[:8], []
    for centre in range(k):
        signals, dwells = map(np.concatenate, zip(*(_of_kmers(read, k, centre) for read in some), strict=True))
        expected = np.repeat(np.concatenate([levels[kmer_numbers(read.bases, k)] for read in some]), dwells)
        correlations.append(float(np.corrcoef(signals, expected)[0, 1]) if signals.any() else 0.0)
    return int(np.argmax(correlations)), max(correlations)


def _scale(signal: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return the gain and shift by which a read differs from the table, by least squares."""
    if not len(signal):
        return 1.0, 0.0
    varying = expected - expected.mean()
    gain = max(0.5, signal @ varying / max(varying @ varying, 1e-6))
    return gain, signal.mean() - gain * expected.mean()
