"""MNIST and a small convolutional network, for the experiments that need real data."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from samplewise.formats.image.image_sets import read_image_set


def load(folder):
    """Return the training, validation and test parts, each as images and labels."""
    parts = read_image_set(Path(folder))
    rows = np.random.RandomState(0).permutation(len(parts["train"]))
    held_out, training = np.split(rows, [len(rows) // 10])
    return [
        ((torch.from_numpy(part.images) / 255 - 0.13) / 0.31, torch.from_numpy(part.labels.astype(int)))
        for part in (parts["train"][training], parts["train"][held_out], parts["test"])
    ]


def network():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5, stride=2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10))


def objective(model, batch):
    logits = model(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1], reduction="none"), "accuracy": logits.argmax(1) == batch[1]}
