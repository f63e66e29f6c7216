"""Adagrad and its descendants."""

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from samplewise.learners.rules.rule import Group, Operands, Rule

_EPSILON = float(np.float32(1e-16))  # CNTK's constant is a float32 at any precision


class NormalizedAdagrad(Rule):
    """CNTK's Adagrad. With `normalize`, the multipliers `a` of each tensor are first divided by their mean.

    s += g**2
    a = 1 / sqrt(s + 1e-16)
    w -= lr * a * g
    """

    def __init__(self, params: ParamsT, lr: float = 1e-2, *, normalize: bool = True) -> None:
        super().__init__(params, lr=lr, normalize=normalize)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"sum_square": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (sum_square,), *_ = operands
        multipliers = sum_square.addcmul_(gradients, gradients).add(_EPSILON).sqrt_().reciprocal_()
        weights.addcmul_(gradients, multipliers.normalize_() if group["normalize"] else multipliers, value=-group["lr"])


class LazyAdadelta(Rule):
    """PyTorch's Adadelta, except that it takes a sparse gradient, which moves only its own rows.

    s = rho * s + (1 - rho) * g**2
    d = g * sqrt(x + eps) / sqrt(s + eps)
    x = rho * x + (1 - rho) * d**2
    w -= lr * d
    """

    is_lazy = True

    def __init__(self, params: ParamsT, lr: float = 1.0, rho: float = 0.95, eps: float = 1e-8) -> None:
        super().__init__(params, lr=lr, rho=rho, eps=eps)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"mean_square": 0.0, "mean_square_step": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (mean_square, mean_square_step), *_ = operands
        rho, eps = group["rho"], group["eps"]
        divisor = mean_square.average_squares_(gradients, rho).add(eps).sqrt_()
        direction = mean_square_step.add(eps).sqrt_().div_(divisor).mul_(gradients)
        mean_square_step.average_squares_(direction, rho)
        weights.sub_(direction, alpha=group["lr"])


class Ftrl(Rule):
    """TensorFlow's FTRL-Proximal. A sparse gradient moves only its own rows, and a rate of 0 moves nothing.

        z += g + 2 * l2_shrinkage * w - w * ((s + g**2)**power - s**power) / lr
        s += g**2
        w = (clamp(z, -l1, l1) - z) / ((s**power + beta) / lr + 2 * l2)

    The first weights survive only through `z`, so one whose first gradient is 0 becomes 0.
    """

    is_lazy = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        power: float = 0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        l2_shrinkage: float = 0.0,
        beta: float = 0.0,
    ) -> None:
        penalties = {"l1": l1, "l2": l2, "l2_shrinkage": l2_shrinkage, "beta": beta}
        super().__init__(params, lr=lr, power=power, initial_accumulator_value=initial_accumulator_value, **penalties)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"sum_square": group["initial_accumulator_value"], "linear": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (sum_square, linear), *_ = operands
        rate, power, l1 = group["lr"], group["power"], group["l1"]
        if rate == 0:
            return
        before = sum_square.pow(power)
        after = sum_square.addcmul_(gradients, gradients).pow(power)
        pull = before.sub_(after).div_(rate).add_(2 * group["l2_shrinkage"])
        linear.add_(gradients).addcmul_(weights, pull)
        divisor = after.add_(group["beta"]).div_(rate).add_(2 * group["l2"])
        # An accumulator that starts at 0 stays there while its gradient does, and 0 / 0 must give 0.
        divisor.clamp_min_([torch.finfo(weight.dtype).tiny for weight in weights])
        weights.copy_(linear.clamp_min(-l1).clamp_max_(l1).sub_(linear).div_(divisor))
