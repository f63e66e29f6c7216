"""Large, short-lived tensors that stay out of the host's heap.

There, small tensors settle in the gap that each one leaves, so the next no longer fits, and the process grows by one
for every block of a sharded model. On a GPU, PyTorch's allocator keeps small and large tensors apart.
"""

import ctypes
import math
import mmap
import platform
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 18
_SLACK_BYTES = 1 << 28
_BYTES_BETWEEN_LOOKS = 1 << 24
_STATM = Path("/proc/self/statm")


def temporary(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty tensor whose memory goes back to the system when it is freed."""
    return Scratch().empty(shape, dtype, device)


class Scratch:
    """Lends the same memory again and again, which spares the page faults of a new `temporary`."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The memory comes back when the tensor and all its views are gone."""
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _SMALLEST_BYTES:
            return torch.empty(tuple(shape), dtype=dtype, device=device)
        block = self._take(size)
        lent = memoryview(block)[:size]  # the tensor's storage is its only owner
        weakref.finalize(lent, self._free.append, block)
        return torch.frombuffer(lent, dtype=dtype).view(*shape).data

    def _take(self, size: int) -> mmap.mmap:
        if fitting := [block for block in self._free if len(block) >= size]:
            self._free.remove(block := min(fitting, key=len))
            return block
        del self._free[:1]  # so there are never more blocks than were in use at once
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


class HeapTrimmer:
    """Gives the heap's gaps back to the system, for FSDP2 makes each gathered parameter there, and frees it again.

    The pages have to be faulted in anew, so this is done only when the gaps would raise the process's peak.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and _STATM.exists() else None
        self._bytes = 0
        self._most_in_use = 0
        """The most resident bytes that a trim has left."""

    def count(self, gathered_bytes: int) -> None:
        self._bytes += gathered_bytes
        if self._libc is None or self._bytes < _BYTES_BETWEEN_LOOKS:
            return
        self._bytes = 0
        if _resident_bytes() > self._most_in_use + _SLACK_BYTES:
            self.trim()
            self._most_in_use = max(self._most_in_use, _resident_bytes())

    def trim(self) -> None:
        if self._libc is not None:
            self._libc.malloc_trim(ctypes.c_size_t(0))


def _resident_bytes() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
