"""The light network, and CNTK's VGG-style one."""

import math

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.recipes.video import features
from samplewise.recipes.video.settings import Settings

_FEATURES = {"motion": features.motion, "differences": features.differences, "pixels": features.pixels}
_DENSE_UNITS = 1024


class Classifier(nn.Module):
    """Takes pixels from 0 to 255 of shape [batch, channels, time, height, width], and returns a logit per class."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        self.features = _FEATURES[str(settings.features)]
        _, *shape = self.features(torch.zeros(1, colour_channels(settings), *settings.clip_shape)).shape
        self.layers = (_vgg if settings.preset else _light)(settings, shape, classes)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, clips: Tensor) -> Tensor:
        logits: Tensor = self.layers(self.features(clips).to(memory_format=torch.channels_last_3d))
        return logits


def build_model(run: sw.Run[Settings]) -> Classifier:
    return Classifier(run.settings, len(run.facts["classes"]))


def colour_channels(settings: Settings) -> int:
    return 3 if settings.features == "pixels" else 1


def _light(settings: Settings, shape: list[int], classes: int) -> nn.Sequential:
    """Blocks with batch norm, then a mean over time and place."""
    assert settings.channels is not None and settings.dropout is not None
    layers, depth = nn.Sequential(), shape[0]
    for number, channels in enumerate(settings.channels, 1):
        # The flow comes on a coarse grid already.
        step = 2 if number == 1 and settings.features != "motion" else 1
        layers.append(nn.Conv3d(depth, channels, 3, stride=(1, step, step), padding=1, bias=False))
        if number < len(settings.channels):
            layers.append(nn.MaxPool3d(2, ceil_mode=True))
        layers.extend([nn.BatchNorm3d(channels), nn.ReLU()])
        depth = channels
    layers.extend([nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Dropout(settings.dropout), nn.Linear(depth, classes)])
    return layers


def _vgg(settings: Settings, shape: list[int], classes: int) -> nn.Sequential:
    """One convolution pooled in space, pairs of them pooled in time too, and two dense layers."""
    assert settings.channels is not None and settings.dropout is not None
    layers, (depth, *extent) = nn.Sequential(), shape
    for number, channels in enumerate(settings.channels):
        for _ in range(2 if number else 1):
            layers.extend([nn.Conv3d(depth, channels, 3, padding=1), nn.ReLU()])
            depth = channels
        window = (2 if number else 1, 2, 2)
        layers.append(nn.MaxPool3d(window))
        extent = [length // step for length, step in zip(extent, window, strict=True)]
    if not all(extent):
        raise sw.UserError("the preset's pooling leaves nothing of a clip this small; raise --image-size")
    layers.append(nn.Flatten())
    for inputs in (depth * math.prod(extent), _DENSE_UNITS):
        layers.extend([nn.Linear(inputs, _DENSE_UNITS), nn.ReLU(), nn.Dropout(settings.dropout)])
    layers.append(nn.Linear(_DENSE_UNITS, classes))
    for layer in layers:
        if isinstance(layer, nn.Conv3d | nn.Linear) and layer.bias is not None:  # CNTK's defaults, which its rates suit
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return layers
