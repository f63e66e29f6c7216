"""The fast path: a stock optimizer's update as one kernel call, on the optimizer's own state."""

import functools
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from samplewise import torch_private
from samplewise.tensors import Number, is_sharded, local

Group = dict[str, Any]


class _Bound:
    """A group's state in the form that the kernel takes. It holds while the same parameters have gradients."""

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self.group = group
        self.parameters = parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        self._idle = [parameter for parameter in group["params"] if parameter.grad is None]
        self._is_sharded = any(map(is_sharded, parameters))
        self.weights = [*map(local, parameters)]
        """What this worker holds of the parameters. The gradients and moments match them."""
        self._layout = _layout(self.weights)
        self.gradients: list[Tensor] = []
        self.moments: list[list[Tensor]] = []
        self.steps: list[Tensor] = []
        self._counts: Any = ()
        if parameters:
            self._take([optimizer.state[parameter] for parameter in parameters])
        self._fingerprint = self.fingerprint(optimizer)

    def fits(self) -> bool:
        """Take the gradients. Say whether they are laid out as the parameters were, since the kernel walks memory."""
        self.gradients = [*map(_grad, self.parameters)]
        if self._is_sharded:
            self.gradients = [*map(local, self.gradients)]
        if self._idle and any(parameter.grad is not None for parameter in self._idle):
            return False
        try:
            return _layout(self.gradients) == self._layout
        except (TypeError, RuntimeError):  # one is None, or has no strides
            return False

    def count_step(self, skip: Tensor | None) -> None:
        if skip is None:
            for place in range(len(self._counts)):
                self._counts[place] += 1
        elif self.steps:
            self._all_counts += 1 - skip

    def has_other_moments(self) -> bool:
        """The learner sets SGD's momentum just before each step, and there is a buffer only while that is not zero."""
        return bool(self.parameters) and len(self.moments) != len(_moment_names(self.group))

    def is_current(self, optimizer: Optimizer, group: Group) -> bool:
        return group is self.group and self.fingerprint(optimizer) == self._fingerprint

    def fingerprint(self, optimizer: Optimizer) -> tuple[Any, ...]:
        """Return something that changes with all that a user can do to a group, but to write into its tensors."""
        states = [optimizer.state.get(parameter, {}) for parameter in self.parameters]
        tensors = [*map(local, self.parameters), *chain(*self.moments)]
        return (
            [*map(id, chain(self.group["params"], *map(dict.values, states)))],
            [*map(Tensor.data_ptr, tensors)],
            _layout(tensors),
            _moment_names(self.group),
            _has_plain_options(self.group),
        )

    def _take(self, states: list[dict[str, Any]]) -> None:
        device = self.parameters[0].device
        self.scale = torch.ones((), dtype=torch.float32, device=device)
        self.scale_on_host: Any = self.scale.numpy().data if device.type == "cpu" else None
        self.is_first_step = states[0].get("momentum_buffer") is None
        if "momentum" not in self.group:
            # Views of one tensor, so that counting a step is one kernel, or on the CPU a write to plain memory.
            known = (torch.as_tensor(state.get("step", 0), dtype=torch.float32).reshape(()) for state in states)
            self._all_counts = counts = torch.stack([each.to(device, non_blocking=True) for each in known])
            self.steps, self._counts = list(counts.unbind()), counts.numpy().data if counts.is_cpu else [counts]
            for state, step in zip(states, self.steps, strict=True):
                state["step"] = step
        for name in _moment_names(self.group):
            for state, parameter in zip(states, self.parameters, strict=True):
                if state.get(name) is None:
                    state[name] = torch.full_like(parameter, self.group.get("initial_accumulator_value", 0))
                elif state[name].stride() != parameter.stride():
                    state[name] = torch.empty_like(parameter).copy_(state[name])
            self.moments.append([local(state[name]) for state in states])


class FusedStep:
    """Stands in for `optimizer.step()` of SGD, Adam, AdamW and Adagrad, whenever it can do the same."""

    def __init__(self, optimizer: Optimizer, *, steps_scheduler: bool = False, probing: bool = False) -> None:
        self._optimizer, self._steps_scheduler, self._probing = optimizer, steps_scheduler, probing
        self._kind: Any = type(optimizer)
        self._rule = _RULES.get(self._kind)
        self._bound: list[_Bound] = []
        self._fits = False

    def switch_off(self) -> None:
        self._rule = None

    def recheck(self) -> None:
        optimizer = self._optimizer
        pairs = zip(self._bound, optimizer.param_groups, strict=False)
        if self._is_watched() or not all(bound.is_current(optimizer, group) for bound, group in pairs):
            self._bound = []

    def gradients(self) -> list[Tensor] | None:
        """Return the gradients if they are like the last step's. The next step then takes them unchecked."""
        self._fits = len(self._bound) == len(self._optimizer.param_groups) and all(map(_Bound.fits, self._bound))
        if self._fits and len(self._bound) == 1:
            return self._bound[0].gradients
        return [*chain.from_iterable(map(_gradients, self._bound))] if self._fits else None

    def can_skip(self, device: torch.device) -> bool:
        """Say whether this path takes the gradients that there are now, and can leave it to the device to skip them."""
        # SGD's first step has no dampening, and the host would not know which step is the first.
        is_dampened = any(group.get("dampening") for group in self._optimizer.param_groups)
        if self._rule is None or is_dampened or not (self._fits or self._bind()):
            return False
        return all(bound.weights[0].device == device for bound in self._bound if bound.weights)

    def __call__(self, factor: Number, *, has_new_gradients: bool = False, skip: Tensor | None = None) -> bool:
        """Step on `factor` times each `.grad`, unless `skip` is 1. Return False, with nothing changed, if it cannot."""
        if self._kind is SGD and any(map(_Bound.has_other_moments, self._bound)):
            self._bound, self._fits = [], False
        if self._rule is None or ((has_new_gradients or not self._fits) and not self._bind()):
            return False
        for bound in self._bound:
            if bound.parameters:
                bound.count_step(skip)
                (name, state, options), group = self._rule(bound.group, bound), bound.group
                options["lr"], options["weight_decay"] = group["lr"], group["weight_decay"]
                options["maximize"], options["grad_scale"] = group["maximize"], _kernel_scale(bound, factor)
                if skip is not None:
                    options["found_inf"] = skip
                torch_private.fused_kernel(name)(bound.weights, bound.gradients, *state, **options)
            bound.gradients = []  # or they would outlive the next forward pass
        self._fits = False
        return True

    def _bind(self) -> bool:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if self._is_watched() or not all(map(_match_layouts, groups)):
            self._bound = []
        elif self.gradients() is None:
            self._bound = [_Bound(optimizer, group) for group in groups] if all(map(self._serves, groups)) else []
        return self.gradients() is not None

    def _is_watched(self) -> bool:
        step = vars(self._optimizer).get("step")
        is_patched = step is not None and not (self._steps_scheduler and torch_private.is_scheduler_wrapper(step))
        return is_patched or torch_private.has_step_hooks(self._optimizer)

    def _serves(self, group: Group) -> bool:
        if not (parameters := [parameter for parameter in group["params"] if parameter.grad is not None]):
            return True
        first, states = parameters[0], [self._optimizer.state[parameter] for parameter in parameters]
        return (
            _has_plain_options(group)
            and first.dtype in (torch.float32, torch.float64)
            and all(_is_plain(p) and (p.dtype, p.device) == (first.dtype, first.device) for p in parameters)
            and all(
                state.get(name) is None or _is_like(state[name], parameter)
                for parameter, state in zip(parameters, states, strict=True)
                for name in _moment_names(group)
            )
            # SGD's first step differs from the later ones, and the kernel takes one flag for all.
            and len({state.get("momentum_buffer") is None for state in states}) == 1
            and (self._probing or _kernel_agrees(self._kind, first.device, first.dtype))
        )


_grad, _gradients = attrgetter("grad"), attrgetter("gradients")


def _layout(tensors: list[Tensor]) -> list[Any]:
    return [*map(Tensor.stride, tensors), *map(Tensor.numel, tensors)]


def _has_plain_options(group: Group) -> bool:
    is_special = group.get("fused") is False or group.get("differentiable") or group.get("capturable")
    return not (is_special or any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))))


def _is_like(moment: Tensor, parameter: Tensor) -> bool:
    return all(getattr(moment, trait) == getattr(parameter, trait) for trait in ("layout", "shape", "dtype", "device"))


def _is_plain(parameter: Tensor) -> bool:
    parameter = local(parameter)
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return dense and type(parameter) in (Tensor, torch.nn.Parameter)


def _match_layouts(group: Group) -> bool:
    for parameter in group["params"]:
        if parameter.grad is not None:
            if parameter.grad.layout is not torch.strided or parameter.grad.shape != parameter.shape:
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


def _kernel_scale(bound: _Bound, factor: Number) -> Tensor | None:
    """Return the divisor that the kernel applies as it reads, which saves a pass over the gradients."""
    if type(factor) is not float and isinstance(factor, Tensor):
        if bound.gradients[0].dtype is not torch.float64:
            return factor.reciprocal().float()
        torch_private.multiply_(bound.gradients, factor)
        return None
    if factor == 1:
        return None
    if bound.gradients[0].dtype is torch.float64 or not 1e-30 < factor < 1e30:  # the divisor is a float32
        torch_private.multiply_(bound.gradients, factor)
        return None
    if bound.scale_on_host is None:
        return bound.scale.fill_(1 / factor)
    bound.scale_on_host[()] = 1 / factor
    return bound.scale


def _sgd(group: Group, bound: _Bound) -> tuple[str, list[list[Tensor]], dict[str, Any]]:
    is_first_step, bound.is_first_step = bound.is_first_step and bool(bound.moments), False
    options = {name: group[name] for name in ("momentum", "dampening", "nesterov")}
    return "sgd", bound.moments or [[]], options | {"is_first_step": is_first_step}


def _adam(group: Group, bound: _Bound) -> tuple[str, list[list[Tensor]], dict[str, Any]]:
    (beta1, beta2), amsgrad = group["betas"], group["amsgrad"]
    state = [*bound.moments, bound.steps] if amsgrad else [*bound.moments, [], bound.steps]
    options = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "amsgrad": amsgrad}
    return "adamw" if group["decoupled_weight_decay"] else "adam", state, options


def _adagrad(group: Group, bound: _Bound) -> tuple[str, list[list[Tensor]], dict[str, Any]]:
    return "adagrad", [*bound.moments, bound.steps], {"lr_decay": group["lr_decay"], "eps": group["eps"]}


_RULES = {SGD: _sgd, Adam: _adam, AdamW: _adam, Adagrad: _adagrad}
"""Each returns its kernel's name, the state that it takes, and its own options."""


@functools.cache
def _kernel_agrees(kind: Callable[..., Optimizer], device: torch.device, dtype: torch.dtype) -> bool:
    """Try the kernel against the stock optimizer once, since torch may drop or change a private call."""
    stock, fused = (torch.linspace(-1, 1, 37, dtype=dtype, device=device) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.1} | ({"momentum": 0.9} if kind is SGD else {})
    reference, candidate = kind([stock], **settings), FusedStep(kind([fused], **settings), probing=True)
    try:
        for _ in range(2):
            stock.grad, fused.grad = stock.cos() / 4, fused.cos()
            reference.step()
            candidate(1 / 4)
    except (RuntimeError, TypeError, KeyError):
        return False
    return torch.allclose(stock, fused, atol=1e-5)
