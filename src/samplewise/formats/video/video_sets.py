"""Sets of labelled videos: folders by class, or a list."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from samplewise.errors import UserError, warn
from samplewise.formats import paths
from samplewise.formats.video.video_lists import Video, read_video_list
from samplewise.formats.video.videos import SUFFIXES

_LISTS = ("clips.csv", "videos.csv", "labels.csv", "metadata.csv", "annotations.csv")


def read_video_set(path: Path) -> dict[str, list[Video]]:
    """Return the parts that `path` has, out of "train", "validation" and "test". No video is opened."""
    if paths.existing(path).is_file():
        if path.suffix.lower() in SUFFIXES:
            raise UserError(f"{path} is a single video; give a folder with one subfolder per class, or a CSV list")
        parts = read_video_list(path)
    elif (listing := paths.child(path, *_LISTS)) is not None:
        parts = read_video_list(listing)
        listed = {str(video.path.resolve()) for part in parts.values() for video in part}
        present = (file for file in paths.files_under(path) if file.suffix.lower() in SUFFIXES)
        if others := [file for file in present if str(file.resolve()) not in listed]:
            warn(f"left out {len(others):,} videos that {listing} does not list, such as {others[0]}")
    else:
        parts = {}
        for part, folder in _part_folders(path).items():
            for video in _in_class_folders(folder):  # the splits may lie within the classes, as in jump/test
                inner = paths.part_named(video.group) if folder == path else None
                group = "".join(video.path.relative_to(folder).parent.parts[2:3]) if inner else video.group
                parts.setdefault(inner or part, []).append(video._replace(group=group))
    training_groups = {video.group for video in parts.get("train", ())} - {""}
    for part in ("validation", "test"):
        if shared := sorted(training_groups & {video.group for video in parts.get(part, ())}):
            warn(f"{path}: the group {shared[0]!r} is in both train and {part}, which may inflate the {part} score")
    return parts


def classes_of(videos: Sequence[Video]) -> list[str]:
    """Return the class names, with numbers in numerical order."""
    return sorted({video.label for video in videos}, key=lambda name: (len(name) if name.isdigit() else 0, name))


def _part_folders(root: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    entries = [entry for entry in paths.entries(root) if entry.is_dir()]
    for entry in entries:
        # A class may be called "train", as a vehicle; a part holds folders.
        part = paths.part_named(entry.name) if any(each.is_dir() for each in paths.entries(entry)) else None
        if part and folders.setdefault(part, entry) != entry:
            raise UserError(f"{root} holds both {folders[part].name} and {entry.name}; merge them")
    if folders and (others := [entry.name for entry in entries if entry not in folders.values()]):
        warn(f"{root}: left out the folders {others}, which are not train, validation or test folders of classes")
    return folders or {"train": root}


def _in_class_folders(root: Path) -> list[Video]:
    videos, others = [], []
    for entry in paths.entries(root):
        for file in paths.files_under(entry) if entry.is_dir() else [entry]:
            if entry.is_dir() and file.suffix.lower() in SUFFIXES:
                label, *folders, _ = (unicodedata.normalize("NFC", name) for name in file.relative_to(root).parts)
                videos.append(Video(file, label, folders[0] if folders else ""))
            elif entry.is_dir() or file.suffix.lower() in SUFFIXES:
                others.append(file)
    if not videos:
        raise UserError(
            f"{root} holds no labelled videos; give a folder with one subfolder of videos per class, "
            "or a CSV file with the columns path and label"
        )
    if others:
        warn(f"left out {len(others):,} files that are not videos or not in a class folder, such as {others[0]}")
    return videos
