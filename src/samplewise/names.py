"""A model's parts by name, the same with and without `torch.compile`."""

from typing import Any

from torch import Tensor, nn

from samplewise.torch_private import COMPILED_PREFIX


def plain_name(name: str) -> str:
    """Return the name that a tensor has without `torch.compile`.

    >>> plain_name("_orig_mod.blocks.0._orig_mod.weight")
    'blocks.0.weight'
    """
    return COMPILED_PREFIX.sub("", name)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A compiled module gives way to the one that it wraps."""
    return {plain_name(f"{name}.").removesuffix("."): module for name, module in model.named_modules()}


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def model_state(model: nn.Module) -> dict[str, Any]:
    """Return the model's `state_dict` under plain names. Nothing is copied."""
    return {plain_name(name): value for name, value in model.state_dict().items()}
