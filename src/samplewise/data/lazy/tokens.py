"""Windows of tokens, read one at a time from files of any size."""

import io
import operator
import re
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from samplewise.data.lazy.base import Item, Lazy
from samplewise.data.lazy.files import File, Files, concurrently, find
from samplewise.data.source import Identity, check_size
from samplewise.errors import UserError

_SAMPLE_BYTES = 16 << 10
_LLM_C_TYPES, _LLM_C_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class _TokenFile(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    header_bytes: int
    tokens: int
    checksum: int


class Tokens(Lazy):
    """Consecutive windows `(inputs, targets)` of `length` tokens, as int64, with the targets one step ahead.

    `files` is a path, a folder, a pattern, a URL, or a list of them. A `.npy` file holds one row of integers. A `.bin`
    file begins with llm.c's header, has Megatron's `.idx` beside it, or holds bare tokens of `dtype`, by default
    uint16. No window spans two files.
    """

    def __init__(self, files: Files, length: int, *, dtype: DTypeLike | None = None) -> None:
        self.length = check_size("length", length)
        self._files = concurrently(
            lambda file: _examine(file, dtype), find(files, (".npy", ".bin"), ".npy or .bin file")
        )
        self._is_remote = any(each.file.is_remote for each in self._files)
        self._starts = np.cumsum([0, *(max(0, each.tokens - 1) // self.length for each in self._files)])
        self.count = int(self._starts[-1])
        if not self.count:
            longest = max(self._files, key=lambda each: each.tokens)
            raise UserError(
                f"{longest.file} has {longest.tokens:,} tokens, and a window needs {self.length + 1:,}; "
                "give a shorter length, or more data"
            )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._window(range(self.count)[operator.index(index)])

    def identity(self) -> Identity:
        checksums = "".join(f"{each.checksum:08x}" for each in self._files)
        return {"kind": "tokens", "examples": self.count, "tokens each": self.length, "checksums": checksums}

    def file_names(self) -> list[str]:
        return [str(each.file) for each in self._files]

    def read(self, items: Sequence[Item]) -> list[Any]:
        numbers = [item.number for item in items]
        return concurrently(self._window, numbers) if self._is_remote else list(map(self._window, numbers))

    def _window(self, number: int) -> tuple[Tensor, Tensor]:
        part = int(self._starts.searchsorted(number, side="right")) - 1
        file, dtype, header_bytes, *_ = self._files[part]
        first = (number - int(self._starts[part])) * self.length
        start = header_bytes + first * dtype.itemsize
        # Not a memory map: its pages would count as this process's memory, and a file cut short would crash it.
        try:
            window = np.frombuffer(file.read(start, start + (self.length + 1) * dtype.itemsize), dtype)
        except UserError as error:
            raise UserError(f"at token {first:,}, {error}") from error
        return torch.from_numpy(window[:-1].astype(np.int64)), torch.from_numpy(window[1:].astype(np.int64))


def _examine(file: File, wanted: DTypeLike | None) -> _TokenFile:
    samples = file.samples(_SAMPLE_BYTES)
    head = samples[0]
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, header_bytes, tokens = _read_npy_header(file, head)
    elif not str(file).lower().endswith(".bin") and wanted is None:
        raise UserError(
            f"{file} is not a .npy file, and is not named .bin; if it holds bare tokens, pass their type, as in "
            "dtype='uint16', and otherwise tokenize it, and write it with numpy.save"
        )
    elif len(head) >= _LLM_C_HEADER_BYTES and (header := struct.unpack_from("<3i", head))[0] in _LLM_C_TYPES:
        dtype, header_bytes, tokens = np.dtype(_LLM_C_TYPES[header[0]]), _LLM_C_HEADER_BYTES, header[2]
    else:
        dtype, header_bytes = _type_of_bare_tokens(file, head, wanted), 0
        tokens = -(-file.size // dtype.itemsize)
    if dtype.kind not in "iu":
        raise UserError(f"{file} holds {dtype}, and tokens are whole numbers; write it in an integer type")
    if file.size != header_bytes + tokens * dtype.itemsize:
        raise UserError(
            f"{file} is damaged: it ends at token {(file.size - header_bytes) // dtype.itemsize:,}, "
            f"and should hold {tokens:,} of type {dtype}; write it again"
        )
    checksum = zlib.crc32(b"".join([f"{file.size} {dtype.str}".encode(), *samples]))
    return _TokenFile(file, dtype, header_bytes, tokens, checksum)


def _read_npy_header(file: File, head: bytes) -> tuple[np.dtype[Any], int, int]:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy parses the header as Python, and lets that parser's errors through
        raise UserError(f"{file} is damaged in its header ({error}); write it again") from error
    if len(shape) != 1:
        raise UserError(f"{file} has the shape {shape}; save the tokens as one row, with array.reshape(-1)")
    return dtype, stream.tell(), shape[0]


def _type_of_bare_tokens(file: File, head: bytes, wanted: DTypeLike | None) -> np.dtype[Any]:
    given = None if wanted is None else np.dtype(wanted)
    stated = _type_in_index(file) or (np.dtype("<i8") if _looks_wider(head, "<u4", 1) else None)
    if stated is not None and given is not None and given.itemsize != stated.itemsize:
        raise UserError(f"{file} holds tokens of type {stated}, not {given}; pass dtype='{stated}', or none")
    if given is None and stated is None and _looks_wider(head, "<u2", 8):
        raise UserError(
            f"every other token of {file} is near zero as uint16, so its tokens look wider; "
            "pass the type that it was written in, as in dtype='uint32'"
        )
    return given or stated or np.dtype("<u2")


def _type_in_index(file: File) -> np.dtype[Any] | None:
    """Megatron writes the type into NAME.idx, beside NAME.bin."""
    try:
        (index,) = find(re.sub(r"\.bin$", ".idx", file.path), (".idx",), "index")
    except (UserError, ValueError):
        return None
    head = index.read(0, min(index.size, 18))
    return np.dtype(_MEGATRON_TYPES[head[17]]) if head[:-9] == _MEGATRON_MAGIC and head[17] in _MEGATRON_TYPES else None


def _looks_wider(head: bytes, word: str, high_below: int) -> bool:
    """Say whether words of this type look like the two halves of wider tokens."""
    words = np.frombuffer(head, word, count=len(head) // (2 * np.dtype(word).itemsize) * 2)
    return len(words) >= 64 and bool(words[1::2].max() < high_below and (words[0::2] >= 8).mean() > 0.25)
