"""Two forms of momentum."""

from torch.optim.optimizer import ParamsT

from samplewise.learners.rules.rule import Group, Operands, Rule


class UnitGainMomentum(Rule):
    """CNTK's momentum, which keeps the rate inside the velocity. With `u = 1 - momentum`, or 1 without `unit_gain`:

    v = momentum * v + u * lr * g
    w -= v                              # classical
    w -= momentum * v + u * lr * g      # Nesterov
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.9,
        *,
        nesterov: bool = False,
        unit_gain: bool = True,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, nesterov=nesterov, unit_gain=unit_gain)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"velocity": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (velocity,), *_ = operands
        momentum = group["momentum"]
        rate = group["lr"] * (1 - momentum if group["unit_gain"] else 1)
        velocity.mul_(momentum).add_(gradients, alpha=rate)
        if group["nesterov"]:
            weights.sub_(velocity, alpha=momentum).sub_(gradients, alpha=rate)
        else:
            weights.sub_(velocity)


class LazyMomentum(Rule):
    """TensorFlow's momentum: PyTorch's SGD, except that a sparse gradient moves only its own rows.

    v = momentum * v + g
    w -= lr * v                         # classical
    w -= lr * (g + momentum * v)        # Nesterov
    """

    is_lazy = True

    def __init__(self, params: ParamsT, lr: float = 1e-3, momentum: float = 0.9, *, nesterov: bool = False) -> None:
        super().__init__(params, lr=lr, momentum=momentum, nesterov=nesterov)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"velocity": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (velocity,), *_ = operands
        velocity.mul_(group["momentum"]).add_(gradients)
        direction = gradients.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
        weights.sub_(direction, alpha=group["lr"])
