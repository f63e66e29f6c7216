"""What the training frames say is normal for each pixel and season, and the forecasts that need no network."""

import torch
from torch import Tensor, nn

from samplewise.recipes.forecast.windows import Window

_MOST_SMOOTHING = 0.25


class Climate(nn.Module):
    """Buffers, so that they are saved with the weights, and forecasts need no training data."""

    normal: Tensor
    """[seasons, height, width]: the weighted mean, or the pixel's mean over all seasons where there is none."""
    observed: Tensor
    """[height, width]: false where no training frame had a weight, as over sea."""
    mean: Tensor
    deviation: Tensor
    anomaly_deviation: Tensor
    damping: Tensor
    """The least-squares share of a frame's anomaly that is left in the next."""

    def __init__(self, seasons: int, height: int, width: int) -> None:
        super().__init__()
        self.register_buffer("normal", torch.zeros(seasons, height, width))
        self.register_buffer("observed", torch.ones(height, width, dtype=torch.bool))
        for name in ("mean", "deviation", "anomaly_deviation", "damping"):
            self.register_buffer(name, torch.ones(()))

    def fit(self, frames: Tensor, seasons: list[int]) -> None:
        """Make two passes over the training frames, one frame at a time."""
        totals, masses = (torch.zeros_like(self.normal, dtype=torch.float64) for _ in range(2))
        for number, season in enumerate(seasons):
            values, weights = frames[number].to(totals)
            totals[season] += weights * values.nan_to_num()
            masses[season] += weights
        mean = totals.sum() / masses.sum()
        self.observed.copy_(masses.sum(0) > 0)
        pixel_means = torch.where(self.observed, totals.sum(0) / masses.sum(0), mean)
        self.normal.copy_(torch.where(masses > 0, totals / masses, pixel_means))

        sums, previous = totals.new_zeros(4), torch.zeros_like(pixel_means)
        for number, season in enumerate(seasons):
            values, weights = frames[number].to(totals)
            anomaly = departure(values, weights, self.normal[season])
            products = [departure(values, weights, mean) ** 2, anomaly**2, anomaly * previous, previous**2]
            sums += (torch.stack(products) * weights).sum(dim=(1, 2))
            previous = anomaly
        deviations = (sums[:2] / masses.sum()).sqrt().tolist()
        self.mean.copy_(mean)
        self.deviation.fill_(deviations[0] or 1.0)
        self.anomaly_deviation.fill_(deviations[1] or 1.0)
        self.damping.copy_((sums[2] / sums[3]).nan_to_num().clamp(-1, 1))

    def best_smoothing(self, years: float) -> float:
        """Return how far to draw each season's normal towards its neighbours', against the noise of few years.

        With the bend b = before + after - 2 normal, the share k in normal + k b that has the least expected error is
        2 noise (1 - damping) / mean(b^2), where noise is the variance of a normal's estimate.
        """
        if len(self.normal) < 3 or years <= 1:
            return 0.0
        bend = self.normal.roll(1, 0) + self.normal.roll(-1, 0) - 2 * self.normal
        noise = self.anomaly_deviation**2 / (years - 1)
        share = 2 * noise * (1 - self.damping) / bend[:, self.observed].square().mean()
        return float(share.nan_to_num().clamp(0, _MOST_SMOOTHING))

    def normal_in(self, window: Window, smoothing: Tensor | None = None) -> Tensor:
        """Return [batch, steps in + steps out, height, width]."""
        if smoothing is not None:
            seasons = ((window.seasons + step) % len(self.normal) for step in (len(self.normal) - 1, 0, 1))
            before, own, after = (self.normal_in(window._replace(seasons=each)) for each in seasons)
            return own + smoothing * (before + after - 2 * own)
        height, width = window.past.shape[-2:]
        if (height, width) == self.observed.shape:
            return self.normal[window.seasons]  # whole frames are copied far faster than single pixels
        rows = window.corner[:, 0, None] + torch.arange(height, device=self.normal.device)
        columns = window.corner[:, 1, None] + torch.arange(width, device=self.normal.device)
        return self.normal[window.seasons[:, :, None, None], rows[:, None, :, None], columns[:, None, None, :]]

    def baselines(self, window: Window) -> dict[str, Tensor]:
        """Return three forecasts of shape [batch, steps out, height, width]."""
        normal = self.normal_in(window)[:, window.past.shape[1] - 1 :]
        values, weights = window.past[:, -1:].unbind(2)
        leads = torch.arange(1, normal.shape[1], device=normal.device)[:, None, None]
        return {
            "persistence": torch.where(values.isnan(), normal[:, :1], values).expand_as(normal[:, 1:]),
            "climatology": normal[:, 1:],
            "damped_anomaly": normal[:, 1:] + self.damping**leads * departure(values, weights, normal[:, :1]),
        }


def departure(values: Tensor, weights: Tensor, normal: Tensor) -> Tensor:
    """Return `values - normal`, and 0 where the weight is: a product would let a missing pixel's NaN through."""
    return torch.where(weights > 0, values - normal, 0)
