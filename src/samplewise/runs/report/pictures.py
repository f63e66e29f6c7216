"""The files in a run's `pictures` folder, as part of a page."""

import base64
import re
from typing import NamedTuple
from urllib.parse import unquote

from samplewise.runs.report.records import Record

MOST_PICTURES = 24
MOST_BYTES = 5_000_000
_SUFFIXES = {".png", ".jpg", ".jpeg", ".gif", ".txt"}
_MOST_CHARACTERS = 5000
_TEXT_STEP = re.compile(r"step (\d{1,19})\n")
_STEP = re.compile(rb"\0{3}([\x06-\x19])tEXtstep\0(\d+)")
"""The PNG chunk that `Logs.image` adds, after its length."""
_KINDS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}


class Picture(NamedTuple):
    title: str
    address: str
    step: int | None
    text: str = ""
    """What a logged text says. It has no address."""


def read_pictures(record: Record) -> list[Picture]:
    folder, pictures = record.folder / "pictures", []
    if not record.holds(folder):
        return []
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    if len(paths) > MOST_PICTURES:
        record.note(folder, f"only the first {MOST_PICTURES} of {len(paths):,} pictures are shown")
    for path in filter(record.holds, paths[:MOST_PICTURES]):
        try:
            with path.open("rb") as file:
                content = file.read(MOST_BYTES + 1)
        except OSError as error:
            record.note(path, f"cannot be read ({error.strerror}), and is left out")
            continue
        kind = next((kind for start, kind in _KINDS.items() if content.startswith(start)), None)
        if path.suffix.lower() == ".txt":
            head = _TEXT_STEP.match(text := content.decode(errors="replace")[:_MOST_CHARACTERS])
            pictures.append(
                Picture(unquote(path.stem), "", int(head[1]) if head else None, text[head.end() if head else 0 :])
            )
        elif kind is None or len(content) > MOST_BYTES:
            record.note(path, f"is not a PNG, JPEG or GIF of at most {MOST_BYTES // 10**6} MB, and is left out")
        else:
            address = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
            chunk = _STEP.search(content)
            step = int(chunk[2][: ord(chunk[1]) - len("step\0")]) if chunk else None
            pictures.append(Picture(unquote(path.stem), address, step))
    return pictures
