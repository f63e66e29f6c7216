"""The compiled kernels, as functions of tensors. Numba is imported when the first is called."""

from importlib import import_module
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor


def wide(tensor: Tensor) -> torch.dtype:
    """Return the type in which recursions over `tensor` are computed."""
    return torch.promote_types(tensor.dtype, torch.float32)


def serves(outputs: Tensor) -> bool:
    return outputs.is_cpu and wide(outputs) is torch.float32


def losses(
    head: Literal["ctc", "crf"], outputs: Tensor, frames: Tensor, labels: Tensor, lengths: Tensor
) -> Tensor | None:
    """Return each row's loss, or None if it has to be computed in PyTorch, with logarithms."""
    if not serves(outputs):
        return None
    gradient, values = torch.empty(outputs.shape), torch.empty(len(outputs))
    _run(head, "losses", outputs.float(), frames, labels, lengths, gradient, values)
    if not values.isfinite().all():
        return None
    return cast(Tensor, _WithGradient.apply(outputs, values, gradient))  # type: ignore[no-untyped-call]


def best_calls(logits: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    paths, sureness = torch.zeros(logits.shape[:2], dtype=torch.long), torch.zeros(logits.shape[:2])
    _run("crf", "best_calls", logits.float(), frames, paths, sureness)
    return paths, sureness


def _run(module: str, name: str, *tensors: Tensor) -> None:
    if torch.compiler.is_compiling():  # as a decorator, this would import the compiler in every command
        return torch.compiler.disable(_run)(module, name, *tensors)  # type: ignore[no-any-return]
    from samplewise.recipes.basecaller.kernels.compiling import over_rows

    function = getattr(import_module(f"{__package__}.kernels.{module}"), name)
    return over_rows(function, *(np.ascontiguousarray(each.detach().numpy()) for each in tensors))


class _WithGradient(torch.autograd.Function):
    """Values whose gradient, row by row, is known already."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return values.clone()

    @staticmethod
    def backward(context: Any, by_values: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * by_values[:, None, None], None, None
