"""A flow of coupling layers with rational-quadratic splines (Durkan et al., "Neural Spline Flows", 2019)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes.flow.mixture import Mixture

BOUND = 4.0
"""The splines bend the line from -BOUND to BOUND, and leave the tails as they are."""
_SMALLEST = 1e-3
"""The least slope at a knot, and the share of the interval that is dealt out evenly among the bins."""


class Flow(nn.Module):
    """Returns the log density of rows of shape [batch, columns], in the data's own units.

    It computes in float64, since a column's spread may be a tiny part of its values. Within it, values are
    [columns, batch], so that each operation runs along the batch and not along a few bins.
    """

    mean: Tensor
    root: Tensor

    def __init__(self, columns: int, layers: int, hidden: int, bins: int, components: int = 1) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("root", torch.eye(columns))
        self.layers = nn.ModuleList(Coupling(_changed_by(layer, columns), hidden, bins) for layer in range(layers))
        self.base = Gaussians(columns, components) if components > 1 else StandardNormal()
        self.double()

    def start_as_gaussian(self, rows: Tensor) -> None:
        """Fit the fixed first step, which whitens. New layers change nothing, so the flow is then one Gaussian."""
        covariance = torch.atleast_2d(rows.T.cov())
        self.mean.copy_(rows.mean(0))
        # A column that is a sum of others would make the covariance singular.
        self.root.copy_(torch.linalg.cholesky(covariance + 1e-6 * covariance.diag().diag()))

    def start_as(self, mixture: Mixture) -> None:
        """Follow `start_as_gaussian`, and make the flow this mixture of the rows."""
        if isinstance(self.base, Gaussians):
            roots = torch.linalg.solve_triangular(self.root, mixture.roots, upper=False)
            self.base.start_as(Mixture(mixture.shares, self.whiten(mixture.means)[0].T, roots))

    def forward(self, rows: Tensor) -> Tensor:
        noise, log_determinant = self.to_noise(rows)
        log_density: Tensor = self.base(noise.T) + log_determinant
        return log_density

    def to_noise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of the base distribution that give `rows`, and the log determinant of this map at each."""
        values, log_determinant = self.whiten(rows)
        changes = []
        for layer in self.layers:
            values, *own = layer(values)
            changes += own
        return values.T, torch.cat(changes).sum((0, 1)) + log_determinant

    def whiten(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.linalg.solve_triangular(self.root, (rows - self.mean).T, upper=False)
        return values.contiguous(), -self.root.diag().log().sum()

    def from_noise(self, noise: Tensor) -> Tensor:
        values = noise.T
        for layer in reversed(self.layers):
            assert isinstance(layer, Coupling)
            values = layer.inverse(values)
        return (self.root @ values).T + self.mean

    def sample(self, draws: tuple[Tensor, Tensor]) -> Tensor:
        """Take standard normal rows, and a uniform number for each, and return rows of the density."""
        return self.from_noise(self.base.sample(*draws))


class PortableFlow(Flow):
    """A trained flow for ONNX, which cannot solve equations: it whitens with an inverse that is worked out once."""

    def __init__(self, flow: Flow) -> None:
        nn.Module.__init__(self)
        self.mean, self.layers, self.base = flow.mean, flow.layers, flow.base
        self.whitening, self.log_determinant = flow.root.inverse(), flow.whiten(flow.mean[None])[1]

    def whiten(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.whitening @ (rows - self.mean).T, self.log_determinant


class StandardNormal(nn.Module):
    def forward(self, points: Tensor) -> Tensor:
        return -0.5 * (points * points).sum(0) - len(points) * math.log(2 * math.pi) / 2

    def sample(self, normal: Tensor, uniform: Tensor) -> Tensor:
        return normal


class Gaussians(nn.Module):
    """A mixture as the base. A flow can only bend its base, so from one Gaussian it leaves bridges between clusters.

    Each component makes a point x standard normal by exp(log_scales) * (I + shears) (x - mean), with shears below the
    diagonal only.
    """

    below: Tensor

    def __init__(self, columns: int, components: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(components, 1))
        self.means = nn.Parameter(torch.zeros(components, columns, 1))
        self.log_scales = nn.Parameter(torch.zeros(components, columns, 1))
        self.shears = nn.Parameter(torch.zeros(components, columns, columns))
        self.register_buffer("below", torch.ones(columns, columns).tril(-1), persistent=False)

    @torch.no_grad()
    def start_as(self, mixture: Mixture) -> None:
        factors = mixture.roots.inverse()
        scales = factors.diagonal(dim1=1, dim2=2)[..., None]
        self.logits.copy_(mixture.shares.log()[:, None])
        self.means.copy_(mixture.means[..., None])
        self.log_scales.copy_(scales.log())
        self.shears.copy_(factors / scales * self.below)

    def forward(self, points: Tensor) -> Tensor:
        factors = self._factors()
        normal = (factors.flatten(0, 1) @ points).view(*factors.shape[:2], -1) - factors @ self.means
        heights = self.logits.log_softmax(0) + self.log_scales.sum(1) - len(points) * math.log(2 * math.pi) / 2
        joint = heights - 0.5 * (normal * normal).sum(1)
        largest = joint.detach().max(0).values
        return (joint - largest).exp().sum(0).log() + largest

    def sample(self, normal: Tensor, uniform: Tensor) -> Tensor:
        chosen = (uniform >= self.logits.softmax(0).cumsum(0)[:-1]).sum(0)
        every = self._factors().inverse() @ normal.T + self.means
        return every[chosen, :, torch.arange(len(chosen))]

    def _factors(self) -> Tensor:
        return self.log_scales.exp() * (self.shears * self.below + (1 - self.below - self.below.T))


class Coupling(nn.Module):
    """Shifts, scales and bends the `changed` columns, by amounts that a network reads from the others."""

    is_kept: Tensor
    changed: Tensor

    def __init__(self, is_changed: Tensor, hidden: int, bins: int) -> None:
        super().__init__()
        self.bins = bins
        self.register_buffer("is_kept", (~is_changed).float(), persistent=False)
        self.register_buffer("changed", is_changed.nonzero()[:, 0], persistent=False)
        last = nn.Linear(hidden, len(self.changed) * (3 * bins + 1))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.network = nn.Sequential(
            nn.Linear(len(is_changed), hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), last
        )

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new values, and the logarithms of the changed ones' scales and slopes."""
        shift, log_scale, spline = self._map_for(values)
        bent, log_slope = spline.forward((values.index_select(0, self.changed)[:, None] - shift) * log_scale.exp())
        return values.index_copy(0, self.changed, bent.squeeze(1)), log_scale, log_slope

    def inverse(self, values: Tensor) -> Tensor:
        shift, log_scale, spline = self._map_for(values)
        restored = spline.inverse(values[self.changed, None]) / log_scale.exp() + shift
        return values.index_copy(0, self.changed, restored.squeeze(1))

    def _map_for(self, values: Tensor) -> tuple[Tensor, Tensor, "Spline"]:
        outputs = self.network(values.T * self.is_kept).T.contiguous().view(len(self.changed), 3 * self.bins + 1, -1)
        shift, scale, sizes, slopes = outputs.split_with_sizes([1, 1, 2 * self.bins, self.bins - 1], 1)
        return shift, scale.tanh(), Spline(sizes, slopes)


class Spline:
    """Rising functions of values [columns, 1, batch]. Zeros give y = x.

    `sizes` has free numbers for the bins' widths and then their heights, and `slopes` for the inner knots.
    """

    def __init__(self, sizes: Tensor, slopes: Tensor) -> None:
        bins = int(sizes.shape[1]) // 2
        shares = sizes.view(len(sizes), 2, bins, -1).softmax(2)
        self.sizes = shares * (2 * BOUND * (1 - _SMALLEST)) + 2 * BOUND * _SMALLEST / bins
        self.ends = self.sizes.cumsum(2)  # from -BOUND
        self.slopes = F.pad(slopes, (0, 0, 1, 1))  # 0 gives a slope of 1, which meets the tails smoothly

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values, and the logarithms of their slopes."""
        inside = F.hardtanh(x + BOUND, 0, 2 * BOUND)
        right, top, width, height, first, last = self._bin_of(inside, axis=0)
        slope, rest = height / width, (right - inside) / width
        # The paper's quadratics in t = 1 - rest, as interpolations of interpolations.
        early, late = slope.lerp(first, rest), last.lerp(slope, rest)
        divisor = early.lerp(late, rest)
        y, ratio = top - height * rest * late / divisor, slope / divisor
        return y + (x - inside), (ratio * ratio * late.lerp(early, rest)).log()

    def inverse(self, y: Tensor) -> Tensor:
        inside = F.hardtanh(y + BOUND, 0, 2 * BOUND)
        right, top, width, height, first, last = self._bin_of(inside, axis=1)
        slope, fall = height / width, top - inside
        # The root in [0, 1] of a rest^2 + b rest - c, in the form that stays exact as a nears 0.
        b = height * last - fall * (first + last - 2 * slope)
        a, c = height * slope - b, slope * fall
        rest = 2 * c / (b + (b**2 + 4 * a * c).clamp(min=0).sqrt())
        return right - rest * width + (y - inside)

    def _bin_of(self, values: Tensor, axis: int) -> tuple[Tensor, ...]:
        """Return its upper right corner, its width and height, and the slopes at its two ends."""
        number = (values >= self.ends.detach()[:, axis, :-1]).sum(1, keepdim=True)
        both = number[:, None].expand(-1, 2, -1, -1)
        slopes = self.slopes.gather(1, torch.cat([number, number + 1], 1))
        slopes = F.softplus(slopes, beta=math.log(2) / (1 - _SMALLEST)) + _SMALLEST
        return *self.ends.gather(2, both).unbind(1), *self.sizes.gather(2, both).unbind(1), *slopes.chunk(2, 1)


def _changed_by(layer: int, columns: int) -> Tensor:
    """Each pair of layers halves the columns by another bit of their numbers, so any two get to see each other."""
    if columns == 1:
        return torch.tensor([True])
    bit = layer // 2 % (columns - 1).bit_length()
    return (torch.arange(columns) >> bit) % 2 == layer % 2
