"""The network: stacked ConvLSTM layers, each of which feeds a linear head."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes.forecast.climate import Climate
from samplewise.recipes.forecast.settings import Settings


class Network(nn.Module):
    """What both models share. They differ in the features that it reads, and in what its output is added to."""

    def __init__(self, settings: Settings, climate: Climate, features: int) -> None:
        super().__init__()
        self.climate = climate
        widths = (features, *settings.channels)
        self.layers = nn.ModuleList(ConvLSTM(*pair, settings.kernel) for pair in pairwise(widths))
        self.dropout = nn.Dropout2d(settings.dropout)
        self.head = nn.Conv2d(sum(widths), 1, 1)
        nn.init.zeros_(self.head.weight)

    def read(self, features: list[Tensor], steps_in: int) -> Tensor:
        """Take features of shape [batch, steps, height, width], and return the outputs from step `steps_in` on."""
        frames = torch.stack(features).permute(2, 1, 3, 4, 0)  # [steps, batch, height, width, channels]
        outputs = [frames[steps_in - 1 :]]
        for layer in self.layers:
            frames = layer(frames)
            if self.training:
                steps, batch, _, width, channels = frames.shape
                kept = self.dropout(frames.new_ones(steps * batch, channels, 1, 1)).view(steps, batch, 1, 1, channels)
                frames = frames * kept.repeat(1, 1, 1, width, 1)  # whole rows multiply faster than single pixels
            outputs.append(frames[steps_in - 1 :])
        assert self.head.bias is not None
        # Not a matrix product, which mixed precision would round to three digits.
        forecasts = (torch.cat(outputs, dim=-1) * self.head.weight.flatten()).sum(-1) + self.head.bias
        return forecasts.transpose(0, 1)


class ConvLSTM(nn.Module):
    """An LSTM whose gates are convolutions, without peepholes.

    It takes and gives [steps, batch, height, width, channels]: convolutions are fastest with the channels last.
    """

    gain: Tensor
    shift: Tensor

    def __init__(self, inputs: int, channels: int, kernel: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(inputs + channels, 4 * channels, kernel, padding=kernel // 2)
        # With tanh(x) = 2 sigmoid(2 x) - 1, one sigmoid serves all four gates. It is several times faster than a tanh.
        self.register_buffer("gain", torch.tensor([1.0, 1, 1, 2]).repeat_interleave(channels), persistent=False)
        # The 1 makes an untrained cell remember.
        self.register_buffer("shift", torch.tensor([0.0, 1, 0, 0]).repeat_interleave(channels), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        device = frames.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else frames.dtype
        assert self.gates.bias is not None
        bias = (self.gates.bias * self.gain + self.shift).to(dtype)
        weight = (self.gates.weight * self.gain[:, None, None, None]).to(dtype)
        weight = weight.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels last, in words that ONNX knows
        states: Tensor = _recur(frames.to(dtype).contiguous(), weight, bias, self.gates.padding[0])
        return states


# A trace would unroll the loop, and fix the exported model's number of steps.
@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _recur(frames: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    hidden = frames.new_zeros([frames.shape[1], frames.shape[2], frames.shape[3], weight.shape[0] // 4])
    cell, states = hidden.float(), []
    for frame in frames:
        gates = F.conv2d(torch.cat([frame, hidden], dim=3).permute(0, 3, 1, 2), weight, bias, padding=padding)
        admit, keep, emit, candidate = gates.permute(0, 2, 3, 1).float().sigmoid().chunk(4, dim=3)
        # `cell` is twice the usual one, so that its sigmoid stands for that one's tanh.
        cell = torch.add(keep * cell, admit * (candidate - 0.5), alpha=4)
        hidden = (emit * (2 * cell.sigmoid() - 1)).to(frames.dtype)
        states.append(hidden)
    return torch.stack(states)
