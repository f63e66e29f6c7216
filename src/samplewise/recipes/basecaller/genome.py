"""The sequence that the simulator draws from, without the places that held-out reads cover."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

import samplewise as sw
from samplewise.formats.nanopore.sequences import kmer_numbers, read_fasta, reverse_complement

MATCH = 24
MARGIN = 500
_BASES_AT_ONCE = 1 << 22


class Genome:
    """Places are found by their sequence, so no coordinates are needed, and repeats of them are left out too.

    Wherever `MATCH` bases in a row occur in a held-out sequence, on either strand, they and `MARGIN` more at each side
    are left out. So are unknown bases.
    """

    def __init__(self, path: Path, held_out: Iterable[np.ndarray], draw_length: int) -> None:
        gap = np.zeros(1, np.uint8)
        records = read_fasta(path).values()
        self._bases = np.concatenate([gap, *(part for record in records for part in (record, gap))])
        self._draw_length = draw_length
        known = np.count_nonzero(self._bases)
        for place in _matches(self._bases, held_out):
            self._bases[max(0, place - MARGIN) : place + MATCH + MARGIN] = 0
        self.left_out = int(known - np.count_nonzero(self._bases))

        starts, ends = np.flatnonzero(np.diff(self._bases > 0)).reshape(-1, 2).T + 1
        is_long = ends - starts >= draw_length
        if not is_long.any():
            raise sw.UserError(
                f"{path} has no {draw_length} known bases in a row outside what the validation and test reads cover "
                f"({self.left_out:,} bases); give a larger --genome, or --simulated 0"
            )
        self.usable = int((ends - starts)[is_long].sum())
        self._starts = starts[is_long]
        self._draws_before = np.cumsum([0, *(ends - starts - draw_length + 1)[is_long]])

    def draw(self) -> np.ndarray:
        """Return the bases at a random place, on a random strand."""
        number = np.random.randint(self._draws_before[-1], dtype=np.int64)
        stretch = np.searchsorted(self._draws_before, number, "right") - 1
        start = self._starts[stretch] + number - self._draws_before[stretch]
        bases = self._bases[start : start + self._draw_length]
        return reverse_complement(bases) if np.random.randint(2) else bases


def _matches(bases: np.ndarray, held_out: Iterable[np.ndarray]) -> list[int]:
    numbers = [kmer_numbers(strand, MATCH) for each in held_out for strand in (each, reverse_complement(each))]
    wanted = np.unique(np.concatenate([[4**MATCH], *numbers]))
    places: list[int] = []
    for first in range(0, len(bases), _BASES_AT_ONCE):
        present = kmer_numbers(bases[first : first + _BASES_AT_ONCE + MATCH - 1], MATCH)
        places += (first + np.flatnonzero(wanted[np.searchsorted(wanted, present)] == present)).tolist()
    return places
