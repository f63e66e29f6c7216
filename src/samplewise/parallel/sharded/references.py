"""What is left of a parameter from before the sharding, for the optimizers, lists and closures that still hold it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.sharded.aliases import is_whole_alias
from samplewise.tensors import map_tensors, placed_like

Slot = tuple[dict[str, Any], str]
"""A module's table of parameters or buffers, and a name in it."""


class _Reference(nn.Parameter):
    """Whatever is done with it is done with the model's parameter, be that sharded or gathered at the time."""

    slot: Slot
    sharded: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        arguments, options = map_tensors(_current, (arguments, options or {}))
        return function(*arguments, **options)


class _Alias(Tensor):
    """Stands for the `.data` of the model's parameter. A part of that lies on other workers, so it has no `slot`."""

    slot: Slot | None
    owner: str

    __torch_function__ = vars(_Reference)["__torch_function__"]


def _current(tensor: Tensor) -> Tensor:
    if type(tensor) is not _Alias:
        return tensor.slot[0][tensor.slot[1]] if type(tensor) is _Reference else tensor
    if tensor.slot is None:
        raise UserError(
            f"this view of {tensor.owner} is from before the sharding, and no longer follows it; "
            "keep the parameter itself, and take the view where it is used, or keep a clone() of its first values"
        )
    values: Tensor = tensor.slot[0][tensor.slot[1]].data
    return values


def hand_over(old: Tensor, new: Tensor, slot: Slot, name: str, aliases: Iterable[Tensor]) -> None:
    """Give `new` the attributes and hooks of `old`, which lets go of its memory and stands for `new` from now on."""
    for alias in aliases:
        if type(alias) is Tensor:  # one may span several parameters. It keeps its memory, which NumPy may be using
            vars(alias).update(slot=slot if is_whole_alias(alias, old) else None, owner=name)
            alias.__class__ = _Alias
    vars(new).update(vars(old) | vars(new))
    torch_private.set_hooks(new, torch_private.hooks_of(old))
    old.data = old.new_empty(0)
    old.__class__ = _Reference
    vars(old).update(slot=slot, sharded=new)


def follow(optimizers: Iterable[Optimizer]) -> None:
    """Put the sharded parameters into the optimizers, also into a group that has been added since."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for place, old in enumerate(group["params"]):
                if type(old) is _Reference:
                    group["params"][place] = new = old.sharded
                    for name, value in optimizer.state.pop(old, {}).items():
                        is_moment = isinstance(value, Tensor) and value.shape == new.shape
                        optimizer.state[new][name] = placed_like(new, value) if is_moment else value
            if group.get("foreach", False) is None and len({*map(_mesh_of, group["params"])}) > 1:
                group["foreach"] = False  # its kernels take one kind of tensor at a time


def _mesh_of(parameter: Tensor) -> object:
    return getattr(parameter, "device_mesh", None)
