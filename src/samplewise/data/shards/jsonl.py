"""JSON Lines: an object per line."""

import codecs
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from samplewise.data.lazy.files import File
from samplewise.data.shards.blocks import (
    BLOCK_BYTES,
    Block,
    Changed,
    Format,
    Rows,
    bytes_of,
    compression_of,
    opened,
    unpacked,
)

_LONGEST_LINE = 256 << 20


def _scan(file: File) -> Iterator[Block]:
    stream, start = opened(file, reads_ahead=True), 0
    pieces = (
        [unpacked(file)]
        if compression_of(file)
        else iter(lambda: stream.read(BLOCK_BYTES) + _rest_of_line(stream), b"")
    )
    for piece in pieces:
        lines = _lines(piece)
        if lines and not start:
            _parsed(lines[0])  # another kind of file is named before training begins
        yield Block(len(lines), start, start + len(piece), len(piece), zlib.crc32(piece))
        start += len(piece)


def _rest_of_line(stream: IO[bytes]) -> bytes:
    if len(rest := stream.readline(_LONGEST_LINE)) == _LONGEST_LINE:
        raise ValueError(f"a line is longer than {_LONGEST_LINE >> 20} MB, so this is not a JSON object per line")
    return rest


def _load(file: File, block: Block, columns: Sequence[str] | None) -> Rows:
    piece = bytes_of(file, block)
    if zlib.crc32(piece) != block.checksum:
        raise Changed
    lines = _lines(piece)
    return lambda row: _parsed(lines[row])


def _lines(piece: bytes) -> list[bytes]:
    return [line for line in piece.removeprefix(codecs.BOM_UTF8).split(b"\n") if line and not line.isspace()]


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line.decode().removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise ValueError(f"its line is no JSON object: {error.msg}, at column {error.colno}") from None
    if not isinstance(row, dict):
        raise ValueError(f"its line is a {type(row).__name__}, not a JSON object")
    return row


JSONL = Format(_scan, _load)
