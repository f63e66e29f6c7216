"""First values for tensors that were built on the meta device, made for one unit at a time."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samplewise import seeds, torch_private
from samplewise.errors import UserError
from samplewise.parallel.scratch import temporary
from samplewise.tensors import local

_UNSET = 0xFF
"""Every byte of a tensor that nothing has initialised. As a float it is NaN."""


class _Reset(NamedTuple):
    name: str
    """That of its module, which chooses its seed."""
    call: Callable[[], object]


class Initialisers:
    """What initialises each module, in the order of a constructor: after its children."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._resets: list[_Reset] = []
        self._reaching: dict[Tensor, list[int]] = defaultdict(list)
        """The resets of the modules that hold a tensor, and of those around them."""
        self._visit(model, "", None, {})

    @contextmanager
    def drawn(self, tensors: Sequence[Tensor], seed: int) -> Iterator[None]:
        """Inside, these tensors have values. The model's others are on the meta device, where nothing reaches them."""
        for tensor in tensors:
            fresh = temporary(tensor.shape, tensor.dtype, self._device)
            _bytes(fresh).fill_(_UNSET)
            replace_values(tensor, fresh)
        del fresh
        with seeds.preserved(self._device), torch.no_grad():
            for place in sorted({place for tensor in tensors for place in self._reaching[tensor]}):
                seeds.reseed(seeds.derive(seed, zlib.crc32(self._resets[place].name.encode())), self._device)
                self._resets[place].call()
        yield
        for tensor in tensors:
            replace_values(tensor, torch.empty_like(tensor, device="meta"))

    def _visit(self, module: nn.Module, name: str, init_weights: Any, adapters: dict[str, Any]) -> list[Tensor]:
        init_weights = getattr(module, "_init_weights", init_weights)  # a transformers model has one for all layers
        adapters = getattr(module, "peft_config", adapters)
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        for child_name, child in module.named_children():
            tensors += self._visit(child, f"{name}.{child_name}", init_weights, adapters)
        calls = [torch_private.parameter_reset(module), init_weights and partial(init_weights, module)]
        if hasattr(module, "reset_lora_parameters") and hasattr(module, "r"):
            calls.append(partial(_reset_lora, module, adapters))
        for call in filter(None, calls):
            for tensor in tensors:
                self._reaching[tensor].append(len(self._resets))
            self._resets.append(_Reset(name, call))
        return tensors


def _reset_lora(layer: Any, configs: dict[str, Any]) -> None:
    """Its two matrices are plain linear layers, which would both start at random."""
    for adapter in layer.r:
        way = configs[adapter].init_lora_weights if adapter in configs else True
        if way not in (True, False, "gaussian"):
            raise UserError(f"init_lora_weights={way!r} needs the base's values; do not build it on the meta device")
        layer.reset_lora_parameters(adapter, way)


def is_unset(tensor: Tensor) -> bool:
    own = local(tensor).detach()
    return own.numel() > 0 and own.is_contiguous() and bool((_bytes(own) == _UNSET).all())


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """Let this very object hold other values, so that optimizers, ties, hooks and the user's references stay right."""
    if isinstance(tensor, nn.Parameter) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    attributes, hooks = vars(tensor) | vars(values), torch_private.hooks_of(tensor)
    torch.utils.swap_tensors(tensor, values)
    torch_private.set_hooks(tensor, hooks)
    vars(tensor).update(attributes)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
