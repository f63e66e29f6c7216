"""Where a frame's pixels lie on the map."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

ROUNDING = 0.01
"""In pixels. Programs round the same corner differently, and NetCDF often holds it in single precision."""


class Grid(NamedTuple):
    transform: tuple[float, ...] = ()
    """(a, b, c, d, e, f), where x = a column + b row + c and y = d column + e row + f. Empty if it is unknown."""
    crs: Any = None
    control_points: Sequence[Any] = ()
    """They place a frame that has no transform."""

    def fits(self, other: "Grid", shape: Sequence[int], slack: float = ROUNDING) -> bool:
        """Say whether no corner lies more than `slack` pixels from the other's. An unknown place fits any."""
        if self.crs and other.crs and self.crs != other.crs:
            # Programs also word one projection differently, so only two standard codes prove a difference.
            ours, theirs = self.crs.to_epsg(), other.crs.to_epsg()
            if ours and theirs and ours != theirs:
                return False
        if not (self.transform and other.transform):
            return _ties(self) == _ties(other) or not (self.control_points and other.control_points)
        if self.transform == other.transform:
            return True
        height, width = shape
        corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
        first, second = (np.reshape(grid.transform, (2, 3)) for grid in (self, other))
        return bool(np.abs((first - second) @ corners).max() <= slack * np.abs(first[:, :2]).max())


def _ties(grid: Grid) -> list[tuple[float, ...]]:
    return [(point.row, point.col, point.x, point.y) for point in grid.control_points]
