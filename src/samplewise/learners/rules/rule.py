"""What the rules share: gathering parameters, gradients and state into lists."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from samplewise.errors import UserError
from samplewise.learners.rules.tensors import Tensors

Group = dict[str, Any]

_DECAYS = ("momentum", "betas", "rho", "gamma", "decay")


class Operands(NamedTuple):
    """The parameters of one group that have a gradient."""

    weights: Tensors
    gradients: Tensors
    moments: list[Tensors]
    """In the order of `Rule.first_moments`."""
    states: list[dict[str, Any]]
    """Each parameter's own state, whose "step" counts this update too."""
    samples: int


class Rule(Optimizer):
    """An optimizer whose update is written once, for lists of tensors. It leaves `.grad` as it is."""

    is_lazy: ClassVar[bool] = False
    """Whether a sparse gradient touches only its own rows. Otherwise it counts as zero elsewhere."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name, setting in defaults.items():
            for value in setting if isinstance(setting, tuple) else [setting]:
                if not (isinstance(value, Real) and 0 <= float(value) < (1 if name in _DECAYS else math.inf)):
                    wanted = "in [0, 1)" if name in _DECAYS else "from 0 up"
                    raise UserError(f"{name}={setting!r} is out of range; give a number {wanted}")
        super().__init__(params, defaults)

    def first_moments(self, group: Group) -> dict[str, float]:
        """Name each per-element state, with the value that it starts from."""
        raise NotImplementedError

    def update(self, group: Group, operands: Operands) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], float] | None = None, *, samples: int = 1) -> float | None:  # type: ignore[override]
        """Make one update from `.grad`. `samples` is the batch's sample count, which only FSAdaGrad reads."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group, samples)
        return loss

    def _step_group(self, group: Group, samples: int) -> None:
        first = self.first_moments(group)
        operands = Operands(Tensors(), Tensors(), [Tensors() for _ in first], [], samples)
        excerpts: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            state = self._counted_state(parameter, first)
            written = [parameter, *(state[name] for name in first)]
            if gradient.is_sparse and self.is_lazy:
                gradient = gradient.coalesce()
                rows, wholes = tuple(gradient.indices()), written
                gradient, written = gradient.values(), [whole[rows] for whole in wholes]
                excerpts += [(whole, rows, part) for whole, part in zip(wholes, written, strict=True)]
            operands.gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
            operands.states.append(state)
            for tensors, tensor in zip([operands.weights, *operands.moments], written, strict=True):
                tensors.append(tensor)
        if operands.weights:
            self.update(group, operands)
        for whole, rows, part in excerpts:
            whole[rows] = part

    def _counted_state(self, parameter: Tensor, first: dict[str, float]) -> dict[str, Any]:
        if parameter.is_complex():
            raise UserError(f"{type(self).__name__} takes no complex parameter; keep it as torch.view_as_real shows it")
        state: dict[str, Any] = self.state[parameter]
        state["step"] = state.get("step", 0) + 1
        for name, value in first.items():
            if name not in state:
                state[name] = torch.full_like(parameter, value)
        return state
