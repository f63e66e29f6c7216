"""Dividing the device's memory: the room for resident data, and the largest micro-batch that fits beside it."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from samplewise import seeds
from samplewise.data.batches import Batches
from samplewise.data.source import MicroBatch, Reader
from samplewise.engine.context import Pass
from samplewise.engine.cuda.failures import OutOfMemory
from samplewise.engine.inventory import Inventory
from samplewise.errors import UserError
from samplewise.learners.learner import Learner
from samplewise.parallel.strategy import Strategy
from samplewise.tensors import tensors_in

_MARGIN = 0.05
"""The share of a GPU's memory that the search leaves for fragmentation and the libraries' work space."""
_SHARE_FOR_DATA = 0.02


@dataclass
class DeviceMemory:
    """Implements `context.Memory`. On other devices than a GPU it reserves nothing, and only tries the passes."""

    device: torch.device
    strategy: Strategy
    inventory: Inventory
    learners: list[Learner]
    seeder: seeds.Seeder
    has_graphs: bool
    keeps_data: bool

    def room_for_data(self) -> int:
        return int(_SHARE_FOR_DATA * self._total()) if self.keeps_data else 0

    def peak(self) -> dict[str, float]:
        return {"peak_memory_gb": torch.cuda.max_memory_allocated(self.device) / 1e9} if self._total() else {}

    def find_micro_size(self, passes: Sequence[Pass], data: Batches, *, trains: bool) -> int:
        """Try passes on copies of the largest example."""
        if self.strategy.talks_during_passes:
            raise UserError("a sharded model cannot try out micro-batch sizes; give micro_size a number")
        workers, buffers = self.strategy.workers, self.strategy.buffers
        # The graphs keep a pass's memory for themselves, and a pass of another shape needs as much again.
        copies = 2 if self.has_graphs and trains and self._total() else 1

        def fits(size: int) -> bool:
            buffers.remember()
            try:
                self._try(passes, make(copies * size), trains)
            except torch.OutOfMemoryError:
                return False
            finally:
                buffers.rewind()
                for parameter in self.inventory.parameters().values() if trains else ():
                    parameter.grad = None
            return True

        with seeds.preserved(self.device):
            make, most = data.largest_micro_batches(Reader(self.seeder.seed, workers, self.device))
            size = min(workers.gather(_largest(fits, most)))
        if self._total():  # or the log would show the search's peak for the whole run
            torch.cuda.reset_peak_memory_stats(self.device)
        if not size:
            raise OutOfMemory(
                f"not even one example fits the memory of {self.device}; shorten the examples, use precision='bf16' or "
                "activation checkpointing, or shard the model over several workers"
            )
        return size - (size > 1 and data.may_have_one_more(size))

    def _total(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0

    def _try(self, passes: Sequence[Pass], micro_batch: MicroBatch, trains: bool) -> None:
        reserved = torch.empty(self._bytes_to_come(trains), dtype=torch.uint8, device=self.device)
        # In the second pass, the first one's gradients are there too.
        for make_pass in [*passes] * (1 + trains):
            outputs = [each.sum() for each in tensors_in(make_pass(micro_batch)) if each.requires_grad]
            if outputs and trains:
                torch.autograd.backward(outputs)
        del reserved

    def _bytes_to_come(self, trains: bool) -> int:
        """Most optimizers make two tensors like each parameter at their first step. Several workers need buckets."""
        size = int(_MARGIN * self._total())
        if trains and size:
            size += self.room_for_data()
            for learner in self.learners:
                copies = (0 if learner.optimizer.state else 2) + (self.strategy.workers.count > 1) + self.has_graphs
                size += copies * sum(each.nbytes for each in learner.parameters if each.requires_grad)
        return size


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """Double, and then bisect. It starts at two, since BatchNorm cannot train on one example."""
    good, bad = 0, most + 1
    while bad - good > 1:
        size = min(most, 2 * good or 2) if bad > most else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
        if size == bad:
            gc.collect()
            torch.cuda.empty_cache()
    return good
