"""Sharded tensors in a checkpoint. A worker packs its pieces of many into a bundle, which is stored as one tensor.

All workers' bundles of one name have the same layout, so a checkpoint describes that once. A reader works out from it
which bundles hold the part that it wants, whatever the number of workers and the mesh were.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samplewise.parallel.scratch import HeapTrimmer
from samplewise.tensors import Box, Cut, box_at, cuts_of, is_first_copy, is_sharded, local, unread

_MOST_BYTES = 256 << 20
_ALIGNMENT = 64


class Entry(NamedTuple):
    """One tensor in a bundle."""

    name: str
    shape: list[int]
    dtype: str
    cuts: list[Cut]
    start: int

    def piece_in(self, bundle: Tensor, rank: int) -> Tensor:
        dtype, sizes = getattr(torch, self.dtype), _sizes(self.box(rank))
        return bundle[self.start : self.start + math.prod(sizes) * dtype.itemsize].view(dtype).view(sizes)

    def box(self, rank: int) -> Box:
        return box_at(self.shape, self.cuts, rank)

    def end(self) -> int:
        """Each entry has room for the largest piece, which is the first."""
        size: int = math.prod(_sizes(self.box(0))) * getattr(torch, self.dtype).itemsize
        return self.start + size + -size % _ALIGNMENT

    def ranks(self) -> list[int]:
        """Return those that have written a piece. The others hold copies."""
        return [*map(sum, product(*(range(0, count * stride, stride) for _, count, stride in self.cuts)))]


Layouts = dict[str, list[Entry]]
"""By the bundle's name, which begins with the checkpoint's part."""


class Packed(NamedTuple):
    layouts: Layouts
    bundles: dict[str, Tensor]
    """This worker's, by `stored_name`."""


def stored_name(bundle: str, rank: int) -> str:
    return f"{bundle}@{rank}"


def writer_of(name: str) -> int:
    return int(name.rpartition("@")[2])


def take_out(part: str, tensors: dict[str, Any], rank: int, frozen: Collection[str] = ()) -> Packed:
    """Move the sharded tensors into bundles. The `frozen` ones get bundles of their own, which a run stores once."""
    kinds = defaultdict(list)
    for name in sorted(name for name, each in tensors.items() if is_sharded(each)):
        kinds[name in frozen, frozenset(cut[1:] for cut in cuts_of(tensors[name]) or ())].append(name)
    if kinds:  # the copies come on top of all else, so this is when a worker's memory peaks
        HeapTrimmer().trim()
    runs: list[list[Entry]] = []
    for names in kinds.values():
        start = _MOST_BYTES
        for name in names:
            if start >= _MOST_BYTES:
                runs.append([])
                start = 0
            tensor = tensors[name]
            dtype = str(tensor.dtype).removeprefix("torch.")
            runs[-1].append(Entry(name, [*tensor.shape], dtype, list(cuts_of(tensor) or ()), start))
            start = runs[-1][-1].end()
    packed = Packed({f"{part}.{number}": entries for number, entries in enumerate(runs)}, {})
    for bundle, entries in packed.layouts.items():
        members = [tensors.pop(entry.name) for entry in entries]
        if is_first_copy(members[0]):
            packed.bundles[stored_name(bundle, rank)] = _fill(entries, [*map(local, members)], rank)
    return packed


def read_layouts(stored: Mapping[str, Any]) -> Layouts:
    return {
        bundle: [Entry(name, shape, dtype, [Cut(*cut) for cut in cuts], at) for name, shape, dtype, cuts, at in entries]
        for bundle, entries in stored.items()
    }


def unpack(part: str, layouts: Layouts, open_bundle: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Return the part's tensors, `unread`. `open_bundle` takes a stored name."""

    def read(bundle: str, entry: Entry, wanted: Box) -> Tensor:
        def piece(rank: int) -> Tensor:
            return entry.piece_in(open_bundle(stored_name(bundle, rank)), rank)

        pieces = ((entry.box(rank), partial(piece, rank)) for rank in entry.ranks())
        return assemble(wanted, getattr(torch, entry.dtype), pieces)

    return {
        entry.name: unread(entry.shape, getattr(torch, entry.dtype), partial(read, bundle, entry))
        for bundle, entries in layouts.items()
        for entry in entries
        if bundle.startswith(part)
    }


def assemble(wanted: Box, dtype: torch.dtype, pieces: Iterator[tuple[Box, Callable[[], Tensor]]]) -> Tensor:
    """Return a part of a tensor. Only the pieces that overlap it are opened."""
    values = torch.empty(_sizes(wanted), dtype=dtype, device="cpu")
    for box, piece in pieces:
        common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, wanted, strict=True))
        if all(each.start < each.stop for each in common):
            values[_within(common, wanted)] = piece()[_within(common, box)]
    return values


def rebuild(name: str, layouts: Layouts, weights: Mapping[str, Any]) -> Tensor | None:
    """Return what a bundle would be if it held these whole weights, or None if they do not fit."""
    entries, rank = layouts.get(name.rpartition("@")[0], []), writer_of(name)
    found = [weights.get(entry.name) for entry in entries]
    for entry, each in zip(entries, found, strict=True):
        if not isinstance(each, Tensor) or is_sharded(each) or each.is_meta or [*each.shape] != entry.shape:
            return None
    return _fill(entries, [weights[entry.name][entry.box(rank)] for entry in entries], rank)


def _fill(entries: Sequence[Entry], pieces: Sequence[Tensor], rank: int) -> Tensor:
    bundle = torch.zeros(entries[-1].end(), dtype=torch.uint8, device="cpu")
    for entry, piece in zip(entries, pieces, strict=True):
        entry.piece_in(bundle, rank).copy_(piece.detach())
    return bundle


def _sizes(box: Box) -> list[int]:
    return [each.stop - each.start for each in box]


def _within(part: Box, box: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, box, strict=True))
