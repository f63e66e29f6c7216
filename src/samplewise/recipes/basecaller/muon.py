"""Muon: momentum, with each matrix's update made orthogonal."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3
_ADAM_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's, so that the two share a rate.

    PyTorch's own takes no convolution's weights, and always works in bfloat16. Many CPUs are slow in that, and its
    rounding would let a float32 run depend on how a batch is split. Here `dtype` chooses it.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(parameters, {"lr": 1e-3, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    if not (state := self.state[parameter]):
                        state["momentum_buffer"] = torch.zeros_like(parameter)
                    average = state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
                    direction = parameter.grad.lerp(average, group["momentum"]).flatten(1)
                    by_shape[direction.shape].append((parameter, direction))
            for shape, pairs in by_shape.items():
                parameters, directions = zip(*pairs, strict=True)
                updates = orthogonalise(torch.stack(directions).to(self._dtype)).to(parameters[0].dtype)
                for parameter, update in zip(parameters, updates, strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update.reshape_as(parameter), alpha=group["lr"] * _ADAM_RMS * max(shape) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the larger singular values of each of [count, rows, columns] near 1, by Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    a, b, c = _QUINTIC
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    # The iterations run on the Gram matrix, which is the smaller one, and whose norm bounds the spectrum more tightly.
    gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
    bound = gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    gram = gram / bound
    factors: list[Tensor] = []
    for _ in range(_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    product: Tensor = reduce(torch.matmul, reversed(factors)) / bound.sqrt()
    return matrices @ product.mT if is_tall else product @ matrices
