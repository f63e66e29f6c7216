"""Calling whole reads as a stream: overlapping windows, batched across reads, and stitched on frames."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch

from samplewise.formats.nanopore.signals import Read
from samplewise.recipes.basecaller import crf
from samplewise.recipes.basecaller.decoding import decode, phred, qualities
from samplewise.recipes.basecaller.model import CLASSES, Network
from samplewise.recipes.basecaller.normalisation import Normalisation


@dataclass(frozen=True)
class Call:
    read: Read
    bases: np.ndarray
    """In the order of the signal."""
    qualities: np.ndarray
    starts: np.ndarray
    """The sample at which each base was called."""


@dataclass
class _Unfinished:
    read: Read
    posteriors: np.ndarray
    windows_left: int


def tile(frames: int, window: int, overlap: int) -> list[tuple[int, slice]]:
    """Return each window's first frame, and the frames of the read that it supplies: up to the middle of an overlap.

    >>> tile(16, window=8, overlap=2)
    [(0, slice(0, 7, None)), (6, slice(7, 11, None)), (8, slice(11, 16, None))]
    """
    starts = [*range(0, frames - window, window - overlap), max(0, frames - window)] if frames else []
    seams = [0, *((before + window + after) // 2 for before, after in pairwise(starts)), frames]
    return [(start, slice(seams[index], seams[index + 1])) for index, start in enumerate(starts)]


@dataclass(frozen=True)
class Caller:
    """It holds a batch of windows and the few reads that they belong to, however many reads there are."""

    model: Network
    normalisation: Normalisation
    beam: int
    window: int = 1800
    overlap: int = 120
    batch: int = 32
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def calls(self, reads: Iterable[Read]) -> Iterator[Call]:
        """Yield a call for each read, in order. That of an empty or a flat read has no bases."""
        return starmap(self._decode, self.posteriors(reads))

    def posteriors(self, reads: Iterable[Read]) -> Iterator[tuple[Read, np.ndarray]]:
        """Yield each read with the probabilities [frames, 5] of all its frames.

        A CRF is decoded in its windows, and gives [frames, 2]: the base that begins there, and its state's posterior.
        """
        columns = 2 if self.model.is_crf else CLASSES
        stride = self.model.stride
        window = -(-self.window // stride)
        unfinished: deque[_Unfinished] = deque()
        queued: list[tuple[_Unfinished, np.ndarray, int, slice]] = []
        for read in reads:
            signal = self.normalisation.apply(read.signal)
            frames = -(-len(signal) // stride) if signal.any() else 0
            tiles = tile(frames, window, min(self.overlap // stride, window - 1))
            unfinished.append(entry := _Unfinished(read, np.empty((frames, columns), np.float32), len(tiles)))
            for start, kept in tiles:
                queued.append((entry, signal[start * stride : (start + window) * stride], start, kept))
                if len(queued) == self.batch:
                    self._run(queued, window * stride)
            if len(unfinished) > 2 * self.batch:  # empty reads would pile up behind a batch that never fills
                self._run(queued, window * stride)
            while unfinished and not unfinished[0].windows_left:
                yield unfinished[0].read, unfinished.popleft().posteriors
        self._run(queued, window * stride)
        yield from ((entry.read, entry.posteriors) for entry in unfinished)

    @torch.inference_mode()
    def _run(self, queued: list[tuple[_Unfinished, np.ndarray, int, slice]], samples: int) -> None:
        if not queued:
            return
        signals = torch.zeros(len(queued), samples)
        for row, (_, signal, _, _) in zip(signals.numpy(), queued, strict=True):
            row[: len(signal)] = signal
        with self.autocast():
            scores = self.model(signals.to(next(self.model.parameters())))
        if self.model.is_crf:
            paths, sureness = crf.best_calls(scores, torch.full((len(scores),), scores.shape[1], device=scores.device))
            # A state is wrong if any of its bases is.
            outputs = torch.stack([paths, sureness ** (1 / crf.state_bases(scores))], 2).cpu().numpy()
        else:
            outputs = scores.exp().cpu().numpy()
        for output, (entry, _, start, kept) in zip(outputs, queued, strict=True):
            entry.posteriors[kept] = output[kept.start - start : kept.stop - start]
            entry.windows_left -= 1
        queued.clear()

    def _decode(self, read: Read, posteriors: np.ndarray) -> Call:
        path = posteriors[:, 0].astype(np.uint8) if self.model.is_crf else decode(posteriors, self.beam)
        frames = np.flatnonzero(path)
        scores = (
            phred(np.maximum.reduceat(posteriors[:, 1], frames)) if self.model.is_crf else qualities(posteriors, path)
        )
        return Call(read, path[frames], scores, frames * self.model.stride)
