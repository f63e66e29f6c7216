"""Tensors that share a parameter's memory, as its `.data` does. Sharding gives the parameter other memory."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samplewise import torch_private
from samplewise.errors import UserError


def find_aliases(parameters: Iterable[Tensor], names: Mapping[Tensor, str]) -> dict[Tensor, list[Tensor]]:
    """Return each parameter's aliases. `names` has the model's weights and buffers, which are refused as aliases."""
    owners = defaultdict(list)
    for parameter in filter(torch_private.shares_storage, parameters):
        owners[parameter.untyped_storage()].append((parameter, _span(parameter)))
    found = defaultdict(list)
    # No tensor knows its aliases. Most models have none, and are spared the search.
    for other in filter(_is_dense, gc.get_objects()) if owners else ():
        span = _span(other)
        for parameter, own in owners.get(other.untyped_storage(), ()):
            if other is parameter or max(span.start, own.start) >= min(span.stop, own.stop):
                continue
            if type(other) is Tensor and other not in names:
                found[parameter].append(other)
            elif parameter.requires_grad and (span == own or (other.is_contiguous() and parameter.is_contiguous())):
                raise UserError(
                    f"{names[parameter]} shares its memory with {names.get(other, 'a weight of another model')}, "
                    "and sharding would part them; give both layers the same nn.Parameter, or give one a clone()"
                )
    return found


def is_whole_alias(alias: Tensor, parameter: Tensor) -> bool:
    """Say whether it is what `.data` or `detach()` gives."""
    own, theirs = ((each.shape, each.stride(), each.storage_offset(), each.dtype) for each in (alias, parameter))
    return own == theirs and not alias.requires_grad


def _is_dense(value: Any) -> bool:
    is_plain = type(value) is Tensor or type(value) is nn.Parameter
    return is_plain and value.layout is torch.strided and not value.is_nested and torch_private.has_storage(value)


def _span(tensor: Tensor) -> range:
    """Return the bytes of its storage from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize * bool(tensor.numel()))
