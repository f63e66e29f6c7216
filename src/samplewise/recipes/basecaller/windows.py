"""Training examples: windows of normalised signal, each with its bases."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from samplewise.formats.nanopore.bonito import Chunks
from samplewise.formats.nanopore.chiron import LabelledRead
from samplewise.formats.spool import Spool
from samplewise.recipes.basecaller.normalisation import Normalisation

Window = tuple[np.ndarray, np.ndarray]
"""Samples and bases."""


class Windows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Window: ...


class Batch(NamedTuple):
    signal: Tensor
    samples: Tensor
    bases: Tensor
    lengths: Tensor


def cut(signal: np.ndarray, bases: np.ndarray, edges: np.ndarray, first: int, samples: int) -> Window:
    """Return the whole bases from `first` on that fit in `samples`. A stall longer than that is cut short."""
    start = edges[first]
    end = max(first + 1, int(np.searchsorted(edges, start + samples, "right")) - 1)
    return signal[start : min(edges[end], start + samples)], bases[first:end]


class ReadWindows:
    """Each read is divided into slots of a window's length. A window begins at the first base of its slot, or if
    `fresh`, at one drawn anew each time."""

    def __init__(
        self, reads: Sequence[LabelledRead], samples: int, normalisation: Normalisation, *, fresh: bool
    ) -> None:
        self._reads, self._samples, self._fresh = reads, samples, fresh
        with Spool(np.float32) as spool:
            places = [spool.add(normalisation.apply(read.signal)) for read in reads]
            signals = spool.mapped()
        self._signals = [signals[place] for place in places]
        slots = []
        for number, read in enumerate(reads):
            firsts = np.unique((read.edges[:-1] - read.edges[0]) // samples, return_index=True)[1]
            slots.append(np.stack([np.full_like(firsts, number), firsts, [*firsts[1:], len(read.bases)]], axis=1))
        self._slots = np.concatenate(slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> Window:
        number, first, end = self._slots[index]
        read = self._reads[number]
        first = np.random.randint(first, end) if self._fresh else first
        return cut(self._signals[number], read.bases, read.edges, first, self._samples)


def windows_of(
    part: Chunks | Sequence[LabelledRead], samples: int, normalisation: Normalisation, *, fresh: bool
) -> Windows:
    return part if isinstance(part, Chunks) else ReadWindows(part, samples, normalisation, fresh=fresh)


class Pad:
    """Pads each signal to one fixed length, so that what the network sees of a window ignores the rest of its batch."""

    def __init__(self, samples: int) -> None:
        self._samples = samples

    def __call__(self, windows: Sequence[Window]) -> Batch:
        signals, labels = zip(*windows, strict=True)
        samples, lengths = [len(each) for each in signals], [len(each) for each in labels]
        batch = Batch(
            torch.zeros(len(windows), self._samples),
            torch.tensor(samples),
            torch.zeros(len(windows), max(1, *lengths), dtype=torch.long),
            torch.tensor(lengths),
        )
        batch.signal.numpy()[np.arange(self._samples) < np.c_[samples]] = np.concatenate(signals)
        batch.bases.numpy()[np.arange(batch.bases.shape[1]) < np.c_[lengths]] = np.concatenate(labels)
        return batch


def frames_needed(bases: Tensor, lengths: Tensor) -> Tensor:
    """CTC spends a frame on each base, and a blank between two that are alike.

    >>> frames_needed(torch.tensor([[1, 1, 2, 0, 0]]), torch.tensor([3])).tolist()
    [4]
    """
    is_real = torch.arange(1, bases.shape[1], device=bases.device) < lengths[:, None]
    return lengths + ((bases[:, 1:] == bases[:, :-1]) & is_real).sum(1)
