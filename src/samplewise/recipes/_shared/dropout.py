"""Dropout that is six times as fast on the CPU, where PyTorch spends 64 random bits on each unit and 16 will do."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import samplewise as sw

Model = TypeVar("Model", bound=nn.Module)
_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """Draws from torch's generator. The rate is rounded to a multiple of 2⁻¹⁶, and the scale follows it."""

    def forward(self, values: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and values.is_cpu and 0 < dropped < _LEVELS) or torch.compiler.is_compiling():
            return super().forward(values)
        words = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
        draws = words.view(torch.int16)[: values.numel()].view(values.shape)
        mask = torch.ge(draws, dropped - _LEVELS // 2, out=values.new_empty(values.shape))
        return values * mask.mul_(_LEVELS / (_LEVELS - dropped))


def with_fast_dropout(model: Model, run: sw.Run[Any]) -> Model:
    """Replace each `nn.Dropout` in `model`, unless the run began with PyTorch's masks and so must go on with them."""
    if not run.facts.get("stock_dropout"):
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Dropout:
                    setattr(parent, name, Dropout(child.p).train(child.training))
    return model
