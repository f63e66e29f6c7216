"""A flow of coupling layers with rational-quadratic splines (Durkan et al., "Neural Spline Flows", 2019)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BOUND = 4.0
"""The splines bend the line from -BOUND to BOUND, and leave the tails as they are."""
_SMALLEST = 1e-3
"""The least slope at a knot, and the share of the interval that is dealt out evenly among the bins."""


class Flow(nn.Module):
    """Returns the log density of rows of shape [batch, columns], in the data's own units.

    It computes in float64, since a column's spread may be a tiny part of its values.
    """

    mean: Tensor
    root: Tensor

    def __init__(self, columns: int, layers: int, hidden: int, bins: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("root", torch.eye(columns))
        self.layers = nn.ModuleList(Coupling(_changed_by(layer, columns), hidden, bins) for layer in range(layers))
        self.double()

    def start_as_gaussian(self, rows: Tensor) -> None:
        """Fit the fixed first step, which whitens. New layers change nothing, so the flow is then one Gaussian."""
        covariance = torch.atleast_2d(rows.T.cov())
        self.mean.copy_(rows.mean(0))
        # A column that is a sum of others would make the covariance singular.
        self.root.copy_(torch.linalg.cholesky(covariance + 1e-6 * covariance.diag().diag()))

    def forward(self, rows: Tensor) -> Tensor:
        noise, log_determinant = self.to_noise(rows)
        return log_determinant - 0.5 * (noise.square() + math.log(2 * math.pi)).sum(1)

    def to_noise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standard normal noise that gives `rows`, and the log determinant of this map at each."""
        values, log_determinant = self.whiten(rows)
        for layer in self.layers:
            values, change = layer(values)
            log_determinant = log_determinant + change
        return values, log_determinant

    def whiten(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.linalg.solve_triangular(self.root.T, rows - self.mean, upper=True, left=False)
        return values, -self.root.diag().log().sum()

    def from_noise(self, noise: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            assert isinstance(layer, Coupling)
            noise = layer.inverse(noise)
        return noise @ self.root.T + self.mean


class PortableFlow(Flow):
    """A trained flow for ONNX, which cannot solve equations: it whitens with an inverse that is worked out once."""

    def __init__(self, flow: Flow) -> None:
        nn.Module.__init__(self)
        self.mean, self.layers = flow.mean, flow.layers
        self.whitening, self.log_determinant = flow.root.T.inverse(), flow.whiten(flow.mean[None])[1]

    def whiten(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return (rows - self.mean) @ self.whitening, self.log_determinant


class Coupling(nn.Module):
    """Shifts, scales and bends the `changed` columns, by amounts that a network reads from the others."""

    is_kept: Tensor
    changed: Tensor

    def __init__(self, is_changed: Tensor, hidden: int, bins: int) -> None:
        super().__init__()
        self.register_buffer("is_kept", ~is_changed, persistent=False)
        self.register_buffer("changed", is_changed.nonzero()[:, 0], persistent=False)
        last = nn.Linear(hidden, len(self.changed) * (3 * bins + 1))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.network = nn.Sequential(
            nn.Linear(len(is_changed), hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), last
        )

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale, spline = self._map_for(values)
        bent, log_slope = spline.forward((values[:, self.changed] - shift) * log_scale.exp())
        return values.index_copy(1, self.changed, bent), (log_scale + log_slope).sum(1)

    def inverse(self, values: Tensor) -> Tensor:
        shift, log_scale, spline = self._map_for(values)
        return values.index_copy(1, self.changed, spline.inverse(values[:, self.changed]) / log_scale.exp() + shift)

    def _map_for(self, values: Tensor) -> tuple[Tensor, Tensor, "Spline"]:
        outputs = self.network(values * self.is_kept).unflatten(1, (len(self.changed), -1))
        return outputs[..., 0], outputs[..., 1].tanh(), Spline(outputs[..., 2:])


class Spline:
    """Rising functions, each set by 3 * bins - 1 free numbers: widths, heights and inner slopes. Zeros give y = x."""

    def __init__(self, numbers: Tensor) -> None:
        bins = (numbers.shape[-1] + 1) // 3
        shares = numbers[..., : 2 * bins].unflatten(-1, (2, bins)).softmax(-1) * (1 - _SMALLEST) + _SMALLEST / bins
        places = F.pad(shares.cumsum(-1), (1, 0)) * 2 * BOUND - BOUND
        slopes = F.softplus(numbers[..., 2 * bins :], beta=math.log(2) / (1 - _SMALLEST)) + _SMALLEST
        # [..., 3, bins + 1]: x, y and the slope at each knot. A slope of 1 at the ends meets the tails smoothly.
        self.knots = torch.cat([places, F.pad(slopes, (1, 1), value=1.0).unsqueeze(-2)], dim=-2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values, and the logarithms of their slopes."""
        inside = x.clamp(-BOUND, BOUND)
        left, bottom, width, height, first, last = self._bin_of(inside, axis=0)
        slope, t = height / width, (inside - left) / width
        mixed = t * (1 - t)
        divisor = slope + (first + last - 2 * slope) * mixed
        y = bottom + height * (slope * t**2 + first * mixed) / divisor
        derivative = (slope / divisor) ** 2 * (last * t**2 + 2 * slope * mixed + first * (1 - t) ** 2)
        return y + (x - inside), derivative.log()

    def inverse(self, y: Tensor) -> Tensor:
        inside = y.clamp(-BOUND, BOUND)
        left, bottom, width, height, first, last = self._bin_of(inside, axis=1)
        slope, rise = height / width, inside - bottom
        # The root in [0, 1] of a t^2 + b t - c, in the form that stays exact as a nears 0.
        b = height * first - rise * (first + last - 2 * slope)
        a, c = height * slope - b, slope * rise
        t = 2 * c / (b + (b**2 + 4 * a * c).clamp(min=0).sqrt())
        return left + t * width + (y - inside)

    def _bin_of(self, values: Tensor, axis: int) -> tuple[Tensor, ...]:
        number = (values[..., None] >= self.knots[..., axis, 1:-1]).sum(-1)[..., None, None].expand(-1, -1, 3, 1)
        left, bottom, first = self.knots.gather(-1, number)[..., 0].unbind(-1)
        right, top, last = self.knots.gather(-1, number + 1)[..., 0].unbind(-1)
        return left, bottom, right - left, top - bottom, first, last


def _changed_by(layer: int, columns: int) -> Tensor:
    """Each pair of layers halves the columns by another bit of their numbers, so any two get to see each other."""
    if columns == 1:
        return torch.tensor([True])
    bit = layer // 2 % (columns - 1).bit_length()
    return (torch.arange(columns) >> bit) % 2 == layer % 2
