"""Finding the videos at a path, and dealing them out. Frames of one video are alike, so videos stay whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import samplewise as sw
from samplewise.errors import UserError, suggest
from samplewise.formats import paths
from samplewise.formats.kinds import misnamed
from samplewise.formats.paths import Part
from samplewise.formats.video import collective, volleyball
from samplewise.formats.video.scenes import Layout, Scenes, Video, Window
from samplewise.recipes._shared.splits import (
    TEST_SHARE,
    Pool,
    Rows,
    is_from_earlier_release,
)
from samplewise.recipes.group_activity.settings import Settings
from samplewise.runs.migrations import splits as earlier

LAYOUTS = {layout.name: layout for layout in (collective.LAYOUT, volleyball.LAYOUT)}
_VALIDATION_SHARE = 0.15
_EXPECTED = (
    "videos/MATCH/annotations.txt (Volleyball), "
    "or seq01/annotations.txt or annotations/1_annotations.txt (Collective Activity)"
)


def find_videos(path: Path | None, *, trained_on: str | None = None) -> tuple[Layout, list[Video]]:
    if path is None:
        raise UserError(f"there are no data; give --data a folder that holds {_EXPECTED}")
    paths.existing(path)
    for layout in LAYOUTS.values():
        if videos := layout.find(path):
            if trained_on not in (None, layout.name):
                raise UserError(f"{path} holds {layout.name} data; give this run {trained_on} data, as in its training")
            return layout, videos
    cure = f"give a folder that holds {_EXPECTED}"
    raise misnamed(path, "a folder of annotations", cure) or UserError(f"{path} is in no known layout; {cure}")


def assign_parts(videos: list[Video], test: Sequence[str], validation: Sequence[str]) -> list[Video]:
    """Let the videos named replace those that the data set has in a part."""
    if both := set(test) & set(validation):
        raise UserError(f"the video {min(both)} is in both --test-videos and --validation-videos; remove it from one")
    known = [video.name for video in videos]
    chosen: dict[Part, Sequence[str]] = {"test": test, "validation": validation}
    for part, names in chosen.items():
        for name in names:
            if name not in known:
                raise UserError(f"--{part}-videos names {name!r}, which is not in the data; {suggest(name, known)}")
        if names:
            videos = [
                replace(video, part=part if video.name in names else "train" if video.part == part else video.part)
                for video in videos
            ]
    return videos


def divided(run: sw.Run[Settings], layout: Layout, videos: list[Video], window: Window) -> tuple[Scenes, Rows]:
    """Return the clips of the videos that are not named for the test, and their splits. Videos stay whole."""
    parts, share = {video.part for video in videos}, run.settings.validation_share
    others = [video for video in videos if video.part != "test"]
    if is_from_earlier_release(run):
        used = {*run.facts["training_videos"], *run.facts["validation_videos"]}
        scenes = Scenes(others if "test" in parts else [video for video in others if video.name in used], window)
        return scenes, earlier.scenes(
            run.facts, [scenes.video_of(clip).name for clip in range(len(scenes))], share or 0
        )
    scenes = Scenes(others, window)
    if share is None:
        has_pictures = reads_pictures(run.settings, scenes, np.arange(len(scenes)))
        share = 0 if run.settings.is_pooled(layout, has_pictures=has_pictures) else _VALIDATION_SHARE
    video_of, activities = scenes.index["video"], scenes.index["activity"]
    present = np.unique(video_of).tolist()
    named = [number for number in present if others[number].part == "validation"]
    pooled = np.array([number for number in present if number not in named], np.int64)
    if len(pooled) <= ("test" not in parts):
        raise UserError(
            f"{run.settings.data} has no labelled clip outside its test and validation videos; "
            "add videos, or choose others with --test-videos and --validation-videos"
        )
    keys, test = video_keys(scenes, pooled), 0 if "test" in parts else TEST_SHARE
    spare = len(set(keys.tolist())) - 1 - bool(test)
    # The last clips of a video would be given away by its first ones, so a single video has no validation.
    validation = 0 if named or spare < 1 else share
    labels = [str(np.bincount(activities[video_of == number]).argmax()) for number in pooled]
    can_keep_all = len(set(labels)) <= spare + 1 - bool(validation)
    rows = Pool(run, keys, lambda: None, labels=labels if can_keep_all else None).cut(validation=validation, test=test)
    chosen = {part: pooled[rows[part]].tolist() for part in rows}
    chosen["validation"] += named
    return scenes, {part: np.flatnonzero(np.isin(video_of, numbers)) for part, numbers in chosen.items()}


def reads_pictures(settings: Settings, scenes: Scenes, chosen: np.ndarray) -> bool:
    return settings.may_read_pictures and any(any(scenes.pictures_of(number)) for number in chosen.tolist())


def video_keys(scenes: Scenes, numbers: np.ndarray) -> np.ndarray:
    """Hash each video by its boxes, and by the picture of its first clip."""

    def content(number: int) -> list[Any]:
        clips = np.flatnonzero(scenes.index["video"] == number).tolist()
        return [scenes.boxes_of(clips[0], clips[-1]), scenes.pictures_of(clips[0])[scenes.window.key]]

    return sw.HoldOut.keys(map(content, numbers.tolist()))


def check_distinct(scenes: Scenes) -> None:
    """Refuse two clips whose predictions could not be told apart."""
    uses = Counter(video.name for video in scenes.videos)
    namesakes = [number for number, video in enumerate(scenes.videos) if uses[video.name] > 1]
    sources: dict[tuple[str, int], Path] = {}
    for number in np.flatnonzero(np.isin(scenes.index["video"], namesakes)).tolist():
        video, frame = scenes.video_of(number), scenes[number].frame
        if (video.name, frame) in sources:
            raise UserError(
                f"{sources[video.name, frame]} and {video.source} both give frame {frame} of a video {video.name}; "
                "predict on one at a time, each with its own --out"
            )
        sources[video.name, frame] = video.source
