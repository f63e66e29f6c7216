"""Which picture files make up a set, and their labels: from folders by class, or from tables."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import UserError, warn
from samplewise.formats import paths, policy
from samplewise.formats.bad_items import BadItems
from samplewise.formats.image.images import SUFFIXES
from samplewise.formats.packed import plain_name, plain_suffix
from samplewise.formats.summary import listed, note
from samplewise.formats.tables import rows
from samplewise.formats.tables.cells import Cells, cell_in, is_missing, plain
from samplewise.formats.tables.records import part_in, read_records

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename", "img", "imageid", "id"),
    "label": ("label", "class", "category", "labels", "classname", "target"),
    "split": ("split", "subset"),
    "group": (),
}
BY_FOLDER = "folder"
"""For --group-by: the folder that a picture lies in."""
_LISTS = ("labels", "metadata", "annotations")
_NO_CLASSES = ("images", "imgs", "img", "pictures", "photos", "data")


class Picture(NamedTuple):
    file: Path
    label: str
    group: str = ""


class Listing(NamedTuple):
    origin: str
    pictures: list[Picture]


def list_pictures(source: Path, labelled: bool, bad: BadItems) -> dict[str, Listing]:
    """Return the pictures of each part. Unless `labelled`, they may lack labels, and a folder's tables are not read."""
    if source.is_file():
        return _from_tables([source], labelled, bad)
    chosen = policy.current().columns
    wants_table = chosen.get("group", BY_FOLDER) != BY_FOLDER or "label" in chosen
    if not labelled and not wants_table:
        return _from_folders(source, labelled, bad)
    tables = [file for file in paths.entries(source) if _names_labels(file)]
    if tables and (wants_table or not _has_classes(source)):
        return _from_tables(tables, labelled, bad)
    parts = _from_folders(source, labelled, bad)
    by_folder = {file.resolve(): label for listing in parts.values() for file, label, _ in listing.pictures}
    for table in (file for file in paths.entries(source) if plain_suffix(file) in rows.SUFFIXES and file.is_file()):
        listed_labels = _labels_in(table)
        if differing := [file for file, label in listed_labels.items() if by_folder.get(file, label) != label]:
            if table in tables and by_folder.keys() <= {file for each in tables for file in _labels_in(each)}:
                return _from_tables(tables, labelled, bad)
            raise UserError(
                f"{table} labels {differing[0].name} {listed_labels[differing[0]]!r}, and its folder "
                f"{by_folder[differing[0]]!r}; give the table as --data, or move it away to go by the folders"
            )
    return parts


def _labels_in(table: Path) -> dict[Path, str]:
    """Return what a table says of the pictures beside it, if it has a column that is named as labels are."""
    finder, labels = _Finder(table.parent), {}
    with suppress(UserError):
        for place, _, values, cells in read_records(table, _COLUMNS, required=("path", "label"), bad=BadItems("rows")):
            # Sizes or dates are no labels, and neither are earlier predictions.
            is_named = _names_labels(table) or any(plain(name) in _COLUMNS["label"] for name, _ in cells)
            if not is_named or cell_in(cells, "probability"):
                break
            with suppress(UserError):
                labels[finder.find(place, values["path"], None).resolve()] = _label(place, values["label"])
    return labels


def listed_pictures(table: Path, bad: BadItems) -> Iterator[tuple[Path, Cells]]:
    """Yield the file that each row names, with the row."""
    finder = _Finder(table.parent)
    for place, _, values, cells in read_records(table, _COLUMNS, required=["path"], unnamed=_unnamed(table), bad=bad):
        with bad.catching():
            yield finder.find(place, values["path"], None), cells


def _from_folders(root: Path, labelled: bool, bad: BadItems) -> dict[str, Listing]:
    # A class may be called "train", as a vehicle; a part holds folders.
    named = {
        part: holding
        for part, folders in paths.part_folders(root).items()
        if (holding := [each for each in folders if _subfolders(each) or (paths.entries(each) and not labelled)])
    }
    if not named:
        _check_classes(root, labelled)
        inside: dict[str, Listing] = {}
        for picture in _by_class(root, labelled):  # the splits may lie within the classes, as in cat/test
            part = paths.part_of_folders(picture.file, root / picture.file.relative_to(root).parts[0]) or "train"
            inside.setdefault(part, Listing(root.name, [])).pictures.append(picture)
        return inside
    if unread := [each.name for each in _subfolders(root) if each not in [folders[0] for folders in named.values()]]:
        note(f"{root}: the folders {listed(unread)} are not read, since others are named for the splits")
    parts: dict[str, Listing] = {}
    for part, (folder, *_) in named.items():
        inner = _subfolders(folder)
        if [each.name for each in inner] == [folder.name]:  # as an archive of one folder unpacks
            folder, inner = inner[0], _subfolders(inner[0])
        annotations = paths.child(folder, f"{folder.name}_annotations.txt") if labelled else None
        if annotations:
            parts[part] = Listing(annotations.name, _tiny_imagenet(annotations, bad))
        elif labelled and part == "test" and len(named) > 1 and [each.name.lower() for each in inner] == ["images"]:
            note(f"{folder} is not read, since its pictures have no labels")
        else:
            parts[part] = Listing(f"{folder.name}/", _by_class(folder, labelled))
    return parts


def _check_classes(root: Path, labelled: bool) -> None:
    """Catch the layouts in which parts would pass for classes."""
    folders = _subfolders(root) if labelled else []
    parts = {paths.part_named(each.name) for each in folders}
    if len(parts) > 1 and None not in parts:
        raise UserError(
            f"{root}: {listed(each.name for each in folders)} are splits, and their pictures have no labels; "
            "sort them into a folder per class, or list them in labels.csv with the columns path and label"
        )


def _by_class(root: Path, labelled: bool) -> list[Picture]:
    pictures, others = [], []
    for entry in paths.entries(root):
        for file in paths.files_under(entry) if entry.is_dir() else [entry]:
            if (entry.is_dir() or not labelled) and _is_picture(file):
                label = unicodedata.normalize("NFC", entry.name) if entry.is_dir() else ""
                pictures.append(Picture(file, label, _group(file, {})))
            elif (entry.is_dir() or _is_picture(file)) and file.name != f"{entry.name}_boxes.txt":
                others.append(file)
    if not pictures:
        raise UserError(
            f"{root} holds no labelled images; give a folder with one subfolder of pictures per class, a table of "
            "paths and labels, a folder of IDX files such as train-images-idx3-ubyte.gz, or a .npz file"
        )
    if others:
        warn(f"left out {len(others)} files that are not pictures or not in a class folder, such as {others[0]}")
    return pictures


def _tiny_imagenet(annotations: Path, bad: BadItems) -> list[Picture]:
    """Its rows have a picture's name, its class and a box, and no header."""
    table, finder, pictures = rows.open_table(annotations, normalize=False), _Finder(annotations.parent), []
    for line, cells in table:
        with bad.catching():
            label = _label(table.place(line), cells[1] if len(cells) > 1 else "")
            pictures.append(Picture(finder.find(table.place(line), cells[0], None), label))
    return pictures


def _from_tables(tables: list[Path], labelled: bool, bad: BadItems) -> dict[str, Listing]:
    finder, parts = _Finder(tables[0].parent), dict[str, Listing]()
    places: dict[Path, str] = {}
    for table in tables:
        own = _part_of_table(table) if len(tables) > 1 else None
        required = ("path", "label") if labelled else ("path",)
        try:
            records = list(read_records(table, _COLUMNS, required=required, unnamed=_unnamed(table), bad=bad))
        except UserError as error:
            if own != "test":
                raise
            note(f"there is no test split, since {error}")  # a competition's test list has no labels
            continue
        for place, _, values, _ in records:
            with bad.catching():
                part = part_in(place, values, own or "train")
                label = _label(place, values["label"]) if labelled else ""
                file = finder.find(place, values["path"], part)
                if own is None and "split" not in values and not paths.part_named(label):
                    part = paths.part_of_folders(file, table.parent) or part
                if places.setdefault(file, place) != place:
                    raise UserError(f"{place}: {file.name} is also in {places[file]}; list each picture once")
                parts.setdefault(part, Listing(table.name, [])).pictures.append(
                    Picture(file, label, _group(file, values))
                )
    if not parts and not bad.count:
        raise UserError(f"{tables[0]} lists no pictures; add a row for each, with its path and label")
    return parts


def _group(file: Path, values: Mapping[str, str]) -> str:
    return file.parent.name if policy.current().columns.get("group") == BY_FOLDER else values.get("group", "")


def _unnamed(table: Path) -> tuple[str, ...]:
    """A list may do without a header if it begins with a picture's name."""
    first = next(iter(rows.open_table(table)), None)
    return ("path", "label") if first and first.cells and _is_picture(Path(first.cells[0])) else ()


class _Finder:
    """Finds a picture by its path from `folder`, or else by its name alone, with or without the suffix."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, place: str, written: str, part: str | None) -> Path:
        try:
            candidates = (self.folder / each for each in paths.spellings(written))
            if direct := next((each for each in candidates if each.is_file()), None):
                return direct
        except OSError as error:
            raise UserError(f"{place}: {written!r:.100} cannot be looked up ({error.strerror}); correct it") from error
        found = self._by_name.get(unicodedata.normalize("NFC", written), [])
        if len(found) > 1:  # the parts often number their pictures alike
            found = [
                each for each in found if paths.part_named(each.relative_to(self.folder).parts[0]) == part
            ] or found
        if len(found) != 1:
            problem = f"may be {listed(found, 3)}" if found else f"is not a picture in {self.folder}"
            raise UserError(f"{place}: {written!r:.100} {problem}; write its path relative to the table's folder")
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for file in filter(_is_picture, paths.files_under(self.folder)):
            for name in (file.name, file.stem):
                found[unicodedata.normalize("NFC", name)].append(file)
        return found


def _label(place: str, cell: str) -> str:
    if is_missing(cell) and cell.lower() != "none":  # which may well be a class
        raise UserError(f"{place}: the label is missing; fill it in, or remove the row")
    # One gap makes pandas write a whole column as 3.0.
    return unicodedata.normalize("NFC", cell.removesuffix(".0") if re.fullmatch(r"\d+\.0", cell) else cell)


def _names_labels(file: Path) -> bool:
    is_named = plain_name(file).stem.lower() in _LISTS or _part_of_table(file) is not None
    return is_named and plain_suffix(file) in rows.SUFFIXES and file.is_file()


def _part_of_table(file: Path) -> str | None:
    return paths.part_named(re.sub(r"[-_ .]?labels[-_ .]?", "", plain_name(file).stem, flags=re.IGNORECASE))


def _has_classes(root: Path) -> bool:
    folders = [
        each for top in _subfolders(root) for each in (_subfolders(top) if paths.part_named(top.name) else [top])
    ]
    return len({each.name for each in folders if not paths.part_named(each.name)} - set(_NO_CLASSES)) > 1


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in paths.entries(folder) if each.is_dir()]


def _is_picture(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES
