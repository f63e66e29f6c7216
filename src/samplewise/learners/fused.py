"""The fast path: a stock optimizer's update as one kernel call, on the optimizer's own state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from samplewise import torch_private

Group = dict[str, Any]
_is_sparse = attrgetter("is_sparse")


@dataclass
class _Bound:
    """A group's state in the form that the kernel takes. It holds while the same parameters have gradients."""

    key: tuple[Any, ...]
    parameters: list[Tensor]
    scale: Tensor
    moments: list[list[Tensor]] = field(default_factory=list)
    steps: list[Tensor] = field(default_factory=list)
    all_steps: Tensor | None = None
    scale_on_host: Any = None
    """On the CPU, `scale` as an array, which is faster to set."""
    ones: Any = None
    """Adding a tensor of the same shape is several times faster than adding the number."""
    is_first_step: bool = False


class FusedStep:
    """Stands in for `optimizer.step()` of SGD, Adam, AdamW and Adagrad, whenever it can do the same."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._kind: Any = type(optimizer)
        self._rule = _RULES.get(self._kind)
        self._bound: list[_Bound | None] = []
        self._state: object = None
        self._last: list[tuple[Group, _Bound]] = []
        self._last_strides: list[tuple[int, ...]] | None = None

    def forget(self) -> None:
        """Read the optimizer's state afresh at the next step."""
        self._state = None

    def __call__(self, factor: float, *, probing: bool = False) -> bool:
        """Step on `factor` times each `.grad`. Return False, with nothing changed, if this path cannot."""
        optimizer, self._last = self._optimizer, []
        if self._rule is None or "step" in vars(optimizer) or torch_private.has_step_hooks(optimizer):
            return False
        if optimizer.state is not self._state or len(self._bound) != len(optimizer.param_groups):
            self._state, self._bound = optimizer.state, [None] * len(optimizer.param_groups)
        work = []
        for index, group in enumerate(optimizer.param_groups):
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            gradients = [parameter.grad for parameter in parameters]
            if any(map(_is_sparse, gradients)) or [*map(Tensor.stride, gradients)] != [*map(Tensor.stride, parameters)]:
                if not _match_layouts(parameters):
                    self.forget()
                    return False
                gradients = [parameter.grad for parameter in parameters]
            names = _moment_names(group)
            # Users may clear or replace the state, which shows in the first parameter's tensors.
            key = (*map(id, parameters), *names, *map(id, optimizer.state[parameters[0]].values()))
            bound = self._bound[index]
            if bound is not None and bound.key != key:
                bound = None
            if bound is None and not self._serves(group, parameters, probing):
                self.forget()
                return False
            work.append((index, group, parameters, gradients, bound))
        for index, group, parameters, _, bound in work:
            if bound is None:
                bound = self._bound[index] = self._bind(group, parameters)
            self._last.append((group, bound))
        self.repeat([gradient for *_, gradients, _ in work for gradient in gradients], factor)
        return True

    def can_repeat(self) -> bool:
        """Say whether the last call took this path. `fits_again` then compares with that call."""
        self._last_strides = [parameter.stride() for _, bound in self._last for parameter in bound.parameters]
        return bool(self._last)

    def fits_again(self, gradients: list[Any]) -> bool:
        try:
            return [*map(Tensor.stride, gradients)] == self._last_strides and not any(map(_is_sparse, gradients))
        except TypeError:  # a parameter has no gradient
            return False

    def repeat(self, gradients: list[Tensor], factor: float) -> None:
        """Step the parameters of the last call, without its checks."""
        assert self._rule is not None
        start = 0
        for group, bound in self._last:
            own = gradients[start : (start := start + len(bound.parameters))]
            if bound.all_steps is not None:
                bound.all_steps.add_(bound.ones)
            self._rule(group, bound, own, _kernel_scale(bound, own, factor))

    def _serves(self, group: Group, parameters: list[Tensor], probing: bool) -> bool:
        first = parameters[0]
        states = [self._optimizer.state[parameter] for parameter in parameters]
        return (
            group.get("fused") is not False
            and not group.get("differentiable")
            and not group.get("capturable")
            and not any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ())))
            and first.dtype in (torch.float32, torch.float64)
            and all(_is_plain(p) and (p.dtype, p.device) == (first.dtype, first.device) for p in parameters)
            and not any(isinstance(v, Tensor) and v.is_sparse for state in states for v in state.values())
            # SGD's first step differs from the later ones, and the kernel takes one flag for all.
            and len({state.get("momentum_buffer") is None for state in states}) == 1
            and (probing or _kernel_agrees(self._kind, first.device, first.dtype))
        )

    def _bind(self, group: Group, parameters: list[Tensor]) -> _Bound:
        states = [self._optimizer.state[parameter] for parameter in parameters]
        device, names = parameters[0].device, _moment_names(group)
        bound = _Bound((), parameters, torch.ones((), dtype=torch.float32, device=device))
        bound.scale_on_host = bound.scale.numpy() if device.type == "cpu" else None
        bound.is_first_step = states[0].get("momentum_buffer") is None
        if "momentum" not in group:
            # Views of one tensor, so that counting a step is one addition.
            counts = [float(state.get("step", 0)) for state in states]
            bound.all_steps = torch.tensor(counts, dtype=torch.float32).to(device, non_blocking=True)
            bound.steps, bound.ones = list(bound.all_steps.unbind()), torch.ones_like(bound.all_steps)
            for state, step in zip(states, bound.steps, strict=True):
                state["step"] = step
        for name in names:
            for state, parameter in zip(states, parameters, strict=True):
                if state.get(name) is None:
                    state[name] = torch.full_like(parameter, group.get("initial_accumulator_value", 0))
                elif state[name].stride() != parameter.stride():
                    # The kernel walks raw memory, and a checkpoint does not keep channels-last.
                    state[name] = torch.empty_like(parameter).copy_(state[name])
            bound.moments.append([state[name] for state in states])
        bound.key = (*map(id, parameters), *names, *map(id, states[0].values()))
        return bound


def _is_plain(parameter: Tensor) -> bool:
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return dense and type(parameter) in (Tensor, torch.nn.Parameter)


def _match_layouts(parameters: list[Tensor]) -> bool:
    for parameter in parameters:
        assert parameter.grad is not None
        if parameter.grad.is_sparse:
            return False
        if parameter.grad.stride() != parameter.stride():
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    return True


def _moment_names(group: Group) -> tuple[str, ...]:
    if "betas" in group:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
    if "momentum" in group:
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("sum",)


def _kernel_scale(bound: _Bound, gradients: list[Tensor], factor: float) -> Tensor | None:
    """Return the divisor that the kernel applies as it reads, which saves a pass over the gradients."""
    if factor == 1:
        return None
    if gradients[0].dtype is torch.float64 or not 1e-30 < factor < 1e30:  # the divisor is a float32
        torch_private.multiply_(gradients, factor)
        return None
    if bound.scale_on_host is None:
        return bound.scale.fill_(1 / factor)
    bound.scale_on_host[()] = 1 / factor
    return bound.scale


def _kernel(name: str) -> Callable[..., None]:
    kernel = torch_private.fused_kernel(name)
    if kernel is None:
        raise NotImplementedError(f"this torch has no fused {name}")
    return kernel


def _sgd(group: Group, bound: _Bound, gradients: list[Tensor], scale: Tensor | None) -> None:
    _kernel("sgd")(
        bound.parameters,
        gradients,
        bound.moments[0] if bound.moments else [],
        lr=group["lr"],
        momentum=group["momentum"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
        is_first_step=bound.is_first_step and bool(bound.moments),
        grad_scale=scale,
    )
    bound.is_first_step = False


def _adam(group: Group, bound: _Bound, gradients: list[Tensor], scale: Tensor | None) -> None:
    _kernel("adamw" if group["decoupled_weight_decay"] else "adam")(
        bound.parameters,
        gradients,
        bound.moments[0],
        bound.moments[1],
        bound.moments[2] if group["amsgrad"] else [],
        bound.steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
        grad_scale=scale,
    )


def _adagrad(group: Group, bound: _Bound, gradients: list[Tensor], scale: Tensor | None) -> None:
    _kernel("adagrad")(
        bound.parameters,
        gradients,
        bound.moments[0],
        bound.steps,
        lr=group["lr"],
        lr_decay=group["lr_decay"],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
        grad_scale=scale,
    )


_RULES: dict[type[Optimizer], Callable[[Group, _Bound, list[Tensor], Tensor | None], None]] = {
    SGD: _sgd,
    Adam: _adam,
    AdamW: _adam,
    Adagrad: _adagrad,
}


@functools.cache
def _kernel_agrees(kind: Callable[..., Optimizer], device: torch.device, dtype: torch.dtype) -> bool:
    """Try the kernel against the stock optimizer once, since torch may drop or change a private call."""
    stock, fused = (torch.linspace(-1, 1, 37, dtype=dtype, device=device) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.1} | ({"momentum": 0.9} if kind is SGD else {})
    reference, candidate = kind([stock], **settings), FusedStep(kind([fused], **settings))
    try:
        for _ in range(2):
            stock.grad, fused.grad = stock.cos() / 4, fused.cos()
            reference.step()
            candidate(1 / 4, probing=True)
    except (RuntimeError, TypeError, KeyError):
        return False
    return torch.allclose(stock, fused, atol=1e-5)
