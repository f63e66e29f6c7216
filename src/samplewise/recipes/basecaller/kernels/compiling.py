"""How a kernel is compiled, and run on PyTorch's number of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np
import torch

from samplewise.errors import require

Function = TypeVar("Function", bound=Callable[..., Any])
# Sums may be reordered, which lets them use vector instructions. A NaN still spreads, so the engine sees it.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: Function) -> Function:
    """Compile at the first call, and keep the code on disk if there is a place for it."""
    numba = require("numba", extra="nanopore")
    try:
        return cast(Function, numba.njit(function, cache=True, **_OPTIONS))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(Function, numba.njit(function, **_OPTIONS))


def over_rows(function: Callable[..., None], *arrays: np.ndarray) -> None:
    """Call `function` with a share of the rows of all `arrays` on each thread."""
    threads = max(1, min(torch.get_num_threads(), len(arrays[0])))
    mine, *others = zip(*(np.array_split(each, threads) for each in arrays), strict=True)
    with ThreadPoolExecutor(threads) as pool:
        calls = [pool.submit(function, *share) for share in others]
        function(*mine)
    for call in calls:
        call.result()
