"""Finding users' files."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from samplewise.errors import UserError, suggest
from samplewise.formats.limits import check_nesting

_LITTER = {"__macosx", "thumbs.db", "desktop.ini"}
FILE_SUFFIXES = {
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".npy", ".npz", ".h5", ".gz", ".zip", ".tar"),
    *(".png", ".jpg", ".jpeg", ".gif", ".mp4", ".pdf", ".tif", ".tiff", ".nc", ".ark", ".scp", ".htk", ".mlf"),
}

Part = Literal["train", "validation", "test"]
PART_NAMES: dict[Part, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "validate", "dev"),
    "test": ("test", "testing"),
}
_FILLER = r"(?:[-_ .]?(?:data|sets?|split|images?|imgs?|files|seg))"
_PART_PATTERNS = {
    part: re.compile(rf"{_FILLER}*[-_ .]?(?:{'|'.join(names)}){_FILLER}*(?:[-_ .]?\d+)?", re.IGNORECASE)
    for part, names in PART_NAMES.items()
}


def part_named(name: str) -> Part | None:
    """Return the part of a data set that a folder or a cell of this name stands for.

    >>> [part_named(name) for name in ("Valid", "training_set", "testdata", "val2017", "test_tube")]
    ['validation', 'train', 'test', 'validation', None]
    """
    return next((part for part, pattern in _PART_PATTERNS.items() if pattern.fullmatch(name)), None)


def part_within(relative: Path) -> Part | None:
    """Return the part that a folder on a file's path is named for, or the file, as in test.txt or on the Hub.

    >>> [part_within(Path(path)) for path in ("cat/test/1.png", "data/train-00000-of-00002.jsonl", "cat/test_1.png")]
    ['test', 'train', None]
    """
    shard = re.fullmatch(r"([a-z]+)(-\d+-of-\d+[^.]*|-\d{4,}[^.]*)?(\.\w+)+", relative.name, re.IGNORECASE)
    return next(filter(None, map(part_named, [*relative.parent.parts, shard[1] if shard else ""])), None)


def part_of_folders(file: Path, root: Path) -> Part | None:
    """Go only by the folders below `root`: a picture called test.png may well be one to train on."""
    folders = file.relative_to(root).parent.parts if file.is_relative_to(root) else ()
    return next(filter(None, map(part_named, folders)), None)


def part_folders(root: Path) -> dict[Part, list[Path]]:
    """Return the folders in `root` that are named for each part, the plainest name first."""
    folders = [path for path in entries(root) if path.is_dir()]
    found = {part: [each for each in folders if part_named(each.name) == part] for part in PART_NAMES}
    plain = [name for names in PART_NAMES.values() for name in names]
    return {
        part: sorted(named, key=lambda each: [*plain, each.name.lower()].index(each.name.lower()))
        for part, named in found.items()
        if named
    }


def existing(path: Path | str) -> Path:
    """Return `path`, or say that it is missing, and what lies beside it."""
    path = Path(path)
    if not path.exists():
        cure = suggest(path.name, [each.name for each in entries(path.parent)]) if path.parent.is_dir() else ""
        raise UserError(f"{path} does not exist; {cure if cure.startswith('did') else 'check the path'}")
    return path


def check_suffix(path: Path, suffixes: Collection[str], kind: str) -> None:
    """Refuse to write `kind` under a name that promises something else."""
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{path} is not a file name for {kind}; end it in {' or '.join(filter(None, suffixes))}")


def check_folder_name(path: Path, contents: str) -> None:
    """Refuse to write several files, the `contents`, under a name that promises one."""
    if not path.is_dir() and (path.exists() or path.suffix.lower() in FILE_SUFFIXES):
        raise UserError(f"{path} names a file; give --out a folder, which will hold {contents}")


def spellings(written: str) -> list[str]:
    """Return what a path in a text file may be on disk. Windows writes backslashes, and macOS splits off accents."""
    slashed = written.replace("\\", "/")
    composed, decomposed = unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    return list(dict.fromkeys([written, slashed, composed, decomposed]))


def entries(folder: Path) -> list[Path]:
    """Return what a folder holds, by name, without hidden files and what file managers leave behind."""
    return sorted(
        path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _LITTER
    )


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of `names` that is in `folder`, in any letter case."""
    present = {path.name.lower(): path for path in entries(folder)}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def files_under(folder: Path, _depth: int = 1) -> list[Path]:
    """Return the files at any depth. A link to a folder is followed, unless the walk came through that folder."""
    check_nesting(folder, _depth)
    if folder.is_symlink() and folder.resolve() in (parent.resolve() for parent in folder.absolute().parents):
        return []
    return [file for path in entries(folder) for file in (files_under(path, _depth + 1) if path.is_dir() else [path])]


def expand(inputs: Iterable[Path | str], suffixes: Collection[str], kind: str) -> list[Path]:
    """Return the files named, and those with one of the lower-case `suffixes` under the folders named."""
    files = []
    for path in map(existing, inputs):
        found = [file for file in files_under(path) if file.suffix.lower() in suffixes] if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path} holds no {kind} ({', '.join(sorted(suffixes))}); check the path")
        files += found
    if not files:
        raise UserError(f"there is no input; name one or more {kind}, or folders of them")
    return files
