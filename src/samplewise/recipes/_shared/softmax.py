"""The cross-entropy of an output layer, without tensors of the logits' size in float32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu, row_argmax, wide_type, with_round_rows

EXCLUDED = -1e30
"""A logit that never counts. Unlike minus infinity, it gives no NaN in a row that has no other."""
_LOGITS_AT_ONCE = 7 << 20  # above 32 MB, glibc maps each allocation anew
_LOGITS_IN_CACHE = 1 << 17


class Choice(NamedTuple):
    """How each row's target stands against the other columns."""

    own: Tensor
    """The target's logit."""
    others: Tensor
    """The log of the sum of the others' exponentials."""
    is_likeliest: Tensor

    @property
    def losses(self) -> Tensor:
        return -F.logsigmoid(self.own - self.others)


def choice_among(logits: Tensor, targets: Tensor) -> Choice:
    """Take `logits` [rows, columns] and `targets` [rows].

    >>> choice_among(torch.zeros(1, 4), torch.tensor([2])).losses.exp()
    tensor([4.])
    """
    if is_eager_on_cpu(logits) and logits.dtype is not torch.float16:  # in which small probabilities underflow
        return Choice(*_Choose.apply(logits, targets[:, None], logits.requires_grad))  # type: ignore[no-untyped-call]
    wide = logits.to(wide_type(logits.dtype))
    others = wide.scatter(1, targets[:, None], EXCLUDED).logsumexp(1)
    return Choice(wide.gather(1, targets[:, None])[:, 0], others, wide.argmax(1) == targets)


def output_choice(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Choice:
    """Return `choice_among(F.linear(states, weight, bias), targets)`."""
    if not is_eager_on_cpu(states):
        return choice_among(F.linear(states, weight, bias), targets)
    rows = max(128, _LOGITS_AT_ONCE // len(weight) // 64 * 64)
    parts = zip(with_round_rows(states).split(rows), with_round_rows(targets).split(rows), strict=True)
    choices = [choice_among(F.linear(some, weight, bias), own) for some, own in parts]
    return Choice(*(torch.cat(column)[: len(states)] for column in zip(*choices, strict=True)))


class _Choose(torch.autograd.Function):
    """Widens a few rows at a time. Their softmax is also the gradient of `others`, and is kept in the logits' type."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, keeps_shares: bool) -> tuple[Tensor, Tensor, Tensor]:
        wide, rows = wide_type(logits.dtype), max(torch.get_num_threads(), _LOGITS_IN_CACHE // logits.shape[1])
        kept = torch.empty_like(logits if keeps_shares else logits[:, :0])
        rivals, tops, top_shares = [], [], []
        for some, excluded, place in zip(logits.split(rows), targets.split(rows), kept.split(rows), strict=True):
            values = some.to(wide, copy=True).scatter_(1, excluded, EXCLUDED)
            shares, rival = values.softmax(1), row_argmax(values)[:, None]
            rivals.append(rival)
            tops.append(values.gather(1, rival))
            top_shares.append(shares.gather(1, rival))
            if keeps_shares:
                place.copy_(shares)
        own, top = logits.gather(1, targets).to(wide), torch.cat(tops)
        is_likeliest = ((own > top) | ((own == top) & (targets < torch.cat(rivals))))[:, 0]
        context.save_for_backward(kept, targets)
        context.mark_non_differentiable(is_likeliest)
        return own[:, 0], (top - torch.cat(top_shares).log())[:, 0], is_likeliest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_own: Tensor, of_others: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        shares, targets = context.saved_tensors
        gradient = shares * of_others[:, None].to(shares.dtype)
        return gradient.scatter_(1, targets, of_own[:, None].to(shares.dtype)), None, None
