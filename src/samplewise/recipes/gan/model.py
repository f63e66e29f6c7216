"""Generators and discriminators.

A generator has batch norm, without which it soon draws a single image. A discriminator has none,
so that real and fake images can share a forward pass.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu

LEAK = 0.2
_FEW_COLOURS = 4


class Gan(nn.Module):
    """Turns noise of shape [batch, noise] into images on the data's scale, from `black` to `white`.

    The two networks themselves work on pixels from -1 to 1.
    """

    def __init__(self, generator: nn.Module, discriminator: nn.Module, noise: int, black: float, white: float) -> None:
        super().__init__()
        self.generator = generator
        self.discriminator = discriminator
        self.noise = noise
        self.middle, self.half_range = (white + black) / 2, (white - black) / 2
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, noise: Tensor) -> Tensor:
        pixels: Tensor = self.generator(noise) * self.half_range + self.middle
        return pixels

    def fakes(self, count: int, device: torch.device) -> Tensor:
        pixels: Tensor = self.generator(torch.randn(count, self.noise, device=device))
        return pixels

    def centred(self, pixels: Tensor) -> Tensor:
        return (pixels - self.middle) / self.half_range


def dense_generator(noise: int, hidden: int, shape: Sequence[int]) -> nn.Module:
    return nn.Sequential(
        *_dense_block(noise, hidden),
        *_dense_block(hidden, 2 * hidden),
        nn.Linear(2 * hidden, math.prod(shape)),
        nn.Tanh(),
        nn.Unflatten(1, tuple(shape)),
    )


def dense_discriminator(hidden: int, shape: Sequence[int]) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 2 * hidden), nn.LeakyReLU(LEAK), *_verdict(2 * hidden, hidden)
    )


def shallow_generator(noise: int, hidden: int, shape: Sequence[int]) -> nn.Module:
    """That of CNTK's tutorial, which does without batch norm."""
    return nn.Sequential(
        nn.Linear(noise, hidden),
        nn.ReLU(),
        nn.Linear(hidden, math.prod(shape)),
        nn.Tanh(),
        nn.Unflatten(1, tuple(shape)),
    )


def shallow_discriminator(hidden: int, shape: Sequence[int]) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Flatten(0)
    )


def convolutional_generator(noise: int, hidden: int, channels: Sequence[int], shape: Sequence[int]) -> nn.Module:
    smallest = _smallest_shape(channels, shape)
    layers = nn.Sequential(*_dense_block(noise, hidden), *_dense_block(hidden, math.prod(smallest)))
    layers.append(_Unflatten(*smallest))
    for wide, narrow in pairwise(reversed(channels)):
        layers.extend([nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False), nn.BatchNorm2d(narrow), nn.ReLU()])
    return layers.extend([ToPixels(channels[0], shape[0]), _margin(channels, shape, -1), nn.Tanh()])


def convolutional_discriminator(hidden: int, channels: Sequence[int], shape: Sequence[int]) -> nn.Module:
    layers = nn.Sequential(_margin(channels, shape, 1))
    for narrow, wide in pairwise([shape[0], *channels]):
        layers.extend([nn.Conv2d(narrow, wide, 4, 2, 1), nn.LeakyReLU(LEAK, inplace=True)])
    return layers.extend([_Flatten(), *_verdict(math.prod(_smallest_shape(channels, shape)), hidden)])


class ToPixels(nn.ConvTranspose2d):
    """Doubles the sides. With few colours, a CPU is faster if each pixel of a 2x2 square is a channel of its own."""

    def __init__(self, channels: int, colours: int) -> None:
        super().__init__(channels, colours, 4, 2, 1)

    def forward(self, maps: Tensor) -> Tensor:  # type: ignore[override]
        if self.out_channels > _FEW_COLOURS or not is_eager_on_cpu(maps):
            return super().forward(maps)
        assert self.bias is not None
        # [channels, colours, tap down, row in the square, tap across, column in the square]
        taps = F.pad(self.weight, (1, 1, 1, 1)).unflatten(3, (3, 2)).unflatten(2, (3, 2)).flip(2, 4)
        kernel = taps.permute(1, 3, 5, 0, 2, 4).flatten(0, 2)
        return F.pixel_shuffle(F.conv2d(maps, kernel, self.bias.repeat_interleave(4), padding=1), 2)


class _Unflatten(nn.Module):
    """Makes feature maps whose channels lie last in memory, where convolutions are fastest, without a copy."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.sizes = (height, width, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features.view(-1, *self.sizes).permute(0, 3, 1, 2)


class _Flatten(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


def _dense_block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]


def _verdict(inputs: int, hidden: int) -> list[nn.Module]:
    """The end of a discriminator: one logit per image, high for those that seem real."""
    return [nn.Linear(inputs, hidden), nn.LeakyReLU(LEAK), nn.Linear(hidden, 1), nn.Flatten(0)]


def _smallest_shape(channels: Sequence[int], shape: Sequence[int]) -> tuple[int, int, int]:
    stride = 2 ** len(channels)
    return channels[-1], math.ceil(shape[1] / stride), math.ceil(shape[2] / stride)


def _margin(channels: Sequence[int], shape: Sequence[int], sign: int) -> nn.Module:
    """Pads an image to sides that every block can halve; with a sign of -1, crops that padding off."""
    below, right = (-side % 2 ** len(channels) for side in shape[1:])
    return nn.ZeroPad2d((0, sign * right, 0, sign * below)) if below or right else nn.Identity()
