"""A series as arrays of shape [time, height, width], read a frame at a time so that none has to fit in memory."""

import re
from collections.abc import Iterator
from datetime import date
from pathlib import Path

import numpy as np

from samplewise.errors import UserError, suggest
from samplewise.formats.arrays import read_npy, read_npz
from samplewise.formats.rasters.dates import TIME_NAMES
from samplewise.formats.rasters.layers import Frame, Layer, Layers, Raster, Reading, role_of
from samplewise.formats.rasters.times import of_one_kind, parse_label


def stack_layers(source: Path, files: list[Path], reading: Reading) -> Layers:
    """`files` is one `.npz` file, or `.npy` files that are named as its arrays would be."""
    is_archive = files[0].suffix.lower() == ".npz"
    arrays = read_npz(files[0], mapped=True) if is_archive else {file.stem: read_npy(file) for file in files}
    stacks = {name: stack for name, array in arrays.items() if (stack := _as_stack(array)) is not None}
    if not stacks:
        shapes = ", ".join(f"{name} {list(array.shape)} of {array.dtype}" for name, array in arrays.items())
        raise UserError(f"{source} holds {shapes or 'nothing'}; give it numbers of shape [time, height, width]")

    def choose(given: str | None, candidates: list[str], flag: str) -> str:
        if given is not None and given not in stacks:
            raise UserError(f"{source} has no stack {given!r} for {flag}; {suggest(given, stacks)}")
        if given is None and len(candidates) != 1:
            raise UserError(f"{source} holds the stacks {', '.join(stacks)}; say which is meant with {flag}")
        return given or candidates[0]

    others = [name for name in stacks if name != reading.quality_layer and role_of(name) == "values"]
    values = next(iter(stacks)) if len(arrays) == 1 and not reading.layer else choose(reading.layer, others, "--layer")
    roles = {name: role_of(name) for name in arrays if name != values}
    role, quality = reading.quality_role(set(roles.values())) if reading.quality else None, None
    if role or (reading.quality_layer and reading.quality):
        name = choose(reading.quality_layer, [name for name in roles if roles[name] == role], "--quality-layer")
        if name not in stacks or stacks[name].shape != stacks[values].shape:
            raise UserError(
                f"{source}: {name} has shape {list(arrays[name].shape)}, and {values} {list(stacks[values].shape)}; "
                "give it one number for each pixel of each frame"
            )
        role = "weights" if role_of(name) == "weights" else "codes"
        quality = _layer(source, name, stacks[name])
    dated = next((array for name, array in arrays.items() if name.lower() in TIME_NAMES), None)
    dates = None if dated is None else _dates(dated, len(stacks[values]), source)
    return Layers(_layer(source, values, stacks[values]), quality, role, dates)


def _as_stack(array: np.ndarray) -> np.ndarray | None:
    if array.ndim == 4 and 1 in (array.shape[1], array.shape[3]):
        array = array[:, 0] if array.shape[1] == 1 else array[..., 0]
    return array if array.ndim == 3 and array.size and array.dtype.kind in "biuf" else None


def _layer(source: Path, name: str, stack: np.ndarray) -> Layer:
    def frames() -> Iterator[Frame]:
        return (Frame(f"{source}, {name}, frame {n}", Raster(np.asarray(each))) for n, each in enumerate(stack))

    return Layer(name, len(stack), frames)


def _dates(array: np.ndarray, frames: int, source: Path) -> list[date]:
    if array.shape != (frames,):
        raise UserError(f"{source} has {frames} frames, and dates of shape {list(array.shape)}; give one date each")
    dates = []
    for number, text in enumerate(array.astype("datetime64[m]") if array.dtype.kind == "M" else array):
        text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
        try:
            dates.append(parse_label(re.sub(r"(?<=:\d\d)[.Z+].*", "", text.strip()) if len(text.strip()) > 4 else ""))
        except ValueError as error:
            raise UserError(f"{source}: the date of frame {number} is {text!r}; write it as in 2021-03-06") from error
    return of_one_kind(dates)
