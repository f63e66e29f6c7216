"""A shard's blocks: found once, and kept in the user's cache folder."""

import hashlib
import re
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from samplewise.data.lazy.files import File
from samplewise.data.shards.arrow import ARROW_FILE, ARROW_STREAM, FILE_MAGIC, PARQUET
from samplewise.data.shards.blocks import Block, Changed, compression_of
from samplewise.data.shards.jsonl import JSONL
from samplewise.data.shards.tar import TAR
from samplewise.errors import RunError, UserError, warn
from samplewise.home import cache_folder

FORMATS = {"parquet": PARQUET, "arrow file": ARROW_FILE, "arrow stream": ARROW_STREAM, "jsonl": JSONL, "tar": TAR}
_BY_SUFFIX = {"parquet": "parquet", "pq": "parquet", "arrow": "arrow", "arrows": "arrow", "feather": "arrow"}
_BY_SUFFIX |= {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "tar": "tar", "tgz": "tar"}
_PACKED = (".gz", ".bz2", ".xz", ".zst")

SUFFIXES = (
    *(f".{suffix}" for suffix in _BY_SUFFIX if suffix != "json"),
    *(f"{plain}{packed}" for plain in (".jsonl", ".ndjson", ".json", ".tar") for packed in _PACKED),
)
"""Those of the shards in a folder. A plain .json file there is a description of the data set."""


class Index(NamedTuple):
    format: str
    blocks: NDArray[np.int64]
    """A row for each `Block`."""

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.blocks.astype("<i8").tobytes())


def index_of(file: File) -> Index:
    if not file.stamp:
        return _scanned(file)
    path = _cache_path(file)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if (index := _cached(path)) is None:  # of several workers, one scans the file and the others wait
                stack.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            _warn_of_no_cache(path, error)
            return _scanned(file)
        if index is None and (index := _cached(path)) is None:
            index = _scanned(file)
            try:
                np.savez(path, format=index.format, blocks=index.blocks)
            except OSError as error:
                _warn_of_no_cache(path, error)
        return index


def damage(file: File, first: int, last: int | None, error: Exception) -> UserError:
    """Word a decoder's complaint about these rows, counted from 0. Without `last`, they reach to the file's end."""
    end = "its end" if last is None else f"{last + 1:,}"
    rows = f"row {end}" if first == last else f"rows {first + 1:,} to {end}"
    if isinstance(error, Changed):
        with suppress(OSError):
            _cache_path(file).unlink()
        return UserError(f"{file} has changed since it was indexed, in {rows}; restore the file")
    return UserError(f"{file} cannot be read in {rows}: {str(error).strip()}; write the file again, or leave it out")


def _scanned(file: File) -> Index:
    name, blocks, rows = _format_of(file), [], 0
    try:
        for block in FORMATS[name].scan(file):
            blocks += [block] if block.rows else []
            rows += block.rows
    except (UserError, RunError, MemoryError):
        raise
    except Exception as error:
        raise damage(file, rows, None, error) from error
    return Index(name, np.array(blocks, dtype=np.int64).reshape(-1, len(Block._fields)))


def _format_of(file: File) -> str:
    name = str(file).lower()
    is_packed = name.endswith(_PACKED)
    kind = _BY_SUFFIX.get((re.sub(r"\.\w+$", "", name) if is_packed else name).rpartition(".")[2])
    if kind is None or (is_packed and kind in ("parquet", "arrow")):
        raise UserError(
            f"{file} is not a shard; give .parquet, .arrow, .jsonl or .tar files, the last two maybe compressed"
        )
    if is_packed and compression_of(file) is None:
        raise UserError(f"{file} needs a package for its compression; pip install backports.zstd")
    if kind == "arrow":
        return "arrow file" if file.read(0, min(file.size, len(FILE_MAGIC))) == FILE_MAGIC else "arrow stream"
    return kind


def _cache_path(file: File) -> Path:
    folder = cache_folder("shards")
    return folder / f"{hashlib.sha256(ascii((str(file), file.size, file.stamp)).encode()).hexdigest()[:32]}.npz"


def _cached(path: Path) -> Index | None:
    # The archive's own checksums reveal one that is half written.
    with suppress(Exception), path.open("rb") as stream, np.load(stream, allow_pickle=False) as saved:
        return Index(str(saved["format"]), saved["blocks"])
    return None


def _warn_of_no_cache(path: Path, error: OSError) -> None:
    warn(
        f"the shards' index cannot be kept in {path.parent} ({error.strerror}), so each start reads them again; "
        "set XDG_CACHE_HOME to a folder that can be written"
    )
