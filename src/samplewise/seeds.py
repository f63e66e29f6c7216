"""Random numbers as a pure function of where the run stands."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


class Purpose(IntEnum):
    """Keeps the streams of one seed apart. Stored runs depend on these values."""

    ORDER = 1
    EXAMPLE = 2
    COLLATE = 3
    TRAIN = 4
    EVALUATE = 5
    CALLBACK = 6
    ITERABLE = 7
    LEARNER = 8


def derive(*place: int) -> int:
    """Hash a seed and the numbers of a place into a 32-bit seed, the most that all generators take."""
    packed = struct.pack(f"<{len(place)}q", *place)
    return int.from_bytes(hashlib.blake2b(packed, digest_size=4).digest(), "little")


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    # `torch.manual_seed` visits every backend, and costs as much as a small model's whole step.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def capture(device: torch.device) -> dict[str, Any]:
    """Return the state of the global generators."""
    state = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[dict[str, Any]]:
    """Leave the global generators as they were found."""
    state = capture(device)
    try:
        yield state
    finally:
        restore(state, device)
