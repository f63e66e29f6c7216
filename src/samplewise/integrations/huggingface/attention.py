"""Attention over a layout of our own, for any model that takes its attention function from `transformers`.

The model asks the library for a mask, and gets a `Mask` that carries the layout. It hands that to each attention layer,
which hands it back here. So the layout also reaches layers that are computed again in the backward pass.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.errors import require
from samplewise.integrations.huggingface.dropout import RowDraws, dropped
from samplewise.integrations.huggingface.trees import Branch, Tree

_NAME = "samplewise_tree"
_QUERIES_AT_ONCE = 128
_WITHOUT_EFFECT = frozenset(
    {"sliding_window", "position_ids", "use_cache", "cache_position", "return_dict", "logits_to_keep", "labels"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)
_current: ContextVar["Layout"] = ContextVar("layout")


class Unsupported(Exception):
    """The model's attention does something that is not done here."""


class Scoring(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    dropout: float
    softcap: float | None
    sinks: Tensor | None

    def weights(self, products: Tensor, bias: Tensor | None) -> Tensor:
        """`products` are scaled, and have the shape [..., key heads, query heads of each, queries, keys].

        They are used up. `bias` is for the last keys.
        """
        if self.softcap:
            products = self.softcap * torch.tanh(products / self.softcap)
        if bias is not None:  # a constant, so autograd need not know
            products.detach()[..., products.shape[-1] - bias.shape[-1] :].add_(bias)
        if self.sinks is None:
            return products.softmax(-1)
        sinks = self.sinks.to(products.dtype).view(*products.shape[-4:-2], 1, 1).expand(*products.shape[:-1], 1)
        return torch.cat([products, sinks], -1).softmax(-1)[..., :-1]


@dataclass(eq=False)
class Mask:
    """For one kind of layer, such as those with a sliding window, in one pass."""

    layout: "Layout"
    rule: Callable[..., Tensor]
    """The model's own: which query sees which key, by their places in their sequence."""
    kept: dict[Any, Any] = field(default_factory=dict)
    """What the first layer has worked out for the others."""

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.rule(zero := queries.new_zeros(()), zero, queries, keys)


class Layout:
    """Says which tokens belong together. Tensors have the shape [1, heads, tokens, width]."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, None] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        """Return the shape [1, tokens, heads, width]."""
        raise NotImplementedError

    def run(self, model: Any, config: Any, tokens: Tensor, positions: Tensor, **options: Any) -> Any:
        _register()
        # With no mask, the library would look for packed sequences in the positions.
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        earlier = _current.set(self)
        try:
            with _attending_here(config):
                output = model(**{name: each[None] for name, each in inputs.items()}, use_cache=False, **options)
        finally:
            _current.reset(earlier)
        if torch.is_grad_enabled():
            self._follow_into_backward(config)
        return output

    def _follow_into_backward(self, config: Any) -> None:
        """Activation checkpointing calls the layers again, for as long as it holds their mask, and so this layout."""
        entered: list[Any] = []
        own = weakref.ref(self)

        def enter(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if any(isinstance(each, Mask) and each.layout is own() for each in (*arguments, *keywords.values())):
                entered.append(switch := _attending_here(config))
                switch.__enter__()

        def leave(*_: Any) -> None:
            if entered:
                entered.pop().__exit__(None, None, None)

        hooks = [layer.register_forward_pre_hook(enter, with_kwargs=True) for layer in self.layers]
        hooks += [layer.register_forward_hook(leave, always_call=True) for layer in self.layers]
        for hook in hooks:
            weakref.finalize(self, hook.remove)


class TreeLayout(Layout):
    """Each branch attends to its ancestors and itself, so no work is spent on keys that it may not see."""

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self.tree = tree

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        # One split has one backward pass, where each slice would fill a whole tensor with zeros.
        keys, values = key.split(self.tree.piece_sizes, 2), value.split(self.tree.piece_sizes, 2)
        queries = query.split([branch.size for branch in self.tree.branches], 2)
        # PyTorch's fused kernel is slow in bfloat16 on a CPU, and has no cap or sinks.
        is_fused = not (scoring.softcap or scoring.sinks is not None or (query.is_cpu and query.itemsize == 2))
        attend = _fused if is_fused else _by_products
        outputs = []
        for own, branch in zip(queries, self.tree.branches, strict=True):
            key, value = (_joined([each[piece] for piece in branch.pieces], 2) for each in (keys, values))
            outputs.append(attend(own, key, value, _bias(mask, branch, query), scoring).transpose(1, 2))
        return _joined(outputs, 1)


class EndToEnd(TreeLayout):
    """A tree that shares nothing, so that each sequence has dropout of its own."""

    def __init__(self, tree: Tree, draws: RowDraws) -> None:
        super().__init__(tree)
        self._draws = draws

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        if not 0 < scoring.dropout < 1:
            return super().attend(query, key, value, mask, scoring)
        parts = zip(*(each.split(self.tree.piece_sizes, 2) for each in (query, key, value)), strict=True)
        masks, outputs = self._draws.of_attention(query.shape[1], scoring.dropout), []
        for (query, key, value), branch, kept in zip(parts, self.tree.branches, masks, strict=True):
            outputs.append(_by_products(query, key, value, _bias(mask, branch, query), scoring, kept).transpose(1, 2))
        return _joined(outputs, 1)


class _Bias(NamedTuple):
    values: Tensor
    is_causal: bool
    """Whether each query sees all keys before it."""


def _bias(mask: Mask, branch: Branch, like: Tensor) -> _Bias:
    if (key := (branch.size, branch.depth, like.dtype)) not in mask.kept:
        places = torch.arange(branch.depth + branch.size, device=like.device)
        sees, causal = mask.sees(places[branch.depth :, None], places[None]), places[branch.depth :, None] >= places
        if (sees > causal).any():
            raise Unsupported("the model looks ahead")
        mask.kept[key] = _Bias(as_bias(sees, like), torch.equal(sees, causal))
    bias: _Bias = mask.kept[key]
    return bias


def as_bias(sees: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf)


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: _Bias, scoring: Scoring) -> Tensor:
    is_triangle = bias.is_causal and key.shape[2] == query.shape[2]
    added = None if is_triangle else bias.values
    return F.scaled_dot_product_attention(
        query, key, value, added, scoring.dropout, is_triangle, scale=scoring.scale, enable_gqa=True
    )


def _by_products(
    query: Tensor, key: Tensor, value: Tensor, bias: _Bias, scoring: Scoring, kept: Tensor | None = None
) -> Tensor:
    """The query heads that share a key head are stacked, so that no key is copied."""
    outputs, heads, depth, start = [], key.shape[1], key.shape[2] - query.shape[2], 0
    for block in (query[0] * scoring.scale).split(_QUERIES_AT_ONCE, 1):
        stop = start + block.shape[1]
        keys, values = (each[0] if stop == query.shape[2] else each[0, :, : depth + stop] for each in (key, value))
        products = (block.reshape(heads, -1, block.shape[-1]) @ keys.mT).unflatten(1, (-1, stop - start))
        weights = scoring.weights(products, bias.values[start:stop, (depth + start) * bias.is_causal : depth + stop])
        if kept is not None:
            weights = dropped(weights, kept[:, start:stop, :stop].unflatten(0, (heads, -1)), scoring.dropout)
        elif scoring.dropout:
            weights = F.dropout(weights, scoring.dropout)
        outputs.append((weights.flatten(1, 2) @ values).view(1, len(block), stop - start, -1))
        start = stop
    return _joined(outputs, 2)


def _joined(tensors: list[Tensor], dimension: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dimension)


def _mask(*, mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> Mask:
    if use_vmap:
        raise Unsupported("the model has a mask of its own")
    return Mask(_current.get(), mask_function)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [
        name for name, each in others.items() if each is not None and name not in _WITHOUT_EFFECT | {"is_causal"}
    ]
    if unknown or not isinstance(attention_mask, Mask) or key.shape[2] != query.shape[2]:
        raise Unsupported(f"the model's attention takes {unknown or 'another mask'}")
    attention_mask.layout.layers[module] = None
    dtype = value.dtype
    if torch.is_autocast_enabled(query.device.type) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, softcap, s_aux)
    with torch.autocast(query.device.type, enabled=False):
        output = attention_mask.layout.attend(query.to(dtype), key.to(dtype), value.to(dtype), attention_mask, scoring)
    return output.contiguous(), None


@contextmanager
def _attending_here(config: Any) -> Iterator[None]:
    """The library's public switch checks every module, which would cost more than a small model's pass."""
    text = config.get_text_config()
    usual, text._attn_implementation = text._attn_implementation, {"": _NAME}
    try:
        yield
    finally:
        text._attn_implementation = {"": usual}


@functools.cache
def _register() -> None:
    transformers = require("transformers", extra="huggingface")
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
