"""The two models: one for a scene that stands still, and one for a scene that moves."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes.forecast.climate import Climate, departure
from samplewise.recipes.forecast.convlstm import Network
from samplewise.recipes.forecast.motion import blurred, carried, enlarged, track
from samplewise.recipes.forecast.settings import Settings
from samplewise.recipes.forecast.windows import Window

_FEATURES, _CONTEXT = 4, 9
_DECAYS = (0.5, 0.85)
_REGION = 19
"""The side of the square around a pixel that stands for its region's weather."""
_MOVING_FEATURES = 8


class Forecaster(Network):
    """Forecasts each pixel's departure from its normal.

    It takes a batch of windows, and returns [batch, steps out, height, width] in the data's unit. Each step reads one
    frame and forecasts the next. Frames that are yet to come are read as wholly missing.
    """

    smoothing: Tensor | None

    def __init__(self, settings: Settings, climate: Climate, *, context: bool = True) -> None:
        super().__init__(settings, climate, _FEATURES + _CONTEXT * context)
        self.context = context
        self.register_buffer("smoothing", torch.zeros(()) if context else None)

    def forward(self, window: Window) -> Tensor:
        climate, steps_in = self.climate, window.past.shape[1]
        normal = climate.normal_in(window, self.smoothing)
        unseen = normal.shape[1] - steps_in - 1
        values, weights = F.pad(window.past, (0, 0, 0, 0, 0, 0, 0, unseen)).unbind(2)
        features = [
            departure(values, weights, normal[:, :-1]) / climate.anomaly_deviation,
            weights,
            (normal[:, 1:] - climate.mean) / climate.deviation,
            (normal[:, 1:] - normal[:, :-1]) / climate.anomaly_deviation,
        ]
        if self.context:
            with torch.autocast(normal.device.type, enabled=False):
                features += _context(features[0], weights, window.seasons[:, 1:] / len(climate.normal))
        return normal[:, steps_in:] + climate.anomaly_deviation * self.read(features, steps_in)


class Nowcaster(Network):
    """Forecasts how a moving field, such as rain, grows and fades along its path. It takes and returns the same.

    Optical flow carries the past frames to where the last one stands, so the network needs to see no motion. Its
    changes to the last frame are then carried on. All of that happens on a grid of `cell` pixels a side.
    """

    def __init__(self, settings: Settings, climate: Climate, cell: int) -> None:
        super().__init__(settings, climate, _MOVING_FEATURES)
        self.cell = cell

    def forward(self, window: Window) -> Tensor:
        climate, steps_in = self.climate, window.past.shape[1]
        values, weights, velocity = track(window.past, climate.mean, self.cell)
        # Each frame's distance in time from the last known one: ..., -1, 0, 1, ...
        times = torch.ones_like(window.seasons[0]).cumsum(0).to(values) - steps_in
        values, weights = carried(values / climate.deviation, weights, velocity, -times[:steps_in])
        seen = [values, values.asinh(), weights, *_detail_and_growth(values)]
        unseen = window.seasons.shape[1] - steps_in - 1
        ahead = values[:, -1:] + self.read([F.pad(each, (0, 0, 0, 0, 0, unseen)) for each in seen], steps_in)
        ahead, _ = carried(ahead, torch.ones_like(ahead), velocity, times[steps_in:])
        return climate.mean + climate.deviation * enlarged(ahead, self.cell, window.past)


def _detail_and_growth(values: Tensor) -> list[Tensor]:
    """Return the detail of three sizes, of which the finest fades first, and the growth since the frame before."""
    blurs = [values, *(blurred(values, side) for side in (3, 7, 15))]
    details = [4 * (coarse - fine) for fine, coarse in pairwise(blurs)]
    return details + [2 * (each - torch.cat([each[:, :1], each[:, :-1]], dim=1)) for each in blurs[1:3]]


def _context(departures: Tensor, weights: Tensor, time_of_year: Tensor) -> list[Tensor]:
    """Return running means of the pixel's departure and of its region's, and the time of year."""
    own = weights * departures
    region = blurred(own, _REGION)
    angle = (2 * math.pi * time_of_year)[..., None, None].to(own).expand_as(own)
    steps = torch.ones_like(own[0, :, 0, 0]).cumsum(0)
    ages = steps[:, None] - steps
    kernels = [(1 - decay) * (ages >= 0) * decay ** ages.abs() for decay in _DECAYS]
    means = [torch.einsum("st,bthw->bshw", kernel, each) for each in (own, region) for kernel in kernels]
    # How long a departure lasts depends on the season.
    return [region, *means, *(wave * each for wave in (angle.sin(), angle.cos()) for each in (1, means[-1]))]
