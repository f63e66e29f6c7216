"""Text files as people save them."""

import codecs
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from samplewise.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODABLE = "\0"


def read_lines(path: Path, *, normalize: bool = True) -> Iterator[str]:
    """Yield the lines of a UTF-8, UTF-16 or UTF-32 file without their endings, one at a time.

    `normalize` composes accents, so that the same text is the same string however it was typed.
    Turn it off for files that hold paths, which must match the disk to the byte.
    """
    if not path.is_file():
        raise UserError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}; check the path")
    with path.open("rb") as raw:
        encoding = _encoding(raw.read(4096))
    with path.open(encoding=encoding, errors="samplewise.mark") as lines:
        for number, line in enumerate(lines, 1):
            if _UNDECODABLE in line:
                raise UserError(
                    f"{path}, line {number}: column {line.index(_UNDECODABLE) + 1} is not "
                    f"{encoding.removesuffix('-sig').upper()} text; save the file as UTF-8"
                )
            # Files that were joined with `cat` have a byte-order mark at the start of each part.
            line = line.removesuffix("\n").removeprefix("\ufeff")
            yield unicodedata.normalize("NFC", line) if normalize else line


def read_text(path: Path, *, normalize: bool = True) -> str:
    """Return the whole file, with a newline after each line."""
    return "".join(f"{line}\n" for line in read_lines(path, normalize=normalize))


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero half of its Latin letters and spaces.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) * 8 <= max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _mark(error: UnicodeError) -> tuple[str, int]:
    """The decoder reads ahead in blocks, so its own error could not name the line."""
    assert isinstance(error, UnicodeDecodeError)
    return _UNDECODABLE, error.end


codecs.register_error("samplewise.mark", _mark)
