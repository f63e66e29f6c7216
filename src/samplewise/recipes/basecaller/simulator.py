"""Signal for any stretch of a genome, from a table of k-mer levels.

Where the training reads place their bases exactly, the samples are borrowed from them. Otherwise noise and dwell times
are drawn from simple distributions.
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
from samplewise.recipes.basecaller.borrowing import LOOSE, Borrowed, Borrowing
from samplewise.recipes.basecaller.genome import Genome
from samplewise.recipes.basecaller.normalisation import NORMALISATIONS, Normalisation
from samplewise.recipes.basecaller.windows import Window, Windows, cut

_MOST_LENT = 2_000_000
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
        borrowing: Borrowing = LOOSE,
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
            lenders = _lenders(real, read.k + borrowing.piece, table)
            dwell = sum(np.ptp(each.edges) for each in lenders) / sum(len(each.bases) for each in lenders)
            if isinstance(real[0], MappedRead):  # move tables place the bases only roughly
                self._voice = Synthetic(levels, read.k, dwell)
            else:
                lenders = [replace(each, signal=normalisation.apply(each.signal)) for each in lenders]
                self._voice, self._spreads = Borrowed(levels, read.k, lenders, table, borrowing), normalisation
        self.genome = Genome(genome, held_out, int(1.5 * samples / max(1, dwell)) + read.k + 2 * borrowing.piece)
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
