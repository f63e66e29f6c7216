"""Rules with a momentum and a running mean of squares."""

import math

from torch.optim.optimizer import ParamsT

from samplewise.learners.rules.rule import Group, Operands, Rule

_MOST_GAIN = 10


class ClassicAdam(Rule):
    """Adam as CNTK and TensorFlow compute it, with `eps` added before the bias correction.

    With `u = 1 - beta1`, or 1 without `unit_gain`, at the t-th update:

        v = beta1 * v + u * g
        s = beta2 * s + (1 - beta2) * g**2
        w -= lr * sqrt(1 - beta2**t) / (1 - beta1**t) * v / (sqrt(s) + eps)

    With `adamax`, `s = max(beta2 * s, abs(g))` and `w -= lr / (1 - beta1**t) * v / (s + eps)`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        unit_gain: bool = True,
        adamax: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=tuple(betas), eps=eps, unit_gain=unit_gain, adamax=adamax)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"velocity": 0.0, "peak" if group["adamax"] else "mean_square": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (velocity, spread), states, _ = operands
        beta1, beta2 = group["betas"]
        velocity.mul_(beta1).add_(gradients, alpha=1 - beta1 if group["unit_gain"] else 1)
        if group["adamax"]:
            divisor = spread.mul_(beta2).clamp_min_(gradients.abs()).add(group["eps"])
            biases = [1 - beta1 ** state["step"] for state in states]
        else:
            divisor = spread.average_squares_(gradients, beta2).sqrt().add_(group["eps"])
            biases = [(1 - beta1 ** state["step"]) / math.sqrt(1 - beta2 ** state["step"]) for state in states]
        weights.addcdiv_(velocity, divisor.mul_(biases), value=-group["lr"])


class FSAdaGrad(Rule):
    """CNTK's FSAdaGrad, for a gradient that is summed over the `samples` given to `step`.

    With `u = 1 - beta1`, or 1 without `unit_gain`:

        N = beta2 * N + (1 - beta2) * samples
        s = beta2 * s + (1 - beta2) * g**2
        h = g * min(sqrt(N / s), 10)
        v = beta1 * v + u * h
        w -= lr * v

    While `beta1` is 0, `w -= lr * h` and `v` rests.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), *, unit_gain: bool = True
    ) -> None:
        super().__init__(params, lr=lr, betas=tuple(betas), unit_gain=unit_gain)

    def first_moments(self, group: Group) -> dict[str, float]:
        return {"velocity": 0.0, "mean_square": 0.0}

    def update(self, group: Group, operands: Operands) -> None:
        weights, gradients, (velocity, mean_square), states, samples = operands
        beta1, beta2 = group["betas"]
        for state in states:
            state["mean_samples"] = beta2 * state.get("mean_samples", 0.0) + (1 - beta2) * max(samples, 1)
        divisor = mean_square.average_squares_(gradients, beta2).div([state["mean_samples"] for state in states])
        direction = gradients.div(divisor.sqrt_().clamp_min_(1 / _MOST_GAIN))
        if beta1 > 0:
            direction = velocity.mul_(beta1).add_(direction, alpha=1 - beta1 if group["unit_gain"] else 1)
        weights.sub_(direction, alpha=group["lr"])
