"""The layers of `peft`, without their copies.

A LoRA layer casts its input to float32 and back, and keeps that copy. A table with trained tokens is copied whole in
each call, and gets a gradient for all of its rows.
"""

import sys
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.errors import require
from samplewise.integrations.huggingface.lean.modules import (
    Forward,
    changed,
    computing_type,
    is_bare,
    is_linear,
    weight_of,
)


def lean_lora(layer: Any) -> Forward | None:
    if not is_plain_lora(layer):
        return None
    [name], base = layer.active_adapters, layer.base_layer
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    weight, bias, scale = weight_of(base).T, base.bias, layer.scaling[name]
    factors = down.weight.T, up.weight.T

    @cache
    def narrow_factors() -> list[Tensor]:
        """Decoding calls the layer for each token."""
        return [each.to(weight.dtype) for each in factors]

    def forward(inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(weight.dtype)
        used = factors if torch.is_grad_enabled() else narrow_factors()
        result: Tensor = _Lora.apply(rows, weight, bias, *used, scale)  # type: ignore[no-untyped-call]
        return result.view(*inputs.shape[:-1], -1)

    def with_dropout(inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(weight.dtype)
        low = dropout(rows) @ down.weight.T.to(rows.dtype)
        result = _plus_adapter(rows, weight, bias, low, up.weight.T.to(rows.dtype), scale)
        return result.view(*inputs.shape[:-1], -1)

    return with_dropout if drops(layer) else forward


def is_plain_lora(layer: Any) -> bool:
    peft = sys.modules.get("peft")
    if not peft or type(layer) is not peft.tuners.lora.Linear or (name := _only_adapter(layer, layer.lora_A)) is None:
        return False
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    is_alike = is_linear(base) and base.weight.dtype is computing_type(down.weight)
    return is_alike and name not in layer.lora_variant and up.bias is None and is_bare(down) and is_bare(up)


def drops(layer: Any) -> bool:
    dropout = layer.lora_dropout[layer.active_adapters[0]]
    return bool(dropout.training) and type(dropout) is not nn.Identity


class _Lora(torch.autograd.Function):
    """`inputs @ weight + bias + scale * inputs @ down @ up`, where only `down` and `up` are trained."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        low = inputs @ down.to(inputs.dtype)
        context.save_for_backward(inputs, weight, down, up, low)
        context.scale = scale
        return _plus_adapter(inputs, weight, bias, low, up.to(inputs.dtype), scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, low = context.saved_tensors
        down, up = down.to(inputs.dtype), up.to(inputs.dtype)
        if torch.is_grad_enabled():  # a second derivative follows
            low = inputs @ down
        of_low, of_inputs = (gradient @ up.T) * context.scale, None
        if context.needs_input_grad[0]:
            of_inputs = _plus_adapter(gradient, weight.T, None, of_low, down.T, 1)
        return of_inputs, None, None, (of_low.T @ inputs).T, (low * context.scale).T @ gradient, None


def _plus_adapter(inputs: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor, scale: float) -> Tensor:
    """Each sum is formed inside a product."""
    return (inputs @ weight if bias is None else torch.addmm(bias, inputs, weight)).addmm_(low, up, alpha=scale)


def lean_tokens(layer: Any) -> Forward | None:
    if (trained := _trained_rows(layer)) is None:
        return None
    (tokens, rows, bias), base = trained, layer.base_layer

    def logits(hidden: Tensor) -> Tensor:
        frozen: Tensor = base(hidden)
        return frozen.index_copy_(-1, tokens, F.linear(hidden, rows, bias))

    def embeddings(given: Tensor) -> Tensor:
        is_trained, places = (given[..., None] == tokens).max(-1)
        own = F.embedding(places, rows)
        if base.padding_idx is not None:
            own = torch.where((given == base.padding_idx)[..., None], own.detach(), own)
        return torch.where(is_trained[..., None], own, base(given))

    return logits if type(base) is nn.Linear else embeddings


def apart_from_trained_tokens(head: Any, hidden: Tensor) -> tuple[Forward, Tensor] | None:
    """If only some of the head's rows are trained, append their logits to `hidden`. Return a frozen head for that."""
    layer = getattr(head, "token_adapter", None)
    if layer is None or (trained := _trained_rows(layer)) is None:
        return None
    (tokens, rows, bias), width = trained, hidden.shape[-1]

    def frozen(both: Tensor) -> Tensor:
        logits: Tensor = layer.base_layer(both[..., :width])
        return logits.index_copy_(-1, tokens, both[..., width:].to(logits.dtype))

    return frozen, torch.cat([hidden, F.linear(hidden, rows, bias)], -1)


def _trained_rows(layer: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Return the tokens, their rows and their bias."""
    base, name = layer.base_layer, _only_adapter(layer, layer.trainable_tokens_delta)
    if name is None or type(base) not in (nn.Embedding, nn.Linear) or not base.weight.is_cpu:
        return None
    tokens, bias = torch.tensor(layer.token_indices[name]), getattr(base, "bias", None)
    return tokens, layer.trainable_tokens_delta[name].to(base.weight.dtype), None if bias is None else bias[tokens]


def without_adapters(model: nn.Module) -> AbstractContextManager[None]:
    """`disable_adapter` inspects the whole model several times, and freezes and thaws its adapters."""
    peft = require("peft", extra="huggingface")
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper
    return changed([(layer, "_disable_adapters", True) for layer in model.modules() if isinstance(layer, kinds)])


def _only_adapter(layer: Any, adapters: Any) -> str | None:
    """Return its name, if just one adapter lies on a plain, frozen layer."""
    names, base = layer.active_adapters, layer.base_layer
    if layer.disable_adapters or layer.merged or len(names) != 1 or names[0] not in adapters:
        return None
    is_frozen = not any(each.requires_grad for each in base.parameters())
    return names[0] if is_frozen and is_bare(base) and (base.weight.is_cpu or base.weight.is_cuda) else None
