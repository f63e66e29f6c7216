"""The layers of `peft`, without the copies that take a third of a pass on a CPU. They compute the same functions.

A LoRA layer casts its input to float32 and back, and keeps that copy. A table with trained tokens is copied whole in
each call, and gets a gradient for all of its rows.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.errors import require
from samplewise.integrations.huggingface.norms import lean_norm
from samplewise.products import packed_linear

Forward = Callable[[Tensor], Tensor]
_MOST_PACKED_BYTES = 1 << 30
_REPEATS = "_gradient_checkpointing_func"


class LeanLayers:
    """The layers of a model that have a stand-in for their `forward`."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._makers: dict[nn.Module, Callable[[Any], Forward | None]] = {}
        self._blocks: list[nn.Module] = []
        peft, block = sys.modules.get("peft"), require("transformers", extra="huggingface").GradientCheckpointingLayer
        kinds = (
            {peft.tuners.lora.Linear: _lora, peft.tuners.trainable_tokens.TrainableTokensLayer: _tokens} if peft else {}
        )
        for module in modules:
            if isinstance(module, block):
                self._blocks.append(module)
            elif type(module) in kinds and "forward" not in vars(module):
                self._makers[module] = kinds[type(module)]
            elif type(module).__name__.endswith("RMSNorm") and _is_usual_norm(module) and (lean := lean_norm(module)):
                self._makers[module] = partial(_norm, lean)

    @contextmanager
    def used(self, *, in_both_passes: bool = False) -> Iterator[None]:
        """Inside, neither the layers nor autocast may be changed."""
        changes: list[tuple[nn.Module, str, Any]] = [
            (layer, "forward", partial(_either, lean, layer, in_both_passes))
            for layer, make in self._makers.items()
            if (lean := make(layer))
        ]
        repeated = [block for block in self._blocks if changes and _REPEATS in vars(block)]
        changes += [(block, _REPEATS, partial(self._checkpoint, vars(block)[_REPEATS], block)) for block in repeated]
        with _changed(changes):
            yield

    def _checkpoint(self, stock: Any, block: nn.Module, function: Any, *arguments: Any, **options: Any) -> Any:
        """The backward pass calls the block again, and must find the same layers."""
        own = LeanLayers()
        own._makers = {layer: self._makers[layer] for layer in block.modules() if layer in self._makers}

        def leanly(*given: Any) -> Any:
            with own.used(in_both_passes=True):
                return function(*given)

        return stock(leanly, *arguments, **options)


@contextmanager
def packed(model: nn.Module, rows: int) -> Iterator[None]:
    """For many passes of few rows, without gradients, the linear layers use packed copies of their weights.

    An adapter's second factor is packed beside the weight, and its first factor's result stands beside the input.
    """
    changes, room = [], _MOST_PACKED_BYTES
    adapted = {layer.base_layer: layer for layer in model.modules() if _is_plain_lora(layer)}
    for base in model.modules():
        if not (_is_linear(base) and _is_bare(base) and (room := room - base.weight.nbytes) >= 0):
            continue
        dtype = _computing_type(base.weight)
        weight, bias = _weight_of(base).to(dtype), None if base.bias is None else base.bias.to(dtype)
        if (layer := adapted.get(base)) is None:
            if linear := packed_linear(weight, bias, rows):
                changes.append((base, "forward", linear))
            continue
        [name] = layer.active_adapters
        up = (layer.scaling[name] * layer.lora_B[name].weight).to(dtype)
        if linear := packed_linear(torch.cat([weight, up], 1), bias, rows):
            changes.append((layer, "forward", partial(_beside, linear, layer.lora_A[name].weight.to(dtype))))
    with _changed(changes):
        yield


def _beside(linear: Forward, down: Tensor, inputs: Tensor) -> Tensor:
    return linear(torch.cat([inputs.to(down.dtype), F.linear(inputs, down)], -1))


@contextmanager
def _changed(changes: Sequence[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    earlier = [(vars(module), name, vars(module).get(name)) for module, name, _ in changes]
    for module, name, value in changes:
        vars(module)[name] = value
    try:
        yield
    finally:
        for attributes, name, value in earlier:
            attributes.pop(name) if value is None else attributes.update({name: value})


def without_adapters(model: nn.Module) -> AbstractContextManager[None]:
    """`disable_adapter` inspects the whole model several times, and freezes and thaws its adapters."""
    peft = require("peft", extra="huggingface")
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper
    return _changed([(layer, "_disable_adapters", True) for layer in model.modules() if isinstance(layer, kinds)])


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


def _either(lean: Forward, layer: nn.Module, in_both_passes: bool, /, *arguments: Any, **options: Any) -> Any:
    is_safe = in_both_passes or not (torch.is_grad_enabled() and _is_checkpointed())
    return (
        lean(*arguments)
        if is_safe and not options and len(arguments) == 1
        else type(layer).forward(layer, *arguments, **options)
    )


def _is_usual_norm(layer: nn.Module) -> bool:
    weight = getattr(layer, "weight", None)
    return type(weight) is nn.Parameter and weight.is_cpu and weight.itemsize <= 4 and _takes_one_tensor(layer)


def _takes_one_tensor(layer: nn.Module) -> bool:
    return len(inspect.signature(layer.forward).parameters) == 1


def _norm(lean: Forward, layer: Any) -> Forward | None:
    return lean if layer.weight.is_cpu and layer.weight.itemsize <= 4 else None


def _tokens(layer: Any) -> Forward | None:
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


def _trained_rows(layer: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Return the tokens, their rows and their bias."""
    base, name = layer.base_layer, _only_adapter(layer, layer.trainable_tokens_delta)
    if name is None or type(base) not in (nn.Embedding, nn.Linear):
        return None
    tokens, bias = torch.tensor(layer.token_indices[name]), getattr(base, "bias", None)
    return tokens, layer.trainable_tokens_delta[name].to(base.weight.dtype), None if bias is None else bias[tokens]


def _is_plain_lora(layer: Any) -> bool:
    peft = sys.modules.get("peft")
    if not peft or type(layer) is not peft.tuners.lora.Linear or (name := _only_adapter(layer, layer.lora_A)) is None:
        return False
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if name in layer.lora_variant or (layer.training and getattr(layer.lora_dropout[name], "p", 0)):
        return False
    is_alike = _is_linear(base) and base.weight.dtype is _computing_type(down.weight)
    return is_alike and up.bias is None and _is_bare(down) and _is_bare(up)


def _lora(layer: Any) -> Forward | None:
    if not _is_plain_lora(layer):
        return None
    [name], base = layer.active_adapters, layer.base_layer
    down, up = layer.lora_A[name], layer.lora_B[name]
    weights = _weight_of(base).T, base.bias, down.weight.T, up.weight.T, layer.scaling[name]

    def forward(inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(weights[0].dtype)
        result: Tensor = _Lora.apply(rows, *weights)  # type: ignore[no-untyped-call]
        return result.view(*inputs.shape[:-1], -1)

    return forward


def _plus_adapter(inputs: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor, scale: float) -> Tensor:
    """Each sum is formed inside a product."""
    return (inputs @ weight if bias is None else torch.addmm(bias, inputs, weight)).addmm_(low, up, alpha=scale)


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


def _only_adapter(layer: Any, adapters: Any) -> str | None:
    """Return its name, if just one adapter lies on a plain, frozen layer."""
    names, base = layer.active_adapters, layer.base_layer
    if layer.disable_adapters or layer.merged or len(names) != 1 or names[0] not in adapters:
        return None
    is_frozen = not any(each.requires_grad for each in base.parameters())
    return names[0] if is_frozen and _is_bare(base) and base.weight.is_cpu else None


def _is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer) is sys.modules["transformers"].Conv1D


def _weight_of(linear: Any) -> Tensor:
    """In the shape [outputs, inputs]."""
    weight: Tensor = linear.weight
    return weight if type(linear) is nn.Linear else weight.T


def _computing_type(weight: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled("cpu") and weight.dtype is not torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else weight.dtype


def _is_bare(layer: Any) -> bool:
    """Whether a call does no more than its class says. Tensor parallelism, for one, works through hooks."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return type(layer.weight) is nn.Parameter and not any(hooks) and "forward" not in vars(layer)


def _is_checkpointed() -> bool:
    """Activation checkpointing hooks the saved tensors, and expects the same ones when it calls the layer again."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
