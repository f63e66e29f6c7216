"""The scene that a run fits: reading it, what the run remembers of it, and whether other data show it too."""

import zlib
from pathlib import Path

import numpy as np

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats.rasters import Series, read_series
from samplewise.formats.rasters.grid import ROUNDING, Grid
from samplewise.formats.summary import counted, say_read
from samplewise.recipes.forecast.settings import Settings
from samplewise.recipes.forecast.timeline import Calendar


def read_scene(run: sw.Run[Settings], source: Path) -> Series:
    return read_series(source, run.settings.reading(stated_scale=run.facts.get("uses_stated_scale", True)))


def read_same_scene(run: sw.Run[Settings], source: Path) -> tuple[Series, Calendar]:
    """The model holds each pixel's climatology, so it fits one scene only."""
    series, facts = read_scene(run, source), run.facts
    if list(series.frames.shape[2:]) != facts["shape"]:
        size, trained = ("x".join(map(str, shape)) for shape in (series.frames.shape[2:], facts["shape"]))
        raise sw.UserError(f"{source} has frames of {size} pixels, and the run {trained}; give it the training scene")
    grid, slack = Grid(tuple(facts["transform"])), facts["slack"] + ROUNDING
    has_guessed = series.scale_is == "the default" and series.scaling != (1, 0)
    if has_guessed and facts["scaling"] not in (None, list(series.scaling)):
        scale, offset = facts["scaling"]
        warn(
            f"{source} states no scale, so its integers are multiplied by {series.scaling[0]:g}, where the "
            f"training series had the scale {scale:g} and the offset {offset:g}; check that the units agree"
        )
    if series.grid and not grid.fits(series.grid, facts["shape"], slack):
        raise sw.UserError(f"{source} lies elsewhere on the map than the training scene; train on it in a new run")
    calendar = stored_calendar(run)
    calendar.check_fits(series)
    if facts["has_quality"] and not series.has_quality:
        warn(f"{source} has no quality layer, unlike the training series, so cloudy pixels will count as clear ones")
    return series, calendar


def remember_scene(run: sw.Run[Settings], series: Series, calendar: Calendar, validation: int, test: int) -> None:
    labels = calendar.labels_of(series)
    run.remember(
        shape=series.frames.shape[2:],
        **calendar._asdict(),
        validation_from=labels[validation],
        test_from=labels[test],
        has_quality=series.has_quality,
        checksum=zlib.crc32(series.frames[:test].data),
    )
    if "transform" not in run.facts:  # the same frames may come back as a stack, scaled and with no place on the map
        run.remember(transform=series.grid.transform if series.grid else (), slack=0.0)
        run.remember(scaling=series.scaling, uses_stated_scale=True)


def say_what_was_read(series: Series, labels: list[str], validation: int, test: int) -> None:
    parts = {"train": labels[:validation], "validation": labels[validation:test], "test": labels[test:]}
    low, high, usable = np.inf, -np.inf, 0
    for values, weights in series.frames:
        kept = values[weights > 0]
        low, high, usable = kept.min(initial=low), kept.max(initial=high), usable + len(kept)
    (scale, offset), (height, width) = series.scaling, series.frames.shape[2:]
    share = usable / series.frames[:, 0].size
    say_read(
        series.source,
        {
            "values": f"{series.layer}, {height}x{width} pixels, from {low:.4g} to {high:.4g}",
            "scale": f"{scale:g}{f' and the offset {offset:g}' if offset else ''} ({series.scale_is})",
            "quality": f"{series.quality_layer or 'none'}; {share:.1%} of the pixels have a weight",
            **{part: f"{counted(len(own), 'frames')}, {own[0]} to {own[-1]}" for part, own in parts.items()},
        },
    )


def stored_calendar(run: sw.Run[Settings]) -> Calendar:
    return Calendar(*(run.facts[name] for name in Calendar._fields))


def continues_training(run: sw.Run[Settings], undated: Series) -> bool:
    return bool(zlib.crc32(undated.frames[: int(run.facts["test_from"])].data) == run.facts["checksum"])


def check_usable(series: Series, start: int, stop: int, part: str) -> None:
    if not any(weights.any() for weights in series.frames[start:stop, 1]):
        raise sw.UserError(
            f"{series.source}: no pixel of the {part} split has a weight above 0; "
            "check the quality layer, --quality-weights, --quality-bits and --nodata"
        )
