"""Lists of labelled videos, as spreadsheets and scripts write them."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import UserError, suggest
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.tables.cells import Cells, usual_spellings
from samplewise.formats.tables.records import Record, is_comment, read_records
from samplewise.formats.tables.rows import open_table
from samplewise.formats.video.videos import SUFFIXES

_COLUMNS = {
    "path": ("path", "filepath", "videopath", "file", "filename", "video", "clip"),
    "label": ("label", "class", "action", "category"),
    "split": ("split", "subset"),
    "group": ("group", "groupid"),
}
_MISSING = {"", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class Video(NamedTuple):
    path: Path
    label: str
    group: str = ""
    """Videos of one group share a recording, a scene or a person."""


def read_video_list(path: Path) -> dict[str, list[Video]]:
    """Return the videos by part. Their paths count from the list's folder, and must be local files."""
    rows: list[tuple[Record, str, Video]] = []
    lines: dict[str, int] = {}
    bad, columns = BadItems("rows"), ("path", "label")
    unnamed = columns if _begins_with_a_video(path) else ()
    for record in read_records(path, _COLUMNS, required=columns, unnamed=unnamed, bad=bad):
        try:
            part, video = _entry(record.values, path.parent)
            if "split" not in record.values and not paths.part_named(video.label):
                part = paths.part_of_folders(video.path, path.parent) or part
            if (first := lines.setdefault(str(video.path.resolve()), record.line)) != record.line:
                raise UserError(f"{video.path.name} is also on line {first}; list each video once")
            rows.append((record, part, video))
        except UserError as error:
            bad.add(f"{record.place}: {error}")
    for kind in ("label", "group"):
        odd = dict(_odd_spellings(kind, [(record, getattr(video, kind)) for record, _, video in rows]))
        for message in odd.values():
            bad.add(message)
        rows = [row for row in rows if row[0].line not in odd]
    parts: dict[str, list[Video]] = {}
    for _, part, video in rows:
        parts.setdefault(part, []).append(video)
    bad.settle(len(rows) + bad.count)
    if not parts:
        raise UserError(f"{path} lists no videos; add a row for each, with its path and label")
    return parts


def listed_videos(path: Path, bad: BadItems) -> Iterator[tuple[Path, Cells]]:
    """Yield the file that each row names, with the row."""
    unnamed = ("path", "label") if _begins_with_a_video(path) else ()
    for record in read_records(path, _COLUMNS, required=["path"], unnamed=unnamed, bad=bad):
        try:
            yield _local_file(record.values["path"], path.parent), record.cells
        except UserError as error:
            bad.add(f"{record.place}: {error}")


def _odd_spellings(kind: str, names: list[tuple[Record, str]]) -> Iterator[tuple[int, str]]:
    """Yield the line and the message for each name that most rows spell otherwise."""
    first_lines = {name: record.line for record, name in reversed(names)}
    usual = usual_spellings(name for _, name in names)
    for record, name in names:
        if usual[name] != name:
            problem = f"the {kind} {name!r} is spelled {usual[name]!r} on line {first_lines[usual[name]]}"
            yield record.line, f"{record.place}: {problem}; use one spelling"


def _begins_with_a_video(path: Path) -> bool:
    """Only then may a list do without a header. Otherwise unknown names would pass for a video and its label."""
    first = next((row for row in open_table(path) if not is_comment(row)), None)
    return first is not None and any(Path(cell).suffix.lower() in SUFFIXES for cell in first.cells[:1])


def _entry(row: dict[str, str], folder: Path) -> tuple[str, Video]:
    row = {role: "" if cell in _MISSING else cell for role, cell in row.items()}
    for role in ("path", "label", "split"):
        if row.get(role) == "":
            raise UserError(f"the {role} is missing; fill it in, or remove the row")
    split = row.get("split", "train")
    if (part := paths.part_named(split)) is None:
        raise UserError(f"the split {split!r} is unknown; {suggest(split, paths.PART_NAMES)}")
    label, group = (unicodedata.normalize("NFC", row.get(role, "")) for role in ("label", "group"))
    return part, Video(_local_file(row["path"], folder), label, group)


def _local_file(name: str, folder: Path) -> Path:
    if _ADDRESS.match(name):
        raise UserError(f"{name} is a URL, and only local files are read; download it, and list the file")
    try:
        found = next((folder / each for each in paths.spellings(name) if (folder / each).is_file()), None)
    except OSError as error:
        raise UserError(f"{name:.100} cannot be looked up ({error.strerror}); correct the path") from error
    if found is None:
        raise UserError(f"there is no file {folder / name}; correct the path, which is relative to the list's folder")
    return found
