"""Decoding the picture files of a set into one mapped stack for each part."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from samplewise import digests
from samplewise.errors import UserError
from samplewise.formats.arrays import mapped_rows
from samplewise.formats.bad_items import BadItems
from samplewise.formats.image.images import PixelType, as_type, read_image
from samplewise.formats.image.labelled import LabelledImages
from samplewise.formats.image.layouts import Listing, Picture

_LONGEST_SIDE = 64
_LOSSY = (".jpg", ".jpeg", ".webp")


def stack_pictures(
    listings: Mapping[str, Listing],
    bad: BadItems,
    *,
    channels: int | None,
    size: tuple[int, int] | None,
    pixel_type: PixelType | None,
) -> dict[str, LabelledImages]:
    """Whether any picture has colour, or more than 8 bits, shows only after the last. So they wait in a file."""
    read: dict[str, list[Picture]] = {part: [] for part in listings}
    depth, widest = 1, np.dtype(np.uint8)
    first: np.dtype | None = None
    with tempfile.TemporaryFile() as waiting:
        for part, listing in listings.items():
            for picture in listing.pictures:
                file = picture.file
                with bad.catching():
                    size = size or _size_of(file)
                    pixels = read_image(file, channels=channels, size=size, pixel_type=pixel_type)
                    first = pixels.dtype if first is None else first
                    if (first.kind == "f") != (pixels.dtype.kind == "f"):
                        raise UserError(
                            f"{file} holds {pixels.dtype} pixels, and the first picture {first}; save all alike"
                        )
                    if depth not in (1, len(pixels)) and (len(pixels), depth) != (1, 3):
                        raise UserError(
                            f"{file} has {len(pixels)} channels, and earlier pictures {depth}; save all alike"
                        )
                    np.save(waiting, pixels)
                    depth, widest = max(depth, len(pixels)), np.promote_types(widest, pixels.dtype)
                    read[part].append(picture)
        bad.settle(sum(map(len, read.values())) + bad.count)
        if size is None:
            return {}
        waiting.seek(0)
        shape = (depth, *size)

        def alike(files: list[Picture]) -> Iterator[np.ndarray]:
            return (np.broadcast_to(as_type(np.load(waiting), widest.name, each.file), shape) for each in files)

        return {
            part: LabelledImages(
                mapped_rows(alike(files), widest, shape),
                np.arange(len(files)),
                np.array([each.label for each in files]),
                listings[part].origin,
                widest.name,
                np.array([digests.key(file) if file.suffix.lower() in _LOSSY else 0 for file, *_ in files], np.uint64),
                np.array([each.group for each in files]),
            )
            for part, files in read.items()
            if files
        }


def _size_of(file: Path) -> tuple[int, int]:
    _, height, width = read_image(file, pixel_type=None).shape
    shrink = min(1.0, _LONGEST_SIDE / max(height, width))
    return max(1, round(height * shrink)), max(1, round(width * shrink))
