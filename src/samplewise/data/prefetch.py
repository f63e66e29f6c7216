"""Loading batches while the step before them runs."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, TypeVar

import torch

from samplewise.data.source import Share
from samplewise.tensors import map_tensors, to_device

Job = TypeVar("Job")
Loaded = TypeVar("Loaded")

# Handing work to a thread costs as much as a small step, so each hand-over carries several batches.
_THREAD_CHUNK = 4
_LARGE_BYTES = 1 << 20


def in_thread(load: Callable[[Job], Loaded], jobs: Iterator[Job]) -> Generator[Loaded, None, None]:
    """Load ahead in a thread. `load` must draw no random numbers: the generators belong to the step."""
    chunks = iter(lambda: list(islice(jobs, _THREAD_CHUNK)), [])
    pool = ThreadPoolExecutor(1, thread_name_prefix="samplewise-loader")
    try:
        pending: deque[Future[list[Loaded]]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(list, map(load, chunk)))
            if len(pending) > 1:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def on_device(shares: Generator[Share, None, None], device: torch.device) -> Generator[Share, None, None]:
    """Send each share to an accelerator. The step fetches the next one while it waits for its own kernels."""
    ready: deque[Share] = deque()

    copies = _Copies(device) if device.type == "cuda" else None

    def send(data: Any) -> Any:
        return data if copies is None else map_tensors(copies.start, data)

    def load_next() -> None:
        if not ready and (share := next(shares, None)) is not None:
            sent = [each._replace(data=send(each.data)) for each in share.micro_batches]
            # The next epoch waits for this one's callbacks, which may change the data.
            ready.append(share._replace(micro_batches=sent, load_next=load_next if share.position.offset else None))

    with closing(shares):
        load_next()
        while ready:
            if copies is not None:
                copies.join()
            # Only now, since a batch's own `to` may compute with the tensors that were on their way.
            share = ready.popleft()
            arrived = [each._replace(data=to_device(each.data, device)) for each in share.micro_batches]
            yield share._replace(micro_batches=arrived)
            load_next()


class _Copies:
    """A copy from pinned memory lets the host go on. On a stream of its own, it lets the GPU go on too."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._are_pending = device, torch.cuda.Stream(device), False

    def start(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        # `pin_memory` copies into the same strides, and cannot write to the one place that an expanded axis has.
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        if tensor.nbytes < _LARGE_BYTES:
            return pinned
        with torch.cuda.stream(self._stream):
            copy = pinned.to(self._device, non_blocking=True)
        copy.record_stream(torch.cuda.current_stream(self._device))
        self._are_pending = True
        return copy

    def join(self) -> None:
        if self._are_pending:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._are_pending = False
