"""Telling a series' values from its quality codes and weights, by their names."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.rasters.grid import Grid

Role = Literal["values", "codes", "weights"]


class Raster(NamedTuple):
    """A frame as it is stored, with what its file says of it."""

    values: np.ndarray
    nodata: tuple[float, ...] = ()
    hidden: np.ndarray | None = None
    """True where the file's mask leaves a pixel out."""
    scaling: tuple[float, float] | None = None
    """The scale and the offset."""
    grid: Grid | None = None
    """None in an array, which has no place on the map."""
    unit: str = ""


class Frame(NamedTuple):
    place: str
    content: Raster | UserError
    """An error stands for a frame that cannot be read, so that the frames after it still come."""

    def raster(self) -> Raster:
        if isinstance(self.content, UserError):
            raise self.content
        return self.content


@dataclass(frozen=True)
class Reading:
    """How to read a series. The fields but the last two are the `forecast` recipe's settings of the same names."""

    layer: str | None = None
    quality_layer: str | None = None
    quality_weights: tuple[float, ...] | None = None
    quality_bits: tuple[int, ...] | None = None
    quality: bool = True
    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None
    fill_gaps: bool = False
    stated_scale: bool = True
    """Whether a file's own scale and offset apply."""
    modis_divides: bool = True
    """Whether a stated scale of 10000 is a divisor, as MODIS means it."""

    def quality_role(self, present: set[Role]) -> Role | None:
        """Ready weights come before codes, unless the user said how to read the codes."""
        has_codes = self.quality_weights or self.quality_bits
        order: tuple[Role, ...] = ("codes", "weights") if has_codes else ("weights", "codes")
        return next((role for role in order if role in present), None)


class Layer(NamedTuple):
    name: str
    count_of_frames: int
    frames: Callable[[], Iterator[Frame]]


class Layers(NamedTuple):
    values: Layer
    quality: Layer | None
    quality_role: Role | None
    dates: list[date] | None


def role_of(name: str) -> Role:
    """
    >>> [role_of(name) for name in ("ndvi/aqaba_2020.tif", "pixel_reliability", "QA/2020.tif", "weights")]
    ['values', 'codes', 'codes', 'weights']
    """
    words = set(re.findall("[a-z]+", name.lower()))
    if words & {"weight", "weights"}:
        return "weights"
    return "codes" if words & {"reliability", "quality", "qa", "qc", "summaryqa"} else "values"
