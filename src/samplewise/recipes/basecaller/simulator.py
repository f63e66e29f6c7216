"""Signal for any stretch of a genome, from a table of k-mer levels.

Where the training reads place their bases exactly, the samples are borrowed from them, with the pore's own noise,
dwell times and transitions. Otherwise these are drawn from simple distributions.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import samplewise as sw
from samplewise.formats.nanopore.bonito import Chunks
from samplewise.formats.nanopore.chiron import LabelledRead
from samplewise.formats.nanopore.layout import Part
from samplewise.formats.nanopore.levels import read_levels
from samplewise.formats.nanopore.mapped import MappedRead
from samplewise.formats.nanopore.sequences import kmer_numbers
from samplewise.recipes.basecaller.genome import Genome
from samplewise.recipes.basecaller.normalisation import NORMALISATIONS, Normalisation
from samplewise.recipes.basecaller.windows import Window, Windows, cut

PIECE = 3
"""Bases in a row that are borrowed from one place."""
_CANDIDATES = 3
_PACE_BASES = 41
_MOST_LENT = 2_000_000
_LEAST_CORRELATION = 0.7
# In units of the normalised signal, as measured on R9.4 reads.
_LEVEL_NOISE, _SAMPLE_NOISE = 0.1, 0.12


class Synthetic:
    """Steps of gamma-distributed length, with blurred edges and Gaussian noise."""

    def __init__(self, levels: np.ndarray, k: int, dwell: float) -> None:
        self._levels, self._k, self._dwell = levels, k, dwell
        by_base = [levels.reshape(4**place, 4, -1).mean((0, 2)) for place in range(k)]
        self.centre = int(np.std(by_base, axis=1).argmax())
        """The place in a k-mer of the base that its signal is labelled with: the one that sways the level most."""

    def __call__(self, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the signal of the k-mers of `bases`, and the samples of each."""
        levels = self._levels[kmer_numbers(bases, self._k)]
        dwell = self._dwell * np.random.uniform(0.85, 1.15)
        dwells = np.random.gamma(2, dwell / 2, len(levels)).round().astype(np.int64).clip(1)
        steps = np.repeat(np.random.normal(levels, _LEVEL_NOISE), dwells)
        return np.random.normal(np.convolve(steps, [0.15, 0.7, 0.15], "same"), _SAMPLE_NOISE), dwells


class Borrowed:
    """Each `PIECE` k-mers take the samples of a place in a real read whose bases agree for as long as any do.

    The table makes up the difference where the k-mers are not the same. A strand keeps its pace for a while, so of a
    few such places, the one is taken whose pace is nearest to that drawn for the window.
    """

    def __init__(self, levels: np.ndarray, k: int, reads: Sequence[LabelledRead], table: Path) -> None:
        self._levels, self._k, self._context = levels, k, k + PIECE - 1
        self.centre, correlation = _best_centre(levels, k, reads)
        if not correlation >= _LEAST_CORRELATION:
            raise sw.UserError(
                f"{table} does not describe these reads: its levels correlate with their signal at {correlation:.2f}; "
                "give the --pore-model of their chemistry, or --simulated 0"
            )
        residuals, scales, dwells, contexts, places, lent = [], [], [], [], [], 0
        for read in reads:
            signal, lengths = _of_kmers(read, k, self.centre)
            expected = np.repeat(levels[kmer_numbers(read.bases, k)], lengths)
            gain, shift = _scale(signal, expected)
            scales.append((gain, shift))
            residuals.append(((signal - shift) / gain - expected).astype(np.float32))
            dwells.append(lengths)
            contexts.append(kmer_numbers(read.bases, self._context))
            places.append(lent + np.arange(len(contexts[-1])))
            lent += len(lengths)
        self._residuals, self._dwells = np.concatenate(residuals), np.concatenate(dwells)
        self._starts = np.cumsum(self._dwells) - self._dwells
        self._paces = np.convolve(self._dwells, np.ones(_PACE_BASES), "same")
        self._gain, self._shift = np.median(scales, axis=0)
        order = np.argsort(np.concatenate(contexts), kind="stable")
        self._contexts, self._places = np.concatenate(contexts)[order], np.concatenate(places)[order]

    def __call__(self, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wanted = kmer_numbers(bases, self._context)[::PIECE]
        # Of sorted contexts, one next to where the wanted one would stand shares the longest beginning with it.
        after = np.searchsorted(self._contexts, wanted)
        difference = np.minimum(*(self._contexts.take(after - back, mode="clip") ^ wanted for back in (0, 1)))
        alike = 4 ** ((np.frexp(difference)[1].astype(np.int64) + 1) // 2)
        first = wanted - wanted % alike
        low, high = np.searchsorted(self._contexts, [first, first + alike])
        candidates = self._places[np.random.randint(low, high, (_CANDIDATES, len(wanted)))]
        pace = self._paces[np.random.randint(len(self._paces))]
        chosen = np.abs(self._paces[candidates] - pace).argmin(0).choose(candidates)
        lenders = (chosen[:, None] + np.arange(PIECE)).ravel()

        dwells = self._dwells[lenders]
        samples = np.repeat(self._starts[lenders] - (np.cumsum(dwells) - dwells), dwells) + np.arange(dwells.sum())
        levels = self._levels[kmer_numbers(bases, self._k)[: len(lenders)]]
        return (np.repeat(levels, dwells) + self._residuals[samples]) * self._gain + self._shift, dwells


class Simulator:
    """Draws windows with NumPy's global generator, which the engine seeds for each example."""

    def __init__(
        self,
        table: Path,
        genome: Path,
        held_out: Iterable[np.ndarray],
        real: Part,
        samples: int,
        normalisation: Normalisation,
    ) -> None:
        read = read_levels(table)
        levels = normalisation.apply(read.means)
        self._samples = samples
        # Synthetic signal is not fitted to the reads' scale, so it keeps the wider spread.
        self._spreads = NORMALISATIONS["median"]
        self._voice: Synthetic | Borrowed
        if isinstance(real, Chunks):
            dwell = real.samples / max(1.0, real.usual_length())
            self._voice = Synthetic(levels, read.k, dwell)
        else:
            lenders = _lenders(real, read.k + PIECE, table)
            dwell = sum(np.ptp(each.edges) for each in lenders) / sum(len(each.bases) for each in lenders)
            if isinstance(real[0], MappedRead):  # move tables place the bases only roughly
                self._voice = Synthetic(levels, read.k, dwell)
            else:
                lenders = [replace(each, signal=normalisation.apply(each.signal)) for each in lenders]
                self._voice, self._spreads = Borrowed(levels, read.k, lenders, table), normalisation
        self.genome = Genome(genome, held_out, int(1.5 * samples / max(1, dwell)) + read.k + 2 * PIECE)
        self.fingerprint = f"{self.genome.usable} bases, levels of checksum {zlib.crc32(read.means.tobytes()):08x}"

    def draw(self) -> Window:
        bases = self.genome.draw()
        signal, dwells = self._voice(bases)
        signal, bases = cut(signal, bases[self._voice.centre :], np.cumsum([0, *dwells]), 0, self._samples)
        gain, shift = np.random.normal(1, self._spreads.gain_spread), np.random.normal(0, self._spreads.shift_spread)
        return signal * gain + shift, bases


class Mixture:
    """An epoch has each real window once, and enough simulated ones to make up their `share`."""

    def __init__(self, real: Windows, simulator: Simulator, share: float) -> None:
        self._real, self._simulator = real, simulator
        self._real_count = len(real) if share < 1 else 0
        self._count = round(len(real) / (1 - share)) if share < 1 else len(real)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Window:
        return self._real[index] if index < self._real_count else self._simulator.draw()


def _lenders(reads: Sequence[LabelledRead], fewest_bases: int, table: Path) -> list[LabelledRead]:
    long = [read for read in reads if len(read.bases) >= fewest_bases]
    if not long:
        raise sw.UserError(f"no training read has the {fewest_bases} bases that {table} needs; give --simulated 0")
    return long[: np.searchsorted(np.cumsum([len(read.bases) for read in long]), _MOST_LENT) + 1]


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
