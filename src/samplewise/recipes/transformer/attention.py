"""Attention over three layouts of tokens: padded rows, packed rows, and the newest token of each hypothesis.

Each takes queries [..., width] and keys beside values [..., 2 * width], and returns [..., width].
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import round_rows, wide_type
from samplewise.recipes._shared.sentences.rows import PAD

Attend = Callable[[Tensor, Tensor], Tensor]


def by_head(keys_and_values: Tensor, heads: int) -> Tensor:
    """From [batch, time, 2 * width] to [2, batch, heads, time, width / heads]."""
    split: Tensor = keys_and_values.unflatten(2, (2, heads, -1))
    return split.permute(2, 0, 3, 1, 4)


def over_padded(heads: int, real: Tensor | None) -> Attend:
    """Attend to the keys that are `real` [batch, time], or with None to those up to the query's own place."""

    def attend(queries: Tensor, attended: Tensor) -> Tensor:
        keys, values = by_head(attended, heads).unbind()
        queries, visible = (
            queries.unflatten(2, (heads, -1)).transpose(1, 2),
            None if real is None else real[:, None, None],
        )
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, is_causal=real is None)
        return mixed.transpose(1, 2).flatten(2)

    return attend


def mix(queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
    """Attention on [batch * heads, time, size]. `hidden` [keys, batch * heads, queries] is added to the scores.

    On sentences, PyTorch's fused kernel for the CPU spends most of its time in setting up each head. Its softmax is
    vectorized only over 16 numbers or more, so the keys become the first axis.
    """
    scores = (keys @ queries.mT).transpose(0, 1)
    scores = scores.to(wide_type(scores.dtype), memory_format=torch.contiguous_format)
    weights = hidden.add(scores, alpha=queries.shape[2] ** -0.5).softmax(0)
    return weights.transpose(0, 1).to(values.dtype, memory_format=torch.contiguous_format).mT @ values


def hiding(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -math.inf)


class Packing:
    """The tokens of padded rows, end to end, so that no layer but attention computes on padding.

    At least one spare row follows them. It stands in for every padded place, and its gradient is zero.
    """

    def __init__(self, rows: Tensor, heads: int) -> None:
        self.real, self.heads = rows != PAD, heads
        real = self.real.numpy()
        self.count = int(real.sum())
        self._lines, self._times = (
            np.pad(each, (0, round_rows(self.count + 1) - self.count)) for each in real.nonzero()
        )
        self._numbers = np.where(real, real.cumsum().reshape(real.shape) - 1, self.count)
        self._moves: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def times(self) -> Tensor:
        return torch.from_numpy(self._times)

    def packed(self, rows: Tensor) -> Tensor:
        return F.pad(rows[self.real], (0, len(self._times) - self.count), value=PAD)

    def spread(self, values: Tensor, parts: int) -> Tensor:
        """From [tokens, parts * width] to [parts, batch * heads, time, width / heads], in one copy."""
        pieces = values.reshape(len(values) * parts * self.heads, -1)
        slots: Tensor = _Move.apply(pieces, *self._moves_of(parts), None, self.count * parts * self.heads)  # type: ignore[no-untyped-call]
        return slots.view(parts, -1, self.real.shape[1], pieces.shape[1])

    def collected(self, slots: Tensor) -> Tensor:
        """The reverse of `spread`, for one part."""
        to_slots, to_pieces = self._moves_of(1)
        pieces: Tensor = _Move.apply(slots.flatten(0, 1), to_pieces, to_slots, self.count * self.heads, None)  # type: ignore[no-untyped-call]
        return pieces.view(len(self._times), -1)

    def _moves_of(self, parts: int) -> tuple[Tensor, Tensor]:
        if parts not in self._moves:
            (batch, time), heads = self.real.shape, self.heads
            part, head = np.arange(parts)[:, None], np.arange(heads)
            to_slots = (self._numbers * parts * heads)[:, None] + (part * heads + head)[:, None, :, None]
            to_pieces = (self._lines * heads * time + self._times)[:, None, None] + (part * batch * heads + head) * time
            self._moves[parts] = torch.from_numpy(to_slots.ravel()), torch.from_numpy(to_pieces.ravel())
        return self._moves[parts]


def over_packed(asking: Packing, asked: Packing, *, is_causal: bool = False) -> Attend:
    visible = asked.real.T.repeat_interleave(asked.heads, 1)[:, :, None].expand(-1, -1, asking.real.shape[1])
    if is_causal:  # padding comes last, so this hides it too
        visible = torch.ones_like(visible[:, 0]).triu()[:, None].expand_as(visible)
    hidden = hiding(visible.contiguous())

    def attend(queries: Tensor, attended: Tensor) -> Tensor:
        keys, values = asked.spread(attended, 2)
        return asking.collected(mix(asking.spread(queries, 1).squeeze(0), keys, values, hidden))

    return attend


class _Move(torch.autograd.Function):
    """`index_select` with a known inverse, so that the backward pass copies rows and adds none."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, forth: Tensor, back: Tensor, used: int | None, used_back: int | None
    ) -> Tensor:
        context.back = back, used_back
        return _selected(rows, forth, used)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _selected(gradient, *context.back), None, None, None, None


def _selected(rows: Tensor, indices: Tensor, used: int | None) -> Tensor:
    selected = rows.contiguous().index_select(0, indices)
    if used is not None:
        selected[used:] = 0
    return selected


class Past:
    """The keys and values of the tokens that each hypothesis has written, in one decoder layer.

    With one query a row, sums of products are as fast as a matrix product, and need no new kernel for each length.
    """

    def __init__(self, heads: int) -> None:
        self._heads = heads
        self._written: Tensor | None = None  # [time, hypotheses, 2 * width]
        self.parents: Tensor | None = None
        """The hypothesis that each of the next queries continues. By default, the one in its own place."""

    def __call__(self, queries: Tensor, attended: Tensor) -> Tensor:
        before, new = self._written, attended.flatten(0, 1)
        self._written = written = new.new_empty(1 if before is None else len(before) + 1, *new.shape)
        if before is not None:
            parents = torch.arange(len(new), device=new.device) if self.parents is None else self.parents
            torch.index_select(before, 1, parents, out=written[:-1])
        written[-1] = new
        keys, values = written.unflatten(2, (2, self._heads, -1)).unbind(2)
        scores = (keys * queries.view(keys.shape[1:])).sum(3, keepdim=True).to(wide_type(keys.dtype))
        weights = (scores * keys.shape[3] ** -0.5).softmax(0).to(values.dtype)
        mixed: Tensor = (weights * values).sum(0).view_as(queries)
        return mixed


def over_source(real: Tensor, heads: int) -> Attend:
    """A source's hypotheses are the queries of one row, and share its keys, which come `by_head`."""
    hidden = hiding(real.T.repeat_interleave(heads, 1)[:, :, None])

    def attend(queries: Tensor, attended: Tensor) -> Tensor:
        split = queries.unflatten(2, (heads, -1)).transpose(1, 2)
        keys, values = attended.flatten(1, 2)
        return mix(split.flatten(0, 1), keys, values, hidden).view_as(split).transpose(1, 2).flatten(2)

    return attend
