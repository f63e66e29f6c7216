"""Opening GeoTIFF and NetCDF files with rasterio, so that nothing else is opened, and writing GeoTIFFs."""

import logging
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from samplewise.errors import UserError, require
from samplewise.formats.kinds import misnamed
from samplewise.formats.outputs import claim
from samplewise.formats.rasters.grid import Grid

GEOTIFF_SUFFIXES = {".tif", ".tiff"}
NETCDF_SUFFIXES = {".nc", ".nc4"}
SUFFIXES = GEOTIFF_SUFFIXES | NETCDF_SUFFIXES

_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE", "GDAL_MAX_BAND_COUNT": 65536}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NETCDF_STARTS = (b"CDF", b"\x89HDF")
# GDAL opens these side files with any driver, and a VRT in their place could name other files or hosts.
_SIDE_FILE_STARTS = {".msk": _TIFF_STARTS, ".aux": (b"EHFA_HEADER_TAG\0",)}
# After these warnings GDAL goes on without a tag or some bands, which could lose the no-data value or the scale.
_LOSS = re.compile("IO error|Sanity check|Limiting number of bands")


def is_netcdf(path: Path) -> bool:
    return path.suffix.lower() in NETCDF_SUFFIXES


def environment() -> AbstractContextManager[Any]:
    """Set GDAL's options. That takes as long as opening a small file, so enter this once around many files."""
    rasterio = require("rasterio", extra="video")
    is_set = rasterio.env.hasenv() and _OPTIONS.items() <= rasterio.env.getenv().items()
    return nullcontext() if is_set else rasterio.Env(**_OPTIONS)


@contextmanager
def opened(path: Path, variable: str | None = None, *, placed: bool = True) -> Iterator[Any]:
    """Open a file, or a variable of a NetCDF file. Without `placed`, the projection is not looked up, which is slow."""
    rasterio = require("rasterio", extra="video")
    errors = require("rasterio._err", extra="video")
    kind, driver = ("a NetCDF file", "netCDF") if is_netcdf(path) else ("a GeoTIFF", "GTiff")
    # Only an absolute path is never taken for an address.
    name = str(path.absolute()) if variable is None else f'NETCDF:"{path.absolute()}":{variable}'
    options = {} if placed or is_netcdf(path) else {"GEOREF_SOURCES": "PAM"}
    try:
        if not _starts_with(path, _NETCDF_STARTS if is_netcdf(path) else _TIFF_STARTS):
            raise misnamed(path, kind, "convert it with gdal_translate") or ValueError("it does not begin as one")
        _check_side_files(path)
        with (
            environment(),
            _losses_as_errors(),
            warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
            rasterio.open(name, driver=driver, **options) as dataset,
        ):
            yield dataset
    except UserError:
        raise
    except (rasterio.errors.RasterioError, errors.CPLE_BaseError, OSError, ValueError, LookupError) as error:
        reason = str(error.__cause__ or error).replace(f"{path.absolute()}: ", "").rstrip(". \n")
        raise UserError(f"{path} cannot be read as {kind} ({reason:.200}); fetch or export it again") from error


def grid_of(dataset: Any) -> Grid:
    if not dataset.transform.is_identity:
        return Grid(tuple(dataset.transform)[:6], dataset.crs)
    points, crs = dataset.gcps
    return Grid((), crs, points)


def write_geotiff(path: Path, values: np.ndarray, grid: Grid) -> None:
    """Write a frame of floats, in which NaN is a missing pixel."""
    rasterio = require("rasterio", extra="video")
    height, width = values.shape
    place = {"transform": rasterio.Affine(*grid.transform)} if grid.transform else {"gcps": grid.control_points}
    layout = {"height": height, "width": width, "count": 1, "dtype": values.dtype, "compress": "deflate"}
    # GDAL would only log a full disk, and would open a file that it replaces, with any driver.
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.MemoryFile() as memory,
    ):
        with memory.open(driver="GTiff", crs=grid.crs, nodata=math.nan, **place, **layout) as dataset:
            dataset.write(values, 1)
        claim(path).write_bytes(memory.read())


def _starts_with(path: Path, starts: tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith(starts)


def has_side_file(path: Path) -> bool:
    """Say whether a file lies beside this one that GDAL would believe before it, as to its place."""
    return any(_side_files(path, ".aux.xml") + _side_files(path, ".aux"))


def _side_files(path: Path, suffix: str) -> list[Path]:
    names = (
        stem + end for stem in (str(path), str(path).removesuffix(path.suffix)) for end in (suffix, suffix.upper())
    )
    return [Path(name) for name in names if os.access(name, os.F_OK)]


def _check_side_files(path: Path) -> None:
    for suffix, starts in _SIDE_FILE_STARTS.items():
        for side in _side_files(path, suffix):
            if not (side.is_file() and _starts_with(side, starts)):
                raise UserError(f"{side} is not a {suffix} file as GDAL writes it for {path.name}; remove it")


@contextmanager
def _losses_as_errors() -> Iterator[None]:
    losses: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if _LOSS.search(message := record.getMessage()):
            losses.append(message.partition(" in ")[2] or message)
        return True

    logger = logging.getLogger("rasterio._env")
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
    if losses:
        raise ValueError(losses[0])
