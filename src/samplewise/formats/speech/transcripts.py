"""Audio with transcripts: Kaldi data folders, and tables with the columns `audio` and `text`."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import UserError
from samplewise.formats.bad_items import BadItems
from samplewise.formats.packed import plain_name, plain_suffix
from samplewise.formats.paths import PART_NAMES, Part, child, entries, existing, part_named, spellings
from samplewise.formats.speech import kaldi
from samplewise.formats.speech.audio import Audio, open_audio
from samplewise.formats.speech.audio_lists import index_audio, read_keyed
from samplewise.formats.summary import listed
from samplewise.formats.tables import rows
from samplewise.formats.tables.cells import Cells, parse_number, plain
from samplewise.formats.tables.records import Record, read_records

_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 0.001, "msec": 0.001, "milliseconds": 0.001}


def _timed(*words: str) -> tuple[str, ...]:
    """Return the headers that these words make: start, start_time, Segment start (ms) and so on."""
    forms = ("{}", "{}time", "time{}", "segment{}", "seg{}", "{}timestamp")
    return tuple(form.format(word) + unit for word in words for form in forms for unit in _SECONDS_IN)


_LOOKS_LIKE_A_TIME = re.compile(r"(^|[\W_])(start|begin|onset|end|stop)($|[\W_])", re.IGNORECASE)
_NEARLY_ALL = 0.9
"""A duration that describes a whole file may be rounded."""
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d*)?)")
_ROLES = {
    "path": ("audio", "audio_filepath", "audio_path", "wav", "wav_filename", "path", "file", "file_name", "filename"),
    "text": ("text", "transcript", "transcription", "sentence"),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "start": _timed("start", "begin", "onset", "from", "tmin", "xmin"),
    "end": _timed("end", "stop", "finish", "to", "tmax", "xmax"),
    "offset": _timed("offset"),
    "duration": _timed("duration", "dur"),
    "group": (),
    "split": ("split",),
}
_PART_NAMES: dict[Part, tuple[str, ...]] = PART_NAMES | {"test": (*PART_NAMES["test"], "eval")}


class Spoken(NamedTuple):
    name: str
    audio: Audio
    text: str = ""
    speaker: str = ""
    place: str = ""
    """Where the transcript is written."""
    part: Part | None = None
    """What a table's `split` column says."""
    group: str = ""
    cells: Cells = ()
    """Its whole row, if it comes from a table."""


def find_lists(data: Path) -> dict[Part | None, Path]:
    """Return the `wav.scp` or the table of each part. Data that are not in parts have the one key None."""
    if existing(data).is_file():
        return {None: data}
    lists: dict[Part | None, Path] = {}
    for part, names in _PART_NAMES.items():
        folders = [folder for name in names if (folder := child(data, name)) and folder.is_dir()]
        tables = [table for table in _tables_in(data) if plain_name(table).stem.lower() in names]
        found = [*filter(None, map(_list_in, folders)), *tables]
        if len(found) > 1:
            raise UserError(f"{data} has several {part} splits ({listed(found)}); keep one")
        if found:
            lists[part] = found[0]
    if not lists and (whole := _list_in(data)):
        lists[None] = whole
    if not lists:
        raise UserError(
            f"{data} holds neither a Kaldi data folder (train/wav.scp and train/text) nor a table (train.csv, "
            "with the columns audio and text); give such a folder, or one table"
        )
    return lists


def read_spoken(path: Path, bad: BadItems, *, transcribed: bool = True) -> list[Spoken]:
    """Read a `wav.scp` with the files beside it, or a table. Unless `transcribed`, no text is needed or read."""
    read = _from_kaldi if plain_suffix(path) == ".scp" else _from_table
    count, spoken = bad.count, list(read(path, bad, transcribed))
    if not spoken and bad.count == count:
        raise UserError(f"{path} lists no audio; check the path")
    return spoken


def _tables_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_file() and plain_suffix(path) in rows.SUFFIXES]


def _list_in(folder: Path) -> Path | None:
    tables = _tables_in(folder)
    tables = [table for table in tables if plain_name(table).stem.lower() == "metadata"] or tables
    return child(folder, "wav.scp") or (tables[0] if len(tables) == 1 else None)


def _from_kaldi(wav_scp: Path, bad: BadItems, transcribed: bool) -> Iterator[Spoken]:
    if not transcribed:
        yield from (Spoken(name, audio) for name, audio in index_audio(wav_scp, bad) if audio)
        return
    text, utt2spk = child(wav_scp.parent, "text"), child(wav_scp.parent, "utt2spk")
    if text is None:
        raise UserError(f"{wav_scp} has no file 'text' beside it; write one, with each utterance's name and words")
    transcripts, speakers = read_keyed(text), kaldi.read_utt2spk(utt2spk) if utt2spk else {}
    for name, audio in index_audio(wav_scp, bad):
        transcript = transcripts.pop(name, None)
        if audio and transcript:
            yield Spoken(name, audio, transcript.rest, speakers.get(name, ""), transcript.place)
        elif audio:
            bad.add(f"{text} lacks the utterance {name!r:.80}; add a line with its words")
    for name, transcript in transcripts.items():
        bad.add(f"{transcript.place}: the utterance {name!r:.80} has no audio; add it to wav.scp or segments")


def _from_table(path: Path, bad: BadItems, transcribed: bool) -> Iterator[Spoken]:
    required = ("path", "text") if transcribed else ("path",)
    # Common Voice keeps its audio in `clips`.
    folders = [path.parent, path.parent / "clips", path.absolute().parent.parent, Path.cwd()]
    for record in read_records(path, _ROLES, required=required, unnamed=("path", "text"), bad=bad):
        if not {"start", "end"} <= record.values.keys():
            _check_no_times(path, record)
        with bad.catching():
            place, values = record.place, record.values
            audio, name = open_audio(_found(values["path"], folders, place)), values["path"]
            if times := _times(record, audio.seconds):
                audio = audio.between(*times, place)
                name += f"[{audio.start / audio.rate:.2f}-{audio.stop / audio.rate:.2f}]"
            if not transcribed:
                yield Spoken(name, audio, cells=record.cells)
                continue
            if not values["text"]:
                raise UserError(f"{place}: there is no text; write what is said, or [silence]")
            part = part_named(values.get("split", ""))
            if "split" in values and part is None:
                raise UserError(f"{place}: the split is {values['split']!r:.80}; write train, validation or test")
            yield Spoken(name, audio, values["text"], values.get("speaker", ""), place, part, values.get("group", ""))


def _found(written: str, folders: Sequence[Path], place: str) -> Path:
    candidates = (folder / spelling for folder in folders for spelling in spellings(written))
    # Unlike Path.is_file, this takes a name that is too long for a missing one.
    found = next(filter(os.path.isfile, candidates), None)
    if found is None:
        raise UserError(f"{place}: there is no file {written!r:.200}; write its path relative to the table's folder")
    return found


def _check_no_times(path: Path, record: Record) -> None:
    """Passing over such a column would pair a whole recording with the words of one segment."""
    for name, _ in record.cells:
        if _LOOKS_LIKE_A_TIME.search(name) and plain(name) not in _ROLES["start"] + _ROLES["end"]:
            raise UserError(f"{path}: the column {name!r} may hold times; call them start and end, and give seconds")


def _times(record: Record, length: float) -> tuple[float, float | None] | None:
    def seconds(role: str) -> float | None:
        # No time has a thousands mark, so a comma is a decimal one.
        if not (cell := record.values.get(role, "").replace(",", ".")):
            return None
        if clock := _CLOCK.fullmatch(cell):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
        if (number := parse_number(cell, "point")) is None:
            raise UserError(f"{record.place}: the {role} is {cell!r:.80}; write it in seconds, as in 61.5 or 1:01.5")
        header = next((plain(name) for name, _ in record.cells if plain(name) in _ROLES[role]), "")
        return number * min(scale for unit, scale in _SECONDS_IN.items() if header.endswith(unit))

    first, end, offset = seconds("start"), seconds("end"), seconds("offset")
    if first is None and end is not None and "start" in record.values:
        raise UserError(f"{record.place}: there is an end but no start; fill it in, with 0 for the beginning")
    if first is not None and end is None and offset is not None:  # as in onset and offset
        return first, offset
    start = first if offset is None else offset
    is_gap = start is None and end is None and not {"start", "offset"}.isdisjoint(record.values)
    if is_gap and (seconds("duration") or length) < _NEARLY_ALL * length:
        raise UserError(
            f"{record.place}: the duration is less than the file's {length:g} s, and there is no start; "
            "fill it in, with 0 for the beginning"
        )
    # As in NeMo's manifests, a duration only describes the file, unless there is a start too.
    if start is not None and end is None and (duration := seconds("duration")) is not None:
        end = start + duration
    return None if start is None and end is None else (start or 0.0, end)
