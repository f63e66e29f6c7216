"""Gathering in 16 bits the weights that autocast would round anyway. Norms and embeddings keep their precision."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samplewise.tensors import map_tensors

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def narrow_parameters(block: nn.Module) -> set[Tensor]:
    """Return them, and see that their layers still work outside autocast."""
    layers = [*_layers(block)]
    inside = {module for layer in layers for module in layer.modules()}
    wide = {each for module in block.modules() if module not in inside for each in module.parameters(recurse=False)}
    for layer in dict.fromkeys(layers):
        layer.register_forward_pre_hook(_narrow_inputs, with_kwargs=True)
        layer.register_forward_hook(_widen_output)
    return {each for layer in layers for each in layer.parameters() if each.dtype is torch.float32 and each not in wide}


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """A subclass, or a reparametrized layer, may do anything with its weights."""
    kind = type(module).__mro__[2] if hasattr(module, "unshard") else type(module)  # FSDP2 makes a subclass
    is_known = kind in _LAYERS or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers"))
    if is_known and all(name.endswith(("weight", "bias")) for name, _ in module.named_parameters()):
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _narrow_inputs(layer: nn.Module, arguments: Any, options: Any) -> Any:
    weight = next(layer.parameters())
    if torch.is_autocast_enabled(weight.device.type):
        return None
    return map_tensors(lambda x: x.to(weight.dtype) if x.is_floating_point() else x, (arguments, options))


def _widen_output(layer: nn.Module, arguments: Any, output: Any) -> Any:
    if torch.is_autocast_enabled(next(layer.parameters()).device.type):
        return None
    return map_tensors(Tensor.float, output)
