"""The output layer, applied to a few tokens at a time, so that the logits of a whole micro-batch never exist."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Score = Callable[[Tensor, slice], Tensor]
"""From these scored tokens' logits to values of shape [tokens, columns]. Only the first column is differentiated."""

# Above 32 MB, glibc maps each allocation anew, and every page then faults.
_LOGITS_AT_ONCE = {"cpu": 8_000_000}
_LOGITS_AT_ONCE_ELSEWHERE = 1 << 28
_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class Head:
    """A model's output layer, and what the model does to that layer's result."""

    layer: nn.Module
    width: int
    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: Tensor) -> Tensor:
        logits = wide(raw) if self.scale == 1 else wide(raw) * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    @contextmanager
    def replaced(self, function: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> Iterator[None]:
        """Have the layer return `function(its own forward, hidden)`. A sharded layer has its weights only in there."""
        own, forward = vars(self.layer).get("forward"), self.layer.forward
        self.layer.forward = partial(function, forward)
        try:
            yield
        finally:
            del self.layer.forward
            if own is not None:
                self.layer.forward = own

    def scores(self, forward: Callable[[Tensor], Tensor], hidden: Tensor, score: Score) -> Tensor:
        most = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE_ELSEWHERE) // self.width
        parts = -(-len(hidden) // max(_FEWEST_TOKENS, most))
        size = -(-len(hidden) // parts) if parts else 1

        def of_chunk(chunk: Tensor, number: int) -> Tensor:
            return score(self.finish(forward(chunk)), slice(number * size, (number + 1) * size))

        if not torch.is_grad_enabled() or parts <= 1:
            return torch.cat([of_chunk(chunk, number) for number, chunk in enumerate(hidden.split(size))])
        if any(each.requires_grad for each in self.layer.parameters()):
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
    """Autograd's `log_softmax` and `gather` would fill three more tensors of the logits' size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        all_log_probs = logits.log_softmax(-1)
        context.save_for_backward(all_log_probs, targets)
        return all_log_probs.gather(-1, targets)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        all_log_probs, targets = context.saved_tensors
        return all_log_probs.exp().mul_(-gradient).scatter_add_(-1, targets, gradient), None


def picked(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability, in the shape [tokens, 1]."""
    if torch.compiler.is_compiling():
        return logits.log_softmax(-1).gather(-1, targets[:, None])
    values: Tensor = _Picked.apply(logits, targets[:, None])  # type: ignore[no-untyped-call]
    return values


def wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def find_head(layer: nn.Module | None, logits_of: Callable[[], Tensor], shape: torch.Size) -> Head | None:
    """Learn what the model does after `layer` by putting known values there, since each config has its own names."""
    if layer is None or shape.numel() < 16:
        return None
    known = torch.linspace(-40, 40, shape.numel(), dtype=torch.float64, device="cpu")
    known[:2] = torch.tensor([2.0**-30, 2.0**40])
    with Head(layer, 0).replaced(lambda _, hidden: known.to(hidden.device).view(*hidden.shape[:-1], -1).clone()):
        seen = logits_of().flatten().double().cpu()
    scale, limit = float(seen[0] / known[0]), float(seen[1])
    head = Head(layer, shape[-1], scale, limit if limit < 1e6 else None)
    return head if torch.allclose(head.finish(known), seen, rtol=1e-5, atol=1e-5) else None
