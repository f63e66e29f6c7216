"""NumPy's `.npy` and `.npz` files, never with pickles."""

import errno
import lzma
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from samplewise.errors import UserError
from samplewise.formats.kinds import ZIP, misnamed
from samplewise.formats.limits import check_unpacked
from samplewise.formats.paths import existing

_BLOCK = 1 << 24
_ROWS_BLOCK = 1 << 20
# NumPy parses a header as Python source, and zipfile passes on the errors of its codecs.
_DAMAGE = (
    *(ValueError, TypeError, EOFError, SyntaxError, RuntimeError, OverflowError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def read_npy(path: Path) -> np.ndarray:
    """Map a `.npy` file into memory."""
    existing(path)
    try:
        return npy.open_memmap(path, mode="r")
    except _DAMAGE as error:
        raise misnamed(path, "a NumPy array", "save the array with np.save") or UserError(
            f"{path} is not a complete .npy file of numbers ({error}); save it again with np.save"
        ) from error


def read_npz(path: Path, *, mapped: bool = False) -> dict[str, np.ndarray]:
    """Return the arrays of a `.npz` file by name. If `mapped`, they lie in temporary files, and not in memory."""
    existing(path)
    arrays, place = {}, ""
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked(path, sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                place = f", array {name!r}"
                with archive.open(member) as file:
                    arrays[name] = _unpack(file, mapped)
    except UserError:
        raise
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: an offset is damaged
            raise
        raise misnamed(path, ZIP, "save the arrays with np.savez") or UserError(
            f"{path}{place}: not a complete .npz file of plain arrays ({error}); save it again with np.savez"
        ) from error
    return arrays


def mapped_rows(blocks: Iterable[np.ndarray], dtype: DTypeLike, shape: Sequence[int] = ()) -> np.ndarray:
    """Join blocks of rows of `shape` in a temporary file, and map it, so that memory holds one block at a time."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r+").reshape(-1, *shape) if file.tell() else np.empty((0, *shape), dtype)


def in_blocks(array: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield an array's `rows`, or all of them, a megabyte at a time."""
    step = max(1, _ROWS_BLOCK // max(1, array[:1].nbytes))
    for start in range(0, len(array if rows is None else rows), step):
        if rows is None:
            yield array[start : start + step]
        elif (np.diff(some := rows[start : start + step]) == 1).all():  # a slice copies nothing
            yield array[some[0] : some[-1] + 1]
        else:
            yield array[some]


def read_at_most(file: IO[bytes] | BufferedIOBase, count: int) -> bytearray:
    """Read in blocks, so that a header's `count` cannot make us allocate more than the file holds."""
    content = bytearray()
    while len(content) < count and (block := file.read(min(_BLOCK, count - len(content)))):
        content += block
    return content


def _unpack(file: IO[bytes], mapped: bool) -> np.ndarray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and loading those could run code")
    size = math.prod(shape) * dtype.itemsize
    # Asking for one byte more reaches the member's end, where its checksum is tested.
    content = _spooled(file) if mapped and size else read_at_most(file, size + 1)
    if len(content) != size:
        raise ValueError(f"its header claims the shape {shape}, which is not what it holds")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


def _spooled(file: IO[bytes]) -> memoryview:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        return np.memmap(copy, np.uint8, "r").data if copy.tell() else memoryview(b"")
