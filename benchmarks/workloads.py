"""The models and data on which speed is measured. Each task can be learned, so that losses can be compared."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

PAD = -100


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    data: tuple[torch.Tensor, torch.Tensor] | list[tuple[torch.Tensor, torch.Tensor]]
    """Inputs and targets, or a list of such pairs of several lengths."""
    batch: int
    steps: int

    def model(self, device="cpu"):
        torch.manual_seed(0)
        return self.build().to(device)

    @property
    def lengths(self):
        return [len(inputs) for inputs, _ in self.data] if isinstance(self.data, list) else None


def loss_of(model, batch, reduction="mean"):
    logits = model(batch[0])
    if logits.ndim == 2:
        return F.cross_entropy(logits, batch[1], reduction=reduction)
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction=reduction)


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn():
    def block(before, after):
        return nn.Conv2d(before, after, 5, padding=2, bias=False), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    dense = nn.Linear(3136, 1024, bias=False), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), nn.Flatten(), *dense)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.output = nn.LSTM(40, 128, 2, batch_first=True), nn.Linear(128, 30)

    def forward(self, frames):
        return self.output(self.lstm(frames)[0])


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(500, 128), encoder, nn.Linear(128, 500))


def clusters(count, shape, classes):
    """Classes that overlap, so that the loss falls but stays above zero."""
    targets, centres = torch.randint(classes, (count,)), torch.randn(classes, *shape)
    return torch.randn(count, *shape) + 3 * centres[targets] / centres[0].norm(), targets


def classifier(build, shape, classes, batch, steps):
    return lambda scale: Workload(build, clusters(batch * steps * scale, shape, classes), batch, steps * scale)


def utterances(scale, batch=16, steps=32):
    lengths = (torch.randn(batch * steps * scale) * 0.6 + 3.6).exp().clamp(5, 200).long().tolist()
    frames, targets = clusters(sum(lengths), (40,), 30)
    return Workload(Lstm, list(zip(frames.split(lengths), targets.split(lengths), strict=True)), batch, steps * scale)


def sentences(scale, batch=16, steps=10):
    tokens = torch.randint(500, (batch * steps * scale, 64))
    return Workload(transformer, (tokens, (tokens + torch.randint_like(tokens, 2)) % 500), batch, steps * scale)


WORKLOADS = {
    "tiny MLP": classifier(lambda: mlp(64, 64, 64, 10), (64,), 10, 32, 600),
    "small MLP": classifier(lambda: mlp(784, 256, 256, 10), (784,), 10, 64, 200),
    "speech DNN": classifier(lambda: mlp(363, 512, 512, 512, 512, 132), (363,), 132, 256, 25),
    "CNN": classifier(cnn, (1, 28, 28), 10, 64, 6),
    "Transformer": sentences,
    "LSTM": utterances,
}


def make(name, scale=1):
    torch.manual_seed(0)
    return WORKLOADS[name](scale)
