"""Dividing the device's memory: the room for resident data, and the largest micro-batch that fits beside it."""

import gc
from collections.abc import Callable, Sequence

import torch

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data.batches import Batches
from samplewise.data.source import MicroBatch, Reader
from samplewise.engine.failures import OutOfMemory
from samplewise.engine.state import TrainState
from samplewise.errors import UserError
from samplewise.objective.calling import Objective
from samplewise.tensors import tensors_in

Pass = Callable[[MicroBatch], object]
"""Returns tensors, in any nest, to differentiate."""

_MARGIN = 0.05
"""The share of a GPU's memory that the search leaves for fragmentation and the libraries' work space."""
_SHARE_FOR_DATA = 0.02


def room_for_data(device: torch.device) -> int:
    """Return how many bytes of training data may stay on the device."""
    return int(_SHARE_FOR_DATA * torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else 0


def forward(objective: Objective, clock: Clock, micro_batch: MicroBatch) -> object:
    return objective.encode(micro_batch) if objective.is_coupled else objective(micro_batch, clock).loss


def find_micro_size(
    state: TrainState, passes: Sequence[Pass], data: Batches, *, trains: bool, has_graphs: bool = False
) -> int:
    """Try passes on copies of the largest example. The run's state stays as it is, and all workers get one answer."""
    if state.is_sharded:
        raise UserError("a sharded model cannot try out micro-batch sizes; give micro_size a number")
    reader = Reader(state.seed, state.workers, state.device)
    with seeds.preserved(state.device):
        make, most = data.largest_micro_batches(reader)

        # The graphs keep a pass's memory for themselves, and a pass of another shape needs as much again.
        copies = 2 if has_graphs and state.device.type == "cuda" else 1

        def fits(size: int) -> bool:
            state.buffers.remember()
            try:
                _try(state, passes, make(copies * size), trains, has_graphs)
            except torch.OutOfMemoryError:
                return False
            finally:
                state.buffers.rewind()
                for parameter in state.parameters().values() if trains else ():
                    parameter.grad = None
            return True

        size = min(state.workers.gather(_largest(fits, most, state.device)))
    if state.device.type == "cuda":  # or the log would show the search's peak for the whole run
        torch.cuda.reset_peak_memory_stats(state.device)
    if not size:
        raise OutOfMemory(
            f"not even one example fits the memory of {state.device}; shorten the examples, use precision='bf16' or "
            "activation checkpointing, or shard the model over several workers"
        )
    return size - (size > 1 and data.may_have_one_more(size))


def _largest(fits: Callable[[int], bool], most: int, device: torch.device) -> int:
    """Double, and then bisect. It starts at two, since BatchNorm cannot train on one example."""
    good, bad = 0, most + 1
    while bad - good > 1:
        size = min(most, 2 * good or 2) if bad > most else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
        if size == bad:
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()
    return good


def _try(state: TrainState, passes: Sequence[Pass], micro_batch: MicroBatch, trains: bool, has_graphs: bool) -> None:
    reserved = torch.empty(_bytes_to_come(state, trains, has_graphs), dtype=torch.uint8, device=state.device)
    # In the second pass, the first one's gradients are there too.
    for make_pass in [*passes] * (1 + trains):
        outputs = [each.sum() for each in tensors_in(make_pass(micro_batch)) if each.requires_grad]
        if outputs and trains:
            torch.autograd.backward(outputs)
    del reserved


def _bytes_to_come(state: TrainState, trains: bool, has_graphs: bool) -> int:
    """Most optimizers make two tensors like each parameter at their first step. Several workers need buckets."""
    if state.device.type != "cuda":
        return 0
    size = int(_MARGIN * torch.cuda.get_device_properties(state.device).total_memory)
    size += has_graphs * room_for_data(state.device)
    for learner in state.learners if trains else ():
        copies = (
            (0 if learner.optimizer.state else 2) + (state.workers.count > 1) + (state.average is not None) + has_graphs
        )
        size += copies * sum(each.nbytes for each in learner.parameters if each.requires_grad)
    return size
