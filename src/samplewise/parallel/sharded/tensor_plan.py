"""Tensor parallelism: which layers are cut by columns, and which by rows."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from samplewise.errors import UserError
from samplewise.tensors import named_modules

_SUMS_GRADIENTS = "replicated_with_grad_allreduce"
"""A layer that stays whole, and that each worker applies to its own attention heads."""


def parallelize(model: nn.Module, plan: Mapping[str, Any] | None, mesh: Any) -> list[nn.Module]:
    """Return the layers whose gradients have to be summed over the tensor axis."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    summed = []
    for name, layer, style in _planned(model, plan, mesh.size()):
        if not isinstance(style, str):
            parallelize_module(layer, mesh, copy.copy(style))
        elif style == _SUMS_GRADIENTS:
            summed.append(layer)
        elif style in styles:
            for part in _linear_parts(name, layer, style, mesh.size()):
                parallelize_module(part, mesh, styles[style]())
        else:
            raise UserError(
                f"{name} is planned as {style!r}, which tensor parallelism cannot do here; leave that out, or give "
                "plan= with 'colwise', 'rowwise' or a ParallelStyle for the layers to cut"
            )
    return summed


def _planned(model: nn.Module, plan: Mapping[str, Any] | None, size: int) -> Iterator[tuple[str, nn.Module, Any]]:
    root = model
    if plan is None:
        root, plan = _own_plan(model, size)
    modules = {tuple(name.split(".")): module for name, module in named_modules(root).items()}
    for pattern, style in plan.items():
        found = [(".".join(path), module) for path, module in modules.items() if _matches(pattern.split("."), path)]
        if not found and root is model:
            raise UserError(f"the plan's {pattern!r} names no module; write names as in 'blocks.*.linear1'")
        yield from ((name, module, style) for name, module in found)


def _own_plan(model: nn.Module, size: int) -> tuple[nn.Module, Mapping[str, Any]]:
    """The plan of a `transformers` model's trunk. Its embeddings and head are only sharded, since they may be tied."""
    for module in model.modules():
        config = vars(module).get("config")
        if (plan := getattr(config, "base_model_tp_plan", None)) and getattr(module, "base_model", None) is module:
            heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", size)
            if heads % size:
                raise UserError(f"the model's {heads} key heads cannot be divided among {size} workers; use a divisor")
            return module, {pattern: style for pattern, style in plan.items() if not style.startswith("embedding")}
    raise UserError(
        f"{type(model).__name__} has no plan for tensor parallelism; leave that out, or write one, as in "
        "sw.Sharding(tensor=2, plan={'blocks.*.linear1': 'colwise', 'blocks.*.linear2': 'rowwise'})"
    )


def _matches(pattern: list[str], path: tuple[str, ...]) -> bool:
    return len(pattern) == len(path) and all(want in ("*", got) for want, got in zip(pattern, path, strict=True))


def _linear_parts(name: str, layer: Any, style: str, size: int) -> list[nn.Module]:
    """Of a LoRA layer, the base is cut, and so is the adapter's matrix on the side of the cut."""
    parts = [layer]
    if hasattr(layer, "lora_A") and not layer.lora_magnitude_vector:
        parts = [layer.base_layer, *(layer.lora_B if style == "colwise" else layer.lora_A).values()]
    for part in parts:
        weight: Tensor | None = part.weight if type(part) is nn.Linear else None
        if weight is None or weight.shape[style == "rowwise"] % size:
            raise UserError(
                f"{name} cannot be cut {style} among {size} workers; that needs a plain nn.Linear, with or without "
                "LoRA, whose width they divide. Use another number, or leave the layer out of plan="
            )
    return parts
