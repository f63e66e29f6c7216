"""The two networks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.image_backbone import ImageBackbone
from samplewise.recipes._shared.kernels import is_eager_on_cpu
from samplewise.recipes.image.settings import Settings


class Classifier(nn.Module):
    """Takes raw pixels of shape [batch, channels, height, width], and returns a logit per class."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: Settings, shape: list[int], classes: int) -> None:
        super().__init__()
        depth, height, width = shape
        self.register_buffer("mean", torch.zeros(depth, 1, 1))
        self.register_buffer("deviation", torch.ones(depth, 1, 1))
        self.blocks = nn.Sequential()
        for channels in settings.channels:
            convolution = nn.Conv2d(depth, channels, 5, padding=2, bias=False)
            # Pooling before the ReLU gives the same result on a quarter of the values.
            self.blocks.extend([convolution, nn.BatchNorm2d(channels), Halving(), nn.ReLU()])
            depth, height, width = channels, -(-height // 2), -(-width // 2)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(depth * height * width, settings.width, bias=False),
            nn.BatchNorm1d(settings.width),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.width, classes),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        normalised = ((pixels - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        logits: Tensor = self.head(self.blocks(normalised))
        return logits


class Halving(nn.Module):
    """Max pooling over 2x2 pixels. PyTorch's notes where each maximum was, even if no gradient will need it."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or not is_eager_on_cpu(maps) or maps.shape[2] % 2 or maps.shape[3] % 2:
            return F.max_pool2d(maps, 2, ceil_mode=True)
        rows = torch.maximum(maps[:, :, ::2], maps[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])


class PretrainedClassifier(nn.Module):
    """A linear layer on a backbone. It takes pixels as `Classifier` does, or their features [batch, features]."""

    def __init__(self, settings: Settings, description: dict[str, Any], white: float, classes: int) -> None:
        super().__init__()
        self.backbone = ImageBackbone(description, frozen=not settings.backbone_lr)
        self.white, self.size = white, (description["side"],) * 2
        self.backbone.check_size(self.size, "--image-size")
        self.dropout, self.head = nn.Dropout(settings.dropout), nn.Linear(self.backbone.features, classes)
        nn.init.zeros_(self.head.weight)  # a random head would send noise into the backbone

    def features(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self.head.weight.dtype) / self.white
        if pixels.shape[2:] != self.size:
            is_shrunk = max(pixels.shape[2:]) > self.size[0]
            pixels = F.interpolate(pixels, self.size, mode="bilinear", antialias=bool(is_shrunk))
        return F.layer_norm(self.backbone(pixels), [self.backbone.features])

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.dropout(inputs if inputs.ndim == 2 else self.features(inputs)))
        return logits
