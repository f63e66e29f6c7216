"""Putting the stand-ins in place for one pass. Outside it, the model is as its owner made it."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from samplewise.errors import require
from samplewise.integrations.huggingface.lean.adapters import lean_lora, lean_tokens
from samplewise.integrations.huggingface.lean.modules import Forward, changed
from samplewise.integrations.huggingface.lean.norms import is_rms_norm, lean_norm
from samplewise.integrations.huggingface.lean.packing import packed_layers

_REPEATS = "_gradient_checkpointing_func"


class LeanLayers:
    """The layers of a model that may have a stand-in, if their state at the time allows one."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._makers: dict[nn.Module, Callable[[Any], Forward | None]] = {}
        self._blocks: list[nn.Module] = []
        block, kinds = require("transformers", extra="huggingface").GradientCheckpointingLayer, {}
        if peft := sys.modules.get("peft"):
            kinds = {peft.tuners.lora.Linear: lean_lora, peft.tuners.trainable_tokens.TrainableTokensLayer: lean_tokens}
        for module in modules:
            if isinstance(module, block):
                self._blocks.append(module)
            elif "forward" not in vars(module) and (type(module) in kinds or is_rms_norm(module)):
                self._makers[module] = kinds.get(type(module), lean_norm)

    def used(self, model: nn.Module) -> AbstractContextManager[None]:
        """Inside, neither the layers nor autocast may be changed."""
        changes = [] if self._is_sharded(model) else self._stand_ins(self._makers, in_both_passes=False)
        repeated = [block for block in self._blocks if changes and _REPEATS in vars(block)]
        changes += [(block, _REPEATS, partial(self._checkpoint, vars(block)[_REPEATS], block)) for block in repeated]
        return changed(changes)

    def packed(self, model: nn.Module, rows: int) -> AbstractContextManager[None]:
        stand_ins = {} if self._is_sharded(model) else packed_layers(model, rows)
        return changed([(layer, "forward", forward) for layer, forward in stand_ins.items()])

    def _is_sharded(self, model: nn.Module) -> bool:
        """Whether its weights are at hand would depend on the passes before, and so on the number of workers."""
        return any(hasattr(each, "unshard") for each in (model, *self._blocks))

    def _stand_ins(self, layers: Iterable[nn.Module], *, in_both_passes: bool) -> list[tuple[nn.Module, str, Any]]:
        made = {layer: self._makers[layer](layer) for layer in layers if layer in self._makers}
        return [
            (layer, "forward", partial(_either, lean, layer, in_both_passes)) for layer, lean in made.items() if lean
        ]

    def _checkpoint(self, stock: Any, block: nn.Module, function: Any, *arguments: Any, **options: Any) -> Any:
        """The backward pass calls the block again, and must find the same layers."""

        def leanly(*given: Any) -> Any:
            with changed(self._stand_ins(block.modules(), in_both_passes=True)):
                return function(*given)

        return stock(leanly, *arguments, **options)


def _either(lean: Forward, layer: nn.Module, in_both_passes: bool, /, *arguments: Any, **options: Any) -> Any:
    if options or len(arguments) != 1 or (not in_both_passes and torch.is_grad_enabled() and _is_checkpointed()):
        return type(layer).forward(layer, *arguments, **options)
    return lean(*arguments)


def _is_checkpointed() -> bool:
    """Activation checkpointing hooks the saved tensors, and expects the same ones when it calls the layer again."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
