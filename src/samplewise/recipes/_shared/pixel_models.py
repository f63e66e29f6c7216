"""The rivals of the image recipes, which work on the pixels themselves."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.formats.image.labelled import LabelledImages

_COMPONENTS, _NEIGHBOURS = 50, 5
_SIDE, _BLOCK = 32, 256
_FITTED_IMAGES = 5000
_MOST_VALUES = 1 << 24
_BUNDLE, _KNOWN_AT_ONCE = 16, 1024


def simple_classifiers(training: LabelledImages, targets: np.ndarray, scored: LabelledImages) -> dict[str, np.ndarray]:
    """Return each classifier's class numbers for the `scored` images. Both read the leading principal components."""
    sample = _features(training[:: max(1, len(training) // _FITTED_IMAGES)], None)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, _, axes = torch.pca_lowrank(sample, min(_COMPONENTS, *sample.shape))
    known, queries, classes = _features(training, axes), _features(scored, axes), torch.from_numpy(targets)
    centre = known.mean(0)
    known, queries = known - centre, queries - centre
    return {
        "nearest neighbours": _by_neighbours(known, classes, queries).numpy(),
        "a Gaussian per class": _by_gaussians(known.double(), classes, queries.double()).numpy(),
    }


def gaussian_samples(training: LabelledImages, count: int) -> Tensor:
    """Draw images from a Gaussian with the mean and the covariance of some training images."""
    most = max(2, min(_FITTED_IMAGES, _MOST_VALUES // training.stack[0].size))
    sample = torch.from_numpy(training.pixels(np.random.RandomState(0).permutation(len(training))[:most])).float()
    mean, generator = sample.mean(0), torch.Generator().manual_seed(0)
    root = (sample - mean).flatten(1) / len(sample) ** 0.5
    root = torch.linalg.qr(root, mode="r").R if len(root) > root.shape[1] else root
    blocks = (
        torch.randn(len(each), len(root), generator=generator) @ root for each in torch.arange(count).split(_BLOCK)
    )
    return mean + torch.cat(list(blocks)).view(count, *mean.shape)


def _features(images: LabelledImages, axes: Tensor | None) -> Tensor:
    size, rows = (min(images.shape[1], _SIDE), min(images.shape[2], _SIDE)), []
    for start in range(0, len(images), _BLOCK):
        pixels = torch.from_numpy(images.pixels(slice(start, start + _BLOCK))).float()
        flat = (pixels if size == images.shape[1:] else F.adaptive_avg_pool2d(pixels, size)).flatten(1)
        rows.append(flat if axes is None else flat @ axes)
    return torch.cat(rows)


def _by_neighbours(known: Tensor, classes: Tensor, queries: Tensor) -> Tensor:
    nearest = classes[nearest_rows(known, queries, min(_NEIGHBOURS, len(known)))]
    weights = (1 / torch.arange(2.0, nearest.shape[1] + 2)).expand_as(nearest)  # the nearer ones break a tie
    return torch.zeros(len(queries), int(classes.max()) + 1).scatter_add(1, nearest, weights).argmax(1)


def nearest_rows(known: Tensor, queries: Tensor, count: int) -> Tensor:
    """Return the `count` known rows that are nearest to each query, the nearest first.

    Ranking every distance costs more than computing it. So only the least of each bundle of rows is ranked, and the
    nearest rows are then sought in the `count` nearest bundles, where they must be.
    """
    # The product of a row and a query is their squared distance, less the query's own square.
    rows = F.pad(torch.cat([-2 * known, known.square().sum(1, keepdim=True)], 1), (0, 0, 0, -len(known) % _BUNDLE))
    rows[len(known) :, -1] = torch.finfo(rows.dtype).max
    bundles, found = rows.unflatten(0, (-1, _BUNDLE)), []
    for block in F.pad(queries, (0, 1), value=1).split(_BLOCK):
        least = torch.cat([(some @ block.T).unflatten(0, (-1, _BUNDLE)).amin(1) for some in rows.split(_KNOWN_AT_ONCE)])
        chosen = least.T.contiguous().topk(min(count, len(bundles)), largest=False).indices
        places = (bundles[chosen].flatten(1, 2) @ block[..., None])[..., 0].topk(count, largest=False).indices
        found.append(chosen.gather(1, places // _BUNDLE) * _BUNDLE + places % _BUNDLE)
    return torch.cat(found)


def _by_gaussians(known: Tensor, classes: Tensor, queries: Tensor) -> Tensor:
    prior, scores = (known.var(0, correction=0) + 1e-9 * (1 + known.var(correction=0))).diag(), []
    for number in classes.unique():
        rows = known[classes == number]
        centred = rows - rows.mean(0)
        # Drawn towards the spread of all images, for classes with fewer images than components.
        root = torch.linalg.cholesky((centred.T @ centred + 10 * prior) / (len(rows) + 10))
        whitened = torch.linalg.solve_triangular(root, (queries - rows.mean(0)).T, upper=False)
        scores.append(np.log(len(rows)) - whitened.square().sum(0) / 2 - root.diag().log().sum())
    chosen: Tensor = classes.unique()[torch.stack(scores).argmax(0)]
    return chosen
