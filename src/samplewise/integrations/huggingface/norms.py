"""RMS norms with a short backward pass. Autograd's takes eleven passes over the tensor, and keeps a float32 copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def lean_norm(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a stand-in for the layer's `forward`, if that is a plain RMS norm. Its class says so only by its name."""
    weight, epsilon = layer.weight, vars(layer).get("variance_epsilon", vars(layer).get("eps"))
    if weight.ndim != 1 or not isinstance(epsilon, float):
        return None

    def forward(inputs: Tensor) -> Tensor:
        result: Tensor = _RmsNorm.apply(inputs, layer.weight, epsilon)  # type: ignore[no-untyped-call]
        return result

    with torch.no_grad():
        probe = torch.linspace(-1, 2, 2 * len(weight)).view(1, 2, -1) * torch.tensor([[1], [epsilon**0.5]])
        own, lean = layer.forward(probe), forward(probe)
    return forward if own.dtype is lean.dtype and torch.allclose(own, lean, rtol=1e-5, atol=0) else None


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
