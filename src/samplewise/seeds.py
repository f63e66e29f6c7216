"""Random numbers as a pure function of where the run stands."""

import hashlib
import random
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
_BLAKE2 = hashlib.blake2b(digest_size=4)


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
    WEIGHTS = 9
    ROUND = 10


def derive(*place: int) -> int:
    """Hash a seed and the numbers of a place into a 32-bit seed, the most that all generators take."""
    digest = _BLAKE2.copy()
    digest.update(struct.pack("<" + "q" * len(place), *place))
    return int.from_bytes(digest.digest(), "little")


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    np.random.seed(seed)
    random.seed(seed)
    _seed_torch(seed, device)


def _seed_torch(seed: int, device: torch.device) -> None:
    # `torch.manual_seed` visits every backend, and costs as much as a small model's whole step.
    torch.default_generator.manual_seed(seed)
    if device is CPU:
        return
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Seeder:
    """Seeds the global generators from the run's seed and a place in the run."""

    def __init__(self, seed: int, device: torch.device, own: Iterable[torch.Generator] = ()) -> None:
        self.seed = seed
        self.is_from_script = False
        """Whether the seed is only what the script gave to `torch.manual_seed`."""
        self.own = {generator: generator.initial_seed() % 2**63 for generator in own}
        """The user's generators that the objective may draw from, each with its first seed."""
        self._device = CPU if device.type == "cpu" else device

    def __call__(self, purpose: Purpose, *place: int) -> None:
        reseed(derive(self.seed, purpose, *place), self._device)

    def with_own(self, purpose: Purpose, *place: int) -> None:
        """Seed the user's generators too, for a pass that any worker may make. Call this under `keeping_own`."""
        self(purpose, *place)
        for number, (generator, first) in enumerate(self.own.items()):
            generator.manual_seed(derive(self.seed, first, number, purpose, *place))

    @contextmanager
    def keeping_own(self) -> Iterator[None]:
        states = [generator.get_state() for generator in self.own]
        try:
            yield
        finally:
            for generator, state in zip(self.own, states, strict=True):
                generator.set_state(state)


def capture(device: torch.device) -> dict[str, Any]:
    """Return the state of the global generators."""
    state = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def host_states() -> tuple[object, ...]:
    """Return something that changes whenever a number is drawn on the CPU."""
    _, numbers, *place = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), bytes(numbers), place, random.getstate()  # type: ignore[arg-type]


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
