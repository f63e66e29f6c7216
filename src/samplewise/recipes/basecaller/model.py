"""The two networks. Each takes normalised signal [batch, samples], and returns log-posteriors [batch, frames, 5].

With a CRF head, it returns the logits of the moves instead.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samplewise as sw

CLASSES = 5
_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}
_LARGEST_SAMPLE = 5.0
_FIRST_CHANNELS = {"sine": 32, "silu": 16}
_FREQUENCIES = (0.5, 8.0)
_SMOOTHING = ((0, 0, 1, 0, 0), (0, 0.3, 0.4, 0.3, 0), (0.15, 0.22, 0.26, 0.22, 0.15))


class Network(nn.Module):
    """`body` works on [steps, batch, features], and each of its steps gives one frame or several."""

    def __init__(
        self, front: nn.Module, body: nn.Module, features: int, *, stride: int, frames_per_step: int, outputs: int
    ) -> None:
        super().__init__()
        self.stride = stride
        """Samples per frame. A signal has at least samples / stride frames."""
        self.outputs = outputs
        self.front, self.body, self.head = front, body, nn.Linear(features, frames_per_step * outputs)

    @property
    def is_crf(self) -> bool:
        return self.outputs != CLASSES

    def forward(self, signal: Tensor) -> Tensor:
        # An open pore, at the start of a read, lies far outside all that training has seen.
        features = self.front(signal.clamp(-_LARGEST_SAMPLE, _LARGEST_SAMPLE)[:, None])
        features = self.body(features.permute(2, 0, 1).contiguous()).transpose(0, 1).contiguous()
        logits: Tensor = self.head(features).reshape(signal.shape[0], -1, self.outputs)
        return logits if self.is_crf else logits.to(signal.dtype).log_softmax(-1)


class Sine(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.sin()


def _waves(channels: int) -> nn.Conv1d:
    """Return a convolution whose sines begin as Fourier features of the signal, smoothed over 1, 3 or 5 samples."""
    convolution = nn.Conv1d(1, channels, 5, padding=2)
    frequencies = torch.logspace(math.log10(_FREQUENCIES[0]), math.log10(_FREQUENCIES[1]), channels)
    smoothing = torch.tensor(_SMOOTHING)[torch.arange(channels) % len(_SMOOTHING)]
    with torch.no_grad():
        convolution.weight.normal_(std=0.25).add_((frequencies[:, None] * smoothing)[:, None])
        convolution.get_parameter("bias").uniform_(-math.pi, math.pi)
    return convolution


class OneWay(nn.Module):
    """Recurrent layers that alternate in direction see both sides, at half the cost of bidirectional ones."""

    def __init__(self, cell: str, width: int, *, backwards: bool, residual: bool) -> None:
        super().__init__()
        self.backwards, self.residual = backwards, residual
        self.norm, self.cell = nn.LayerNorm(width), _CELLS[cell](width, width)

    def forward(self, features: Tensor) -> Tensor:
        normed = self.norm(features)
        outputs: Tensor = self.cell(normed.flip(0))[0].flip(0) if self.backwards else self.cell(normed)[0]
        return features + outputs if self.residual else outputs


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
    settings = run.settings
    outputs = 4 ** (settings.state_bases + 1) if settings.head == "crf" else CLASSES
    return (_chiron if settings.preset == "chiron" else _fast)(settings, outputs)


def _fast(settings: Any, outputs: int) -> Network:
    """CTC wants about three frames to a base, and the recurrent layers do with half as many steps."""
    stride, channels, width = settings.stride, settings.channels, settings.width

    def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        layer = nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2)
        nn.init.kaiming_normal_(layer.weight)
        return [layer, nn.SiLU()]

    first = _FIRST_CHANNELS[settings.activation]
    front = nn.Sequential(
        *([_waves(first), Sine()] if settings.activation == "sine" else convolution(1, first, 5, 1)),
        *convolution(first, channels, 2 * stride + 1, stride),
        *convolution(channels, width, 3, 2),
    )
    layers = [
        Local(width)
        if settings.model == "none"
        else OneWay(settings.model, width, backwards=number % 2 == 0, residual=settings.residual)
        for number in range(settings.layers)
    ]
    return Network(
        front, nn.Sequential(*layers, nn.LayerNorm(width)), width, stride=stride, frames_per_step=2, outputs=outputs
    )


def _chiron(settings: Any, outputs: int) -> Network:
    channels = settings.channels
    front = nn.Sequential(Residual(1, channels, settings.stride), *(Residual(channels, channels, 1) for _ in range(2)))
    if settings.model == "none":
        return Network(front, nn.Identity(), channels, stride=settings.stride, frames_per_step=1, outputs=outputs)
    body = BothWays(settings.model, channels, settings.width, settings.layers)
    return Network(front, body, 2 * settings.width, stride=settings.stride, frames_per_step=1, outputs=outputs)
