"""Pictures of a flow's density."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from samplewise.errors import require

SUFFIXES = {".png", ".jpg", ".jpeg", ".svg", ".pdf"}
_SIDE = 200


def plot_density(
    path: Path,
    names: Sequence[str],
    axes: Sequence[int],
    log_density: Callable[[np.ndarray], np.ndarray],
    samples: np.ndarray,
    points: np.ndarray,
) -> None:
    """Plot the density over one or two of the columns, the `axes`, with `points` on top of it.

    Over all of the flow's columns it is exact. Over some, it is a histogram of the `samples`.
    """
    figure = require("matplotlib.figure", extra="image").Figure(figsize=(5.5, 4.2), layout="constrained")
    plot = figure.subplots()
    edges = [_edges(samples[:, axis], points[:, axis], _SIDE if len(axes) == len(names) else 60) for axis in axes]
    if len(axes) == len(names):
        centres = np.stack(np.meshgrid(*((each[1:] + each[:-1]) / 2 for each in edges), indexing="ij"), axis=-1)
        density = np.exp(log_density(centres.reshape(-1, len(axes))[:, np.argsort(axes)])).reshape(centres.shape[:-1])
    else:
        density = np.histogramdd(samples[:, axes], bins=edges, density=True)[0]
    labels = [names[axis] for axis in axes] + ["density"]
    if len(axes) == 1:
        plot.stairs(density, edges[0], fill=True)
        plot.plot(points[:, axes[0]], np.zeros(len(points)), "k|")
    else:
        figure.colorbar(plot.pcolormesh(*edges, density.T, cmap="Blues", rasterized=True), label="density")
        plot.scatter(*points[:, axes].T, s=4, color="darkorange", linewidths=0)
    plot.set_xlabel(labels[0], parse_math=False)
    plot.set_ylabel(labels[1], parse_math=False)
    figure.savefig(path, dpi=100)


def _edges(samples: np.ndarray, points: np.ndarray, bins: int) -> np.ndarray:
    shown = np.concatenate([np.quantile(samples, [0.002, 0.998]), points])
    margin = 0.08 * np.ptp(shown)
    return np.linspace(shown.min() - margin, shown.max() + margin, bins + 1)
