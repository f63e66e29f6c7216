"""Collective Activity annotations: the official folders, or Social-CAD's files, which add track ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplewise.errors import UserError, warn
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.paths import Part
from samplewise.formats.spool import Spool
from samplewise.formats.tables.records import read_records
from samplewise.formats.video.scenes import (
    UNKNOWN,
    BadLines,
    Box,
    Clip,
    Layout,
    Line,
    Video,
    Window,
    by_number,
    lines_of,
)
from samplewise.formats.video.tracking import link

ACTIONS = ("none", "crossing", "waiting", "queueing", "walking", "talking")
ACTIVITIES = ACTIONS[1:]
# Every tenth frame is annotated, but it takes many seconds to tell these activities apart.
STRIDE = 50
# The split of Wu et al. (CVPR 2019).
TEST_SEQUENCES = frozenset(map(str, (5, 6, 7, 8, 9, 10, 11, 15, 16, 25, 28, 29)))

_COLUMNS = ("frame", "x1", "y1", "x2", "y2", "action", "social activity", "track id", "social group id")
_OFFICIAL_COLUMNS = ("frame", "x", "y", "width", "height", "action", "pose")
_KEY_STEP = 10
_UNSEEN = (np.nan,) * 4
_FOLDER = re.compile(r"seq([0-9]+)", re.IGNORECASE)
_FILE = re.compile(r"(.+)_annotations\.txt", re.IGNORECASE)
_LIST_COLUMNS = ("sequence", "frame", "group_activity", "split")
_LISTS = ("clips.csv", "clips.csv.gz", "clips.tsv", "clips.jsonl", "clips.parquet", "clips.xlsx")


class _Person(NamedTuple):
    track: int
    box: Box
    action: int


class _ClipList(NamedTuple):
    """What `clips.csv` says."""

    path: Path
    parts: dict[str, Part]
    rows: np.ndarray

    def of(self, name: str) -> dict[int, tuple[int, int]]:
        """Return the line and the activity of each listed frame of a sequence."""
        rows = self.rows[self.rows["sequence"] == list(self.parts).index(name)].tolist()
        return {frame: (line, activity) for _, frame, line, activity in rows}


def find_videos(path: Path) -> list[Video]:
    """`path` is the data set's folder, its `annotations` folder, or one sequence's folder or file."""
    root, found = _tracked_files(path)
    if not found:
        root, found = _official_files(path)
    files: dict[str, Path] = {}
    for name, file in found:
        if files.setdefault(name, file) != file:
            raise UserError(f"{files[name]} and {file} are both sequence {name}; rename or remove one")
    is_whole = files and path.is_dir() and not _FOLDER.fullmatch(path.resolve().name)
    list_file = paths.child(root, *_LISTS) if is_whole else None
    listed = None if list_file is None else _read_list(list_file, files)
    parts = listed.parts if listed else {name: "test" if name in TEST_SEQUENCES else "train" for name in files}
    if left_out := [name for name in files if name not in parts]:
        warn(f"{list_file} does not list these sequences, so they are left out: {', '.join(left_out)}")
    return [
        Video(
            name,
            files[name],
            parts[name],
            partial(_clips, files[name], name, listed),
            partial(_pictures, files[name].parent if _is_official(files[name]) else _picture_folder(root, name)),
        )
        for name in sorted(parts, key=by_number)
    ]


def _tracked_files(path: Path) -> tuple[Path, list[tuple[str, Path]]]:
    """Return the data set's folder, and Social-CAD's files with the names of their sequences."""
    folder = (paths.child(path, "annotations") or path) if path.is_dir() else path.parent
    if not folder.is_dir():
        return path, []
    root = folder.resolve().parent if folder.resolve().name.lower() == "annotations" else folder
    files = paths.entries(folder) if path.is_dir() else [path]
    return root, [(_sequence_name(found[1]), file) for file in files if (found := _FILE.fullmatch(file.name))]


def _official_files(path: Path) -> tuple[Path, list[tuple[str, Path]]]:
    if not path.is_dir():
        files = [path] if _is_official(path) else []
    else:
        inner = paths.child(path, "ActivityDataset") or path
        folders = [inner, *filter(Path.is_dir, paths.entries(inner))] if inner.is_dir() else []
        files = [file for folder in folders if (file := paths.child(folder, "annotations.txt"))]
    named = [
        (_sequence_name(found[1]), file) for file in files if (found := _FOLDER.fullmatch(file.parent.resolve().name))
    ]
    # Volleyball's files have the same name, and begin with that of a picture.
    first = next(lines_of(named[0][1]), None) if named else None
    return path, [] if first and first.fields[0].lower().endswith(".jpg") else named


def _is_official(file: Path) -> bool:
    return file.name.lower() == "annotations.txt"


def _clips(path: Path, name: str, clip_list: _ClipList | None, window: Window, bad: BadLines) -> Iterator[Clip]:
    bad_before = bad.count
    frames = _read_untracked(path, bad) if _is_official(path) else _read_tracked(path, bad)
    if not frames:
        if bad.count == bad_before:
            raise UserError(f"{path} holds no boxes; fill or remove it")
        return
    if max(frames) - min(frames) > window.stride and not any(frame + window.stride in frames for frame in frames):
        warn(f"{path}: no two frames are {window.stride} apart, so its clips show no motion; choose another stride")
    listed = None if clip_list is None else clip_list.of(name)
    if clip_list and listed:
        bad.total += len(listed)
        for frame in sorted(listed.keys() - frames.keys()):
            bad.add(
                f"{clip_list.path}, line {listed[frame][0]}: {path} has nobody in frame {frame}; "
                "correct the frame, or remove the line"
            )
    tracks: dict[int, dict[int | None, Box]] = {}
    for frame, people in frames.items():
        uses = Counter(person.track for person in people)
        tracks[frame] = {person.track: person.box for person in people if uses[person.track] == 1}
    keys = sorted(frames)
    if listed is None and _is_official(path) and 2 * sum(key + 1 in frames for key in keys) > len(keys):
        # Where the frames between are filled in, the published figures still count every tenth.
        keys = [key for key in keys if key % _KEY_STEP == 1]
    for key in keys:
        people = frames[key]
        steps = [tracks.get(frame, {}) for frame in window.around(key)]
        followed = (person.track if person.track in tracks[key] else None for person in people)
        boxes = np.array([[step.get(track, _UNSEEN) for step in steps] for track in followed], np.float32)
        boxes[:, window.key] = [person.box for person in people]
        actions = np.array([person.action for person in people])
        activity = commonest_activity(actions) if listed is None else listed.get(key, (0, UNKNOWN))[1]
        yield Clip(key, activity, np.array([person.track for person in people]), actions, boxes)


def commonest_activity(actions: np.ndarray) -> int:
    """The customary group label: the commonest action other than "none", with ties to the lower code.

    >>> ACTIVITIES[commonest_activity(np.array([0, 0, 4, 2]))]
    'waiting'
    """
    active = actions[actions > 0]
    return int(np.bincount(active).argmax()) - 1 if len(active) else UNKNOWN


def _read_tracked(path: Path, bad: BadLines) -> dict[int, list[_Person]]:
    frames: dict[int, list[_Person]] = defaultdict(list)
    for line in bad.lines_of(path):
        with bad.catching():
            line.expect(_COLUMNS)
            # The social activity and the social group give the labels away, so they are never read.
            frame = line.whole(0, "the frame")
            person = _Person(line.whole(7, "the track id"), line.box(1), _action(line))
            if person in frames[frame]:
                raise line.error(f"this box of track {person.track} in frame {frame} was given before; remove the line")
            if any(other.track == person.track for other in frames[frame]):
                problem = f"track {person.track} has two boxes in frame {frame}; both count, without motion"
                warn(str(line.error(problem)))
            frames[frame].append(person)
    return {frame: sorted(people) for frame, people in frames.items()}


def _read_untracked(path: Path, bad: BadLines) -> dict[int, list[_Person]]:
    """People are followed by their boxes alone, since their actions are what is to be predicted."""
    frames: dict[int, list[tuple[Box, int]]] = defaultdict(list)
    for line in bad.lines_of(path):
        with bad.catching():
            line.expect(_OFFICIAL_COLUMNS)
            frame, person = line.whole(0, "the frame"), (line.box(1, sized=True), _action(line))
            frames[frame].append(person)
    ordered = {frame: sorted(people) for frame, people in frames.items()}
    tracks = link({frame: [box for box, _ in people] for frame, people in ordered.items()})
    return {
        frame: sorted(_Person(track, *person) for track, person in zip(tracks[frame], people, strict=True))
        for frame, people in ordered.items()
    }


def _action(line: Line) -> int:
    if line.fields[5] == "?":
        return UNKNOWN
    code = line.whole(5, "the action")
    if not 1 <= code <= len(ACTIONS):
        codes = ", ".join(f"{code} for {name}" for code, name in enumerate(ACTIONS, 1))
        raise line.error(f"the action is {code}; give {codes}, or ? if it is unknown")
    return code - 1


def _read_list(path: Path, files: dict[str, Path]) -> _ClipList:
    parts: dict[str, Part] = {}
    numbers: dict[str, int] = {}
    bad = BadItems("rows")
    with Spool([("sequence", "i4"), ("frame", "i4"), ("line", "i4"), ("activity", "i4")]) as spool:
        for record in read_records(path, {name: (name,) for name in _LIST_COLUMNS}, required=_LIST_COLUMNS, bad=bad):
            line = Line(path, record.line, [record.values[column] for column in _LIST_COLUMNS], _LIST_COLUMNS)
            with bad.catching():
                name, part = _sequence_name(line.fields[0]), paths.part_named(line.fields[3])
                if name not in files:
                    raise line.error(
                        f"there is no {name:.40}_annotations.txt or seq{name:0>2.40}; add it, or remove its lines"
                    )
                if part is None:
                    raise line.error(f"the split is {line.fields[3]!r:.40}; give train, validation or test")
                frame, label = line.whole(1, "the frame"), line.label(2, ACTIVITIES, "a group activity")
                if parts.setdefault(name, part) != part:
                    raise line.error(
                        f"sequence {name} is both {parts[name]} and {part}; its frames are alike, so give one"
                    )
                spool.add([(numbers.setdefault(name, len(numbers)), frame, line.number, label)])
        rows = spool.mapped()
    _, firsts, kinds = np.unique(
        rows["sequence"].astype(np.int64) << 32 | rows["frame"], return_index=True, return_inverse=True
    )
    is_repeat = firsts[kinds] != np.arange(len(rows))
    for number, earlier in zip(rows["line"][is_repeat], rows["line"][firsts[kinds[is_repeat]]], strict=True):
        bad.add(f"{path}, line {number}: this clip is on line {earlier} too; remove one")
    bad.settle(len(firsts) + bad.count)
    if not parts:
        raise UserError(f"{path} lists no clip under a header with {', '.join(_LIST_COLUMNS)}; fill or remove it")
    return _ClipList(path, parts, rows[~is_repeat] if is_repeat.any() else rows)


def _sequence_name(text: str) -> str:
    number = re.fullmatch(r"0*([0-9]+)(\.0*)?", text)
    return number[1] if number else text


def _picture_folder(root: Path, name: str) -> Path | None:
    folders = (root / parent / f"seq{name:0>2}" for parent in ("", "ActivityDataset"))
    return next((folder for folder in folders if folder.is_dir()), None)


def _pictures(folder: Path | None, key: int, window: Window) -> list[Path | None]:
    if folder is None:
        return [None] * window.steps
    files = (folder / f"frame{frame:04}.jpg" for frame in window.around(key))
    return [file if file.is_file() else None for file in files]


LAYOUT = Layout(
    "Collective Activity", ACTIVITIES, ACTIONS, tuple(range(len(ACTIVITIES))), STRIDE, find_videos, is_majority=True
)
