"""float32 master copies of 16-bit weights.

bfloat16 rounds away any change below 0.4% of a weight, and that is most of what fine-tuning does. So the optimizer
steps on a float32 copy, and the weight is rounded from that. Between steps the copy lies in the optimizer's state,
with which it is saved, sharded and restored.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samplewise.tensors import is_sharded, local

_KEY = "float32_copy"
_NARROW = (torch.bfloat16, torch.float16)
_SIGNS_OF_OWN_CURE = ("stochastic", "kahan", "master")


class Masters:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        options = {**vars(optimizer), **optimizer.defaults}
        self._has_own_cure = any(
            value is True and any(sign in name for sign in _SIGNS_OF_OWN_CURE) for name, value in options.items()
        )
        self._narrow: list[tuple[list[Tensor], int, Tensor]] = []
        """Each 16-bit weight, after the list of its group and its place there."""
        self._swapped: list[tuple[list[Tensor], int, Tensor]] = []
        self.refresh()

    def __bool__(self) -> bool:
        return bool(self._narrow)

    def refresh(self) -> None:
        groups = () if self._has_own_cure else self._optimizer.param_groups
        self._narrow = [
            (group["params"], place, weight)
            for group in groups
            for place, weight in enumerate(group["params"])
            if weight.dtype in _NARROW and (type(weight) is nn.Parameter or is_sharded(weight))
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the optimizer has the masters for its parameters, with the weights' gradients."""
        if self._swapped:
            yield
            return
        self._swap_in()
        try:
            yield
        finally:
            self._swap_out()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Undo `in_place` for a while, as a closure needs that computes the loss again."""
        self._swap_out()
        try:
            yield
        finally:
            self._swap_in()

    @torch.no_grad()
    def _swap_in(self) -> None:
        states = self._optimizer.state
        for group, place, weight in self._narrow:
            if weight.grad is None and _KEY not in states.get(weight, ()):
                continue  # a frozen weight costs nothing
            state = states.pop(weight, {})
            if (master := state.pop(_KEY, None)) is None or master.shape != weight.shape:
                master = weight.detach().float()
                state |= {name: each.float() for name, each in state.items() if getattr(each, "dtype", 0) in _NARROW}
            else:  # where someone else has changed the weight, that counts
                ours, theirs = local(master), local(weight)
                torch.where(ours.to(theirs.dtype) == theirs, ours, theirs, out=ours)
            master.requires_grad_(weight.requires_grad).grad = None if weight.grad is None else weight.grad.float()
            group[place], states[master] = master, state
            self._swapped.append((group, place, weight))

    @torch.no_grad()
    def _swap_out(self) -> None:
        states, swapped, self._swapped = self._optimizer.state, self._swapped, []
        for group, place, weight in swapped:
            master, group[place] = group[place], weight
            master.requires_grad_(False).grad = None
            weight.copy_(master)
            states[weight] = states.pop(master, {}) | {_KEY: master}
