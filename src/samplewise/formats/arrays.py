"""NumPy's `.npy` and `.npz` files, never with pickles."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.paths import existing

_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    NotImplementedError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_npy(path: Path) -> np.ndarray:
    """Map a `.npy` file into memory."""
    existing(path)
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except _DAMAGE as error:
        raise UserError(f"{path} is no whole .npy file of numbers ({error}); save it again with np.save") from error


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a `.npz` file by name."""
    existing(path)
    arrays, place = {}, ""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                place = f", array {name!r}"
                with archive.open(member) as file:
                    is_first_version = np.lib.format.read_magic(file) == (1, 0)
                    read_header = (
                        np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
                    )
                    shape, _, dtype = read_header(file)
                    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                        raise ValueError(f"its header claims the shape {shape}, which is more than it holds")
                    file.seek(0)
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGE as error:
        raise UserError(
            f"{path}{place}: no whole .npz file of plain arrays ({error}); save it again with np.savez"
        ) from error
    return arrays
