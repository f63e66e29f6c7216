"""What all formats of shard share: a file is a row of blocks, each of which can be read by itself."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import fsspec.compression
import fsspec.utils

from samplewise.data.lazy.files import File
from samplewise.errors import UserError

BLOCK_BYTES = 256 << 10
"""The least size of a block. The order of the rows follows from it, so it is part of the stored format."""

_READ_BYTES, _KEPT_BYTES, _MOST_UNPACKED_BYTES = 4 << 20, 256 << 20, 4 << 30


class Block(NamedTuple):
    rows: int
    start: int
    stop: int
    """Where it lies, in the format's own unit: bytes, row groups or record batches."""
    size: int
    """About how many bytes it takes in memory."""
    checksum: int


Rows = Callable[[int], dict[str, Any]]
"""A block in memory. It decodes a row, given its number within the block."""


class Format(NamedTuple):
    scan: Callable[[File], Iterator[Block]]
    load: Callable[[File, Block, Sequence[str] | None], Rows]


class Changed(Exception):
    """A block is not what it was when its file was indexed."""


class _Ranges(io.RawIOBase):
    """A file object whose reads are retried."""

    def __init__(self, file: File) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._file.size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._place, min(self._file.size, self._place + len(buffer)))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


def opened(file: File, *, reads_ahead: bool) -> IO[bytes]:
    return io.BufferedReader(_Ranges(file), _READ_BYTES if reads_ahead else 1)


def compression_of(file: File) -> str | None:
    compression: str | None = fsspec.utils.infer_compression(str(file).replace(".tgz", ".tar.gz"))
    return compression


def unpacked(file: File) -> bytes:
    """Return all that a compressed file holds. It cannot be entered in the middle, so it is a single block."""
    contents, size = io.BytesIO(), 0
    # A large one is measured before it is kept, so that one past the limit is refused while there is memory left.
    for piece in _pieces(file):
        if (size := size + len(piece)) > _MOST_UNPACKED_BYTES:
            raise UserError(
                f"{file} unpacks to more than {_MOST_UNPACKED_BYTES >> 30} GB, and a compressed shard is held in "
                "memory whole; unpack it, or split it"
            )
        if size <= _KEPT_BYTES:
            contents.write(piece)
    if size > _KEPT_BYTES:
        contents.seek(0)
        contents.writelines(_pieces(file))
    return contents.getvalue()


def _pieces(file: File) -> Iterator[bytes]:
    with fsspec.compression.compr[compression_of(file)](opened(file, reads_ahead=True), mode="rb") as stream:
        yield from iter(lambda: stream.read(_READ_BYTES), b"")


def bytes_of(file: File, block: Block) -> bytes:
    return unpacked(file) if compression_of(file) else file.read(block.start, block.stop)
