"""Documents packed into windows of one length, in a token file, and a batch made from such windows.

Two high bits of each token say whether it opens a document, and whether predicting it counts in the loss.
So one plain file holds all that a window needs, wherever it is cut.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from samplewise.integrations.huggingface import Encoded

OPENS, UNSCORED = 1 << 30, 1 << 29
_NUMBER = UNSCORED - 1
_POOL = 1000


def marked(tokens: np.ndarray, is_scored: np.ndarray, *, opens: bool) -> np.ndarray:
    values: np.ndarray = np.where(is_scored, tokens, tokens | UNSCORED)
    if opens:
        values[:1] |= OPENS | UNSCORED
    return values


def documents_in(values: np.ndarray) -> Iterator[Encoded]:
    """Undo `marked`, and leave out the padding after each document."""
    for document in np.split(values, np.flatnonzero(values & OPENS)):
        if len(scored := np.flatnonzero(document & UNSCORED == 0)):
            yield Encoded(document[: scored[-1] + 1] & _NUMBER, document[: scored[-1] + 1] & UNSCORED == 0)


class Packer:
    """Writes a `.npy` file of whole windows, and one more token, which is the last one's last target."""

    def __init__(self, file: BinaryIO, length: int, padding: int) -> None:
        self.file, self.length, self.padding = file, length, padding | UNSCORED
        self.tokens = self.scored = self.written = self.checksum = 0
        self.groups: list[str] = []
        """Of each document that was given one, in the file's order."""
        self._pool: list[tuple[np.ndarray, str | None]] = []
        self._write_header()

    def add(self, tokens: np.ndarray, *, whole: bool, group: str | None = None) -> None:
        """A `whole` document is not cut between windows if it fits in one, since an answer needs its question."""
        self.tokens += len(tokens)
        self.scored += int(np.count_nonzero(tokens & UNSCORED == 0))
        if not whole:
            self._write_documents([(tokens, group)])
            return
        self._pool.append((tokens, group))
        if len(self._pool) == _POOL:
            self._write_pool()

    def close(self) -> None:
        self._write_pool()
        self._pad(-self.written % self.length + 1)
        self.file.seek(0)
        self._write_header()  # NumPy leaves room for the length to grow

    def _write_pool(self) -> None:
        """Pack by best fit, the longest first."""
        bins: list[list[tuple[np.ndarray, str | None]]] = []
        room = np.zeros(len(self._pool), np.int64)
        for tokens, group in sorted(self._pool, key=lambda document: len(document[0]), reverse=True):
            if len(fitting := np.flatnonzero(room >= len(tokens))):
                index = int(fitting[room[fitting].argmin()])
            else:
                index = len(bins)
                bins.append([])
            bins[index].append((tokens, group))
            room[index] = (room[index] - len(tokens)) % self.length
        for documents in bins:
            self._pad(-self.written % self.length)
            self._write_documents(documents)
        self._pool = []

    def _write_documents(self, documents: list[tuple[np.ndarray, str | None]]) -> None:
        self._write(np.concatenate([tokens for tokens, _ in documents]))
        self.groups += (group for _, group in documents if group is not None)

    def _pad(self, count: int) -> None:
        self._write(np.full(count, self.padding))

    def _write(self, tokens: np.ndarray) -> None:
        content = tokens.astype("<i4").tobytes()
        self.file.write(content)
        self.written += len(tokens)
        self.checksum = zlib.crc32(content, self.checksum)

    def _write_header(self) -> None:
        np.lib.format.write_array_header_1_0(
            self.file, {"descr": "<i4", "fortran_order": False, "shape": (self.written,)}
        )


def collate(
    windows: Sequence[tuple[Tensor, Tensor]], *, separate: bool, marks_openings: bool = False
) -> dict[str, Tensor]:
    """Padding follows the real tokens of its window, where a causal model never looks, so it needs no mask."""
    inputs, targets = (torch.stack(column).long() for column in zip(*windows, strict=True))  # [windows, length]
    batch = {"input_ids": inputs & _NUMBER, "shift_labels": torch.where(targets & UNSCORED == 0, targets, -100)}
    if marks_openings:
        batch["opens"] = inputs & OPENS != 0
    if separate:
        places = torch.arange(inputs.shape[1]).expand_as(inputs)
        batch["position_ids"] = places - torch.where(inputs & OPENS != 0, places, 0).cummax(1).values
    return batch
