"""The bands of GeoTIFF and NetCDF files: what each is called, its date, and its pixels."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samplewise.errors import UserError
from samplewise.formats import limits
from samplewise.formats.rasters import gdal
from samplewise.formats.rasters.dates import TIME_NAMES, split_date
from samplewise.formats.rasters.grid import Grid
from samplewise.formats.rasters.layers import Frame, Raster
from samplewise.formats.rasters.places import Places
from samplewise.formats.rasters.times import Time, from_cf

_BYTES_AT_ONCE = 1 << 24
_COORDINATES = re.compile(r"(nav_)?(lat|lon|latitude|longitude)|.*_(bnds|bounds)", re.IGNORECASE)


class Band(NamedTuple):
    path: Path
    number: int = 1
    variable: str | None = None
    label: str = ""
    """What tells its layer from the file's others: a variable, or a description without its date."""
    day: Time = None
    """Its date, if the file holds one."""
    place: str = ""
    """For messages, after the path."""
    problem: UserError | None = None
    """Why the file's bands cannot be listed. It matters only if the path puts the file in a layer that is read."""

    def __str__(self) -> str:
        return f"{self.path}{self.place}"


def list_bands(path: Path) -> list[Band]:
    """Return the bands that hold data. No pixel is read."""
    return _netcdf_bands(path) if gdal.is_netcdf(path) else _geotiff_bands(path)


def read_bands(bands: Sequence[Band]) -> Iterator[Frame]:
    """Yield a frame for each band. Neighbours in one file are read together, since they often share its blocks."""
    places = Places()
    for (path, variable), neighbours in groupby(bands, key=lambda band: (band.path, band.variable)):
        waiting = list(neighbours)
        while waiting:
            rasters: Sequence[Raster | UserError]
            try:
                if waiting[0].problem is not None:
                    raise waiting[0].problem
                with places.opened(path, variable) as (dataset, grid):
                    rasters = _read_some(dataset, grid, path, [band.number for band in waiting])
            except UserError as error:
                rasters = [error] * len(waiting)
            yield from (Frame(str(waiting[index]), rasters[index]) for index in range(len(rasters)))
            del waiting[: len(rasters)]


def _read_some(dataset: Any, grid: Grid, path: Path, numbers: list[int]) -> list[Raster]:
    limits.check_pixels(path, max(math.prod(dataset.shape), math.prod(dataset.block_shapes[0])))
    numbers = numbers[: max(1, _BYTES_AT_ONCE // (8 * math.prod(dataset.shape)))]
    stack, alpha = dataset.read(numbers), _alpha_band(dataset)
    # GDAL takes an alpha band for a mask only in pictures, but gdalwarp adds one to any type.
    hidden = None if alpha is None else dataset.read(alpha) == 0
    if hidden is None and "per_dataset" in (flag.name for flag in dataset.mask_flag_enums[0]):
        hidden = dataset.read_masks(1) == 0
    marks, scales, offsets = dataset.nodatavals, dataset.scales, dataset.offsets
    rasters = []
    for number, values in zip(numbers, stack, strict=True):
        scaling = scales[number - 1], offsets[number - 1]
        if not all(map(math.isfinite, scaling)) or scaling[0] == 0:
            raise ValueError(f"it states the scale {scaling[0]} and the offset {scaling[1]}")
        # NetCDF's conventions define a missing scale as 1, and allow more marks than GDAL's one.
        is_stated = scaling != (1, 0) or gdal.is_netcdf(path)
        others = re.findall(r"[^{},\s]+", dataset.tags(number).get("missing_value", ""))
        nodata = tuple(float(mark) for mark in (marks[number - 1], *others) if mark is not None)
        unit = dataset.units[number - 1] or dataset.tags(number).get("units", "")
        rasters.append(Raster(values, nodata, hidden, scaling if is_stated else None, grid, unit))
    return rasters


def _alpha_band(dataset: Any) -> int | None:
    return dataset.count if dataset.count > 1 and dataset.colorinterp[-1].name == "alpha" else None


def _geotiff_bands(path: Path) -> list[Band]:
    with gdal.opened(path, placed=False) as dataset:
        if pages := len(dataset.tags(ns="SUBDATASETS")) // 2:
            raise UserError(f"{path} has {pages} pages; keep the frames as the bands of one page, or a file for each")
        numbers = range(1, dataset.count + (_alpha_band(dataset) is None))
        if len(numbers) == 1:
            return [Band(path)]
        if dataset.colorinterp[0].name == "red":
            raise UserError(f"{path} has {dataset.count} bands of colours; keep one, as with gdal_translate -b 1")
        labels = [text or "" for text in dataset.descriptions[: len(numbers)]]
        days: Sequence[date | None] | None = _times(dataset, str(path))
    dated = [split_date(label, str(path)) for label in labels]
    if days is not None:  # it was converted from NetCDF
        labels = [""] * len(numbers)
    elif all(day for day, _ in dated):
        days, labels = [day for day, _ in dated], [rest for _, rest in dated]
    else:
        days, labels = [None] * len(numbers), [label or f"band {n}" for n, label in zip(numbers, labels, strict=True)]
    return [Band(path, n, None, label, day, f", band {n}") for n, label, day in zip(numbers, labels, days, strict=True)]


def _netcdf_bands(path: Path) -> list[Band]:
    with gdal.opened(path) as dataset:
        listed = [name for key, name in dataset.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
        variables = [name.rpartition('":')[2] for name in listed] or [None]
    in_time, still, problems, size = [], [], [], 0
    for variable in variables:
        if _COORDINATES.fullmatch(variable or ""):
            continue
        with gdal.opened(path, variable) as dataset:
            label = (variable or dataset.tags(1)["NETCDF_VARNAME"]).lstrip("/")
            size += dataset.count * math.prod(dataset.shape) * np.dtype(dataset.dtypes[0]).itemsize
            try:
                days = _netcdf_days(dataset, f"{path}, {label}")
            except UserError as error:
                problems.append(error)
                continue
        if days is None:
            still.append(Band(path, 1, variable, label, None, f", {label}"))
        else:
            in_time += [Band(path, n + 1, variable, label, day, f", {label}, frame {n}") for n, day in enumerate(days)]
    with path.open("rb") as file:
        # The classic format is never compressed, and its library reads zeros beyond the end of a file.
        if file.read(3) == b"CDF" and size > path.stat().st_size:
            raise UserError(f"{path} is cut off, since its variables take {size:,} bytes; fetch or export it again")
    if not in_time and (problems or not still):
        raise problems[0] if problems else UserError(f"{path} holds only coordinates; give a file with the values")
    return in_time or still


def _netcdf_days(dataset: Any, place: str) -> Sequence[date | None] | None:
    """Return a date, or else None, for each step in time. A variable that does not run in time has no list."""
    axes, days = _axes(dataset), _times(dataset, place)
    sizes = {axis: dataset.tags().get(f"NETCDF_DIM_{axis}_DEF", "{0").strip("{").partition(",")[0] for axis in axes}
    time = _time_axis(dataset) or next((axis for axis in axes if axis.lower() in TIME_NAMES), None)
    others = [axis for axis in axes if axis != time and sizes[axis] != "1"]
    if dataset.count > 1 and (others or time is None):
        raise UserError(
            f"{place} runs along {', '.join(others) or 'an unnamed axis'}, besides the rows and columns; "
            "select one level, and order the axes as (time, y, x)"
        )
    return days or (None if time is None else [None] * dataset.count)


def _axes(dataset: Any) -> list[str]:
    return re.findall("[^{},]+", dataset.tags().get("NETCDF_DIM_EXTRA", ""))


def _time_axis(dataset: Any) -> str | None:
    tags = dataset.tags()
    return next((axis for axis in _axes(dataset) if " since " in _attribute(tags, axis, "units")), None)


def _attribute(tags: dict[str, str], axis: str, name: str) -> str:
    return tags.get(f"{axis}#{name}") or tags.get(f"/{axis}#{name}", "")


def _times(dataset: Any, place: str) -> list[Time] | None:
    """Return the dates of a time axis that follows the CF conventions, as in "days since 2000-01-01"."""
    if (axis := _time_axis(dataset)) is None:
        return None
    tags = dataset.tags()
    units, calendar = _attribute(tags, axis, "units"), _attribute(tags, axis, "calendar") or "standard"
    try:
        amounts = [float(dataset.tags(number)[f"NETCDF_DIM_{axis}"]) for number in dataset.indexes]
        return from_cf(amounts, units, calendar)
    except UserError:
        raise
    except (ValueError, OverflowError, KeyError, AttributeError) as error:
        raise UserError(
            f"{place}: its times in {units!r} are not dates ({error}); give them as days since a date"
        ) from error
