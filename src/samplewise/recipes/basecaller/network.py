"""The two networks. Each takes normalised signal [batch, samples], and returns log-posteriors [batch, frames, 5]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samplewise as sw

CLASSES = 5
_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}
_LARGEST_SAMPLE = 5.0


class Network(nn.Module):
    """Neither network depends on the length of its input, but both see any padding."""

    def __init__(self, stride: int, front: nn.Module, body: nn.Module, features: int) -> None:
        super().__init__()
        self.stride = stride
        """Samples per frame. A signal has samples / stride frames, rounded up."""
        self.front, self.body, self.head = front, body, nn.Linear(features, CLASSES)

    def forward(self, signal: Tensor) -> Tensor:
        # An open pore, at the start of a read, lies far outside all that training has seen.
        features = self.front(signal.clamp(-_LARGEST_SAMPLE, _LARGEST_SAMPLE)[:, None])
        logits: Tensor = self.head(self.body(features.permute(2, 0, 1).contiguous()))  # [frames, batch, 5]
        return logits.transpose(0, 1).to(signal.dtype).log_softmax(-1)


class OneWay(nn.Module):
    """A residual recurrent layer on [frames, batch, features]. Layers that alternate see both sides at half the cost."""

    def __init__(self, cell: str, width: int, *, backwards: bool) -> None:
        super().__init__()
        self.backwards, self.norm, self.cell = backwards, nn.LayerNorm(width), _CELLS[cell](width, width)

    def forward(self, features: Tensor) -> Tensor:
        normed = self.norm(features)
        change: Tensor = self.cell(normed.flip(0))[0].flip(0) if self.backwards else self.cell(normed)[0]
        return features + change


class Local(nn.Module):
    """What stands in for `OneWay` when there is no cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.convolution = nn.LayerNorm(width), nn.Conv1d(width, width, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        return features + F.silu(self.convolution(self.norm(features).permute(1, 2, 0))).permute(2, 0, 1)


class Residual(nn.Module):
    """Chiron's block: kernels of 1, 3 and 1 beside a shortcut of 1."""

    def __init__(self, inputs: int, channels: int, stride: int) -> None:
        super().__init__()

        def normed(inputs: int, kernel: int, stride: int) -> list[nn.Module]:
            return [nn.Conv1d(inputs, channels, kernel, stride, kernel // 2, bias=False), nn.BatchNorm1d(channels)]

        self.shortcut = nn.Sequential(*normed(inputs, 1, stride))
        self.branch = nn.Sequential(
            *normed(inputs, 1, 1), nn.ReLU(), *normed(channels, 3, stride), nn.ReLU(), *normed(channels, 1, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.shortcut(features) + self.branch(features))


class BothWays(nn.Module):
    def __init__(self, cell: str, inputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.cells = _CELLS[cell](inputs, width, layers, bidirectional=True)

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.cells(features)[0]
        return outputs


def build_model(run: sw.Run[Any]) -> Network:
    return (_chiron if run.settings.preset == "chiron" else _fast)(run.settings)


def _fast(settings: Any) -> Network:
    stride, width = settings.stride, settings.width
    convolutions = [
        nn.Conv1d(1, settings.channels, 5, padding=2),
        nn.Conv1d(settings.channels, width, 2 * stride + 1, stride, padding=stride),
    ]
    for convolution in convolutions:
        nn.init.kaiming_normal_(convolution.weight)
    front = nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.SiLU())))
    layers = [
        Local(width) if settings.cell == "none" else OneWay(settings.cell, width, backwards=number % 2 == 0)
        for number in range(settings.layers)
    ]
    return Network(stride, front, nn.Sequential(*layers, nn.LayerNorm(width)), width)


def _chiron(settings: Any) -> Network:
    channels = settings.channels
    front = nn.Sequential(Residual(1, channels, settings.stride), *(Residual(channels, channels, 1) for _ in range(2)))
    if settings.cell == "none":
        return Network(settings.stride, front, nn.Identity(), channels)
    body = BothWays(settings.cell, channels, settings.width, settings.layers)
    return Network(settings.stride, front, body, 2 * settings.width)
