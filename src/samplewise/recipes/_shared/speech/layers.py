"""Layers whose output at a real frame never depends on padding, and so not on the micro-batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samplewise as sw
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.recipes._shared.intervals import Groups, bounds
from samplewise.recipes._shared.speech.batches import UNKNOWN

_COMPUTES_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Normalise(nn.Module):
    """Standardises each column by the training split's statistics, and joins each window into one vector."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("deviation", torch.ones(columns))

    def measure(self, corpus: Corpus) -> None:
        for buffer, values in zip((self.mean, self.deviation), corpus.moments(), strict=True):
            buffer.copy_(torch.from_numpy(values))

    def forward(self, windows: Tensor) -> Tensor:
        return ((windows - self.mean) / self.deviation).flatten(-2)


class Dense(nn.Module):
    """Layers of rectified units that see one window at a time."""

    def __init__(self, inputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.outputs = width
        self.layers = nn.Sequential()
        for size in [inputs] + [width] * (layers - 1):
            self.layers.extend([nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)])

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        hidden: Tensor = self.layers(values)
        return hidden


class Recurrent(nn.Module):
    """Stacked LSTMs. The backward ones start at each utterance's own last frame.

    Packed sequences would do the same, but they leave PyTorch's fast CPU kernel.
    """

    def __init__(self, inputs: int, width: int, layers: int, dropout: float, *, bidirectional: bool) -> None:
        super().__init__()
        self.outputs = width * (2 if bidirectional else 1)
        sizes = [inputs] + [self.outputs] * (layers - 1)
        self.forwards = nn.ModuleList(nn.LSTM(size, width, batch_first=True) for size in sizes)
        self.backwards = nn.ModuleList(nn.LSTM(size, width, batch_first=True) for size in sizes if bidirectional)
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        rows, time = (torch.arange(size, device=values.device) for size in values.shape[:2])
        mirrored = torch.where(time < lengths[:, None], lengths[:, None] - 1 - time, time)
        places = (rows[:, None] * values.shape[1] + mirrored).flatten()

        def reverse(sequences: Tensor) -> Tensor:
            return sequences.flatten(0, 1).index_select(0, places).view_as(sequences)

        is_narrow = _has_narrow_lstm()
        with torch.autocast("cpu", enabled=is_narrow):
            values = values.bfloat16() if is_narrow and values.is_cpu else values
            for number, layer in enumerate(self.forwards):
                hidden = layer(values)[0]
                if self.backwards:
                    hidden = torch.cat([hidden, reverse(self.backwards[number](reverse(values))[0])], dim=-1)
                values = self.dropout(hidden)
        return values


def _has_narrow_lstm() -> bool:
    """Under CPU autocast, PyTorch's LSTM fails in fp16, and on processors without bfloat16 arithmetic."""
    is_wanted = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
    return is_wanted and _COMPUTES_BFLOAT16


def pool_statistics(values: Tensor, lengths: Tensor) -> Tensor:
    """Return the mean and the standard deviation over each utterance's real frames, side by side."""
    values, counts = values.to(torch.promote_types(values.dtype, torch.float32)), lengths[:, None]
    real = (torch.arange(values.shape[1], device=values.device) < counts)[..., None]
    mean = torch.where(real, values, 0).sum(1) / counts
    variance = torch.where(real, values - mean[:, None], 0).square().sum(1) / counts
    # The root of 0, as of a single frame, has no gradient.
    return torch.cat([mean, (variance + 1e-5).sqrt()], dim=-1)


def loss_and_accuracy(logits: Tensor, targets: Tensor) -> tuple[sw.Mean, sw.Mean]:
    """Return the cross entropy and the accuracy, as means over the targets that are known."""
    logits, targets = logits.flatten(0, -2), targets.flatten()
    known = targets != UNKNOWN
    losses = F.cross_entropy(logits, targets, ignore_index=UNKNOWN, reduction="none")
    return sw.mean(losses, mask=known), sw.mean(logits.argmax(1) == targets, mask=known)


def frame_bounds(logits: Tensor, states: Tensor, groups: Groups) -> dict[str, Any]:
    """The frames of one utterance err together, so it is one draw."""
    right, frames = (logits.argmax(-1) == states).sum(1), (states != UNKNOWN).sum(1)
    return bounds("frame_accuracy", right, frames, groups=groups, most=1)
