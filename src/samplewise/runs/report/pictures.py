"""The files in a run's `pictures` folder, as part of a page."""

import base64
from typing import NamedTuple
from urllib.parse import unquote

from samplewise.runs.report.records import Record

MOST_PICTURES = 24
MOST_BYTES = 5_000_000
_SUFFIXES = {".png", ".jpg", ".jpeg", ".gif"}
_KINDS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}


class Picture(NamedTuple):
    title: str
    address: str


def read_pictures(record: Record) -> list[Picture]:
    folder, pictures = record.folder / "pictures", []
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    if len(paths) > MOST_PICTURES:
        record.note(folder, f"only the first {MOST_PICTURES} of {len(paths):,} pictures are shown")
    for path in paths[:MOST_PICTURES]:
        # Reports get passed on, so a run folder from elsewhere must not draw its reader's files into one.
        if not path.resolve().is_relative_to(record.folder.resolve()):
            record.note(path, "is a link that leads out of the run, and is left out")
            continue
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        kind = next((kind for start, kind in _KINDS.items() if content.startswith(start)), None)
        if kind is None or len(content) > MOST_BYTES:
            record.note(path, f"is no PNG, JPEG or GIF of at most {MOST_BYTES // 10**6} MB, and is left out")
        else:
            address = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
            pictures.append(Picture(unquote(path.stem), address))
    return pictures
