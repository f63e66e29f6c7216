"""Putting the stand-ins in place for one pass. Outside it, the model is as its owner made it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from samplewise.errors import require
from samplewise.integrations.huggingface.lean.adapters import lean_lora, lean_tokens
from samplewise.integrations.huggingface.lean.modules import Forward, Repeats, changed, is_checkpointed
from samplewise.integrations.huggingface.lean.norms import is_rms_norm, lean_norm
from samplewise.integrations.huggingface.lean.packing import packed_layers


class LeanLayers:
    """The layers of a model that may have a stand-in, if their state at the time allows one."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        modules = list(modules)
        kinds: dict[type, Callable[[Any], Forward | None]] = {
            require("transformers.activations", extra="huggingface").NewGELUActivation: _lean_gelu
        }
        if peft := sys.modules.get("peft"):
            kinds |= {
                peft.tuners.lora.Linear: lean_lora,
                peft.tuners.trainable_tokens.TrainableTokensLayer: lean_tokens,
            }
        self.repeats = Repeats(modules)
        self._makers: dict[nn.Module, Callable[[Any], Forward | None]] = {
            module: kinds.get(type(module), lean_norm)
            for module in modules
            if "forward" not in vars(module) and (type(module) in kinds or is_rms_norm(module))
        }

    @contextmanager
    def used(self, model: nn.Module) -> Iterator[None]:
        """Inside, neither the layers nor autocast may be changed."""
        if self.is_sharded(model):
            yield
            return
        with self._in_place(self._makers, in_both_passes=False), self.repeats.inside(self._in_block):
            yield

    def packed(self, model: nn.Module, rows: int) -> AbstractContextManager[None]:
        stand_ins = {} if self.is_sharded(model) else packed_layers(model, rows)
        return changed([(layer, "forward", forward) for layer, forward in stand_ins.items()])

    def is_sharded(self, model: nn.Module) -> bool:
        """Whether its weights are at hand would depend on the passes before, and so on the number of workers."""
        return any(hasattr(each, "unshard") for each in (model, *self.repeats.blocks))

    def _in_block(self, block: nn.Module) -> AbstractContextManager[None]:
        return self._in_place(block.modules(), in_both_passes=True)

    def _in_place(self, layers: Iterable[nn.Module], *, in_both_passes: bool) -> AbstractContextManager[None]:
        made = {layer: self._makers[layer](layer) for layer in layers if layer in self._makers}
        return changed(
            [(layer, "forward", partial(_either, lean, layer, in_both_passes)) for layer, lean in made.items() if lean]
        )


def _lean_gelu(_: nn.Module) -> Forward:
    """GPT-2's is written out as eight operations."""
    return partial(F.gelu, approximate="tanh")


def _either(lean: Forward, layer: nn.Module, in_both_passes: bool, /, *arguments: Any, **options: Any) -> Any:
    if options or len(arguments) != 1 or (not in_both_passes and torch.is_grad_enabled() and is_checkpointed()):
        return type(layer).forward(layer, *arguments, **options)
    return lean(*arguments)
