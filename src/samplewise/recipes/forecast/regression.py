"""The baselines that are fitted: linear regressions on a pixel's past, and on what lies around it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes.forecast.climate import Climate, departure
from samplewise.recipes.forecast.motion import blurred, carried, enlarged, track
from samplewise.recipes.forecast.windows import Window, Windows

Predictors = Callable[[Climate, Window], tuple[Tensor, Tensor]]
"""Returns the inputs, [batch, steps out or 1, inputs, height, width], and the frames that the forecast departs from."""

_MOST_PIXELS = 5_000_000
"""Of a larger training split, evenly spaced windows are fitted."""
_PIXELS_AT_ONCE = 1 << 15
_CARRIED_FRAMES, _BLURS = 2, (3, 7, 15)


class Regression:
    """Weighted least squares, with one set of coefficients for each step ahead, shared by all pixels."""

    def __init__(self, climate: Climate, training: Windows, predictors: Predictors) -> None:
        self.climate, self.predictors = climate, predictors
        pixels = climate.observed.numel()
        chosen, size = (
            range(0, len(training), -(-len(training) * pixels // _MOST_PIXELS)),
            -(-_PIXELS_AT_ONCE // pixels),
        )
        products: Tensor | int = 0
        for start in range(0, len(chosen), size):
            parts = zip(*(training[index] for index in chosen[start : start + size]), strict=True)
            window = Window(*(torch.stack(part).to(climate.normal.device) for part in parts))
            inputs, origin = predictors(climate, window)
            values, weights = window.future.unbind(2)
            targets = departure(values, weights, origin) / climate.anomaly_deviation
            # [batch, steps out, inputs and then the target, pixels]
            table = torch.cat([inputs.expand(*targets.shape[:2], -1, -1, -1), targets[:, :, None]], 2).flatten(3)
            table = table.mul_(weights.flatten(2)[:, :, None].sqrt()).double()
            products = products + (table @ table.mT).sum(0)
        assert isinstance(products, Tensor)
        # Inputs that differ only by their rounding, as with equal weights throughout, count as one.
        inverse = torch.linalg.pinv(products[:, :-1, :-1], rtol=1e-12, hermitian=True)
        self.coefficients = (inverse @ products[:, :-1, -1:]).mT

    def __call__(self, window: Window) -> Tensor:
        """Return [batch, steps out, height, width]."""
        inputs, origin = self.predictors(self.climate, window)
        departures: Tensor = (self.coefficients.to(inputs) @ inputs.flatten(3))[:, :, 0].unflatten(2, inputs.shape[3:])
        return origin + self.climate.anomaly_deviation * departures


def anomalies(climate: Climate, window: Window, *, smoothing: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The past departures from the normal: the pixel's, its 3x3 neighbourhood's and the scene's."""
    normal, steps = climate.normal_in(window, smoothing), window.past.shape[1]
    values, weights = window.past.unbind(2)
    own = departure(values, weights, normal[:, :steps]) / climate.anomaly_deviation
    weighted = weights * own
    around = _sum_around(weighted) / _sum_around(weights).clamp(min=1e-5)
    scene = weighted.sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True).clamp(min=1e-6)
    inputs = [own, weighted, around, scene.expand_as(own), torch.ones_like(own[:, :1])]
    return torch.cat(inputs, 1)[:, None], normal[:, steps:]


def along_the_flow(climate: Climate, window: Window, *, cell: int) -> tuple[Tensor, Tensor]:
    """The last frames, carried to the time of the forecast, and blurred more and more."""
    values, weights, velocity = track(window.past[:, -_CARRIED_FRAMES:], climate.mean, cell)
    ages, inputs = torch.arange(values.shape[1], device=values.device).flip(0), []
    for lead in range(1, window.seasons.shape[1] - window.past.shape[1] + 1):
        frames, _ = carried(values / climate.anomaly_deviation, weights, velocity, lead + ages)
        blurs = [frames, *(blurred(frames, side) for side in _BLURS), torch.ones_like(frames[:, :1])]
        inputs.append(enlarged(torch.cat(blurs, 1), cell, window.past))
    return torch.stack(inputs, 1), climate.mean


def _sum_around(frames: Tensor) -> Tensor:
    """Sum each 3x3 neighbourhood. Pooling takes ten times as long."""
    padded = F.pad(frames, (1, 1, 1, 1))
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
