"""Parameters whose values stay in their files until a trainer knows which piece of them this worker needs."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from samplewise import tensors
from samplewise.parallel.sharded.first_weights import replace_values
from samplewise.tensors import Box, box_at, loaded, unread

_SOURCE = "samplewise_source"


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and _SOURCE in vars(tensor)


def postpone(parameter: Tensor, source: Tensor) -> None:
    """Until it is read, the parameter is NaN and takes no memory. It is on the CPU, so that adapters get values."""
    if parameter.is_meta:
        replace_values(parameter, torch.full((), math.nan, dtype=parameter.dtype, device="cpu").expand(parameter.shape))
    vars(parameter).update({_SOURCE: source, "__deepcopy__": partial(_copy, parameter)})


def source_of(parameter: Tensor) -> Tensor:
    """Return its values, `unread`, in its own type."""
    source, dtype = vars(parameter)[_SOURCE], parameter.dtype

    def read(box: Box) -> Tensor:
        return loaded(source, box).to(dtype, copy=True)

    return unread(parameter.shape, dtype, read)


def take_source(parameter: Tensor) -> Tensor:
    """Return `source_of` a parameter, which from now on is an ordinary one."""
    source = source_of(parameter)
    del vars(parameter)[_SOURCE], vars(parameter)["__deepcopy__"]
    return source


def whole(tensor: Tensor, rows: int | None = None) -> Tensor:
    """Return all values of a tensor, or its first `rows`, also if it is sharded or `load_weights` has left it unread.

    For a sharded one, all workers call this.
    """
    if not is_pending(tensor):
        values = tensors.whole(tensor.detach())
        return values if rows is None else values[:rows]
    shape = tensor.shape if rows is None else (min(rows, len(tensor)), *tensor.shape[1:])
    return loaded(source_of(tensor), box_at(shape, (), 0))


def _copy(parameter: Tensor, memo: object) -> Tensor:
    copy = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    postpone(copy, vars(parameter)[_SOURCE])
    return copy
