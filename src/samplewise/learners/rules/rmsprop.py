"""Two rules that share a name with PyTorch's RMSprop, but not its numbers."""

import numpy as np
from torch.optim.optimizer import ParamsT

from samplewise.errors import UserError
from samplewise.learners.rules.rule import Group, Operands, Rule

_EPSILON = float(np.float32(1e-6))  # CNTK's constant is a float32 at any precision


class ClassicRMSProp(Rule):
    """TensorFlow's RMSProp. `s` starts at 1, and a sparse gradient moves only its own rows.

    s = decay * s + (1 - decay) * g**2
    a = decay * a + (1 - decay) * g     # if centered, and otherwise 0
    v = momentum * v + lr * g / sqrt(s - a**2 + eps)
    w -= v
    """

    is_lazy = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        decay: float = 0.9,
        momentum: float = 0.0,
        eps: float = 1e-10,
        *,
        centered: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, decay=decay, momentum=momentum, eps=eps, centered=centered)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"velocity": 0.0, "mean_square": 1.0} | ({"mean": 0.0} if group["centered"] else {})

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (velocity, mean_square, *means), *_ = operands
        variance = mean_square.average_squares_(gradients, group["decay"])
        if group["centered"]:
            mean = means[0].lerp_(gradients, 1 - group["decay"])
            # Under a steady gradient, rounding can take the difference below 0.
            variance = variance.addcmul(mean, mean, value=-1).clamp_min_(0)
        velocity.mul_(group["momentum"]).addcdiv_(gradients, variance.add(group["eps"]).sqrt_(), value=group["lr"])
        weights.sub_(velocity)


class SignRMSProp(Rule):
    """CNTK's RMSProp, whose step sizes `z` grow while the gradient keeps its sign, as Rprop's do.

        s = gamma * s + (1 - gamma) * g**2      # s starts at the first g**2, and z at 0.02
        z = min(z * increase, largest)          # where the sign is that of the last update
        z = max(z * decrease, smallest)         # elsewhere
        a = z / sqrt(s + 1e-6)
        w -= lr * a * g

    With `normalize`, the multipliers `a` of each tensor are first divided by their mean.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        gamma: float = 0.95,
        *,
        increase: float = 1.2,
        decrease: float = 0.7,
        largest: float = 10.0,
        smallest: float = 0.1,
        normalize: bool = True,
    ) -> None:
        sizes = {"increase": increase, "decrease": decrease, "largest": largest, "smallest": smallest}
        super().__init__(params, lr=lr, gamma=gamma, normalize=normalize, **sizes)
        if smallest > largest:
            raise UserError(f"the smallest step size, {smallest}, is above the largest, {largest}; swap them")

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"mean_square": 0.0, "step_size": 0.02, "sign": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (mean_square, step_size, last_signs), states, _ = operands
        for state, squares, gradient in zip(states, mean_square, gradients, strict=True):
            if state["step"] == 1:
                squares.addcmul_(gradient, gradient)
        mean_square.average_squares_(gradients, group["gamma"])
        signs = gradients.sign()
        grown = step_size.mul(group["increase"]).clamp_max_(group["largest"])
        step_size.mul_(group["decrease"]).clamp_min_(group["smallest"])
        # Lists have no `where`, but `lerp` is exact at weights of 0 and 1.
        step_size.lerp_(grown, last_signs.mul_(signs).clamp_min_(0))
        last_signs.copy_(signs)
        multipliers = step_size.div(mean_square.add(_EPSILON).sqrt_())
        weights.addcmul_(gradients, multipliers.normalize_() if group["normalize"] else multipliers, value=-group["lr"])
