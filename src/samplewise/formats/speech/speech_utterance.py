"""Where an utterance's features lie, and what the Kaldi and HTK lists have in common."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.bad_items import BadItems
from samplewise.formats.kinds import kind_of
from samplewise.formats.paths import spellings
from samplewise.formats.text import read_lines

TEN_MILLISECONDS = 100_000
"""The usual time between frames, in HTK's unit of 100 ns."""
_AUDIO_CURE = "list audio in a Kaldi wav.scp, from which features are computed"


class StoredMatrix(Protocol):
    @property
    def path(self) -> Path: ...

    def read_rows(self, rows: range) -> np.ndarray: ...


class Utterance(NamedTuple):
    """A part of a matrix on disk. Only `read` touches the values."""

    name: str
    matrix: StoredMatrix
    rows: range
    columns: range
    period: int = TEN_MILLISECONDS
    key: int = 0
    """The hash of its audio, or of its stored features once they have been checked."""

    @property
    def frames(self) -> int:
        return len(self.rows)

    @property
    def place(self) -> str:
        return f"{self.matrix.path}, utterance {self.name!r}"

    def read(self) -> np.ndarray:
        """Return the features as float32, of shape [frames, columns]."""
        values = self.matrix.read_rows(self.rows)[:, self.columns.start : self.columns.stop]
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        if not np.isfinite(values).all():
            frame = np.isfinite(values).all(axis=1).argmin()
            raise UserError(f"{self.place}: frame {frame} holds NaN or infinity; compute its features again")
        return values


def catching(bad: BadItems | None) -> AbstractContextManager[None]:
    """Have `bad` collect the block's error. Without one, the error is raised."""
    return nullcontext() if bad is None else bad.catching()


def other_kind(path: Path, place: str, wanted: str) -> UserError | None:
    """Return the error for a file that could not be read as `wanted`, if it is plainly something else."""
    if (kind := kind_of(path)) is None:
        return None
    cure = _AUDIO_CURE if kind.startswith("an audio file") else "unpack or convert it, or check the path"
    return UserError(f"{place}: this is {kind}, not {wanted}; {cure}")


def read_bytes(path: Path, offset: int, count: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        data = file.read(count)
    if len(data) < count:
        raise UserError(f"{path} has become shorter since it was opened; leave the data alone while they are in use")
    return data


def listed_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each line that is not blank, after its place for messages. Names and paths stay as they were typed."""
    for number, line in enumerate(read_lines(path, normalize=False), 1):
        if line := line.strip():
            yield f"{path}, line {number}", line


class PathFinder:
    """Finds the files that a list names: from the working folder, the `roots`, and the folders around the list."""

    def __init__(self, list_path: Path, roots: Sequence[Path] = ()) -> None:
        self._folders = list(dict.fromkeys([Path.cwd(), *roots, *list_path.absolute().parents[:3]]))
        self._found: dict[str, Path] = {}

    def __call__(self, written: str, place: str) -> Path:
        if written not in self._found:
            candidates = (folder / spelling for folder in self._folders for spelling in spellings(written))
            # Unlike Path.is_file, this takes a name that is too long for a missing one.
            found = next(filter(os.path.isfile, candidates), None)
            if found is None:
                searched = "" if Path(written).is_absolute() else f" in {', '.join(map(str, self._folders))}"
                raise UserError(f"{place}: there is no file {written!r}{searched}; correct the path")
            self._found[written] = found
        return self._found[written]
