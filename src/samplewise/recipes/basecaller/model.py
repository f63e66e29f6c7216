"""The two networks. Each takes normalised signal [batch, samples], and returns log-posteriors [batch, frames, 5].

With a CRF head, it returns the scores of the moves instead.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samplewise as sw
from samplewise.recipes.basecaller import crf

CLASSES = 5
_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}
_LARGEST_SAMPLE = 5.0
_FIRST_CHANNELS = 16


class Network(nn.Module):
    """`body` works on [steps, batch, features], and each of its steps gives one frame or several."""

    outputs = CLASSES

    def __init__(self, front: nn.Module, body: nn.Module, features: int, *, stride: int, frames_per_step: int) -> None:
        super().__init__()
        self.stride = stride
        """Samples per frame. A signal has at least samples / stride frames."""
        self.front, self.body, self.head = front, body, nn.Linear(features, frames_per_step * self.outputs)

    def forward(self, signal: Tensor) -> Tensor:
        # An open pore, at the start of a read, lies far outside all that training has seen.
        features = self.front(signal.clamp(-_LARGEST_SAMPLE, _LARGEST_SAMPLE)[:, None])
        logits: Tensor = self.head(self.body(features.permute(2, 0, 1).contiguous())).transpose(0, 1)
        return self.scores(logits.reshape(signal.shape[0], -1, self.outputs).to(signal.dtype))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)


class CrfNetwork(Network):
    outputs = crf.MOVES

    def scores(self, logits: Tensor) -> Tensor:
        return crf.bounded(logits)


class OneWay(nn.Module):
    """Recurrent layers that alternate in direction see both sides, at half the cost of bidirectional ones."""

    def __init__(self, cell: str, width: int, *, backwards: bool) -> None:
        super().__init__()
        self.backwards, self.norm, self.cell = backwards, nn.LayerNorm(width), _CELLS[cell](width, width)

    def forward(self, features: Tensor) -> Tensor:
        normed = self.norm(features)
        outputs: Tensor = self.cell(normed.flip(0))[0].flip(0) if self.backwards else self.cell(normed)[0]
        return outputs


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
    kind = CrfNetwork if run.settings.head == "crf" else Network
    return (_chiron if run.settings.preset == "chiron" else _fast)(run.settings, kind)


def _fast(settings: Any, kind: type[Network]) -> Network:
    """CTC wants about three frames to a base, and the recurrent layers do with half as many steps."""
    stride, channels, width = settings.stride, settings.channels, settings.width
    convolutions = [
        nn.Conv1d(1, _FIRST_CHANNELS, 5, padding=2),
        nn.Conv1d(_FIRST_CHANNELS, channels, 2 * stride + 1, stride, padding=stride),
        nn.Conv1d(channels, width, 3, stride=2, padding=1),
    ]
    for convolution in convolutions:
        nn.init.kaiming_normal_(convolution.weight)
    front = nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.SiLU())))
    layers = [
        Local(width) if settings.model == "none" else OneWay(settings.model, width, backwards=number % 2 == 0)
        for number in range(settings.layers)
    ]
    return kind(front, nn.Sequential(*layers, nn.LayerNorm(width)), width, stride=stride, frames_per_step=2)


def _chiron(settings: Any, kind: type[Network]) -> Network:
    channels = settings.channels
    front = nn.Sequential(Residual(1, channels, settings.stride), *(Residual(channels, channels, 1) for _ in range(2)))
    if settings.model == "none":
        return kind(front, nn.Identity(), channels, stride=settings.stride, frames_per_step=1)
    body = BothWays(settings.model, channels, settings.width, settings.layers)
    return kind(front, body, 2 * settings.width, stride=settings.stride, frames_per_step=1)
