"""Windows of a series: the frames that a forecast sees, and those that it is scored on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samplewise.recipes.forecast.settings import Settings


class Window(NamedTuple):
    """The shapes are one window's; a batch has one more axis in front."""

    past: Tensor
    """[steps in, 2, height, width]: values and weights."""
    future: Tensor
    """[steps out, 2, height, width], or fewer steps where the series ends."""
    seasons: Tensor
    """[steps in + steps out]"""
    corner: Tensor
    """The row and column of the window's first pixel in the whole frame."""


class Windows:
    """Views of `frames`: `crops` of them for each of `firsts`, the numbers of the first frame to forecast."""

    def __init__(
        self,
        frames: np.ndarray,
        seasons: np.ndarray,
        firsts: range,
        settings: Settings,
        *,
        crop: int | None = None,
        crops: int = 1,
    ) -> None:
        self.frames, self.seasons, self.firsts = torch.from_numpy(frames), torch.from_numpy(seasons), firsts
        self.steps_in, self.steps_out, self.crop, self.crops = settings.steps_in, settings.steps_out, crop, crops

    def __len__(self) -> int:
        return len(self.firsts) * self.crops

    def __getitem__(self, index: int) -> Window:
        first, frames, top, left = self.firsts[index // self.crops], self.frames, 0, 0
        if self.crop is not None:
            top, left = (np.random.randint(max(0, side - self.crop) + 1) for side in frames.shape[2:])
            frames = frames[:, :, top : top + self.crop, left : left + self.crop]
        start, stop = first - self.steps_in, first + self.steps_out
        return Window(frames[start:first], frames[first:stop], self.seasons[start:stop], torch.tensor([top, left]))


def firsts_within(start: int, stop: int, settings: Settings) -> range:
    """All of a window's targets lie in its part, so none is shared. Its inputs may reach back into an earlier one."""
    return range(max(start, settings.steps_in), stop - settings.steps_out + 1)
