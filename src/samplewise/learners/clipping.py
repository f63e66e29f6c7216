"""Ways to bound the whole batch's mean gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.tensors import is_sharded, local, whole

# As in `torch.nn.utils.clip_grad_norm_`, so that a ported loop ends with the same weights.
_EPSILON = 1e-6


@dataclass(frozen=True)
class _Limit:
    limit: float

    def __post_init__(self) -> None:
        if not self.limit > 0:
            raise UserError(f"{self} would erase the gradient; give a limit above 0, or clip=None")


class GlobalNorm(_Limit):
    """Scale all gradients together, so that their joint 2-norm is at most `limit`."""

    def factor(self, norm: Any) -> Any:
        if type(norm) is not float and isinstance(norm, Tensor):
            return (self.limit / (norm + _EPSILON)).clamp_(max=1.0)
        return min(1.0, self.limit / (norm + _EPSILON))


class TensorNorm(_Limit):
    """Scale each gradient by itself, so that its 2-norm is at most `limit`."""

    def __call__(self, gradients: list[Tensor]) -> None:
        if math.isfinite(self.limit):
            factors = [(self.limit / (norm + _EPSILON)).clamp_(max=1.0) for norm in _norms(gradients, widens=False)]
            torch_private.multiply_(stored_values(gradients), factors)


class Value(_Limit):
    """Clamp every element of the gradient to [-limit, limit]."""

    def __call__(self, gradients: list[Tensor]) -> None:
        for values in stored_values(gradients):
            values.clamp_(-self.limit, self.limit)


Clip = GlobalNorm | Callable[..., Sequence[Tensor] | None]


def stored_values(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return what this worker holds of each dense gradient, and the values of each coalesced sparse one."""
    return [gradient.values() if gradient.is_sparse else local(gradient) for gradient in gradients]


def partial_norms(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return partial norms, without waiting for the device. The joint norm is the root of the sum of their squares."""
    return _norms(gradients, widens=True) if gradients else ()


def joint_norm(gradients: Sequence[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch.stack([*partial_norms(gradients)]))
    return norm


def _norms(gradients: Sequence[Tensor], *, widens: bool) -> Sequence[Tensor]:
    values = [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
    # The norm of finite fp16 values can overflow fp16.
    values = [each.float() if widens and each.dtype is torch.float16 else each for each in values]
    if any(map(is_sharded, values)):
        return [whole(torch.linalg.vector_norm(each)) for each in values]
    return torch_private.norms(values)
