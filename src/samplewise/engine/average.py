"""A moving average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from samplewise import torch_private
from samplewise.clock import Clock
from samplewise.engine.buffers import Buffers
from samplewise.learners.units import HalfLife


class MovingAverage:
    """The exponential average of the weights after each step, normalised so that the first weights take no part."""

    def __init__(self, model: nn.Module, buffers: Buffers, half_life: HalfLife) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
        self._buffers = buffers
        self._half_life = half_life
        self.mass = 0.0
        # A 16-bit average would round every small change away.
        self.values = [t.detach().to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in self.tensors()]

    def tensors(self) -> list[Tensor]:
        return [
            *self._parameters,
            *(buffer for buffer in self._buffers.current() if buffer.is_floating_point()),
        ]

    @torch.no_grad()
    def update(self, size: Clock) -> None:
        decay = self._half_life.decay(size)
        if decay == 1:
            return
        self.mass = decay * self.mass + (1 - decay)
        weight, tensors, count = (1 - decay) / self.mass, self.tensors(), len(self._parameters)
        tensors = [tensor.to(value.dtype) for tensor, value in zip(tensors, self.values, strict=True)]
        torch_private.lerp_(self.values[:count], tensors[:count], weight)
        for value, buffer in zip(self.values[count:], tensors[count:], strict=True):
            value.copy_(torch.where(value == buffer, value, value.lerp(buffer, weight)))  # masks hold infinities

    def state_dict(self) -> dict[str, Any]:
        return {"mass": self.mass, "values": self.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mass = state["mass"]
        torch_private.copy_(self.values, state["values"])
