"""The model that is trained from scratch: convolutions and bidirectional LSTMs over log mel energies."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.speech.layers import Recurrent
from samplewise.recipes.transcribe.settings import Settings

MEL_BINS = 24
STRIDE = 3
"""Frames of 10 ms for each output frame. That leaves room for 33 letters a second, and fast speech has 20."""
MARGIN = 2
"""Output frames added after the audio, so that a word that was trimmed closely can still be spelled."""
_DYNAMIC_RANGE = 12.0
"""In nats, or 52 dB. Whatever is quieter, digital silence included, counts as equally quiet."""


class Network(nn.Module):
    """Takes [batch, time, MEL_BINS] and lengths. Returns log-probabilities [batch, frames, symbols] and lengths.

    No real frame's output depends on the padding, nor on the recording's level.
    """

    def __init__(self, settings: Settings, symbols: int) -> None:
        super().__init__()
        assert settings.dropout is not None
        channels = settings.channels
        self.first = nn.Conv2d(1, channels, 5, stride=(STRIDE, 2), padding=2)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.project = nn.Sequential(nn.Linear(channels * MEL_BINS // 4, settings.width), nn.LayerNorm(settings.width))
        self.recurrent = Recurrent(
            settings.width, settings.width, settings.layers, settings.dropout, bidirectional=True
        )
        self.head = nn.Linear(self.recurrent.outputs, symbols)

    def frames(self, lengths: Tensor) -> Tensor:
        return (lengths + STRIDE - 1) // STRIDE + MARGIN

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.frames(lengths)
        values = F.pad(_normalised(features, lengths), (0, 0, 0, STRIDE * MARGIN))
        hidden = F.relu(self.first(values[:, None]))  # [batch, channels, frames, bins]
        hidden = hidden * _real(frames, hidden.shape[2])[:, None]
        hidden = F.max_pool2d(F.relu(self.second(hidden)), (1, 2))
        hidden = self.project(hidden.transpose(1, 2).flatten(2))
        hidden = self.recurrent(hidden.to(features.dtype), frames)  # the LSTM stays out of the CPU's autocast
        return self.head(hidden).float().log_softmax(-1), frames


def _real(lengths: Tensor, time: int) -> Tensor:
    return (torch.arange(time, device=lengths.device) < lengths[:, None])[..., None]


def _normalised(features: Tensor, lengths: Tensor) -> Tensor:
    real = _real(lengths, features.shape[1])
    peak = features.masked_fill(~real, -1e4).amax((1, 2), keepdim=True)
    values = (features - peak).clamp(min=-_DYNAMIC_RANGE) * real
    mean = values.sum(1, keepdim=True) / lengths[:, None, None]
    return (values - mean) * real / 2.5
