"""Decoding a series into one mapped array."""

import errno
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import date
from itertools import chain, islice, permutations, repeat
from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats import limits, paths, units
from samplewise.formats.bad_items import BadItems
from samplewise.formats.kinds import misnamed
from samplewise.formats.rasters import gdal, pixels
from samplewise.formats.rasters.dates import without_gaps
from samplewise.formats.rasters.files import file_layers
from samplewise.formats.rasters.grid import Grid
from samplewise.formats.rasters.layers import Frame, Layers, Reading
from samplewise.formats.rasters.stacks import stack_layers

EXPECTED = "dated GeoTIFFs, NetCDF files, or a .npz or .npy stack"


@dataclass(frozen=True)
class Series:
    source: Path
    frames: np.ndarray
    """[time, 2, height, width] in float32, mapped from disk: the scaled values (NaN if missing), and their weights."""
    dates: list[date] | None
    layer: str
    quality_layer: str | None
    scaling: tuple[float, float]
    """The scale and the offset of the first frame."""
    scale_is: str
    """Where they come from: given, stated in the files, or the default."""
    grid: Grid | None
    """None for a stack of arrays."""
    unit: str = ""

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def has_quality(self) -> bool:
        return self.quality_layer is not None


def read_series(source: Path, reading: Reading | None = None) -> Series:
    """Decode the series once, into a temporary file that is gone when the process ends."""
    try:
        with ExitStack() as stack:
            return _decode(source, reading or Reading(), stack)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise UserError(
            f"{tempfile.gettempdir()} has no room to unpack {source}; set TMPDIR to a folder on a larger disk"
        ) from error


def _decode(source: Path, reading: Reading, stack: ExitStack) -> Series:
    bad = BadItems("frames")
    files = paths.files_under(source) if paths.existing(source).is_dir() else [source]
    layers = _find_layers(source, files, reading, bad, stack)
    if (reading.quality_weights or reading.quality_bits) and layers.quality_role != "codes":
        flag = "--quality-bits" if reading.quality_bits else "--quality-weights"
        raise UserError(f"{source} has no quality codes for {flag}; name them with --quality-layer")
    # A file with no date is reported, and may be what a gap lacks.
    undated = bad.count
    dates = layers.dates and without_gaps(layers.dates, source, fill=reading.fill_gaps or undated > 0)
    count = len(dates) if dates else layers.values.count_of_frames
    numbers = np.searchsorted(np.array(dates), np.array(layers.dates)).tolist() if dates else range(count)
    qualities: Iterator[Frame | None] = layers.quality.frames() if layers.quality else repeat(None)
    values = layers.values.frames()
    leading = list(islice(values, 3))
    first = _usual_frame(leading, reading)
    stored = sum(each.stat().st_size for each in files if each.is_file())
    unread = set(range(count))
    with tempfile.TemporaryFile() as file:
        for number, frame, quality in zip(numbers, chain(leading, values), qualities, strict=False):
            if not isinstance(frame.content, UserError):
                first = first or frame
                limits.check_unpacked(source, count * first.raster().values.nbytes, stored)
            with bad.catching():
                weighted = _weighted(frame, quality, first or frame, layers, reading)
                file.seek(number * weighted.nbytes)
                file.write(weighted.data)
                unread.remove(number)
        bad.settle(layers.values.count_of_frames + undated)
        assert first is not None
        shape = first.raster().values.shape
        for number in unread:
            file.seek(number * 8 * math.prod(shape))
            file.write(np.stack([np.full(shape, np.nan), np.zeros(shape)], dtype=np.float32).data)
        file.flush()
        # Torch takes only writable arrays without a copy. Nothing writes to this one.
        frames = np.memmap(file, np.float32, "r+", shape=(count, 2, *shape))
    scaling, scale_is = pixels.scaling_of(first.raster(), reading), _origin_of_scale(first, reading)
    quality_layer = layers.quality.name if layers.quality else None
    return Series(
        source,
        frames,
        dates,
        layers.values.name,
        quality_layer,
        scaling,
        scale_is,
        first.raster().grid,
        first.raster().unit,
    )


def _find_layers(source: Path, files: list[Path], reading: Reading, bad: BadItems, stack: ExitStack) -> Layers:
    if tiffs := [file for file in files if file.suffix.lower() in gdal.GEOTIFF_SUFFIXES]:
        stack.enter_context(gdal.environment())
        return file_layers(source, tiffs, reading, bad)
    archives, arrays = (
        [file for file in files if file.suffix.lower() == suffix and source in (file, file.parent)]
        for suffix in (".npz", ".npy")
    )
    if len(archives) + bool(arrays) > 1:
        raise UserError(f"{source} holds {', '.join(file.name for file in archives + arrays)}; name one of the files")
    if archives or arrays:
        return stack_layers(source, archives or arrays, reading)
    if cubes := [file for file in files if gdal.is_netcdf(file)]:
        stack.enter_context(gdal.environment())
        return file_layers(source, cubes, reading, bad)
    cure = f"give {EXPECTED}. gdal_translate converts other rasters"
    named = (misnamed(file, "a series", cure) for file in files[:20])
    raise next(filter(None, named), UserError(f"{source} is not a raster time series; {cure}"))


def _usual_frame(frames: list[Frame], reading: Reading) -> Frame | None:
    """Return the first frame that another is like, so that an odd first frame does not make all the others bad."""
    for frame, other in permutations(frames, 2):
        with suppress(UserError):
            _check_alike(other, frame)
            _check_same_unit(other, frame, reading)
            return frame
    return None


def _weighted(frame: Frame, quality: Frame | None, first: Frame, layers: Layers, reading: Reading) -> np.ndarray:
    _check_alike(frame, first)
    _check_same_unit(frame, first, reading)
    values = pixels.scaled(frame.raster(), reading)
    weights = np.ones_like(values)
    if quality is not None:
        _check_alike(quality, first)
        if layers.quality_role == "weights":
            weights = pixels.as_weights(quality.place, quality.raster())
        else:
            weights = pixels.weigh_codes(quality.place, quality.raster(), reading)
    return np.ascontiguousarray(np.stack([values, np.where(np.isnan(values), 0, weights)], dtype=np.float32))


def _check_alike(frame: Frame, first: Frame) -> None:
    ours, theirs = frame.raster(), first.raster()
    if ours.values.dtype.kind not in "biuf":
        raise UserError(f"{frame.place} holds numbers of type {ours.values.dtype}; export it with real numbers")
    if ours.values.shape != theirs.values.shape:
        size, first_size = ("x".join(map(str, each.values.shape)) for each in (ours, theirs))
        raise UserError(f"{frame.place} has {size} pixels, and {first.place} {first_size}; cut all frames to one size")
    if ours.grid and theirs.grid and not ours.grid.fits(theirs.grid, ours.values.shape):
        raise UserError(f"{frame.place} lies elsewhere on the map than {first.place}; warp all frames to one grid")


def _check_same_unit(frame: Frame, first: Frame, reading: Reading) -> None:
    """Frames that state their scales may differ in them. Where a scale is assumed, it must suit all."""
    origins = {_origin_of_scale(each, reading) for each in (frame, first)}
    ours, theirs = frame.raster(), first.raster()
    if units.differ(ours.unit, theirs.unit):
        raise UserError(
            f"{frame.place} is in {ours.unit}, and {first.place} in {theirs.unit}; convert them to one unit"
        )
    if origins == {"stated in the files"}:
        return
    if (ours.values.dtype.kind == "f") != (theirs.values.dtype.kind == "f"):
        raise UserError(
            f"{frame.place} holds {ours.values.dtype}, and {first.place} {theirs.values.dtype}, "
            "so their scales may differ; export all frames as one type"
        )
    if not np.allclose(pixels.scaling_of(ours, reading), pixels.scaling_of(theirs, reading), rtol=1e-6, atol=0):
        raise UserError(f"only one of {frame.place} and {first.place} states a scale; give that of all with --scale")


def _origin_of_scale(frame: Frame, reading: Reading) -> str:
    if reading.scale is not None:
        return "given"
    return "stated in the files" if frame.raster().scaling and reading.stated_scale else "the default"
