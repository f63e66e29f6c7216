"""Setting up one process: joining the workers, choosing the device and seeding."""

import atexit
import os
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from samplewise import seeds
from samplewise.errors import UserError
from samplewise.parallel.workers import Workers


@dataclass
class _Process:
    workers: Workers | None = None
    seed: int | None = None
    device: torch.device | None = None


_process = _Process()


def setup(seed: int = 0, *, device: str | torch.device | None = None) -> torch.device:
    """Join the other workers, seed torch, NumPy and Python, and return this worker's device.

    Call it before building the model, so that the first weights follow from the seed.
    """
    check_seed(seed)
    _process.device = choose_device(device)
    _process.seed = seed
    current_workers()
    torch.manual_seed(seed)
    seeds.reseed(seed % 2**32)
    return _process.device


def settle(seed: int | None, device: str | torch.device | None) -> tuple[int, torch.device]:
    """Return the seed and device to use: those given, or else those of `setup`, which runs if it has not."""
    if _process.seed is None or _process.device is None:
        return seed or 0, setup(seed or 0, device=device)
    return (
        _process.seed if seed is None else check_seed(seed),
        _process.device if device is None else choose_device(device),
    )


def current_seed() -> int:
    return _process.seed or 0


def check_seed(seed: int) -> int:
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise UserError(f"seed={seed!r} is not a seed; give a whole number from 0 to 2**63 - 1")
    return seed


def current_workers() -> Workers:
    """Return the workers of this run. Under plain `python` there is one."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        _join(_process.device or choose_device(None))
    count = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if _process.workers is None or _process.workers.count != count:
        _process.workers = Workers()
    return _process.workers


def choose_device(wanted: str | torch.device | None) -> torch.device:
    """Return the device named, or else this worker's own GPU, or else the CPU."""
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UserError(f"device={wanted!r} is unknown; write 'cpu', 'cuda' or 'cuda:1'") from error
    if device.type not in ("cpu", "cuda") and not getattr(getattr(torch, device.type, None), "is_available", bool)():
        raise UserError(f"device={wanted!r} is absent on this machine; choose another, or 'cpu'")
    if device.type != "cuda":
        return device
    present = torch.cuda.device_count()
    if (device.index or 0) >= present:
        raise UserError(f"device={wanted!r} is absent: torch sees {present} GPUs; choose another, or 'cpu'")
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % present)
    torch.cuda.set_device(device)
    torch.cuda.init()
    return device


def _join(device: torch.device) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent()
    # NCCL refuses two workers on one GPU; gloo serves them.
    own_gpu = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= torch.cuda.device_count()
    store, rank, count = next(rendezvous("env://"))
    dist.init_process_group(
        "nccl" if own_gpu else "gloo",
        store=dist.PrefixStore(f"samplewise/{_attempt(store, rank, count)}", store),  # type: ignore[attr-defined]
        rank=rank,
        world_size=count,
    )
    atexit.register(_leave)


def _attempt(store: Any, rank: int, count: int) -> str:
    """Agree on a name that no earlier attempt has used.

    The launcher's store outlives a restart, and gloo would dial the dead workers' addresses in it.
    The restart count cannot serve as the name, because machines count their restarts differently.
    So each worker posts a fresh token, until the leader answers that very token.
    """
    token = os.urandom(8).hex()
    if rank:
        store.set(f"samplewise/hello/{rank}", token)
        name: str = store.get(f"samplewise/answer/{token}").decode()
        store.add(f"samplewise/heard/{name}", 1)
        return name
    store.wait([f"samplewise/hello/{peer}" for peer in range(1, count)])
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"samplewise/heard/{token}", 0) < count - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all of the {count} workers have joined within {store.timeout}")
        for peer in range(1, count):
            store.set(f"samplewise/answer/{store.get(f'samplewise/hello/{peer}').decode()}", token)
        time.sleep(0.02)
    return token


def _leave() -> None:
    # After an exception the peers may be inside a collective, for which a tidy exit would wait.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def exit_with_parent() -> None:
    """End this process when its parent dies, so that no orphan goes on holding the run folder."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="samplewise-parent-watch", daemon=True).start()
