"""Arithmetic on many tensors at once."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from samplewise import torch_private


class Tensors(list[Tensor]):
    """A list with the element-wise methods of `Tensor`. An operand is a number, or a list with one item each.

    >>> import torch
    >>> Tensors([torch.tensor(3.0), torch.tensor([4.0])]).mul(2).add_([1.0, 2.0])
    [tensor(7.), tensor([10.])]
    """

    def __getattr__(self, name: str) -> Callable[..., "Tensors"]:
        if name.startswith("_"):  # `copy` and `pickle` look for such methods
            raise AttributeError(name)
        operation = torch_private.foreach(name)

        def apply(*operands: Any, **options: Any) -> Tensors:
            result = operation(self, *operands, **options)
            return self if name.endswith("_") else Tensors(result)

        return apply

    def average_squares_(self, values: "Tensors", decay: float) -> "Tensors":
        """Move a running mean of squares on: `decay * self + (1 - decay) * values**2`."""
        return self.mul_(decay).addcmul_(values, values, value=1 - decay)

    def normalize_(self) -> "Tensors":
        """Divide each tensor by its own mean."""
        return self.div_([tensor.mean() for tensor in self])
