"""Calling a file in the wrong format what it is."""

from pathlib import Path

import filetype

from samplewise.errors import UserError

HEAD = 8192
"""The bytes that show a file's kind."""
PARQUET, EXCEL, ZIP = "a Parquet table", "an Excel workbook", "a ZIP archive"
LFS_POINTER, WEB_PAGE = "a Git LFS pointer", "a web page"
LFS_SIGNATURE = b"version https://git-lfs"

# What filetype does not know: the formats of data science, and what a failed download leaves.
_SIGNATURES: dict[bytes | tuple[bytes, ...], str] = {
    b"PAR1": PARQUET,
    b"ARROW1": "an Arrow table",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
    (b"CDF\x01", b"CDF\x02"): "a NetCDF file",
    b"\x8bPOD": "a POD5 file",
    b"\x0e\x03\x13\x01": "an HDF4 file",
    b"BAM\x01": "a BAM file",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"): "a Python pickle",
    b"\xd0\xcf\x11\xe0": "an old Office file (.xls or .doc)",
    LFS_SIGNATURE: LFS_POINTER,
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): WEB_PAGE,
}
_NAMES = {"xlsx": EXCEL, "zip": ZIP, "gz": "a gzip archive", "zst": "a Zstandard archive"}
_FAMILIES = {"image": "a picture", "audio": "an audio file", "video": "a video"}


def kind_of(file: Path | bytes) -> str | None:
    """Say what a file is by its first bytes. Some text begins like a picture or a program, which proves nothing.

    >>> kind_of(b"RIFF....WAVEfmt ")
    'an audio file (WAV)'
    """
    if isinstance(file, Path):
        if not file.is_file():
            return None
        with file.open("rb") as opened:
            file = opened.read(HEAD)
    if known := next((kind for signature, kind in _SIGNATURES.items() if file.startswith(signature)), None):
        return known
    if (guess := filetype.guess(file)) is None:
        return None
    family = _FAMILIES.get(guess.mime.partition("/")[0], "a file of another kind")
    return _NAMES.get(guess.extension, f"{family} ({guess.extension.upper()})")


def misnamed(path: Path, wanted: str, cure: str = "check the path") -> UserError | None:
    """Return the error for a file that could not be read as `wanted`, if it is plainly something else."""
    kind = kind_of(path)
    return None if kind is None or kind.startswith(wanted) else UserError(f"{path} is {kind}, not {wanted}; {cure}")
