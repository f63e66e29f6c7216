"""Knowing data by their content, wherever they lie.

The hash is XXH3, which keeps up with memory. It tells honest changes apart, and is no defence against forged ones.
Runs store these values, so the bytes that are hashed for each type must never change.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

_BLOCK = 1 << 22


def new() -> xxhash.xxh3_128:
    """Return an empty hash, with `update` and `hexdigest` as in `hashlib`."""
    return xxhash.xxh3_128()


def digest(*values: Any) -> str:
    """Return 32 hexadecimal digits that change whenever the content of `values` does.

    A value is text, bytes, a number, an array, a tensor, or a mapping or iterable of such. A `Path` stands for the
    bytes of its file, or for the names and bytes of the files in its folder, without the hidden ones. Files, mapped
    arrays and generators are read in blocks.

    >>> digest("ab", "c") == digest("ab", "c") != digest("a", "bc")
    True
    """
    hashed = new()
    for piece in _pieces(values):
        hashed.update(piece)
    return hashed.hexdigest()


def key(example: Any) -> int:
    """Return a 64-bit hash of one example, which may be anything that `digest` takes."""
    if isinstance(example, str):
        return xxhash.xxh3_64_intdigest(_encoded(example))
    hashed = xxhash.xxh3_64()
    for piece in _pieces(example):
        hashed.update(piece)
    return hashed.intdigest()


def keys(examples: Iterable[Any]) -> np.ndarray:
    """Return a 64-bit hash of each example. An array of numbers has an example in each row."""
    if isinstance(examples, np.ndarray) and _holds_numbers(examples) and examples.size:
        rows: Iterator[Any] = (block.reshape(len(block), -1) for block in _blocks(examples))
        return np.concatenate([np.fromiter(map(xxhash.xxh3_64_intdigest, each), np.uint64, len(each)) for each in rows])
    return np.fromiter(map(key, examples), np.uint64)


def spelling(name: str) -> str:
    """Return what the ways of typing one name have in common. One gap makes pandas write a column's 12 as 12.0.

    >>> spelling(" Site  A.") == spelling("site a"), spelling("12.0") == spelling("12")
    (True, True)
    """
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^(-?\d+)\.0$", r"\1", plain).rstrip(". ") or plain


def _pieces(value: Any) -> Iterator[Any]:
    """Yield the bytes of a value. Each begins with its type and says where it ends, so no two values run together."""
    if isinstance(value, str):
        value = _encoded(value)
    if isinstance(value, bytes | bytearray):
        yield b"bytes %d:" % len(value)
        yield value
    elif isinstance(value, np.generic):
        yield from _pieces(value.item())
    elif value is None or isinstance(value, int | float):
        yield f"{value!r};".encode()
    elif isinstance(value, Path):
        yield from _pieces(_contents(value)) if value.is_dir() else _file(value)
    elif isinstance(value, np.ndarray):
        if _holds_numbers(value):
            yield f"array {value.dtype.name} {value.shape}:".encode()
            yield from (block.reshape(-1).view(np.uint8).data for block in _blocks(np.atleast_1d(value)))
        else:
            yield from _pieces(value.tolist())
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # readers never import torch
        yield f"tensor {value.dtype} {tuple(value.shape)}:".encode()
        flat = value.detach().cpu().contiguous().reshape(-1)
        yield flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, Iterable):
        yield b"["
        for item in sorted(value, key=digest) if isinstance(value, set | frozenset) else value:
            yield from _pieces(item)
        yield b"]"
    else:
        raise TypeError(f"a {type(value).__name__} has no digest; give its texts, numbers, arrays or files")


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _holds_numbers(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufc"


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield some rows at a time, in one layout and byte order however the array is stored."""
    rows = max(1, _BLOCK * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), rows):
        yield np.ascontiguousarray(array[start : start + rows], array.dtype.newbyteorder("<"))


def _file(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        file.seek(0)
        yield b"bytes %d:" % size
        while block := file.read(min(size, _BLOCK)):
            yield block


def _contents(folder: Path) -> dict[str, Path]:
    """macOS stores the accents of a name apart from their letters. A link back to a folder above adds nothing."""
    above = {each.resolve() for each in (folder, *folder.absolute().parents)}
    return {
        unicodedata.normalize("NFC", path.name): path
        for path in folder.iterdir()
        if not path.name.startswith(".") and (path.is_file() or (path.is_dir() and path.resolve() not in above))
    }
