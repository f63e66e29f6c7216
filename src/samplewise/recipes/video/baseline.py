"""The baseline: logistic regression on statistics of the optical flow, which hold nothing of the background."""

import numpy as np
import torch

from samplewise.recipes.video.clips import Clips
from samplewise.recipes.video.features import motion

_MOST_VIDEOS, _MOST_FRAMES = 2000, 100
_PENALTY, _ROUNDS = 10, 500


def regression_accuracy(training: Clips, scored: Clips) -> float:
    chosen = np.random.default_rng(0).permutation(len(training))[:_MOST_VIDEOS]
    rows, queries = (
        np.stack([_statistics(videos, index) for index in indices])
        for videos, indices in ((training, chosen), (scored, range(len(scored))))
    )
    mean, deviation = rows.mean(0), rows.std(0) + 1e-6
    classes, targets = np.unique(np.take(training.targets, chosen), return_inverse=True)
    weights = logistic_regression((rows - mean) / deviation, targets)
    guesses = classes[((queries - mean) / deviation @ weights[:-1] + weights[-1]).argmax(1)]
    return float(np.mean(guesses == scored.targets))


def logistic_regression(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return [features and a bias, classes], as scikit-learn does with C=0.1 and balanced classes.

    Importing that would take longer than all the rest of `eval`. These are Böhning's steps (1992), with momentum.
    """
    inputs, counts = np.c_[rows, np.ones(len(rows))], np.bincount(targets)
    weighted, wanted = inputs.T * len(rows) / len(counts) / counts[targets], np.eye(len(counts))[targets]
    # For two classes it penalises the difference of the two columns, which counts double.
    penalty = np.diag([_PENALTY * (2 if len(counts) == 2 else 1)] * rows.shape[1] + [0])
    step = np.linalg.inv(weighted @ inputs / 2 + penalty)
    weights = ahead = np.zeros((inputs.shape[1], len(counts)))
    for turn in range(_ROUNDS):
        chances = torch.from_numpy(inputs @ ahead).softmax(1).numpy()
        before, weights = weights, ahead - step @ (weighted @ (chances - wanted) + penalty @ ahead)
        ahead = weights + turn / (turn + 3) * (weights - before)
    return weights


def _statistics(videos: Clips, index: int) -> np.ndarray:
    """For motion to the right and down, in the middle of the video: its size, its direction, and how both vary."""
    frames = videos.frames(videos.videos[index].path)
    frames = frames[max(0, len(frames) - _MOST_FRAMES) // 2 :][:_MOST_FRAMES]
    grey = torch.tensor(np.array(frames if len(frames) > 1 else frames[[0, 0]])).float().mean(1)
    flow = motion(grey[None, None])[0].flatten(2)  # [2, time, cells]
    drift, speed = flow.mean(2), flow.abs().mean(2)
    # Squares let the few cells that move fast outweigh the noise of all the others.
    push, energy = (flow * flow.abs()).mean(2), flow.square().mean((1, 2)) + 1e-6
    sizes = [speed.mean(1), speed.std(1, correction=0), drift.std(1, correction=0), flow.abs().amax(2).mean(1)]
    directions = torch.cat([drift.mean(1) / (speed.mean(1) + 1e-6), push.mean(1) / energy])
    logarithms = torch.cat([torch.cat(sizes) + 1e-4, energy, energy[1:] / energy[:1]]).log()
    return torch.cat([logarithms, directions, directions.abs(), push.std(1, correction=0) / energy]).numpy()
