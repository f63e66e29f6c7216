"""Which files of a corpus are its training, validation and test splits."""

import re
from collections.abc import Callable
from pathlib import Path

from samplewise.errors import UserError, warn
from samplewise.formats import paths
from samplewise.formats.packed import plain_name, plain_suffix
from samplewise.formats.summary import listed, note
from samplewise.formats.tables import rows

_PLAIN = (".txt", ".tsv")
_CODE_AND_BY_PRODUCTS = (".py", ".ipynb", ".sh", ".bin", ".npy", ".pt", ".log", ".bak", ".toml", ".yaml", ".yml")
_NOT_TEXT = re.compile(r"(readme|licen[cs]e|copying|vocab|vocabulary)([._-].*)?", re.IGNORECASE)
# As WMT, IWSLT and FLORES name their held-out sets.
_CAMPAIGN_WORDS = {
    **dict.fromkeys(("newstest", "newsdiscusstest", "newssyscomb", "tst", "devtest"), "test"),
    **dict.fromkeys(("newsdev", "newsdiscussdev"), "validation"),
}


def sort_into_parts(data: Path | None, choose: Callable[[list[Path]], list[Path]]) -> dict[str, list[Path]]:
    """Do what `corpus.find_parts` says. `choose` picks the data among the files that are named for no part."""
    if data is None:
        raise UserError("this recipe needs text; give --data a text file, or a folder with train, valid and test files")
    if not paths.existing(data).is_dir():
        return {"all": [data]}
    parts: dict[str, list[Path]] = {}
    unnamed: list[Path] = []
    for path in paths.entries(data):
        files = [file for file in (paths.files_under(path) if path.is_dir() else [path]) if not _is_by_product(file)]
        named = _parts_named_in(path.name)
        if files and len(named) > 1:
            raise UserError(f"{path} is named as both {' and '.join(named)} data; rename it")
        for file in files:
            part = named[0] if named else paths.part_within(file.relative_to(data))
            (parts.setdefault(part, []) if part else unnamed).append(file)
    if "train" in parts:
        if unread := [file.name for file in unnamed if file.suffix.lower() in _PLAIN]:
            warn(
                f"{data}: {listed(unread, 5)} are not named train, valid or test, and are not read; "
                "to train on them, move them into a folder named train"
            )
        return parts
    if chosen := choose(unnamed):
        if unread := sorted(file.name for file in {*unnamed} - {*chosen} if _may_be_text(file)):
            note(f"{data}: {listed(unread, 5)} are not read; to read one, give it as --data")
        return {"train" if parts else "all": chosen} | parts
    if not parts:
        raise UserError(f"{data} holds no .txt files or tables, and none named train, valid or test; check the path")
    return parts


def texts_among(files: list[Path]) -> list[Path]:
    """Return the plain texts. Tables and packed files that lie beside such are mostly their lists and their sources."""
    return [file for file in files if file.suffix.lower() in _PLAIN] or list(filter(_may_be_text, files))


def _parts_named_in(name: str) -> list[str]:
    named = {_CAMPAIGN_WORDS.get(word) or paths.part_named(word) for word in re.findall("[a-z]+", name.lower())}
    return [part for part in paths.PART_NAMES if part in named]


def _is_by_product(file: Path) -> bool:
    is_unpacked_already = plain_name(file) != file and plain_name(file).is_file()
    return bool(_NOT_TEXT.fullmatch(file.name)) or file.suffix.lower() in _CODE_AND_BY_PRODUCTS or is_unpacked_already


def _may_be_text(file: Path) -> bool:
    return plain_suffix(file) in (".txt", *rows.SUFFIXES)
