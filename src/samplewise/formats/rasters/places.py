"""Opening the files of a series with their grids. Looking up a projection takes longer than reading a small frame."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samplewise.errors import require
from samplewise.formats.rasters import gdal
from samplewise.formats.rasters.grid import Grid

_SCALE, _TIE_POINTS, _MATRIX, _KEYS = 33550, 33922, 34264, 34735
_PLACING_TAGS = (_SCALE, _TIE_POINTS, _MATRIX, _KEYS, 34736, 34737)


class Places:
    """A GeoTIFF whose tags place it exactly as those of the file before gets that file's grid."""

    def __init__(self) -> None:
        self._tags: tuple[Any, ...] | None = None
        self._grid = Grid()

    @contextmanager
    def opened(self, path: Path, variable: str | None) -> Iterator[tuple[Any, Grid]]:
        tags = None if gdal.is_netcdf(path) else _placing_tags(path)
        is_known = tags is not None and tags == self._tags
        with gdal.opened(path, variable, placed=not is_known) as dataset:
            if not is_known:
                self._tags, self._grid = tags, gdal.grid_of(dataset)
            yield dataset, self._grid


def _placing_tags(path: Path) -> tuple[Any, ...] | None:
    """Return None unless these tags alone place the file. GDAL then judges it, and explains any damage."""
    if gdal.has_side_file(path):
        return None
    with suppress(Exception), warnings.catch_warnings(action="error"), path.open("rb") as file:
        tags = require("PIL.TiffImagePlugin", extra="video").ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        if _KEYS in tags and (_MATRIX in tags or (_SCALE in tags and _TIE_POINTS in tags)):
            return tuple(tags.get(tag) for tag in _PLACING_TAGS)
    return None
