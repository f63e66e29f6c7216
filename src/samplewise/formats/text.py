"""Text files as people save them."""

import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import chardet

from samplewise.errors import UserError
from samplewise.formats import policy
from samplewise.formats.kinds import HEAD, LFS_POINTER, LFS_SIGNATURE, kind_of
from samplewise.formats.packed import head_of, streamed, unpacked

_WESTERN = "Windows-1252"
# Left out, since chardet prefers them for French words or for °C: the other Latin code pages, Big5 and cp949.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN),
    *("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gbk", "euc_kr"),
)
_TIE = 0.01
"""Confidences that differ by less than this are noise."""
_SAMPLE = 200_000
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# The closing quote is optional, since the last cell may reach beyond the head of the file.
_QUOTED_CELL = re.compile(r'(?<![^\ufeff\r\n\t ,;|])"[^"]*+(?:""[^"]*+)*+"?')


def read_lines(path: Path, *, normalize: bool = True, has_cells: bool = False) -> Iterator[str]:
    """Yield the lines of a text file, packed or not, without their endings, one at a time.

    `normalize` composes accents, so that the same text is the same string however it was typed.
    Turn it off for files that hold paths, which must match the disk to the byte.
    With `has_cells`, the line breaks inside quoted cells say nothing about how the file's lines end.
    """
    for line in lines_or_errors(path, normalize=normalize, has_cells=has_cells):
        if isinstance(line, UserError):
            raise line
        yield line


def lines_or_errors(path: Path, *, normalize: bool = True, has_cells: bool = False) -> Iterator[str | UserError]:
    """Yield what `read_lines` does, but an error in place of each line that is no text, so that the rest is read."""
    head, number = head_of(path, _SAMPLE), 0
    if head.startswith(LFS_SIGNATURE):
        raise UserError(f"{path} is {LFS_POINTER}, not the file itself; fetch that with 'git lfs pull'")
    encoding, ending = _form(path, head, has_cells)
    with unpacked(path) as file, io.TextIOWrapper(file, encoding, "surrogateescape", ending) as lines:
        try:
            for number, line in enumerate(lines, 1):
                if ("\0" in line or not line.isascii()) and (found := _NOT_TEXT.search(line)):
                    _check_kind(path, head)
                    yield _not_text(f"{path}, line {number}: column {found.start() + 1}", encoding)
                    continue
                # Files that were joined with `cat` have a byte-order mark at the start of each part.
                line = line.rstrip("\r\n").removeprefix("\ufeff").replace("\r", " ")
                yield unicodedata.normalize("NFC", line) if normalize else line
        except UnicodeError as error:  # UTF-16 is decoded in blocks, and cannot go on after a fault
            _check_kind(path, head)
            raise _not_text(f"{path}, line {number + 1} or a later one", encoding) from error


def first_lines(path: Path, count: int, size: int = 1 << 20, *, has_cells: bool = False) -> list[str]:
    """Return up to `count` lines or `size` characters, for a look at the layout. Damage is not reported."""
    (encoding, ending), found = _form(path, head_of(path, _SAMPLE), has_cells), list[str]()
    with streamed(path) as file, io.TextIOWrapper(file, encoding, "replace", ending) as lines:
        while len(found) < count and (line := lines.readline(size)):
            found.append(line.rstrip("\r\n").removeprefix("\ufeff").replace("\r", " "))
            size -= len(line)
    return found


def read_text(path: Path, *, normalize: bool = True) -> str:
    """Return the whole file, with a newline after each line."""
    return "".join(f"{line}\n" for line in read_lines(path, normalize=normalize))


def _form(path: Path, sample: bytes, has_cells: bool) -> tuple[str, str | None]:
    """Return the `encoding` and the `newline` for `open`."""
    reading = policy.current()
    encoding = _encoding(sample, reading.encoding).upper().removesuffix("-SIG")
    try:
        text = sample[:HEAD].decode(encoding, "replace")
    except (LookupError, UnicodeError):
        raise UserError(f"--encoding={reading.encoding} is no encoding; give one such as cp1251 or latin-1") from None
    if encoding != "UTF-8" and not sample.isascii():
        reading.encodings[path.name] = encoding
    ends_in_cr = _mostly_ends_in_cr(text) or (has_cells and _mostly_ends_in_cr(_QUOTED_CELL.sub('""', text)))
    return encoding, None if ends_in_cr else "\n"


def _encoding(sample: bytes, named: str | None) -> str:
    """Unicode shows itself. Else take the encoding that is `named`, or Excel's Western one unless another fits better.

    Any other file is read as UTF-8, so that each line which is not becomes an error.
    """
    # One line decides: rows of numbers would drown a header's accents, and a stray byte would spoil a whole UTF-8 file.
    telling = sample if b"\0" in sample else next((line for line in io.BytesIO(sample) if not line.isascii()), None)
    if telling is None:
        return named or "UTF-8"
    ranking = chardet.detect_all(telling, ignore_threshold=True, include_encodings=_ENCODINGS, no_match_encoding=None)
    best, western = ranking[0], next((each["confidence"] for each in ranking if each["encoding"] == _WESTERN), -1)
    if (found := best["encoding"] or "").upper().startswith("UTF"):
        return found
    # chardet has no guess for binary data, nor for a line that is too short, such as a lone euro sign.
    is_western = best["confidence"] < western + _TIE if found else b"\0" not in sample
    return named or (_WESTERN if is_western else "UTF-8")


def _mostly_ends_in_cr(text: str) -> bool:
    """A lone carriage return ends a line only where it is the usual ending."""
    return text.count("\r") - text.count("\r\n") > text.count("\n")


def _check_kind(path: Path, head: bytes) -> None:
    if kind := kind_of(head[:HEAD]):
        raise UserError(f"{path} is {kind}, not text; unpack it, or save what it holds as text")


def _not_text(place: str, encoding: str) -> UserError:
    return UserError(f"{place} is not {encoding} text; save the file as UTF-8, or name its encoding with --encoding")
