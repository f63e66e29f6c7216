"""The sliced Wasserstein distance: how far two sets' quantiles lie apart, on average, along random directions."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.digests import spelling

_DIRECTIONS = 256
_LEVELS = (np.arange(100) + 0.5) / 100
_RESAMPLES, _RESAMPLED_DIRECTIONS = 100, 8


class Slices:
    """A set of images, projected on directions that are the same for every set. Those of a group are one draw."""

    def __init__(self, images: Tensor, groups: np.ndarray | None = None) -> None:
        directions = torch.randn(images[0].numel(), _DIRECTIONS, generator=torch.Generator().manual_seed(0))
        self.values = F.linear(F.normalize(directions, dim=0).T, images.flatten(1)).numpy()  # [directions, images]
        self.groups = groups
        ordered, places = np.sort(self.values), _LEVELS * (len(images) - 1)
        below, above = ordered[:, np.floor(places).astype(int)], ordered[:, np.ceil(places).astype(int)]
        self.quantiles = below + (above - below) * (places % 1)

    def distance(self, other: "Slices") -> float:
        return float(np.abs(self.quantiles - other.quantiles).mean())

    def interval(self, other: "Slices") -> dict[str, float]:
        """Return a 95% interval for the distance between the distributions that the two sets were drawn from.

        Few images lie far even from their own distribution, so the distance is biased upwards, and so are the
        bootstrap's percentiles. But by the triangle inequality, its error is at most the mean error of the quantiles.
        """
        if min(self.values.shape[1], other.values.shape[1]) < 2:
            return {}
        random = np.random.default_rng(0)
        errors = np.abs(self._resampling_errors(random) - other._resampling_errors(random)).mean((1, 2))
        distance, reach = self.distance(other), float(np.quantile(errors, 0.95))
        return {"distance_low": max(0.0, distance - reach), "distance_high": distance + reach}

    def _resampling_errors(self, random: np.random.Generator) -> np.ndarray:
        """Return how the quantiles move when the draws are resampled: [resamples, directions, levels]."""
        values, draw_of = self.values[:_RESAMPLED_DIRECTIONS], self._draws()
        draws = int(draw_of.max()) + 1

        def quantiles(repeats: np.ndarray) -> np.ndarray:
            ordered = np.sort(values.repeat(repeats[draw_of], axis=1))
            return ordered[:, (_LEVELS * ordered.shape[1]).astype(int)]

        resampled = [
            quantiles(np.bincount(random.integers(draws, size=draws), minlength=draws)) for _ in range(_RESAMPLES)
        ]
        widening = (draws + 1) / (draws - 1)  # for few draws, about as Student's t widens the normal distribution
        errors: np.ndarray = widening * (np.stack(resampled) - quantiles(np.ones(draws, int)))
        return errors

    def _draws(self) -> np.ndarray:
        """Number the draws as `sw.interval` does: an image with no group, or of the only group, is one of its own."""
        if self.groups is not None:
            plain = cache(spelling)
            names = [plain(each) or f"\0{at}" for at, each in enumerate(self.groups.tolist())]
            if (numbers := np.unique(names, return_inverse=True)[1]).any():
                return numbers
        return np.arange(self.values.shape[1])
