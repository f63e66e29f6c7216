"""What the hand-written passes for the CPU have in common."""

import torch
from torch import Tensor
from torch.nn import functional as F

_FEW_ROWS = 16


def is_eager_on_cpu(values: Tensor) -> bool:
    """A GPU, the compiler and the exporters are all better served by PyTorch's own layers."""
    return values.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def product_type(weight: Tensor) -> torch.dtype:
    """Return the type in which a linear layer with this weight would multiply on the CPU."""
    is_cast = torch.is_autocast_enabled("cpu") and weight.dtype is not torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else weight.dtype


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def round_rows(count: int) -> int:
    """Round up by at most an eighth, or to a multiple of 16. oneDNN compiles a kernel for each new shape.

    >>> [round_rows(count) for count in (0, 1, 16, 17, 300, 1000)]
    [0, 16, 16, 32, 320, 1024]
    """
    unit = max(_FEW_ROWS, 1 << max(0, count.bit_length() - 4))
    return -(-count // unit) * unit


def with_round_rows(values: Tensor) -> Tensor:
    """Append rows of zeros on the CPU."""
    missing = round_rows(len(values)) - len(values) if is_eager_on_cpu(values) else 0
    return F.pad(values, (0, 0) * (values.ndim - 1) + (0, missing)) if missing else values


def mostly_unfinished(goes_on: Tensor) -> Tensor:
    """Return the rows that a search goes on with. A few finished ones stay, to make their number round."""
    return goes_on.argsort(descending=True, stable=True)[: round_rows(int(goes_on.sum()))].sort().values


def row_argmax(values: Tensor) -> Tensor:
    """`argmax(1)`, which NumPy vectorizes and PyTorch does not."""
    if not is_eager_on_cpu(values):
        return values.argmax(1)
    return torch.from_numpy(values.detach().to(wide_type(values.dtype)).numpy().argmax(1))


def row_max(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values.max(1)`, through `row_argmax`."""
    places = row_argmax(values)
    return values.gather(1, places[:, None])[:, 0], places
