"""Bonito's training folders: normalised chunks of signal, and the bases of each."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.arrays import read_npy

_ROWS_AT_ONCE = 10_000


def holds_chunks(folder: Path) -> bool:
    return (folder / "chunks.npy").is_file()


class Chunks:
    """The arrays stay on disk. A chunk's signal is checked when it is read, and all the labels at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._signals = _array(folder / "chunks.npy", "f", "[chunks, samples] of normalised floats", axes=2)
        self._bases = _array(folder / "references.npy", "iu", "[chunks, bases] of integers", axes=2)
        self._lengths = _array(folder / "reference_lengths.npy", "iu", "[chunks] of integers", axes=1)
        self.samples: int = self._signals.shape[1]
        counts = [len(self._signals), len(self._bases), len(self._lengths)]
        if len(set(counts)) > 1:
            raise UserError(
                f"{folder}: chunks.npy, references.npy and reference_lengths.npy have {counts} rows; "
                "take all three from the same set"
            )
        for first, bases, lengths in self.label_blocks():
            is_base = (bases >= 1) & (bases <= 4)
            is_wrong = (is_base & (np.arange(bases.shape[1]) < lengths[:, None])).sum(1) != lengths
            if is_wrong.any():
                raise UserError(
                    f"{folder / 'references.npy'}, row {first + is_wrong.argmax()}: it does not begin with the "
                    f"{lengths[is_wrong.argmax()]} bases that reference_lengths.npy claims; write A, C, G, T as 1 to 4"
                )

    def __len__(self) -> int:
        return len(self._signals)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        signal = np.array(self._signals[index], np.float32)
        if not np.isfinite(signal).all():
            raise UserError(f"{self.folder / 'chunks.npy'}, row {index}: a sample is not finite; remove this chunk")
        return signal, np.array(self._bases[index, : self._lengths[index]], np.uint8)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A loader process maps the files again, where it would otherwise be sent a copy."""
        return Chunks, (self.folder,)

    def label_blocks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the number of a first row, and the padded bases and lengths of some rows from there."""
        for first in range(0, len(self), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            yield first, np.asarray(self._bases[rows]), np.array(self._lengths[rows], np.int64)


def _array(path: Path, kinds: str, wanted: str, *, axes: int) -> np.ndarray:
    array = read_npy(path)
    if array.ndim != axes or array.dtype.kind not in kinds or not array.size:
        raise UserError(f"{path} holds {list(array.shape)} of {array.dtype}; save it as {wanted}")
    return array
