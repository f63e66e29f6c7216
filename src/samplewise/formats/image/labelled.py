"""Images with their labels, in memory or mapped from a file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from samplewise import digests
from samplewise.formats.arrays import in_blocks
from samplewise.formats.image.images import WHITE

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class LabelledImages:
    """Some `rows` of a stack of images. A subset shares the stack, so splitting copies no pixels."""

    stack: np.ndarray
    """[count, channels, height, width], in the file's own type."""
    rows: np.ndarray
    labels: np.ndarray
    """Each row's class name."""
    origin: str
    """The file or folder that they come from."""
    picture_type: str | None = None
    """The type that picture files were read in. Arrays have none."""
    file_keys: np.ndarray | None = None
    """For each image of the stack, the hash of its file if that is lossy, and else 0."""
    all_groups: np.ndarray | None = None
    """For each image of the stack, its group."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> "LabelledImages":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def images(self) -> np.ndarray:
        """All of them in memory."""
        return self.pixels(slice(None))

    def pixels(self, chosen: int | np.ndarray | slice) -> np.ndarray:
        """Return a copy of some images: uint8, or float32 on the file's own scale."""
        return self._converted(np.array(self.stack[self.rows[chosen]]))

    def classes(self) -> list[str]:
        """Return the class names, with numbers in numerical order."""
        return sorted(np.unique(self.labels).tolist(), key=lambda name: (len(name) if name.isdigit() else 0, name))

    @cached_property
    def range(self) -> tuple[float, float]:
        """The darkest and the brightest value."""
        lows, highs = zip(*((block.min(), block.max()) for block in self.blocks()), strict=True)
        return min(lows).item(), max(highs).item()

    def full_scale(self) -> int | None:
        """Return the value of white, if the pixels are on one of the usual scales."""
        if self.picture_type is not None or self.stack.dtype == np.uint8:
            return WHITE.get(self.stack.dtype.name)
        low, high = self.range
        return None if low < 0 else 1 if high <= 1 else 255 if 32 < high <= 255 else None

    def keys(self) -> np.ndarray:
        """Hash each image: by its pixels, or by its file where decoders differ in the last bit."""
        by_pixels = np.concatenate([np.empty(0, np.uint64), *map(digests.keys, self.blocks())])
        return by_pixels if self.file_keys is None else np.where(own := self.file_keys[self.rows], own, by_pixels)

    def groups(self) -> np.ndarray:
        return np.full(len(self), "") if self.all_groups is None else self.all_groups[self.rows]

    def blocks(self) -> Iterator[np.ndarray]:
        return map(self._converted, in_blocks(self.stack, self.rows))

    def _converted(self, pixels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)
