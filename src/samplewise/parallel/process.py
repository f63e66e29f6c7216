"""Setting up one process: joining the workers, choosing the device and seeding."""

import os
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from samplewise import seeds
from samplewise.clock import Span
from samplewise.errors import UserError
from samplewise.parallel import heap, joining
from samplewise.parallel.workers import Workers

_TIMEOUT = "SAMPLEWISE_TIMEOUT"
_LONGEST_TIMEOUT = timedelta(hours=500)  # its milliseconds have to fit in 32 bits


@dataclass
class _Process:
    workers: Workers | None = None
    seed: int | None = None
    """That of `setup`."""
    has_seeded: bool = False
    device: torch.device | None = None


_process = _Process()


def setup(
    seed: int = 0, *, device: str | torch.device | None = None, timeout: str | None = None, deterministic: bool = False
) -> torch.device:
    """Join the other workers, seed torch, NumPy and Python, and return this worker's device.

    Call it before building the model, so that the first weights follow from the seed. `timeout`, such as "2 h", is
    how long a worker waits for the others. By default it is $SAMPLEWISE_TIMEOUT, or else 30 minutes. With
    `deterministic`, a GPU uses only kernels that give the same bits each time.
    """
    check_seed(seed)
    if deterministic:
        _use_deterministic_kernels()
    _process.device = choose_device(device)
    _process.seed = seed
    if _process.device.type == "cpu":
        heap.keep_freed_memory()
    wait, workers = _parse_timeout(timeout), current_workers(timeout)
    if timeout and workers.count > 1 and workers.timeout != wait:
        raise UserError(
            f"timeout={timeout!r} comes too late: the workers have joined, and wait {workers.timeout}; "
            "give it to the first call of sw.setup, or to your own init_process_group"
        )
    _seed_all(seed)
    return _process.device


def settle(seed: int | None, device: str | torch.device | None) -> tuple[int, torch.device]:
    """Return the seed and device to use: those given, or else those of `setup`, or else the script's torch seed."""
    if _process.device is None or device is not None:
        chosen = choose_device(device)
        _process.device = _process.device or chosen
    else:
        chosen = _process.device
    if _process.seed is None and (seed is not None or _script_seed() is None) and not _process.has_seeded:
        _seed_all(check_seed(seed or 0))
    _check_own_gpu(chosen)
    if chosen.type == "cpu":
        heap.keep_freed_memory()
    return current_workers().from_leader(current_seed) if seed is None else check_seed(seed), chosen


def current_seed() -> int:
    return _script_seed() or 0 if _process.seed is None else _process.seed


def follows_script_seed() -> bool:
    return _process.seed is None


def _script_seed() -> int | None:
    """Return what the script gave to `torch.manual_seed`. The seed that torch starts with by itself is far larger."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    seeds.reseed(seed % 2**32)
    _process.has_seeded = True


def check_seed(seed: int) -> int:
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise UserError(f"seed={seed!r} is not a seed; give a whole number from 0 to 2**63 - 1")
    return seed


def current_workers(timeout: str | None = None) -> Workers:
    """Return the workers of this run. Under plain `python` there is one."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            exit_with_parent()
        joining.join(_process.device or choose_device(None), _parse_timeout(timeout))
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


def exit_with_parent() -> None:
    """End this process when its parent dies, so that no orphan goes on holding the run folder."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="samplewise-parent-watch", daemon=True).start()


def _use_deterministic_kernels() -> None:
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # its timings choose other algorithms in each process
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _parse_timeout(given: str | None) -> timedelta:
    name, text = ("timeout", given) if given else (_TIMEOUT, os.environ.get(_TIMEOUT) or "30 min")
    span = Span.parse(text, name, zero=False)
    if span.unit != "seconds" or span.amount > _LONGEST_TIMEOUT.total_seconds():
        raise UserError(f"{name}={text!r} is not a time to wait; write one such as '90 s' or '2 h', of up to 500 h")
    return timedelta(seconds=span.amount)


def _check_own_gpu(device: torch.device) -> None:
    """The workers may have joined on a GPU each, before the trainer was told to use another."""
    uses_nccl = device.type == "cuda" and current_workers().count > 1 and "nccl" in dist.get_backend()
    if uses_nccl and joining.backend_for(current_workers().gather(joining.card_of(device))) != "nccl":
        raise UserError(
            "several workers are on one GPU, which NCCL refuses; write device='cuda' to give each its own, "
            "or name the device in the first call of sw.setup"
        )
