"""What all parts of one trainer share."""

from dataclasses import dataclass

import torch
from torch import nn

from samplewise.engine.buffers import Buffers
from samplewise.engine.precision import Precision
from samplewise.parallel.workers import Workers


@dataclass(frozen=True, slots=True)
class Context:
    model: nn.Module
    buffers: Buffers
    workers: Workers
    device: torch.device
    precision: Precision
    seed: int
