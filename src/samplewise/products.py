"""Float32 matrix products through oneDNN, on processors where PyTorch's choice, MKL, runs at half the speed.

The choice is made in the kernels of `mm` and `addmm`, below autograd, so gradients of any order, hooks and sharding
work as they did. It follows from the processor and the shapes, never from a timing, or a resume would lose its bits.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samplewise import torch_private

_SMALLEST_WEIGHT = 1 << 14
"""A model with no such matrix cannot gain, and is spared a microsecond for each product."""
_NARROWEST = 8
# oneDNN takes half a millisecond to generate code for a new shape. Round numbers of rows come again; others may not.
_FEWEST_MULTIPLICATIONS = 1 << 22
_FEWEST_IF_ODD = 1 << 24
_ROUND = 16


class _Thread(threading.local):
    depth = 0


_thread = _Thread()


class Products:
    """Inside `with`, this thread's large products take the faster library. Threads that load data are left alone."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        has_matrices = any(each.ndim == 2 and each.numel() >= _SMALLEST_WEIGHT for each in _weights(model))
        is_allowed = device.type == "cpu" and bool(torch.backends.mkldnn.enabled)
        self._depth = int(is_allowed and has_matrices and is_mkl_slow())
        if self._depth:
            _register()

    def __enter__(self) -> None:
        _thread.depth += self._depth

    def __exit__(self, *_: object) -> None:
        _thread.depth -= self._depth


def packed_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor] | None:
    """Return `F.linear` on a packed copy of the weight, with no gradient, if that is faster here.

    oneDNN otherwise packs the weight in each call, which with few rows takes a third of the time.
    """
    is_native = torch.cpu.get_capabilities().get("avx512_bf16") and torch.backends.mkldnn.is_available()
    gains = is_native if weight.dtype is torch.bfloat16 else weight.dtype is torch.float32 and is_mkl_slow()
    if not (gains and weight.is_cpu and weight.numel() >= _SMALLEST_WEIGHT and torch.backends.mkldnn.enabled):
        return None
    packed = torch_private.onednn_packed(weight.contiguous(), rows)
    return lambda inputs: torch_private.onednn_linear(inputs.to(weight.dtype), packed, bias)


def expect_new_shapes() -> None:
    """oneDNN keeps the kernels of 1,024 shapes. If none comes again, they only lie all over the heap, and make it grow.

    It reads the limit at its first call.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def is_mkl_slow() -> bool:
    """MKL uses AVX-512 only on Intel's processors. SSE4a is AMD's alone."""
    abilities = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and abilities.get("avx512_f") and abilities.get("sse4a"))


def _weights(model: nn.Module) -> list[Tensor]:
    return [each for each in model.parameters() if not nn.parameter.is_lazy(each)]


def _gains(left: Tensor, right: Tensor) -> bool:
    if not (_thread.depth and left.dtype is right.dtype is torch.float32 and left.ndim == right.ndim == 2):
        return False
    (rows, inner), (other, columns) = left.shape, right.shape
    # The batch's rows are the inner axis of a weight's gradient, whose left factor is a transpose.
    varying = rows if left.stride(1) == 1 else inner
    fewest = _FEWEST_IF_ODD if varying % _ROUND else _FEWEST_MULTIPLICATIONS
    return inner == other and min(rows, inner, columns) >= _NARROWEST and rows * inner * columns >= fewest


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN takes its right factor in either order, but needs a copy of a transposed left one."""
    if not right.is_contiguous() and not right.T.is_contiguous():
        right = right.contiguous()
    if bias is None and left.T.is_contiguous() and right.numel() + len(left) * right.shape[1] < left.numel():
        return torch_private.onednn_linear(right.T, left, None).T.contiguous()
    return torch_private.onednn_linear(left, right.T, bias)


@functools.cache
def _register() -> torch.library.Library:
    """The kernels stay for good, since another thread may be inside one at any time."""
    stock_mm, stock_addmm = (torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed for name in ("mm", "addmm"))

    def mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        return _product(left, right) if _gains(left, right) else stock_mm(keys, left, right)

    def addmm(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
        if not factors and _gains(left, right) and bias.shape == right.shape[1:] and bias.dtype is left.dtype:
            return _product(left, right, bias.contiguous())
        return stock_addmm(keys, bias, left, right, **factors)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a kernel is replaced
        for kernel in (mm, addmm):
            library.impl(kernel.__name__, kernel, "CPU", with_keyset=True, allow_override=True)
    return library
