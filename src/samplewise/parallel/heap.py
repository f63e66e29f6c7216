"""Keeping the memory that one step frees for the next, where glibc would return it to the system."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 30
_LARGEST_IN_HEAP = 32 << 20


@functools.cache
def keep_freed_memory() -> None:
    """Each returned page faults when it is next used, which costs a step up to a fifth of its time."""
    is_tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)  # glibc's own limit, to which it no longer rises by itself
