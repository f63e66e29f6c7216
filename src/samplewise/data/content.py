"""Knowing data by what they hold, at a cost that does not grow with data beyond memory.

Floating-point values are not hashed, because a script that computes its data gets other last bits on another
machine. They are projected on a few fixed directions, and compared up to rounding.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from samplewise import digests, seeds
from samplewise.data.examples import Columns, Draw, Examples, columns_in

_WHOLE_BYTES, _SAMPLED_BYTES = 512 << 20, 32 << 20
"""An array up to the first size is read whole. Of a larger one, evenly spaced rows of the second size are read."""
_MOST_LISTED = 1 << 15
_FETCHED, _FETCH_SECONDS = (4, 16, 64, 256, 1024), 0.3
"""A data set with code of its own is asked for so many examples, for as long as that is quick."""
_AT_ONCE, _ROUNDING = 4, 1e-5
_WIDTH, _CHUNK, _DEEPEST = 1021, 1021 * 16, 8
_DIRECTIONS = np.random.RandomState(0).standard_normal((_WIDTH, 4)).astype(np.float32)


class Sketch(NamedTuple):
    digest: str
    """Of all but the floating-point values."""
    norm: float
    projections: Sequence[float]

    def matches(self, other: "Sketch") -> bool:
        distance = math.dist(self.projections, other.projections)
        return self.digest == other.digest and distance <= _ROUNDING * max(self.norm, other.norm)


Content = Sequence[Sketch]
"""Sketches of ever more of the data. Of data that cannot be known, there are none."""


def are_same(one: Iterable[Any], other: Iterable[Any]) -> bool:
    """Compare two contents, as far as both reach."""
    return all(Sketch(*ours).matches(Sketch(*theirs)) for ours, theirs in zip(one, other, strict=False))


def content_of(data: Any) -> Content:
    """Sketch arrays, a list, or a map-style data set."""
    data = data.data if isinstance(data, Columns) else data
    if isinstance(data, Subset) and type(data).__getitem__ is Subset.__getitem__:
        return joined([content_of(np.asarray(data.indices)), content_of(data.dataset)])
    if type(data) is ConcatDataset:
        return joined([*map(content_of, data.datasets)])
    sketcher = _Sketcher()
    if type(data) in (list, range):
        for number in _spread(len(data), _MOST_LISTED):
            if sketcher.bytes <= _WHOLE_BYTES:
                sketcher.add(data[number])
    elif type(data) is TensorDataset or columns_in(data) is not None:
        sketcher.add(getattr(data, "tensors", data))
    else:
        return [*_fetched(Examples(data, None), sketcher)]
    return [sketcher.sketch()]


def joined(parts: Sequence[Content]) -> Content:
    """Return the content of data that consist of these. A part that was read whole counts at every depth."""
    depth = min((len(part) for part in parts if len(part) > 1), default=1)
    return [_joined([part[min(level, len(part) - 1)] for part in parts if part]) for level in range(depth)]


def _joined(sketches: Sequence[Sketch]) -> Sketch:
    projections = [value for sketch in sketches for value in sketch.projections]
    digest = digests.digest([sketch.digest for sketch in sketches])
    return Sketch(digest, math.hypot(*(sketch.norm for sketch in sketches)), projections)


def _fetched(examples: Examples, sketcher: "_Sketcher") -> Iterator[Sketch]:
    numbers, draw, started = [*_spread(examples.count, _FETCHED[-1])], Draw(0, 0), time.monotonic()
    with seeds.preserved():
        for start, stop in zip((0, *_FETCHED), _FETCHED, strict=False):
            for first in range(start, min(stop, len(numbers)), _AT_ONCE):
                part, is_batched = numbers[first : first + _AT_ONCE], hasattr(examples.data, "get_batch")
                sketcher.add(examples.fetch(np.array(part), draw)[1] if is_batched else examples.take(part, draw))
            yield sketcher.sketch()
            # The next part is four times as large. A content of one sketch would count as whole.
            if start and time.monotonic() - started > _FETCH_SECONDS / 4:
                return


def _spread(count: int, most: int) -> Iterator[int]:
    """Yield different numbers below `count`, of which any first few lie far apart."""
    stride = round(count * 0.618) or 1
    while math.gcd(stride, count) > 1:
        stride += 1
    return (turn * stride % count for turn in range(min(count, most)))


class _Sketcher:
    def __init__(self) -> None:
        self.bytes = 0
        self._hash = digests.new()
        self._waiting: list[np.ndarray] = []
        self._waiting_size = 0
        self._squares, self._projections = 0.0, np.zeros(4)
        self._weights = np.random.RandomState(1)

    def add(self, value: Any, depth: int = _DEEPEST) -> None:
        if isinstance(value, Tensor | np.ndarray):
            self._add_array(value)
        elif isinstance(value, float | np.floating):
            self._add_floats(np.array([value]))
        elif value is None or isinstance(value, str | bytes | Number | np.generic):
            self._hash.update(f"{value.item() if isinstance(value, np.generic) else value!a};".encode())
        elif hasattr(value, "__array_interface__"):  # a picture
            self._add_array(np.asarray(value))
        elif depth:
            if isinstance(value, Mapping):
                value = [item for _, item in sorted(value.items(), key=lambda item: str(item[0]))]
            elif not isinstance(value, list | tuple):
                value = [getattr(value, "__dict__", None)]
            if len(value) > 8 and type(value[0]) is int and all(type(item) is int for item in value):
                self._hash.update(repr(value).encode())
            else:
                for item in value:
                    self.add(item, depth - 1)

    def sketch(self) -> Sketch:
        self._project()
        return Sketch(self._hash.hexdigest(), math.sqrt(self._squares), self._projections.tolist())

    def _add_array(self, array: Any) -> None:
        if isinstance(array, Tensor) and (array.is_nested or array.layout is not torch.strided or array.is_quantized):
            return
        self._hash.update(f"{tuple(array.shape)}".encode())
        size = math.prod(array.shape)
        if 4 * size > _WHOLE_BYTES:
            rows = max(4, _SAMPLED_BYTES * len(array) // (4 * size))
            runs = min(rows, 64)
            starts = np.linspace(0, max(0, len(array) - rows // runs), runs).astype(int).tolist()
            parts = [array[start : start + rows // runs] for start in starts]
        else:
            rows = max(1, _CHUNK * len(array) // size) if size > _CHUNK else 0
            parts = [array[start : start + rows] for start in range(0, len(array), rows)] if rows else [array]
        for part in parts:
            self._add_part(part)

    def _add_part(self, part: Any) -> None:
        if isinstance(part, Tensor):
            part = (part.float() if part.is_floating_point() else part).numpy(force=True)
        self.bytes += part.nbytes
        if part.dtype.kind in "fc":
            self._add_floats(np.stack([part.real, part.imag]) if part.dtype.kind == "c" else part)
        elif part.dtype.kind in "biu":
            self._hash.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            self.add(part.tolist())

    def _add_floats(self, values: np.ndarray) -> None:
        self._waiting.append(values.reshape(-1))
        self._waiting_size += values.size
        if self._waiting_size >= _CHUNK // 2:
            self._project()

    @np.errstate(all="ignore")
    def _project(self) -> None:
        padding = np.zeros(-self._waiting_size % _WIDTH, np.float32)
        values = np.concatenate([*self._waiting, padding], dtype=np.float32, casting="unsafe")
        self._waiting, self._waiting_size = [], 0
        # A fill value such as 1e36 would drown all others, so such values count by their places.
        if not (is_ordinary := np.abs(values) < 1e15).all():
            self._hash.update(np.flatnonzero(~is_ordinary).data)
            values[~is_ordinary] = 0
        rows = values.reshape(-1, _WIDTH)
        self._squares += float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))
        self._projections += ((rows @ _DIRECTIONS) * self._weights.standard_normal((len(rows), 4))).sum(0)
