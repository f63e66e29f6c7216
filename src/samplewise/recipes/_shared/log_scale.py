"""A scale on which small and large motions both register."""

from torch import Tensor


def log_scale(values: Tensor) -> Tensor:
    """Return asinh(|values|). PyTorch's own asinh takes one value at a time.

    >>> import torch
    >>> values = torch.tensor([-30, 0, 0.2])
    >>> torch.allclose(log_scale(values), values.abs().asinh())
    True
    """
    return (values.abs() + (values * values + 1).sqrt()).log()
