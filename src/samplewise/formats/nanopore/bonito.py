"""Bonito's training folders: normalised chunks of signal, and the bases of each."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samplewise import digests
from samplewise.errors import UserError
from samplewise.formats.arrays import in_blocks, read_npy
from samplewise.formats.bad_items import BadItems
from samplewise.formats.paths import entries
from samplewise.formats.tables.records import find_header, read_records
from samplewise.formats.tables.rows import open_table

READS_PER_HELD_OUT = 20
_ROWS_AT_ONCE = 1000
_READ_ID = {"read_id": ("read_id",)}


def holds_chunks(folder: Path) -> bool:
    return (folder / "chunks.npy").is_file()


class Chunks:
    """The `rows` of a folder's arrays, which stay on disk. Without `rows`, all are checked, and the good ones kept."""

    def __init__(self, folder: Path, rows: np.ndarray | None = None) -> None:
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
        self._rows = self._good_rows() if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        row = self._rows[index]
        return np.array(self._signals[row], np.float32), np.array(self._bases[row, : self._lengths[row]], np.uint8)

    def __reduce__(self) -> tuple[type, tuple[Path, np.ndarray]]:
        """A loader process maps the files again, where it would otherwise be sent a copy."""
        return Chunks, (self.folder, self._rows)

    def label_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the padded bases and the lengths, some rows at a time."""
        for first in range(0, len(self), _ROWS_AT_ONCE):
            rows = self._rows[first : first + _ROWS_AT_ONCE]
            yield np.asarray(self._bases[rows]), np.array(self._lengths[rows], np.int64)

    def usual_length(self) -> float:
        """Return the mean number of bases in the first 10,000 chunks."""
        return float(np.array(self._lengths[self._rows[:10_000]], np.int64).mean())

    def subset(self, chosen: np.ndarray) -> "Chunks":
        return Chunks(self.folder, self._rows[chosen])

    def keys(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint64), *map(digests.keys, in_blocks(self._signals, self._rows))])

    def read_ids(self) -> list[str] | None:
        """Return each chunk's read, if known. `--save-ctc` writes a summary with a row per chunk, in their order."""
        for path in entries(self.folder):
            if path.name.lower().endswith("summary.tsv") and find_header(open_table(path), _READ_ID, _READ_ID):
                records = read_records(path, _READ_ID, required=_READ_ID, bad=BadItems("rows"))
                # A chunk is named READ:NUMBER:COUNT.
                ids = [record.values["read_id"].partition(":")[0] for record in records]
                if len(ids) == len(self._signals):
                    return [ids[row] for row in self._rows]
        return None

    def _good_rows(self) -> np.ndarray:
        bad, is_good = BadItems("chunks"), np.ones(len(self._signals), bool)
        for first in range(0, len(is_good), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            bases, lengths = np.asarray(self._bases[rows]), np.array(self._lengths[rows], np.int64)
            is_base = (bases >= 1) & (bases <= 4) & (np.arange(bases.shape[1]) < lengths[:, None])
            is_spelled = is_base.sum(1) == lengths
            is_good[rows] = is_spelled & np.isfinite(self._signals[rows]).all(1)
            for row in np.flatnonzero(~is_good[rows]):
                bad.add(
                    f"{self.folder / 'chunks.npy'}, row {first + row}: a sample is not finite; remove this chunk"
                    if is_spelled[row]
                    else f"{self.folder / 'references.npy'}, row {first + row}: it does not begin with the "
                    f"{lengths[row]} bases that reference_lengths.npy claims; write A, C, G, T as 1 to 4"
                )
        bad.settle(len(is_good))
        return np.flatnonzero(is_good)


def _array(path: Path, kinds: str, wanted: str, *, axes: int) -> np.ndarray:
    array = read_npy(path)
    if array.ndim != axes or array.dtype.kind not in kinds or not array.size:
        raise UserError(f"{path} holds {list(array.shape)} of {array.dtype}; save it as {wanted}")
    return array
