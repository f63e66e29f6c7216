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

    PyTorch's own takes no convolution's weights, and works in bfloat16, which most CPUs are slow in, and whose
    rounding would let the weights depend on how a batch is split.
    """

    def __init__(self, parameters: Iterable[Tensor], *, momentum: float = 0.95, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": 1e-3, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    average = self.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
                    average.lerp_(parameter.grad, 1 - group["momentum"])
                    direction = parameter.grad.lerp(average, group["momentum"]).flatten(1)
                    by_shape[direction.shape].append((parameter, direction))
            for shape, pairs in by_shape.items():
                parameters, directions = zip(*pairs, strict=True)
                for parameter, update in zip(parameters, orthogonalise(torch.stack(directions)), strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update.reshape_as(parameter), alpha=group["lr"] * _ADAM_RMS * max(shape) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the larger singular values of each of [count, rows, columns] near 1, by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _QUINTIC
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    # The iterations run on the Gram matrix, which is the smaller one, and whose norm bounds the spectrum more tightly.
    gram = matrices @ matrices.mT
    bound = gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    gram = gram / bound
    factors: list[Tensor] = []
    for _ in range(_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    orthogonal: Tensor = reduce(torch.matmul, reversed(factors)) @ matrices / bound.sqrt()
    return orthogonal
