"""Joining the other workers, and leaving them in a way that never blocks."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from samplewise.errors import warn

_GRACE_SECONDS = 3
"""How long a worker may take to end by itself, once the job is over."""
_FAILED = "failed"
_has_failed = threading.Event()


def join(device: torch.device, timeout: timedelta) -> None:
    """Make torch's default group out of the processes that the environment describes."""
    store, rank, count = next(rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(f"samplewise/{_attempt(store, rank, count)}", store)  # type: ignore[attr-defined]
    store.set(f"card/{rank}", card_of(device))
    cards = [card.decode() for card in store.multi_get([f"card/{peer}" for peer in range(count)])]
    backend = backend_for(cards)
    if backend == "gloo" and rank == 0 and all(cards) and torch.cuda.device_count() > len(set(cards)):
        warn(f"several workers share {device}, while another GPU is idle; write device='cuda' to give each its own")
    with _starting_batch_threads() if backend == "gloo" else nullcontext():
        # Without `device_id`, NCCL guesses this worker's GPU from its rank.
        own_gpu = device if backend == "nccl" else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout, device_id=own_gpu)
    atexit.register(_Departure(store, rank).leave)


@contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads started inside inherit Linux's SCHED_BATCH, under which one that wakes up does not preempt another.

    gloo's socket thread polls a lock that the training thread holds while it sends. When every core is busy, it would
    take that very thread's core, and spin there for a whole time slice.
    """
    with ExitStack() as afterwards:
        with suppress(OSError):  # a sandbox may refuse
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                afterwards.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def card_of(device: torch.device) -> str:
    """Name a GPU whatever its number is in this process, since a scheduler may show each worker other ones."""
    return f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else ""


def backend_for(cards: Sequence[str]) -> str:
    """NCCL refuses two workers on one GPU; gloo serves them.

    >>> backend_for(["a", "b"]), backend_for(["a", "a"]), backend_for(["a", ""])
    ('nccl', 'gloo', 'gloo')
    """
    return "nccl" if all(cards) and len(set(cards)) == len(cards) else "gloo"


def note_failure() -> None:
    """Say that this process is about to exit because of an error that it has caught."""
    _has_failed.set()


class _Departure:
    """Ends this worker soon after another has failed, and keeps its own exit from waiting for the others.

    Under NCCL, a worker whose peer is gone hangs in its next collective, deaf to the launcher's SIGTERM. And
    `destroy_process_group` waits for peers that may never call it.
    """

    def __init__(self, store: Any, rank: int) -> None:
        # Only a launcher's store outlives every worker.
        self._store = store if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None
        self._rank, self._is_leaving = rank, threading.Event()
        # Python starts no thread once it is exiting.
        self._thread = threading.Thread(target=self._watch, name="samplewise-departure", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        if hasattr(sys, "last_value"):  # an exception that nobody caught
            note_failure()
        if _has_failed.is_set() and self._store is not None:
            with suppress(RuntimeError):
                self._store.compare_set(_FAILED, "", str(self._rank))
        self._is_leaving.set()
        self._thread.join(_GRACE_SECONDS)

    def _watch(self) -> None:
        while not self._is_leaving.wait(1):
            if (culprit := self._culprit()) and not self._is_leaving.wait(_GRACE_SECONDS):
                os.write(2, f"samplewise: worker {self._rank} stops, because worker {culprit} failed\n".encode())
                os._exit(1)
        if dist.is_initialized() and not _has_failed.is_set():
            dist.destroy_process_group()

    def _culprit(self) -> str:
        try:
            return self._store.get(_FAILED).decode() if self._store is not None and self._store.check([_FAILED]) else ""
        except RuntimeError:  # the launcher that held the store is gone, and the others will notice
            self._store = None
            return ""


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
