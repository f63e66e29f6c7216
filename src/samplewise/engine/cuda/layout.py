"""Convolutions with their channels last, which `compile="max"` asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samplewise import torch_private
from samplewise.errors import warn


def put_channels_last(model: nn.Module, device: torch.device) -> None:
    """cuDNN's convolutions are fastest so, and with an algorithm that it has timed."""
    if device.type == "cuda" and _convolutions(model):
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        _lay_out(model, torch.channels_last)


def in_any_layout(function: Callable[..., Any], model: nn.Module, *, warns: bool) -> Callable[..., Any]:
    """Go back to the ordinary layout if `function` turns out to need it."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            is_ordinary = all(layer.weight.is_contiguous() for layer in _convolutions(model))
            if is_ordinary or not torch_private.is_about_layout(error):
                raise
        if warns:
            warn("the convolutions run without channels_last, because the model calls view; use reshape or flatten")
        _lay_out(model, torch.contiguous_format)
        return function(*arguments, **keywords)

    return call


def _convolutions(model: nn.Module) -> list[nn.Conv2d]:
    return [each for each in model.modules() if isinstance(each, nn.Conv2d)]


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for layer in _convolutions(model):
        layer.to(memory_format=layout)  # type: ignore[call-overload]
