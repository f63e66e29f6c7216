"""What a run can change about its model besides the values: its tensors' names and shapes, and what is frozen.

A resumed script builds the model as it first was. To tell that from a script that has been edited, a checkpoint
holds both how the run found the model and what has become of it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from samplewise import torch_private
from samplewise.tensors import model_state, named_modules, named_parameters, plain_name


class Structure:
    """The names and shapes that the run found. It repeats on a new model what the run has made of them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._shapes()
        self._first = self._built

    def is_built_as(self, saved: dict[str, Any]) -> bool:
        return bool(self._built == saved["first"])

    def grow_into(self, saved: dict[str, Any], weights: Mapping[str, Any]) -> None:
        """Prune, add, drop and resize tensors until the model can take `weights`. Modules cannot be made here."""
        modules = named_modules(self._model)

        def places(names: Any) -> list[tuple[str, nn.Module, str]]:
            split = ((name, *name.rpartition(".")) for name in names)
            return [(name, modules[owner], leaf) for name, owner, _, leaf in split if owner in modules]

        own = model_state(self._model)
        for name, module, leaf in places(own):
            if name not in weights and f"{name}_orig" in weights and f"{name}_mask" in weights:
                prune.identity(module, leaf)
            elif name not in weights and name.removesuffix("_orig") in weights and prune.is_pruned(module):
                prune.remove(module, leaf.removesuffix("_orig"))
        own = model_state(self._model)
        for name, module, leaf in places({**own, **weights}):
            tensor, values = getattr(module, leaf, None), weights.get(name)
            if tensor is None and name in saved["buffers"] and isinstance(values, Tensor):
                vars(module).pop(leaf, None)
                module.register_buffer(leaf, torch.empty_like(values, device=_device_of(self._model)))
            elif values is None and leaf in torch_private.buffer_table(module):
                setattr(module, leaf, None)
            elif isinstance(tensor, Tensor) and isinstance(values, Tensor) and tensor.shape != values.shape:
                tensor.data = tensor.new_empty(values.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first, "buffers": [plain_name(name) for name, _ in self._model.named_buffers()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first = state["first"]

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(each.shape) for name, each in model_state(self._model).items() if isinstance(each, Tensor)}


class Modes:
    """Which parameters are frozen, and which modules are in eval mode."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved: dict[str, Any] | None = None
        self._first: dict[str, list[str]] | None = None

    def begin(self, *, replayed: bool) -> None:
        """Set them as the run had them, but for those that the script now sets otherwise than it first did.

        After a script has `replayed` the code between earlier calls of `fit`, there is no telling, and the run wins.
        """
        here, saved = self._read(), self._saved
        self._first = saved["first"] if saved and replayed else here
        if saved is None:
            return
        own, first, now = ({kind: set(names) for kind, names in each.items()} for each in (here, *saved.values()))

        def is_set(kind: str, name: str) -> bool:
            return name in (now if replayed or (name in own[kind]) == (name in first[kind]) else own)[kind]

        for name, parameter in named_parameters(self._model).items():
            parameter.requires_grad_(not is_set("frozen", name))
        for name, module in named_modules(self._model).items():
            module.training = not is_set("eval", name)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first or self._read(), "now": self._read()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = {"first": state["first"], "now": state["now"]}

    def _read(self) -> dict[str, list[str]]:
        return {
            "frozen": [name for name, each in named_parameters(self._model).items() if not each.requires_grad],
            "eval": [name for name, each in named_modules(self._model).items() if not each.training],
        }


def _device_of(model: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in model.parameters()), None)
