"""Clips of people's boxes, as the Volleyball and Collective Activity readers give them."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplewise.errors import UserError, suggest
from samplewise.formats.bad_items import BadItems
from samplewise.formats.paths import Part
from samplewise.formats.spool import Spool
from samplewise.formats.text import read_lines

UNKNOWN = -1
"""The number of a label that a file gives as `?`."""

Box = tuple[float, float, float, float]

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MOST_PIXELS = 1e6


class Window(NamedTuple):
    """The frames of a clip: `steps` of them, `stride` apart.

    >>> list(Window(4, stride=10).around(31))
    [11, 21, 31, 41]
    """

    steps: int
    stride: int = 1

    @property
    def key(self) -> int:
        """The key frame's step."""
        return self.steps // 2

    def around(self, frame: int) -> range:
        first = frame - self.key * self.stride
        return range(first, first + self.steps * self.stride, self.stride)


class Clip(NamedTuple):
    """The people of a key frame, followed through the frames around it. The key frame is step `steps // 2`."""

    frame: int
    activity: int
    people: np.ndarray
    """Each person's number in the file."""
    actions: np.ndarray
    """What each person does in the key frame."""
    boxes: np.ndarray
    """[people, steps, 4]: left, top, right and bottom in pixels, or NaN where the person is not seen."""


@dataclass(frozen=True)
class Video:
    """A video whose annotations are read only when its clips are asked for."""

    name: str
    source: Path
    part: Part
    read: Callable[[Window, "BadLines"], Iterator[Clip]]
    pictures: Callable[[int, Window], list[Path | None]]
    """Takes a key frame, and returns each step's picture if there is one."""

    def clips(self, window: Window) -> list[Clip]:
        return [clip for _, clip in _clips_of([self], window)]


@dataclass(frozen=True)
class Layout:
    name: str
    activities: tuple[str, ...]
    actions: tuple[str, ...]
    mirrored: tuple[int, ...]
    """The activity that each activity becomes in a mirror."""
    stride: int
    """The usual number of frames from one step of a clip to the next."""
    find: Callable[[Path], list[Video]]
    """Returns the videos at a path, or none if it is not in this layout."""
    is_majority: bool = False
    """Whether the group's activity is what most of its people do, so that any few of them show it."""


def by_number(name: str) -> tuple[int, str]:
    """A sort key that puts "7" before "10"."""
    return len(name), name


class Line(NamedTuple):
    """The fields of a line of an annotation file, read with errors that say where."""

    path: Path
    number: int
    fields: list[str]
    names: Sequence[str] = ()
    """The columns' names, where a header decides their order."""

    def error(self, message: str) -> UserError:
        return UserError(f"{self.path}, line {self.number}: {message}")

    def expect(self, columns: Sequence[str]) -> None:
        if len(self.fields) != len(columns):
            raise self.error(f"there are {len(self.fields)} fields; give these {len(columns)}: {', '.join(columns)}")

    def real(self, index: int, meaning: str) -> float:
        text = self.fields[index]
        if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text)):
            raise self.error(f"{self._name(index)} is {text!r:.40}; give {meaning} as a number, or remove the line")
        return value

    def whole(self, index: int, meaning: str) -> int:
        value = self.real(index, meaning)
        if not (value.is_integer() and 0 <= value < 2**31):
            raise self.error(
                f"{self._name(index)} is {self.fields[index]:.40}; give {meaning} as a whole number from 0 to 2**31 - 1"
            )
        return int(value)

    def box(self, start: int, *, sized: bool = False) -> Box:
        """Read two corners, or if `sized`, a corner, a width and a height."""
        left, top, right, bottom = (self.real(start + offset, "a box's coordinate") for offset in range(4))
        if sized:
            right, bottom = left + right, top + bottom
        if right - left < 1 or bottom - top < 1 or max(map(abs, (left, top, right, bottom))) > _MOST_PIXELS:
            raise self.error(
                f"the box {' '.join(self.fields[start : start + 4]):.80} is empty or lies beyond any picture; "
                f"give left, top, {'width and height' if sized else 'right and bottom'} in pixels"
            )
        return left, top, right, bottom

    def label(self, index: int, names: Sequence[str], meaning: str) -> int:
        name = self.fields[index].lower().replace("-", "_")
        if name != "?" and name not in names:
            raise self.error(
                f"{self._name(index)} is {self.fields[index]!r:.40}, not {meaning}; {suggest(name, names)}"
            )
        return UNKNOWN if name == "?" else names.index(name)

    def _name(self, index: int) -> str:
        return self.names[index] if self.names else f"field {index + 1}"


def is_comment(field: str) -> bool:
    """A spreadsheet's error value starts with # too, and its line must not vanish.

    >>> [is_comment(field) for field in ("#frame", "#N/A", "#DIV/0!")]
    [True, False, False]
    """
    return field.startswith("#") and not re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", field)


def lines_of(path: Path) -> Iterator[Line]:
    """Split lines at white space, commas or semicolons, and skip those that are blank or start with #."""
    for number, text in enumerate(read_lines(path), 1):
        fields = re.findall(r'[^\s,;"]+', text)
        if fields and not is_comment(fields[0]):
            yield Line(path, number, fields)


class BadLines(BadItems):
    """The bad lines of all the annotation files, with the number of those that were read."""

    def __init__(self) -> None:
        super().__init__("lines of annotations")
        self.total = 0

    def lines_of(self, path: Path) -> Iterator[Line]:
        for line in lines_of(path):
            self.total += 1
            yield line


def _clips_of(videos: Sequence[Video], window: Window) -> Iterator[tuple[int, Clip]]:
    """Yield each clip with the number of its video, and settle the bad lines of all at the end."""
    bad = BadLines()
    for number, video in enumerate(videos):
        try:
            yield from ((number, clip) for clip in video.read(window, bad))
        except UserError as error:  # a whole file counts as one line
            bad.total += 1
            bad.add(str(error))
    bad.settle(bad.total)


class Scenes:
    """The clips of some videos, parsed once into memory maps."""

    def __init__(self, videos: Sequence[Video], window: Window, *, labelled: bool = True) -> None:
        """If `labelled`, clips whose activity is unknown are left out."""
        self.videos, self.window = videos, window
        with (
            Spool([("video", "i4"), ("frame", "i4"), ("activity", "i4"), ("start", "i8"), ("stop", "i8")]) as index,
            Spool([("person", "i4"), ("action", "i4"), ("boxes", "f4", (window.steps, 4))]) as people,
        ):
            for number, clip in _clips_of(videos, window):
                if clip.activity != UNKNOWN or not labelled:
                    rows = people.add(zip(clip.people, clip.actions, clip.boxes, strict=True))
                    index.add([(number, clip.frame, clip.activity, rows.start, rows.stop)])
            self.index, self._people = index.mapped(), people.mapped()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Clip:
        _, frame, activity, start, stop = self.index[number].item()
        people = self._people[start:stop]
        return Clip(frame, activity, people["person"], people["action"], people["boxes"])

    def boxes_of(self, first: int, last: int) -> np.ndarray:
        """Return the boxes of all the people in a range of clips."""
        return np.asarray(self._people["boxes"][self.index["start"][first] : self.index["stop"][last]])

    def video_of(self, number: int) -> Video:
        return self.videos[int(self.index["video"][number])]

    def pictures_of(self, number: int) -> list[Path | None]:
        return self.video_of(number).pictures(int(self.index["frame"][number]), self.window)

    def count_pictured(self) -> int:
        return sum(any(self.pictures_of(number)) for number in range(len(self)))

    def checksum(self) -> int:
        """Return a number that changes with any box or label."""
        return zlib.crc32(self._people.view(np.uint8).data, zlib.crc32(self.index.view(np.uint8).data))
