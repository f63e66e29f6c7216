"""The formats that pyarrow reads: Parquet, Arrow files, and the Arrow streams that `datasets` saves."""

import bisect
import functools
import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from samplewise.data.lazy.files import File
from samplewise.data.shards.blocks import BLOCK_BYTES, Block, Changed, Format, Rows, opened
from samplewise.errors import require

FILE_MAGIC = b"ARROW1"
_ROWS_AT_ONCE, _MOST_GROWTH, _PIECE_BYTES, _FOOTER_BYTES = 256, 3, 128 << 10, 16 << 20


def _scan_parquet(file: File) -> Iterator[Block]:
    footer = _footer_of(file)
    metadata = _metadata_in(footer)
    # The footer tells where the rows are, so the pages are only sampled. A load checks the footer's half again.
    checksum = zlib.crc32(b"".join(file.samples(BLOCK_BYTES))) // 2 << 32 | zlib.crc32(footer)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    blocks = (Block(each.num_rows, place, place + 1, each.total_byte_size, 0) for place, each in enumerate(groups))
    return (block._replace(checksum=checksum) for block in _joined(blocks))


def _load_parquet(file: File, block: Block, columns: Sequence[str] | None) -> Rows:
    checksum, metadata = _footers.of(file)
    if checksum != block.checksum % 2**32:
        raise Changed
    reader = require("pyarrow.parquet", extra="tables").ParquetFile(
        opened(file, reads_ahead=False), metadata=metadata, pre_buffer=False, page_checksum_verification=True
    )
    present = columns and [name for name in columns if name in reader.schema_arrow.names]
    wanted = present if present == columns else None  # all of them, for the message that names the missing one
    batches = reader.iter_batches(_ROWS_AT_ONCE, range(block.start, block.stop), wanted, use_threads=False)
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        # A block's size is that of Parquet's encoding, in which padding takes no room. A window has to fit its size.
        if (size := size + batch.nbytes) > _MOST_GROWTH * block.size:
            return _packed_rows(chain((held.pop(0) for _ in range(len(held))), batches), block, columns)
    return _rows_of(require("pyarrow", extra="tables").Table.from_batches(held), block, columns)


def _packed_rows(batches: Iterable[Any], block: Block, columns: Sequence[str] | None) -> Rows:
    """Hold the rows in small compressed pieces, and unpack one for each row that is asked for."""
    pyarrow, starts, pieces = require("pyarrow", extra="tables"), [0], []
    options = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    for batch in batches:
        step = max(1, _PIECE_BYTES * batch.num_rows // max(1, batch.nbytes))
        for start in range(0, batch.num_rows, step):
            sink, piece = io.BytesIO(), batch.slice(start, step)
            with pyarrow.ipc.new_stream(sink, batch.schema, options=options) as writer:
                writer.write_batch(piece)
            pieces.append(sink.getvalue())
            starts.append(starts[-1] + piece.num_rows)
    if starts[-1] != block.rows:
        raise Changed

    @functools.lru_cache(maxsize=1)
    def unpacked(number: int) -> Rows:
        table = pyarrow.ipc.open_stream(
            pieces[number], options=pyarrow.ipc.IpcReadOptions(use_threads=False)
        ).read_all()
        return _rows_of(table, block._replace(rows=table.num_rows), columns)

    return lambda row: unpacked(number := bisect.bisect(starts, row) - 1)(row - starts[number])


class _Footers:
    """The footers that were read last. One may be larger than a block, so it is not read for each."""

    def __init__(self) -> None:
        self._known: dict[tuple[File, object], tuple[int, Any]] = {}

    def of(self, file: File) -> tuple[int, Any]:
        """Return the footer's checksum and metadata. A file that is written again has another time, or another end."""
        key = (
            file,
            file.read(max(0, file.size - 256), file.size) if file.is_remote else Path(file.path).stat().st_mtime_ns,
        )
        if (found := self._known.get(key)) is None:
            found = zlib.crc32(footer := _footer_of(file)), _metadata_in(footer)
            known = [*self._known.items(), (key, found)]
            while len(known) > 1 and sum(metadata.serialized_size for _, (_, metadata) in known) > _FOOTER_BYTES:
                del known[0]
            self._known = dict(known)
        return found


_footers = _Footers()


def _footer_of(file: File) -> bytes:
    tail = file.read(max(0, file.size - 8), file.size)
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] != b"PAR1" or length > file.size:
        raise ValueError("it does not end as a Parquet file does, so it may be cut short")
    return file.read(file.size - length, file.size)


def _metadata_in(footer: bytes) -> Any:
    reader = require("pyarrow", extra="tables").BufferReader(b"PAR1" + footer)
    return require("pyarrow.parquet", extra="tables").read_metadata(reader)


def _scan_file(file: File) -> Iterator[Block]:
    reader = _file_reader(file)
    batches = map(reader.get_batch, range(reader.num_record_batches))
    return _joined(_block_of(batch, place, place + 1) for place, batch in enumerate(batches))


def _load_file(file: File, block: Block, columns: Sequence[str] | None) -> Rows:
    return _checked_rows(list(map(_file_reader(file).get_batch, range(block.start, block.stop))), block, columns)


def _file_reader(file: File) -> Any:
    pyarrow = require("pyarrow", extra="tables")
    return pyarrow.ipc.open_file(opened(file, reads_ahead=False), options=pyarrow.ipc.IpcReadOptions(use_threads=False))


def _scan_stream(file: File) -> Iterator[Block]:
    pyarrow, stream = require("pyarrow", extra="tables"), opened(file, reads_ahead=True)
    reader = pyarrow.ipc.open_stream(stream)
    start = stream.tell()

    def blocks() -> Iterator[Block]:
        nonlocal start
        for batch in reader:
            stop = stream.tell()
            yield _block_of(batch, start, stop)
            start = stop

    # A dictionary is sent once, for all the batches after it, so such a stream can only be read whole.
    return _joined(blocks(), least=float("inf") if "dictionary<" in reader.schema.to_string() else BLOCK_BYTES)


def _load_stream(file: File, block: Block, columns: Sequence[str] | None) -> Rows:
    pyarrow, stream = require("pyarrow", extra="tables"), opened(file, reads_ahead=False)
    pyarrow.ipc.read_message(stream)
    messages = file.read(0, stream.tell()) + file.read(block.start, block.stop)
    return _checked_rows(list(pyarrow.ipc.open_stream(messages)), block, columns)


def _block_of(batch: Any, start: int, stop: int) -> Block:
    batch.validate(full=True)  # Arrow's buffers are used as they are, so a wrong offset would crash the process
    checksum = size = 0
    for column in batch.columns:
        for buffer in filter(None, column.buffers()):
            checksum, size = zlib.crc32(buffer, checksum), size + buffer.size
    return Block(batch.num_rows, start, stop, size, checksum)


def _checked_rows(batches: list[Any], block: Block, columns: Sequence[str] | None) -> Rows:
    found = list(_joined((_block_of(batch, 0, 0) for batch in batches), least=float("inf")))
    if [each.checksum for each in found] != [block.checksum]:
        raise Changed
    return _rows_of(require("pyarrow", extra="tables").Table.from_batches(batches), block, columns)


def _joined(blocks: Iterable[Block], least: float = BLOCK_BYTES) -> Iterator[Block]:
    """Join consecutive blocks until they have `least` bytes."""
    joined = None
    for block in blocks:
        if joined is not None:
            checksum = zlib.crc32(block.checksum.to_bytes(4), joined.checksum)
            block = Block(joined.rows + block.rows, joined.start, block.stop, joined.size + block.size, checksum)
        joined = block
        if joined.size >= least:
            yield joined
            joined = None
    yield from [] if joined is None else [joined]


def _rows_of(table: Any, block: Block, columns: Sequence[str] | None) -> Rows:
    if table.num_rows != block.rows:
        raise ValueError(f"it has {table.num_rows:,} rows there, and should have {block.rows:,}")
    if columns is not None and set(columns) <= set(table.column_names):
        table = table.select(columns)
    cells = list(zip(table.column_names, map(_cells_of, table.combine_chunks().columns), strict=True))
    return lambda row: {name: cell(row) for name, cell in cells}


def _cells_of(column: Any) -> Callable[[int], Any]:
    """Lists of numbers go through NumPy, which converts them many times faster than Arrow's scalars do."""
    types = require("pyarrow", extra="tables").types
    if column.num_chunks == 1:
        column = column.chunk(0)
        if (types.is_list(column.type) or types.is_large_list(column.type)) and not column.null_count:
            values = column.values
            if (types.is_integer(values.type) or types.is_floating(values.type)) and not values.null_count:
                numbers, offsets = values.to_numpy(), column.offsets.to_numpy()
                return lambda row: numbers[offsets[row] : offsets[row + 1]].tolist()
    return lambda row: column[row].as_py()


PARQUET = Format(_scan_parquet, _load_parquet)
ARROW_FILE = Format(_scan_file, _load_file)
ARROW_STREAM = Format(_scan_stream, _load_stream)
