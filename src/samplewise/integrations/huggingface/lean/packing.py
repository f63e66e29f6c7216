"""Linear layers for sampling, which makes many passes of few rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.integrations.huggingface.lean.adapters import drops, is_plain_lora
from samplewise.integrations.huggingface.lean.modules import Forward, computing_type, is_bare, is_linear, weight_of
from samplewise.products import packed_linear

_MOST_BYTES = 1 << 30


def packed_layers(model: Any, rows: int) -> dict[Any, Forward]:
    """Return stand-ins on packed copies of the weights. They have no gradient.

    An adapter's second factor is packed beside the weight, and its first factor's result stands beside the input.
    """
    stand_ins: dict[Any, Forward] = {}
    adapted, room = (
        {layer.base_layer: layer for layer in model.modules() if is_plain_lora(layer) and not drops(layer)},
        _MOST_BYTES,
    )
    for base in model.modules():
        if not (is_linear(base) and is_bare(base) and (room := room - base.weight.nbytes) >= 0):
            continue
        dtype = computing_type(base.weight)
        weight, bias = weight_of(base).to(dtype), None if base.bias is None else base.bias.to(dtype)
        if (layer := adapted.get(base)) is None:
            if linear := packed_linear(weight, bias, rows):
                stand_ins[base] = linear
            continue
        [name] = layer.active_adapters
        up = (layer.scaling[name] * layer.lora_B[name].weight).to(dtype)
        if linear := packed_linear(torch.cat([weight, up], 1), bias, rows):
            stand_ins[layer] = partial(_beside, linear, layer.lora_A[name].weight.to(dtype))
    return stand_ins


def _beside(linear: Forward, down: Tensor, inputs: Tensor) -> Tensor:
    return linear(torch.cat([inputs.to(down.dtype), F.linear(inputs, down)], -1))
