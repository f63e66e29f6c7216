"""Lyrics: a text file per song, with a blank line between stanzas, and an optional list of what is known of each."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import UserError, warn
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.packed import plain_suffix
from samplewise.formats.tables.cells import Cells
from samplewise.formats.tables.objects import read_objects
from samplewise.formats.tables.records import Record, part_in, read_records
from samplewise.formats.tables.rows import SUFFIXES as TABLES
from samplewise.formats.tables.rows import is_table
from samplewise.formats.text import read_lines

SUFFIXES = {".txt"}
MOST_LINES = 512
MOST_CHARACTERS = 1000
"""In a line. Both limits bound the cost of comparing every line with every other."""

_LIST = "songs.jsonl"
_COLUMNS = {"text": ("lyrics", "text"), "group": (), "name": ("id", "title", "name", "song"), "split": ("split",)}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\x1a"))


class Song(NamedTuple):
    name: str
    """The file's path in its part, without the suffix."""
    text: str
    """With one blank line between stanzas, and none elsewhere."""
    group: str = ""

    def lines(self) -> list[str]:
        return [line for line in self.text.split("\n") if line]

    def ends(self) -> list[bool]:
        """Say of each line but the last whether a stanza ends there.

        >>> Song("", "a\\nb\\n\\nc\\nd").ends()
        [False, True, False]
        """
        return [not following for line, following in pairwise(self.text.split("\n")) if line]


def joined(lines: Sequence[str], ends: Iterable[bool]) -> str:
    """Return a song's text: the reverse of `Song.lines` and `Song.ends`."""
    return "".join(line + "\n" * (1 + end) for line, end in zip(lines[:-1], ends, strict=True)) + lines[-1]


def read_song(path: Path, name: str = "") -> Song:
    if plain_suffix(path) in TABLES:
        raise UserError(f"{path} is a table, not a song; give a text file for each song")
    return _song_of(read_lines(path), name, str(path))


def _song_of(texts: Iterable[str], name: str, path: str) -> Song:
    numbers: list[int] = []
    lines: list[str] = []
    for number, line in enumerate(texts, 1):
        if not (line := line.translate(_INVISIBLE).rstrip()):
            continue
        if len(line) > MOST_CHARACTERS:
            raise UserError(
                f"{path}, line {number}: it has {len(line):,} characters, and the limit is {MOST_CHARACTERS:,}; "
                "put each line of the lyrics on a line of its own"
            )
        if len(lines) == MOST_LINES:
            raise UserError(f"{path}, line {number}: a song may have {MOST_LINES} lines; give each song its own file")
        numbers.append(number)
        lines.append(line)
    if not lines:
        raise UserError(f"{path} holds no lyrics; fill or remove it")
    # Text pasted from a web page may have a blank line after every line. Only the wider gaps are breaks then.
    gaps = [later - earlier for earlier, later in pairwise(numbers)]
    usual = min(gaps, default=1)
    return Song(name, joined(lines, [gap > usual for gap in gaps]))


def read_songs(root: Path, *, enough: str | None = None) -> dict[str, list[Song]]:
    """Return the parts that `root` has, out of "train", "validation" and "test". With none, all songs are "train".

    If the part that is `enough` has a folder of its own, no other is read.
    """
    bad = BadItems("songs")
    parts = _read_folders(root, bad, enough) if paths.existing(root).is_dir() else _read_table(root, bad)
    bad.settle(sum(map(len, parts.values())) + bad.count)
    if not (parts := {part: sorted(found) for part, found in parts.items() if found}):
        raise UserError(f"{root} holds no songs; add a row for each")
    return parts


def _read_table(path: Path, bad: BadItems) -> dict[str, list[Song]]:
    if not is_table(path):
        raise UserError(f"{path} is a file; give the folder that holds a .txt file for each song, or a table of them")
    parts: dict[str, list[Song]] = defaultdict(list)
    for record in read_records(path, _COLUMNS, required=["text"], bad=bad):
        with bad.catching():
            part, song = part_in(record.place, record.values), _song_in(record)
            parts[part].append(song)
    return parts


def listed_songs(path: Path, bad: BadItems) -> Iterator[tuple[Song, Cells]]:
    """Yield the song in each row of a table, with the row."""
    for record in read_records(path, _COLUMNS, required=["text"], bad=bad):
        with bad.catching():
            yield _song_in(record), record.cells


def _song_in(record: Record) -> Song:
    place, line, values, _ = record
    lines = unicodedata.normalize("NFC", values["text"]).splitlines()
    song = _song_of(lines, values.get("name") or f"row {line}", f"{place}: its song")
    return song._replace(group=values.get("group", ""))


def _read_folders(root: Path, bad: BadItems, enough: str | None) -> dict[str, list[Song]]:
    folders: dict[str, Path] = {}
    others = []
    for entry in filter(Path.is_dir, paths.entries(root)):
        part = paths.part_named(entry.name)
        if part is None:
            others.append(entry.name)
        elif folders.setdefault(part, entry) != entry:
            raise UserError(f"{root} holds both {folders[part].name} and {entry.name}; merge them")
    if folders and others:
        warn(f"{root}: left out the folders {others}, which are not train, valid or test folders")
    if folders:
        return {
            part: _songs_under(folder, bad)
            for part, folder in folders.items()
            if part == enough or enough not in folders
        }
    parts: dict[str, list[Song]] = defaultdict(list)
    for song in _songs_under(root, bad):  # the splits may lie deeper, as in rock/test
        parts[paths.part_of_folders(Path(song.name), Path()) or "train"].append(song)
    return parts


def _songs_under(folder: Path, bad: BadItems) -> list[Song]:
    found = []
    for file in paths.expand([folder], SUFFIXES, "lyrics"):
        name = unicodedata.normalize("NFC", file.relative_to(folder).with_suffix("").as_posix())
        with bad.catching():
            found.append(read_song(file, name))
    return found


def read_tags(root: Path, songs: Collection[Song]) -> dict[str, dict[str, set[str]]]:
    """Return the names of the songs by field and value, in lower case: `tags["genre"]["rock"]`.

    The field "folder" holds the folders that a song lies in. The others come from `songs.jsonl`, if it is there.
    """
    tags: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    names_of = defaultdict(set)
    for song in songs:
        *folders, stem = song.name.split("/")
        names_of[stem].add(song.name)
        names_of[song.name].add(song.name)
        for folder in folders:
            tags["folder"][folder.lower()].add(song.name)
    listing = paths.child(root, _LIST) if root.is_dir() else None
    for record in () if listing is None else _records(listing):
        names = names_of.get(unicodedata.normalize("NFC", str(record.pop("id"))).removesuffix(".txt"), set())
        for field, values in record.items() if names else ():
            for value in values if isinstance(values, list) else [values]:
                if isinstance(value, str | int | float) and (tag := str(value).strip().lower()):
                    tags[field][unicodedata.normalize("NFC", tag)] |= names
    return {field: dict(values) for field, values in tags.items()}


def _records(path: Path) -> Iterable[dict[str, object]]:
    for number, row in read_objects(path):
        record = {key.lower(): value for key, value in row.items()}
        if not isinstance(record.get("id"), str | int):
            raise UserError(
                f"{path}, line {number}: this is not a JSON object with an id; "
                'write one for each song, as in {"id": "file name", "genre": "rock"}'
            )
        yield record
