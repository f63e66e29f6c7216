"""Which videos train, validate and test."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import median

import numpy as np

import samplewise as sw
from samplewise.errors import suggest
from samplewise.formats.bad_items import BadItems
from samplewise.formats.summary import counted, listed, say_read
from samplewise.formats.tables.cells import one_spelling
from samplewise.formats.video.video_lists import Video
from samplewise.formats.video.video_sets import classes_of, read_video_set
from samplewise.formats.video.videos import Undecodable
from samplewise.recipes._shared.splits import TEST_SHARE, Pool, is_from_earlier_release, picked
from samplewise.recipes.video.clips import open_cache
from samplewise.recipes.video.settings import Settings
from samplewise.runs.migrations import splits as earlier

BY_FILE = "file"
"""For --group-by: each video is a recording of its own."""
_REPORT_SECONDS = 15
_CURE = (
    "name each clip's recording in a column 'group' or by a folder within its class, "
    "or give --group-by file if no two videos share a recording"
)

Parts = dict[str, list[Video]]


def read_parts(run: sw.Run[Settings]) -> Parts:
    data = run.settings.data
    if data is None:
        raise sw.UserError("there are no videos; give --data a folder with one subfolder per class, or a CSV list")
    parts = run.workers.from_leader(lambda: read_video_set(data))
    classes = one_spelling((video.label for part in parts.values() for video in part), run.facts.get("classes", ()))
    return {name: [video._replace(label=classes[video.label]) for video in part] for name, part in parts.items()}


def divide(run: sw.Run[Settings], parts: Parts) -> Parts:
    """Return all three splits. The training and validation videos are decoded."""
    settings = run.settings
    if "train" not in parts:
        raise sw.UserError(f"{settings.data} has only a {' and a '.join(parts)} split; add the training videos")
    whole, pool = parts["train"], pool_of(run, parts)
    if settings.group_by not in (None, BY_FILE) and not any(video.group for video in whole):
        raise sw.UserError(f"{settings.data} gives no video a {settings.group_by!r}; {_CURE}")
    recordings = set(
        zip(map(str, pool.keys) if pool.groups is None else pool.groups, (v.label for v in whole), strict=True)
    )
    per_class = Counter(label for _, label in recordings).values()
    # A fifth, unless one group is more than that: a class of two scenes learns far less from one.
    fewest = 5 + ("test" not in parts)
    share = (
        (0.2 if median(per_class) >= fewest else 0.0)
        if settings.validation_share is None
        else settings.validation_share
    )
    if share and max(per_class) == 1 and "validation" not in parts and not is_from_earlier_release(run):
        raise sw.UserError(
            f"{settings.data}: no group can be held out for validation without emptying a class; {_CURE}"
        )
    rows = pool.cut(
        validation=0 if "validation" in parts else share,
        test=0 if "test" in parts or median(per_class) == 1 else TEST_SHARE,
    )
    cut = {name: parts[name] if name != "train" and name in parts else picked(whole, rows[name]) for name in rows}
    training = decodable(run, cut["train"], "training")
    validation = of_classes(decodable(run, cut["validation"], "validation"), classes_of(training))
    return cut | {"train": training, "validation": validation}


def pool_of(run: sw.Run[Settings], parts: Parts) -> Pool:
    """Clips of one recording give each other away. So those of a class whose recordings are unknown stay together."""
    whole, settings = parts["train"], run.settings

    def usable(rows: list[int]) -> list[int]:
        good = set(decodable(run, [whole[row] for row in rows], "training"))
        return [row for row in rows if whole[row] in good]

    share = 0 if "validation" in parts else settings.validation_share
    return Pool(
        run,
        run.workers.from_leader(lambda: np.fromiter(map(_key, whole), np.uint64)),
        lambda: earlier.videos(run.facts, whole, usable, share),
        groups=None if settings.group_by == BY_FILE else [video.group or f"all of {video.label}" for video in whole],
        labels=[video.label for video in whole],
    )


def _key(video: Video) -> int:
    with suppress(OSError):  # decoding reports it
        return int(sw.HoldOut.keys([video.path])[0])
    return 0


def scored_videos(run: sw.Run[Settings], parts: Parts) -> list[Video]:
    """Return the split that `--split` names, decoded."""
    split = run.settings.split
    if split != "train" and split in parts:
        videos = parts[split]
    else:
        whole = {"train": next(iter(parts.values()))} | parts
        pool = pool_of(run, whole)
        if (rows := pool.as_trained()) is not None and not len(rows[split]):
            raise sw.UserError(
                f"{run.folder} has no {split} split, since too few recordings are known in {run.settings.data}; "
                f"give other videos with --data. For a new run, {_CURE}"
            )
        videos = picked(whole["train"], pool.to_score(split))
    return of_classes(decodable(run, videos, split), run.facts["classes"])


def trained_videos(run: sw.Run[Settings], parts: Parts) -> list[Video]:
    rows = pool_of(run, parts).as_trained() if "train" in parts else None
    if rows is None:
        raise sw.UserError(f"{run.settings.data} does not hold the videos that the run was trained on")
    return decodable(run, picked(parts["train"], rows["train"]), "training")


def decodable(run: sw.Run[Settings], videos: Sequence[Video], part: str) -> list[Video]:
    """Fill the cache, with the workers taking turns, and return the videos that are in it."""
    cache, workers = open_cache(run.settings), run.workers
    own: dict[int, str] = {}
    reported_at = time.monotonic()
    for index in range(workers.rank, len(videos), workers.count):
        if workers.is_leader and time.monotonic() - reported_at > _REPORT_SECONDS:
            print(f"decoded {index:,} of {len(videos):,} {part} videos into {cache.folder}", file=sys.stderr)
            reported_at = time.monotonic()
        try:
            cache.frames(videos[index].path)
        except Undecodable as error:
            own[index] = str(error)
    problems, bad = (
        dict(sorted(item for share in workers.gather(own) for item in share.items())),
        BadItems(f"{part} videos"),
    )
    for problem in problems.values():
        bad.add(problem)
    bad.settle(len(videos), lenient=True)
    return [video for index, video in enumerate(videos) if index not in problems]


def of_classes(videos: list[Video], classes: Sequence[str]) -> list[Video]:
    known, bad = set(classes), BadItems("videos")
    for video in videos:
        if video.label not in known:
            cure = suggest(video.label, classes)
            bad.add(f"{video.path}: the class {video.label!r} is not among the training videos; {cure}")
    bad.settle(len(videos))
    return [video for video in videos if video.label in known]


def say_what_was_read(run: sw.Run[Settings], parts: Parts, cut: Parts) -> None:
    training, validation, test = cut["train"], cut["validation"], cut["test"]
    settings, counts = run.settings, Counter(video.label for video in training)
    assert settings.image_size is not None
    held_out = counted(len(validation), "videos")
    if not validation:
        held_out = "none; to validate by group, give a new run --validation-share 0.2"
    elif groups := sorted({video.group for video in validation} - {""}):
        held_out += f" of the groups {listed(groups, 8)}"
    say_read(
        str(settings.data),
        {
            "train": counted(len(training), "videos"),
            "validation": held_out,
            "test": counted(len(test), "videos") + ", held out" * ("test" not in parts) if test else f"none; {_CURE}",
            "classes": f"{len(counts):,}: " + listed(f"{name} ({counts[name]:,})" for name in run.facts["classes"]),
            "frames": f"{'x'.join(map(str, settings.image_size))} pixels, {settings.frame_rate:g} a second",
        },
    )
