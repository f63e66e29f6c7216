"""RMS norms with a short backward pass. Autograd's takes eleven passes over the tensor, and keeps a float32 copy."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.integrations.huggingface.lean.modules import Forward, is_bare


def is_rms_norm(layer: Any) -> bool:
    """Each architecture has its own class, so the function is tried, with a weight of our own."""
    if not type(layer).__name__.endswith("RMSNorm") or [*layer.state_dict()] != ["weight"] or not is_bare(layer):
        return False
    with suppress(TypeError, RuntimeError), torch.no_grad():  # it may take a gate too, or have several axes
        weight, epsilon = torch.linspace(0.5, 2, len(layer.weight), dtype=torch.float32), _epsilon(layer)
        probe = torch.stack([weight - 1, (weight - 1) * epsilon**0.5])[None]
        own = torch.func.functional_call(layer, {"weight": weight}, probe)
        return torch.allclose(own, _RmsNorm.apply(probe, weight, epsilon), rtol=1e-5, atol=0)  # type: ignore[no-untyped-call]
    return False


def lean_norm(layer: Any) -> Forward | None:
    def forward(inputs: Tensor) -> Any:
        if inputs.dtype is not layer.weight.dtype and not torch.is_autocast_enabled("cpu"):
            return type(layer).forward(layer, inputs)  # which type the result has is the class's own choice
        return _RmsNorm.apply(inputs, layer.weight, _epsilon(layer))  # type: ignore[no-untyped-call]

    def fused(inputs: Tensor) -> Any:
        if inputs.dtype is not layer.weight.dtype:
            return type(layer).forward(layer, inputs)
        with torch.autocast("cuda", enabled=False):
            return F.rms_norm(inputs, layer.weight.shape, layer.weight, _epsilon(layer))

    if layer.weight.is_cuda:
        return fused
    return forward if layer.weight.is_cpu and layer.weight.dtype in (torch.float32, torch.bfloat16) else None


def _epsilon(layer: Any) -> Any:
    return vars(layer).get("variance_epsilon", vars(layer).get("eps"))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = inputs.to(torch.float32, copy=True)
        factors = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        context.save_for_backward(inputs, weight, factors)
        return wide.mul_(factors).to(inputs.dtype) * weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """A layer norm's kernel does nearly all of it: give that a mean of zero, and add back what it subtracts."""
        inputs, weight, factors = context.saved_tensors
        gradient, wanted = gradient.to(inputs.dtype), [True, context.needs_input_grad[1], False]
        of_inputs, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(factors), factors, weight.float(), None, wanted
        )
        subtracted = (gradient @ weight.to(inputs.dtype))[..., None] * factors / len(weight)
        return of_inputs.add_(subtracted.to(inputs.dtype)), of_weight, None
