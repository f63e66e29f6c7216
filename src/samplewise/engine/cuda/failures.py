"""Errors of torch that have a cure in the trainer's options."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from samplewise import torch_private
from samplewise.clock import Clock
from samplewise.errors import RunError


class OutOfMemory(RunError, torch.OutOfMemoryError):
    pass


@contextmanager
def explaining_errors(device: torch.device, clock: Callable[[], Clock]) -> Iterator[None]:
    """Add the cure to what torch says of too little memory, and of an operation that cannot be deterministic."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if isinstance(error, OutOfMemory):
            raise
        raise OutOfMemory(
            f"{device} ran out of memory at step {clock().steps + 1:,} ({str(error).partition('. GPU')[0]}); "
            "give a smaller micro_size or 'auto' (--micro-batch), which accumulates gradients over the same batch, "
            "or shard the model over several workers. The run's checkpoints are intact, and it can resume from the last"
        ) from error
    except RuntimeError as error:
        if isinstance(error, RunError) or not torch_private.is_about_determinism(error):
            raise
        operation = str(error).partition(" does not have")[0]
        raise RunError(
            f"{operation} has no deterministic kernel on {device}, so a resumed run could end with other bits; "
            "replace that operation in the model, or leave out deterministic=True (--deterministic)"
        ) from error
