"""The services that all rooms share. They are made once, and hold nothing that a checkpoint needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from samplewise.data.batches import Batches
from samplewise.data.source import MicroBatch
from samplewise.engine.inventory import Inventory
from samplewise.learners.learner import Learner
from samplewise.parallel.strategy import Strategy
from samplewise.parallel.votes import Votes
from samplewise.parallel.workers import Workers
from samplewise.products import Products
from samplewise.seeds import Seeder

Pass = Callable[[MicroBatch], object]
"""Makes a forward pass, and returns the tensors to differentiate, in any nest."""


class Memory(Protocol):
    """The device's memory."""

    def room_for_data(self) -> int:
        """Return how many bytes of training data may stay on the device."""

    def find_micro_size(self, passes: Sequence[Pass], data: Batches, *, trains: bool) -> int:
        """Return the largest micro-batch that fits. The run's state stays as it is, and all workers get one answer."""

    def peak(self) -> dict[str, float]:
        """Return the figures on memory for a report, if the device has any."""


@dataclass(frozen=True, slots=True)
class Context:
    model: nn.Module
    learners: list[Learner]
    device: torch.device
    workers: Workers
    strategy: Strategy
    votes: Votes
    seeder: Seeder
    inventory: Inventory
    memory: Memory
    products: Products
