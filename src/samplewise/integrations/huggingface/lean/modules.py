"""Looking at a layer, and changing it for a while."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samplewise.torch_private import has_hooks

Forward = Callable[[Tensor], Tensor]
_REPEATS = "_gradient_checkpointing_func"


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


class Repeats:
    """The blocks that the library's activation checkpointing may call again in the backward pass."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self.blocks = [
            each for each in modules if isinstance(each, sys.modules["transformers"].GradientCheckpointingLayer)
        ]

    def inside(self, context: Callable[[nn.Module], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        """A checkpointed block that is called in here runs inside `context(block)`, both times."""

        def checkpoint(stock: Any, block: nn.Module, function: Any, *arguments: Any, **options: Any) -> Any:
            def within(*given: Any) -> Any:
                with context(block):
                    return function(*given)

            return stock(within, *arguments, **options)

        repeated = [block for block in self.blocks if _REPEATS in vars(block)]
        return changed([(block, _REPEATS, partial(checkpoint, vars(block)[_REPEATS], block)) for block in repeated])


def is_checkpointed() -> bool:
    """Activation checkpointing hooks the saved tensors, and expects the same ones when it calls the layer again."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer) is sys.modules["transformers"].Conv1D


def weight_of(linear: Any) -> Tensor:
    """In the shape [outputs, inputs]."""
    weight: Tensor = linear.weight
    return weight if type(linear) is nn.Linear else weight.T


def computing_type(weight: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(weight.device.type) and weight.dtype is not torch.float64
    return torch.get_autocast_dtype(weight.device.type) if is_cast else weight.dtype


def is_bare(layer: Any) -> bool:
    """Whether a call does no more than its class says. Tensor parallelism, for one, works through hooks."""
    return type(layer.weight) is nn.Parameter and not has_hooks(layer) and "forward" not in vars(layer)
