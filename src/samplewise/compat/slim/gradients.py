"""What Slim does to the gradients before the optimizer sees them: noise, multipliers and clipping."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samplewise.errors import UserError
from samplewise.learners.clipping import partial_norms, stored_values
from samplewise.learners.rules.tensors import Tensors

Pairs = list[tuple[Tensor, Tensor]]
Clipping = float | Callable[[Pairs], Iterable[tuple[Tensor | None, Tensor]]]


def clip_by_norm(t: Tensor, clip_norm: float, axes: int | Sequence[int] | None = None) -> Tensor:
    """Return `t`, scaled down if its 2-norm, or that of a slice along `axes`, is above `clip_norm`.

    >>> clip_by_norm(torch.tensor([3.0, 4.0]), 2.5)
    tensor([1.5000, 2.0000])
    """
    if t.is_sparse and axes is None:
        t = t.coalesce()
        return t * _shrinkage(torch.linalg.vector_norm(t.values()), clip_norm)
    return t.to_dense() * _shrinkage(torch.linalg.vector_norm(t.to_dense(), dim=axes, keepdim=True), clip_norm)


@dataclass
class GradientEdits:
    """A learner's `clip`, which takes the gradients of those `parameters` that have one."""

    parameters: list[Tensor]
    noise_scale: float | None
    multipliers: Mapping[Tensor, float]
    clipping: Clipping | None
    norm: Tensor | None = None
    """The latest joint norm, after the multipliers and before clipping."""

    def __call__(self, gradients: list[Tensor]) -> list[Tensor | None]:
        owners = [parameter for parameter in self.parameters if parameter.grad is not None]
        if self.noise_scale:
            gradients = [
                _truncated_normal(owner).mul_(self.noise_scale).add_(g)
                for owner, g in zip(owners, gradients, strict=True)
            ]
        values = Tensors(stored_values(gradients))
        if self.multipliers:
            values.mul_([self.multipliers.get(owner, 1.0) for owner in owners])
        self.norm = torch.linalg.vector_norm(torch.stack(list(partial_norms(gradients))))
        if callable(self.clipping):
            clipped = _by_parameter(self.clipping(list(zip(gradients, owners, strict=True))), owners)
            return [clipped.get(owner) for owner in owners]
        if self.clipping is not None:
            values.mul_(_shrinkage(self.norm, self.clipping))
        return list(gradients)


def _shrinkage(norm: Tensor, limit: float) -> Tensor:
    if not limit > 0:
        raise UserError(f"clipping at a norm of {limit!r} would erase the gradient; give a number above 0")
    return limit / norm.clamp(min=limit) if math.isfinite(limit) else torch.ones_like(norm)


def _truncated_normal(like: Tensor) -> Tensor:
    return torch.nn.init.trunc_normal_(torch.empty(like.shape, dtype=like.dtype, device=like.device), a=-2.0, b=2.0)


def _by_parameter(returned: Any, owners: list[Tensor]) -> dict[Tensor, Tensor | None]:
    known = set(owners)
    pairs = list(returned) if isinstance(returned, Iterable) else [returned]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and pair[1] in known for pair in pairs):
        raise UserError(
            "clip_gradients must return (gradient, parameter) pairs, as in "
            "[(slim.clip_by_norm(gradient, 5.0), parameter) for gradient, parameter in pairs]"
        )
    return {parameter: gradient for gradient, parameter in pairs}
