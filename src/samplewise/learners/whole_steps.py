"""Optimizers that compute on whole matrices, as Muon does, for a sharded model: one parameter is gathered at a time."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samplewise.tensors import is_sharded, placed_like, whole


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    return any(name in type(optimizer).__name__ for name in ("Muon", "Adafactor", "Rprop"))


def step_on_whole_tensors(optimizer: Optimizer, arguments: dict[str, Any]) -> None:
    """Every worker makes the same step on each parameter, and keeps its own piece of the weight and of its state."""
    members = [group["params"] for group in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = []
        for group, parameters in zip(optimizer.param_groups, members, strict=True):
            for parameter in parameters:
                if parameter.grad is not None:
                    _step_one(optimizer, group["params"], parameter, arguments)
    finally:
        for group, parameters in zip(optimizer.param_groups, members, strict=True):
            group["params"] = parameters


def _step_one(optimizer: Optimizer, group: list[Tensor], parameter: Tensor, arguments: dict[str, Any]) -> None:
    weight = whole(parameter.detach()).requires_grad_()
    weight.grad = whole(parameter.grad)
    state = optimizer.state.get(parameter, {})
    optimizer.state[weight] = {name: whole(each) if is_sharded(each) else each for name, each in state.items()}
    group.append(weight)
    try:
        optimizer.step(**arguments)
    finally:
        group.clear()
        state = optimizer.state.pop(weight)
    parameter.copy_(placed_like(parameter, weight))
    optimizer.state[parameter] = {
        name: placed_like(parameter, each) if isinstance(each, Tensor) and each.shape == weight.shape else each
        for name, each in state.items()
    }
