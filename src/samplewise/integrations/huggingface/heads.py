"""The output layer, applied to a few tokens at a time, so that the logits of a whole micro-batch never exist."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samplewise.integrations.huggingface.lean.adapters import apart_from_trained_tokens
from samplewise.integrations.huggingface.lean.modules import Forward, changed

Score = Callable[[Tensor, slice], Tensor]
"""From these scored tokens' logits to values of shape [tokens, columns]. Only the first column is differentiated."""

# Above 32 MB, glibc maps each allocation anew, and every page then faults.
_LOGIT_BYTES = {"cpu": 31 << 20}
_LOGIT_BYTES_ELSEWHERE = 1 << 28
_LOGITS_IN_CACHE = 1 << 19
_LOGITS_IN_CACHE_ELSEWHERE = 1 << 23
_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class Head:
    """A model's output layer, and what the model does to that layer's result."""

    layer: nn.Module
    width: int
    scale: float = 1.0
    cap: float | None = None

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and self.cap is None

    def finish(self, raw: Tensor) -> Tensor:
        """Return the logits. If the model leaves them as they are, they may have only 16 bits."""
        logits = raw if self.scale == 1 else wide(raw) * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(wide(logits) / self.cap)

    def replaced(self, function: Callable[[Forward, Tensor], Tensor]) -> AbstractContextManager[None]:
        """Have the layer return `function(its own forward, hidden)`. A sharded layer has its weights only in there."""
        return changed([(self.layer, "forward", partial(function, self.layer.forward))])

    def scores(self, forward: Forward, hidden: Tensor, score: Score) -> Tensor:
        is_trained = any(each.requires_grad for each in self.layer.parameters())
        if (apart := apart_from_trained_tokens(self.layer, hidden)) is not None:
            (forward, hidden), is_trained = apart, False
        itemsize = 2 if hidden.is_cpu and torch.is_autocast_enabled("cpu") and self.is_plain else 4
        most = _LOGIT_BYTES.get(hidden.device.type, _LOGIT_BYTES_ELSEWHERE) // itemsize // self.width
        parts = -(-len(hidden) // max(_FEWEST_TOKENS, most))
        size = -(-len(hidden) // parts) if parts else 1

        def of_chunk(chunk: Tensor, number: int) -> Tensor:
            return score(self.finish(forward(chunk)), slice(number * size, (number + 1) * size))

        if not torch.is_grad_enabled() or parts == 0 or (is_trained and parts == 1):
            return torch.cat([of_chunk(chunk, number) for number, chunk in enumerate(hidden.split(size))])
        if is_trained:
            # The layer's own gradient depends on each token's weight in the loss, which only the backward pass knows.
            again = partial(checkpoint, of_chunk, use_reentrant=False)
            return torch.cat([again(chunk, number) for number, chunk in enumerate(hidden.split(size))])
        values: Tensor = _WithSlopes.apply(hidden, of_chunk, size)  # type: ignore[no-untyped-call]
        return values


class _WithSlopes(torch.autograd.Function):
    """A token's score depends on its own hidden state alone, so its slope can be found while its logits are at hand."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, of_chunk: Callable[[Tensor, int], Tensor], size: int) -> Tensor:
        values, slopes = [], []
        for number, chunk in enumerate(hidden.detach().split(size)):
            with torch.enable_grad():
                scores = of_chunk(chunk.requires_grad_(), number)
                slopes += torch.autograd.grad(scores[:, 0].sum(), chunk)
            values.append(scores.detach())
        context.save_for_backward(torch.cat(slopes))
        return torch.cat(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        [slopes] = context.saved_tensors
        return (slopes * gradient[:, :1]).to(slopes.dtype), None, None


class _Picked(torch.autograd.Function):
    """Autograd's `log_softmax` and `gather` would fill five tensors of the logits' size, in float32."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, keeps_slopes: bool) -> Tensor:
        rows = max(torch.get_num_threads(), _LOGITS_IN_CACHE // logits.shape[1])
        if not logits.is_cpu:  # each row keeps one of a GPU's cores busy
            rows = max(_FEWEST_TOKENS, _LOGITS_IN_CACHE_ELSEWHERE // logits.shape[1])
        values, slopes = [], torch.empty_like(logits if keeps_slopes else logits[:, :0])
        for some, own, own_slopes in zip(logits.split(rows), targets.split(rows), slopes.split(rows), strict=True):
            all_log_probs = wide(some).log_softmax(-1)
            values.append(all_log_probs.gather(-1, own))
            if keeps_slopes:
                own_slopes.copy_(all_log_probs.exp_().scatter_(-1, own, values[-1].expm1()).neg_())
        context.save_for_backward(slopes)
        return torch.cat(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        [slopes] = context.saved_tensors
        is_one = gradient.is_cpu and bool((gradient == 1).all())
        return slopes if is_one else slopes * gradient.to(slopes.dtype), None, None


def picked(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability, in the shape [tokens, 1], in float32 or wider."""
    if torch.compiler.is_compiling():
        return wide(logits).log_softmax(-1).gather(-1, targets[:, None])
    if logits.dtype is torch.float16:  # most probabilities would underflow before the loss scale reaches them
        logits = logits.float()
    values: Tensor = _Picked.apply(logits, targets[:, None], logits.requires_grad)  # type: ignore[no-untyped-call]
    return values


def wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def find_head(layer: nn.Module | None, logits_of: Callable[[], Tensor]) -> Head | None:
    """Learn what the model does after `layer` by putting known values there, since each config has its own names."""
    given: list[Tensor] = []

    def known_values(forward: Forward, hidden: Tensor) -> Tensor:
        shape = forward(hidden).shape
        known = torch.linspace(-40, 40, shape.numel(), dtype=torch.float64, device="cpu")
        known[:2] = torch.tensor([2.0**-30, 2.0**40])
        given.append(known.view(shape))
        return given[0].to(hidden.device, copy=True)

    if layer is None:
        return None
    with Head(layer, 0).replaced(known_values):
        seen = logits_of().double().cpu()
    if [each.shape for each in given] != [seen.shape]:
        return None
    scale, limit = float(seen.flatten()[0] / given[0].flatten()[0]), float(seen.flatten()[1])
    head = Head(layer, seen.shape[-1], scale, limit if limit < 1e6 else None)
    return head if torch.allclose(head.finish(given[0]), seen, rtol=1e-5, atol=1e-5) else None
