"""Looking at a layer, and changing it for a while."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]


@contextmanager
def changed(changes: Sequence[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    earlier = [(vars(module), name, vars(module).get(name)) for module, name, _ in changes]
    for module, name, value in changes:
        vars(module)[name] = value
    try:
        yield
    finally:
        for attributes, name, value in earlier:
            attributes.pop(name) if value is None else attributes.update({name: value})


def is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer) is sys.modules["transformers"].Conv1D


def weight_of(linear: Any) -> Tensor:
    """In the shape [outputs, inputs]."""
    weight: Tensor = linear.weight
    return weight if type(linear) is nn.Linear else weight.T


def computing_type(weight: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled("cpu") and weight.dtype is not torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else weight.dtype


def is_bare(layer: Any) -> bool:
    """Whether a call does no more than its class says. Tensor parallelism, for one, works through hooks."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return type(layer.weight) is nn.Parameter and not any(hooks) and "forward" not in vars(layer)
