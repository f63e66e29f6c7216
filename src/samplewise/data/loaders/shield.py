"""Keeping loader processes alive through a signal, until the trainer has saved.

Ctrl-C, torchrun and job schedulers signal the whole process group or job, and the trainer still needs a batch or two.
"""

import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from samplewise import torch_private
from samplewise.data import wrapped
from samplewise.data.generators import OwnGenerators

_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_is_needed: weakref.WeakKeyDictionary[DataLoader[Any], ctypes.c_bool] = weakref.WeakKeyDictionary()
"""For each loader, in shared memory. While it is false, SIGTERM ends the loader's processes, as torch relies on."""


@contextmanager
def shielded(loader: Any) -> Iterator[None]:
    """Shield the processes that this loader, or any `DataLoader` inside it, starts in this block."""
    with ExitStack() as stack:
        for part in wrapped.parts_of(loader):
            if isinstance(part, DataLoader) and part.num_workers:
                if part not in _is_needed:
                    _is_needed[part] = multiprocessing.RawValue(ctypes.c_bool, False)
                    at_exit(part, partial(setattr, _is_needed[part], "value", False))
                flag = _is_needed[part]
                stack.callback(setattr, flag, "value", flag.value or part.persistent_workers)
                stack.callback(setattr, part, "worker_init_fn", part.worker_init_fn)
                flag.value, part.worker_init_fn = True, partial(_start_worker, flag, part.worker_init_fn)
        yield


def started(loader: Any) -> Iterator[Any]:
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)  # type: ignore[no-any-return]
    with signals_held(loader.multiprocessing_context or multiprocessing):
        return iter(loader)


@contextmanager
def signals_held(context: Any) -> Iterator[None]:
    """Make signals wait. Processes that start in this block inherit that, until they call `outlast_signals`."""
    # A fork server would pass it on to all the processes that it ever starts.
    if sys.platform == "win32" or context.get_start_method() == "forkserver":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlast_signals(is_needed: Callable[[], bool]) -> None:
    """In a loader process: ignore signals while `is_needed`, and end with the training process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: is_needed() or os._exit(0))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    sys.excepthook = lambda *_: None  # tensors are served by a thread, which complains when the trainer is killed
    threading.Thread(target=_end_with_trainer, name="samplewise-parent-watch", daemon=True).start()


def at_exit(owner: object, function: Callable[[], object]) -> Callable[[], object]:
    """Call `function` once: when the result is called, `owner` is collected, or before exit waits for children."""
    return multiprocessing.util.Finalize(owner, function, exitpriority=0)


def _end_with_trainer() -> None:
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    # The sentinel stays open while any other fork of the trainer lives, and under a fork server the trainer is not
    # this process's parent. So both are watched.
    is_child = os.getppid() == trainer.pid
    while not wait([trainer.sentinel], timeout=0.2) and (not is_child or os.getppid() == trainer.pid):
        pass
    os._exit(1)


def _start_worker(is_needed: ctypes.c_bool, users_function: Callable[[int], None] | None, number: int) -> None:
    outlast_signals(lambda: is_needed.value)
    # torch ends a process whose parent has gone, and a fork server does go with the signal.
    torch_private.stop_watching_loader_parent()
    # Each process has a copy of the data set's own generators, and would draw the same numbers, epoch after epoch.
    # A stream may count on that, to shuffle alike in all of them.
    if (info := get_worker_info()) is not None and not isinstance(info.dataset, IterableDataset):
        OwnGenerators(info.dataset).reseed(info.seed % 2**63)
    if users_function is not None:
        users_function(number)
