"""Two things that cuDNN does to recurrent layers, and how they are avoided.

Under bf16 autocast it computes in fp16, where small gradients vanish for lack of a loss scale. And after every new
seed it builds its dropout state anew, which stalls the GPU and cannot be captured in a graph.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from samplewise import torch_private
from samplewise.tensors import map_tensors

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def guard_recurrent_layers(model: nn.Module) -> Callable[[], Any]:
    """Return a function that does the same for layers that the model gains later."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase) and "forward" not in vars(layer):
            vars(layer)["forward"] = _Forward(layer)
            if layer.dropout:  # cuDNN copies one layer's weights out of the buffer that all share
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    return partial(guard_recurrent_layers, model)


class _Forward:
    """Unlike a closure, this is copied and pickled with the model."""

    def __init__(self, layer: nn.RNNBase) -> None:
        self._layer = layer

    @torch_private.never_compiled
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with _Kernels():
            return type(self._layer).forward(self._layer, *arguments, **options)


class _Kernels(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function not in _KERNELS or options:
            return function(*arguments, **options or {})
        device = arguments[0].device.type
        if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.bfloat16):
            return _layer_by_layer(function, *arguments)
        dtype = arguments[3 if _is_packed(arguments) else 2][0].dtype
        arguments = map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, arguments)
        with torch.autocast(device, enabled=False):
            return _layer_by_layer(function, *arguments)


def _is_packed(arguments: tuple[Any, ...]) -> bool:
    """A packed sequence's batch sizes come second, and move the weights to the fourth place."""
    return not isinstance(arguments[3], bool)


def _layer_by_layer(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Call the kernel once for each layer, with ordinary dropout in between."""
    is_packed = _is_packed(arguments)
    hidden, sizes = arguments[0], arguments[1 : 1 + is_packed]
    state, weights, has_biases, layers, dropout, trains, is_two_way, *batch_first = arguments[1 + is_packed :]
    if not (trains and dropout and layers > 1):
        return kernel(*arguments)
    hidden, size, ends = hidden.transpose(0, 1) if any(batch_first) else hidden, len(weights) // layers, []
    for number in range(layers):
        hidden = F.dropout(hidden, dropout) if number else hidden
        start = state.chunk(layers)[number] if isinstance(state, Tensor) else [s.chunk(layers)[number] for s in state]
        own = weights[number * size : (number + 1) * size]
        hidden, *end = kernel(hidden, *sizes, start, own, has_biases, 1, 0.0, True, is_two_way, *[False] * (not sizes))
        ends.append(end)
    return hidden.transpose(0, 1) if any(batch_first) else hidden, *map(torch.cat, zip(*ends, strict=True))
