"""The CTC loss, also where only deterministic kernels are allowed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def ctc_loss(scores: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, **options: Any) -> Tensor:
    """Do `F.ctc_loss` on scores of (batch, frames, symbols). Its gradient is deterministic only on the CPU."""
    device = scores.device
    if scores.requires_grad and torch.are_deterministic_algorithms_enabled():
        scores, targets, frames, lengths = scores.cpu(), targets.cpu(), frames.cpu(), lengths.cpu()
    return F.ctc_loss(scores.transpose(0, 1), targets, frames, lengths, **options).to(device)
