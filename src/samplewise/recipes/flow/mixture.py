"""Mixtures of Gaussians, fitted by expectation-maximisation: where the flow starts, and its rival."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_STARTS, _MOST_ROUNDS, _TOLERANCE = 3, 100, 1e-4
_PATIENCE = 2
_FEW_VALUES = 10_000
"""A larger table gets one start, since each fit takes long."""
_MOST_PRODUCTS = 1 << 23


class Mixture(NamedTuple):
    shares: Tensor
    means: Tensor
    """[components, columns]"""
    roots: Tensor
    """[components, columns, columns]: the lower Cholesky factors of the covariances."""

    def log_density(self, rows: Tensor) -> Tensor:
        distances = [
            torch.linalg.solve_triangular(root, (rows - mean).T, upper=False).square().sum(0)
            for mean, root in zip(self.means, self.roots, strict=True)
        ]
        return (self.log_heights()[:, None] - torch.stack(distances) / 2).logsumexp(0)

    def log_heights(self) -> Tensor:
        """Return the logarithm of each component's part of the density at its mean."""
        volumes = (self.roots.diagonal(dim1=1, dim2=2) * math.sqrt(2 * math.pi)).log().sum(1)
        return self.shares.log() - volumes


def mixtures(rows: Tensor, most: int = _SIZES[-1]) -> Iterator[tuple[Mixture, float]]:
    """Yield ever larger mixtures, each with its Bayesian information criterion, until two in a row do not raise it."""
    generator, best, worse = torch.Generator().manual_seed(0), -math.inf, 0
    count, columns = rows.shape
    centre = rows.mean(0)
    spread = rows.std(0).where(rows.std(0) > 0, 1.0)  # a sample of the rows may miss a column's rare values
    moments = _Moments((rows - centre) / spread)
    for size in _SIZES:
        if worse == _PATIENCE or size > most or (size > 1 and size * (columns + 1) > count):
            return
        starts = _STARTS if size > 1 and rows.numel() <= _FEW_VALUES else 1
        fitted, likelihood = max((_fitted(moments, size, generator) for _ in range(starts)), key=lambda fit: fit[1])
        criterion = count * likelihood - size * (columns + 1) * (columns + 2) / 4 * math.log(count)
        yield Mixture(fitted.shares, centre + spread * fitted.means, spread[:, None] * fitted.roots), criterion
        best, worse = max(best, criterion), 0 if criterion > best else worse + 1


class _Moments:
    """The products of each two entries of (1, row). Both halves of a round are then one matrix product with them."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.side = rows, rows.shape[1] + 1
        self._extended = torch.cat([torch.ones_like(rows[:, :1]), rows], 1).T.contiguous()
        self._first, self._second = torch.triu_indices(self.side, self.side)
        fits = len(self._first) * len(rows) <= _MOST_PRODUCTS
        self._products = self._extended[self._first] * self._extended[self._second] if fits else None

    def sums(self, weights: Tensor) -> Tensor:
        """Take weights [components, rows], and return the weighted sums of the products, [components, side, side]."""
        if self._products is None:
            return torch.stack([(each * self._extended) @ self._extended.T for each in weights])
        sums = weights.new_empty(len(weights), self.side, self.side)
        sums[:, self._first, self._second] = sums[:, self._second, self._first] = weights @ self._products.T
        return sums

    def squares(self, maps: Tensor) -> Tensor:
        """Take linear maps of (1, row), and return the squared length of each one's results, [components, rows]."""
        if self._products is None:
            return torch.stack([(each @ self._extended).square().sum(0) for each in maps])
        forms = (maps.mT @ maps)[:, self._first, self._second]
        return forms.where(self._first == self._second, 2 * forms) @ self._products


def _fitted(moments: _Moments, size: int, generator: torch.Generator) -> tuple[Mixture, float]:
    """Return a mixture of standardised rows from a random start, and their mean log-likelihood under it."""
    rows, previous = moments.rows, -math.inf
    centres = rows[torch.randperm(len(rows), generator=generator)[:size]]
    weights = (-torch.cdist(centres, rows).square()).softmax(0)
    identity = torch.eye(rows.shape[1], dtype=rows.dtype)
    for _ in range(_MOST_ROUNDS):
        sums = moments.sums(weights)
        counts = sums[:, :1, :1] + 1e-9
        means = sums[:, 1:, :1] / counts
        # A hundredth of a row's worth of the whole spread keeps a component from shrinking onto repeated values.
        covariances = (sums[:, 1:, 1:] - counts * means * means.mT + 0.01 * identity) / (counts + 0.01)
        mixture = Mixture(counts.flatten() / counts.sum(), means[..., 0], torch.linalg.cholesky(covariances))
        maps = torch.linalg.solve_triangular(
            mixture.roots, torch.cat([-means, identity.expand(size, -1, -1)], 2), upper=False
        )
        joint = torch.add(mixture.log_heights()[:, None], moments.squares(maps), alpha=-0.5)
        largest = joint.amax(0)
        weights = joint.sub_(largest).clamp_(min=-100).exp_()  # numbers near underflow are very slow
        totals = weights.sum(0)
        weights, score = weights.div_(totals), float((totals.log() + largest).mean())
        if score - previous < _TOLERANCE:
            break
        previous = score
    return mixture, score
