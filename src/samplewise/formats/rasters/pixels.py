"""From stored numbers to scaled values and their weights."""

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.rasters.layers import Raster, Reading

_MODIS_DIVISOR = 10_000
INTEGER_SCALE = 1e-4
RELIABILITY_WEIGHTS = (1.0, 0.5, 0.0, 0.0)
"""For MODIS's pixel reliability: good, marginal, snow, cloud."""


def scaling_of(raster: Raster, reading: Reading) -> tuple[float, float]:
    """Return the scale and the offset. A given scale replaces both of the file's own."""
    if reading.scale is not None:
        scale, offset = reading.scale, 0.0
    elif raster.scaling is not None and reading.stated_scale:
        scale, offset = raster.scaling
        if scale == _MODIS_DIVISOR and reading.modis_divides:
            scale, offset = 1 / scale, -offset / scale or 0.0
    else:
        scale, offset = INTEGER_SCALE if raster.values.dtype.kind in "iu" else 1.0, 0.0
    return scale, offset if reading.offset is None else reading.offset


def scaled(raster: Raster, reading: Reading) -> np.ndarray:
    scale, offset = scaling_of(raster, reading)
    with np.errstate(over="ignore"):
        values = np.where(_is_missing(raster, reading.nodata), np.nan, raster.values) * scale
        values = (values + offset if offset else values).astype(np.float32)
    values[np.isinf(values)] = np.nan
    return values


def as_weights(place: str, raster: Raster) -> np.ndarray:
    scale, offset = raster.scaling or (1, 0)
    weights = np.where(_is_missing(raster), 0, raster.values * scale + offset).astype(np.float32)
    _refuse_any((weights < 0) | (weights > 1), place, raster, "is not a weight; give weights from 0 to 1")
    return weights


def weigh_codes(place: str, raster: Raster, reading: Reading) -> np.ndarray:
    bits = reading.quality_bits
    # A negative code is MODIS's fill value, but a bit field in a signed type may use its highest bit.
    missing = _is_missing(raster) if bits else _is_missing(raster) | (raster.values < 0)
    codes = np.where(missing, 0, raster.values)
    _refuse_any(codes != codes.round(), place, raster, "is not a quality code; give whole numbers, or name it weight")
    if bits:
        fields = codes.astype(np.int64)
        codes = sum(((fields >> bit & 1) << place for place, bit in enumerate(bits)), np.zeros_like(fields))
        if not reading.quality_weights:
            return np.array(~missing & (codes == 0), np.float32)
    table = np.array(reading.quality_weights or RELIABILITY_WEIGHTS, np.float32)
    problem = (
        f"is not a quality code from 0 to {len(table) - 1}; list each code's weight with --quality-weights, "
        "read a bit field with --quality-bits (0 1 2 3 4 for Landsat's QA_PIXEL), or pass --no-quality"
    )
    _refuse_any(codes >= len(table), place, raster, problem)
    return np.where(missing, 0, table[codes.astype(np.intp)])


def _is_missing(raster: Raster, nodata: float | None = None) -> np.ndarray:
    values, marks = raster.values, [*raster.nodata, nodata]
    if not raster.nodata and values.dtype.kind in "iu" and values.dtype.itemsize > 1:
        marks.append(np.iinfo(values.dtype).min or np.iinfo(values.dtype).max)
    missing: np.ndarray = ~np.isfinite(values)
    with np.errstate(over="ignore"):
        for mark in marks:
            if mark is not None:
                # A float's mark is written in decimal, often with too few digits.
                missing |= np.isclose(values, mark, rtol=1e-6, atol=0) if values.dtype.kind == "f" else values == mark
    return missing if raster.hidden is None else missing | raster.hidden


def _refuse_any(wrong: np.ndarray, place: str, raster: Raster, problem: str) -> None:
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise UserError(f"{place}, row {row}, column {column}: {raster.values[row, column]} {problem}")
