"""First values for a model that was built on the meta device, made one unit at a time."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from samplewise import seeds, torch_private
from samplewise.parallel.scratch import temporary
from samplewise.tensors import local

_UNSET = 0xFF
"""Every byte of a tensor that nothing has initialised. As a float it is NaN."""


def initialise(model: nn.Module, tensors: Sequence[Tensor], seed: int, device: torch.device) -> None:
    """Give these tensors memory and values. The model's others are on the meta device, where nothing reaches them."""
    for tensor in tensors:
        fresh = temporary(tensor.shape, tensor.dtype, device)
        _bytes(fresh).fill_(_UNSET)
        replace_values(tensor, fresh)
    with seeds.preserved(device), torch.no_grad():
        for name, reset in _resets(model, "", set(tensors), None):
            seeds.reseed(seeds.derive(seed, zlib.crc32(name.encode())), device)
            reset()


def is_unset(tensor: Tensor) -> bool:
    own = local(tensor).detach()
    return own.numel() > 0 and own.is_contiguous() and bool((_bytes(own) == _UNSET).all())


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """Let this very object hold other values, so that optimizers, ties and the user's references stay right."""
    if isinstance(tensor, nn.Parameter) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    attributes = vars(tensor) | vars(values)
    torch.utils.swap_tensors(tensor, values)
    vars(tensor).update(attributes)


def _resets(
    module: nn.Module, name: str, wanted: set[Tensor], init_weights: Callable[[nn.Module], object] | None
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield what initialises each module that holds a wanted tensor, after its children, as a constructor does."""
    if wanted.isdisjoint(module.parameters()) and wanted.isdisjoint(module.buffers()):
        return
    init_weights = getattr(module, "_init_weights", init_weights)  # a transformers model has one for all its layers
    for child_name, child in module.named_children():
        yield from _resets(child, f"{name}.{child_name}", wanted, init_weights)
    if reset := torch_private.parameter_reset(module):
        yield name, reset
    if init_weights is not None:
        yield name, partial(init_weights, module)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
