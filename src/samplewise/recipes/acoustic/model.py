"""The network."""

from typing import Any

from torch import Tensor, nn

from samplewise.recipes._shared.speech.layers import Dense, Normalise, Recurrent


class AcousticModel(nn.Module):
    """Takes windows of shape [batch, time, 2 * context + 1, columns] and lengths, and returns a logit per state."""

    def __init__(self, settings: Any, columns: int, states: int) -> None:
        super().__init__()
        self.normalise = Normalise(columns)
        sizes = ((2 * settings.context + 1) * columns, settings.width, settings.layers, settings.dropout)
        self.trunk = (
            Recurrent(*sizes, bidirectional=settings.model == "blstm") if settings.is_recurrent else Dense(*sizes)
        )
        width = self.trunk.outputs
        self.bottleneck: nn.Module = nn.Identity()
        self.head = nn.Sequential(nn.Linear(width, states))
        if settings.model == "bottleneck":
            self.bottleneck = nn.Linear(width, settings.bottleneck)
            self.head = nn.Sequential(nn.Linear(settings.bottleneck, width), nn.ReLU(), *self.head)

    def encode(self, windows: Tensor, lengths: Tensor) -> Tensor:
        features: Tensor = self.bottleneck(self.trunk(self.normalise(windows), lengths))
        return features

    def forward(self, windows: Tensor, lengths: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encode(windows, lengths))
        return logits
