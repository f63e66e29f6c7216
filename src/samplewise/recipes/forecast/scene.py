"""The scene that a run fits: reading it, what the run remembers of it, and whether other data show it too."""

import math
import zlib
from pathlib import Path

import numpy as np

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats import units
from samplewise.formats.rasters import Series, read_series
from samplewise.formats.rasters.grid import ROUNDING, Grid
from samplewise.formats.summary import counted, say_read
from samplewise.recipes.forecast.settings import Settings
from samplewise.recipes.forecast.timeline import Calendar

_MOST_DEVIATIONS, _MOST_FACTOR = 8, 50


def read_scene(run: sw.Run[Settings], source: Path) -> Series:
    stated_scale, modis_divides = (run.facts.get(name, True) for name in ("uses_stated_scale", "modis_divides"))
    return read_series(source, run.settings.reading(stated_scale=stated_scale, modis_divides=modis_divides))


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
        raise sw.UserError(
            f"{source} states no scale, so its integers would be multiplied by {series.scaling[0]:g}, where the "
            f"training series had the scale {scale:g} and the offset {offset:g}; "
            "state the scale in its files, or save floats"
        )
    _check_unit(run, series)
    if series.grid and not grid.fits(series.grid, facts["shape"], slack):
        raise sw.UserError(f"{source} lies elsewhere on the map than the training scene; train on it in a new run")
    calendar = stored_calendar(run)
    calendar.check_fits(series)
    if facts["has_quality"] and not series.has_quality:
        warn(f"{source} has no quality layer, unlike the training series, so cloudy pixels will count as clear ones")
    return series, calendar


def _check_unit(run: sw.Run[Settings], series: Series) -> None:
    """Where a unit is not stated, values that lie far from all those of training show another one."""
    if units.differ(series.unit, trained := run.facts.get("unit", "")):
        raise sw.UserError(f"{series.source} is in {series.unit}, and the run was trained in {trained}; convert it")
    if "level" in run.facts:
        (mean, deviation), (usual_mean, usual_deviation) = _level(series.frames), run.facts["level"]
        is_far = abs(mean - usual_mean) > _MOST_DEVIATIONS * usual_deviation > 0
        # A few frames of one season vary less than the years do.
        if is_far or not (
            deviation == 0 or 1 / _MOST_FACTOR < deviation / (usual_deviation or deviation) < _MOST_FACTOR
        ):
            raise sw.UserError(
                f"{series.source} has values of {mean:.4g} ± {deviation:.2g}, and the training series {usual_mean:.4g} "
                f"± {usual_deviation:.2g}, so its unit or scale is another; convert it"
            )


def _level(frames: np.ndarray) -> tuple[float, float]:
    """Return the mean and the deviation of the pixels that have a weight."""
    count, total, squares = 0, 0.0, 0.0
    for values, weights in frames:
        kept = values[weights > 0].astype(np.float64)
        count, total, squares = count + len(kept), total + float(kept.sum()), squares + float(np.square(kept).sum())
    mean = total / count if count else math.nan
    return mean, math.sqrt(max(0, squares / max(1, count) - mean**2))


def remember_scene(run: sw.Run[Settings], series: Series, calendar: Calendar, validation: int, test: int) -> None:
    labels = calendar.labels_of(series)
    run.remember(
        shape=series.frames.shape[2:],
        **calendar._asdict() | {"calendar": run.facts.get("calendar", calendar.calendar)},
        validation_from=labels[validation],
        test_from=labels[test],
        has_quality=series.has_quality,
        checksum=zlib.crc32(series.frames[:test].data),
    )
    if "transform" not in run.facts:  # the same frames may come back as a stack, scaled and with no place on the map
        run.remember(transform=series.grid.transform if series.grid else (), slack=0.0)
        run.remember(scaling=series.scaling, uses_stated_scale=True, modis_divides=True)
        run.remember(unit=series.unit, level=_level(series.frames[:test]))


def say_what_was_read(series: Series, labels: list[str], validation: int, test: int, cell: int | None) -> None:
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
            "values": f"{series.layer}, {height}x{width} pixels, from {low:.4g} to {high:.4g} {series.unit}".rstrip(),
            "scale": f"{scale:g}{f' and the offset {offset:g}' if offset else ''} ({series.scale_is})",
            "quality": f"{series.quality_layer or 'none'}; {share:.1%} of the pixels have a weight",
            **({"motion": f"followed by optical flow, in cells of {cell}x{cell} pixels"} if cell else {}),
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
