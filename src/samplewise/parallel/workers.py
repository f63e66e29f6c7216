"""The workers of a run, and the few ways in which they talk."""

import pickle
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from samplewise import torch_private
from samplewise.errors import RunError, UserError, WorkerLost
from samplewise.parallel.scratch import Scratch

T = TypeVar("T")
Merge = Callable[[bytes, bytes], bytes]
"""Makes of two messages one of the same length that stands for both, as their sum does. Their order is free."""

# A gloo collective passes through background threads, which costs a millisecond on a busy machine.
# Among a few workers, sending a small tensor straight to each peer is several times faster.
_DIRECT_WORKERS = 4
_DIRECT_BYTES = 2 << 20


class Workers:
    """The processes that share a run. Every method is a collective: all workers call it, in the same order.

    `bytes_sent` counts the tensors that this worker has contributed, and `seconds` its time spent on them.
    """

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.count = dist.get_world_size() if joined else 1
        self.timeout = torch_private.group_timeout() if joined else None
        """How long a worker waits for the others."""
        self.bytes_sent = 0
        self.seconds = 0.0
        self.before_talking: Callable[[], None] = lambda: None
        """With a sharded model, a worker has to serve those that still compute before it can wait for them."""
        self.scratch = Scratch()
        self._finished: deque[Any] = deque(maxlen=2)  # gloo has two threads
        # Decisions travel between hosts, so that taking one never waits for a GPU.
        needs_gloo = joined and "gloo" not in dist.get_backend() and dist.get_backend() != "fake"
        self._hosts = dist.new_group(backend="gloo", timeout=self.timeout) if needs_gloo else None

    @property
    def processes(self) -> "Workers":
        """All processes of the run. Under tensor parallelism, several of them count as one worker."""
        return self

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that writes files and prints."""
        return self.processes.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every worker's value, by rank."""
        if self.count > _DIRECT_WORKERS:
            return self._gather_pickles(value, on_all=True)
        values = self.gather_on_leader(value)
        return self.from_leader(lambda: values)

    def in_order(self, values: Mapping[int, T]) -> list[T]:
        """Return all workers' values, in the order of their keys."""
        merged = {key: value for share in self.gather(values) for key, value in share.items()}
        return [merged[key] for key in sorted(merged)]

    def gather_on_leader(self, value: T) -> list[T]:
        """Return every worker's value on the leader, and an empty list elsewhere."""
        if self.count > _DIRECT_WORKERS:
            return self._gather_pickles(value, on_all=False)
        with self._talking():
            if self.is_leader:
                return [value, *map(self._receive, range(1, self.count))]
            self._send(value, [0])
            return []

    def from_leader(self, function: Callable[[], T]) -> T:
        """Call `function` on the leader alone, and give every worker its result or its complaint."""
        if self.count == 1:
            return function()
        outcome: tuple[Any, Exception | None] = (None, None)
        if self.is_leader:
            try:
                outcome = (function(), None)
            except (UserError, RunError) as error:
                outcome = (None, error)
        with self._talking():
            if self.count > _DIRECT_WORKERS:
                outcome = self._broadcast_pickle(outcome)
            elif self.is_leader:
                self._send(outcome, range(1, self.count))
            else:
                outcome = self._receive(0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def gather_bytes(self, message: bytes, merge: Merge | None = None) -> list[bytes]:
        """A fast `gather` for messages of equal length. Many workers `merge` them on the way, and get just one."""
        if self.count == 1:
            return [message]
        with self._talking():
            if merge is not None and self.count > _DIRECT_WORKERS:
                return [self._merge_along_tree(message, merge)]
            parts = self._gather_tensor(_as_tensor(message))
        return [part.numpy().tobytes() for part in parts]

    def gather_bytes_and_sum_(self, message: bytes, flat: Tensor) -> list[bytes]:
        """Do `gather_bytes` and `sum_` in one exchange, for a tensor that `sends_directly` takes."""
        if self.count == 1:
            return [message]
        parcel = flat.new_empty(flat.nbytes + len(message), dtype=torch.uint8)
        parcel[: flat.nbytes].view(flat.dtype).copy_(flat)  # torch.cat is several times slower on bytes
        parcel.numpy().data[flat.nbytes :] = message
        with self._talking():
            parts = self._gather_directly(parcel)
            _add_up([part[: flat.nbytes].view(flat.dtype) for part in parts], flat)
        return [part[flat.nbytes :].numpy().tobytes() for part in parts]

    def gather_numbers(self, numbers: Sequence[float]) -> list[tuple[float, ...]]:
        layout = struct.Struct(f"<{len(numbers)}d")
        return [layout.unpack(message) for message in self.gather_bytes(layout.pack(*numbers))]

    def sum_numbers(self, numbers: Sequence[float]) -> list[float]:
        return self._combine(numbers, "d", sum)

    def max_numbers(self, numbers: Sequence[int]) -> list[int]:
        """Return the largest of each whole number."""
        return self._combine(numbers, "q", max)

    def gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        """Return every worker's tensor, all of one shape."""
        with self._talking():
            return self._gather_tensor(tensor)

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each contiguous tensor by its sum over the workers, to the same bits on all of them."""
        if self.processes.count == 1:
            return
        pending = []
        for tensor in tensors:
            if self.sends_directly(tensor):
                with self._talking():
                    _add_up(self._gather_directly(tensor), tensor)
            else:
                pending.append(self.start_sum_(tensor))
        self.finish(pending)

    def start_sum_(self, tensor: Tensor) -> Any:
        """Sum in the background. The tensor may be touched again once `finish` has been given the result."""
        self.bytes_sent += tensor.nbytes
        with self._talking():
            return dist.all_reduce(tensor, group=self._group(tensor), async_op=True)

    def finish(self, pending: Sequence[Any]) -> None:
        with self._talking():
            self._finish(pending)

    def reduce_scatter_(self, total: Tensor, flat: Tensor, senders: Sequence[int]) -> None:
        """Add this worker's slice of each sender's `flat` to `total`, in the order given. Only senders' are read."""
        sends, size = self.rank in senders, len(total)
        slices = flat.view(self.count, size) if sends else None
        self.bytes_sent += flat.nbytes * sends
        with self._talking():
            if self.sends_in_pairs(total):
                others = [rank for rank in senders if rank != self.rank]
                parts = dict(
                    zip(others, self.scratch.empty((len(others), size), total.dtype, total.device), strict=True)
                )
                self._swap(parts, {} if slices is None else {peer: slices[peer] for peer in self._peers()})
                parts |= {} if slices is None else {self.rank: slices[self.rank]}
            else:
                arrived, sizes = (
                    total.new_empty(len(senders) * size),
                    [size * (k in senders) for k in range(self.count)],
                )
                source = flat if sends else total.new_empty(0)
                self._finish(
                    [dist.all_to_all_single(arrived, source, sizes, [size * sends] * self.count, async_op=True)]
                )
                parts = dict(zip(sorted(senders), arrived.view(len(senders), size), strict=True))
        for rank in senders:
            total += parts[rank]

    def all_gather_(self, flat: Tensor) -> None:
        """Fill each worker's slice of `flat` with what that worker has there."""
        slices = flat.view(self.count, len(flat) // self.count)
        self.bytes_sent += slices[self.rank].nbytes
        with self._talking():
            if self.sends_in_pairs(flat):
                self._swap(
                    {peer: slices[peer] for peer in self._peers()}, dict.fromkeys(self._peers(), slices[self.rank])
                )
            else:
                self._finish([torch_private.all_gather(flat, slices[self.rank].clone(), async_op=True)])

    def sends_in_pairs(self, tensor: Tensor) -> bool:
        """Say whether slices go from worker to worker, which spares gloo's collectives their copies. No collective."""
        return tensor.is_cpu or self.count == 1

    def broadcast_(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with the leader's."""
        if self.count == 1:
            return
        for tensor in tensors:
            message = tensor.detach().contiguous()
            with self._talking():
                self._finish(
                    [
                        dist.broadcast(
                            message.view(-1).view(torch.uint8), src=0, group=self._group(tensor), async_op=True
                        )
                    ]
                )
            tensor.detach().copy_(message)

    def _finish(self, pending: Sequence[Any]) -> None:
        for work in pending:
            work.wait()
        # As a work's last owner, gloo's thread would free Python's tensors, which aborts a process that is exiting.
        self._finished.extend(pending)

    def _combine(self, numbers: Sequence[T], code: str, operation: Callable[[Any], Any]) -> list[T]:
        layout = struct.Struct(f"<{len(numbers)}{code}")

        def combined(messages: Iterable[bytes]) -> list[T]:
            return [*map(operation, zip(*map(layout.unpack, messages), strict=True))]

        return combined(self.gather_bytes(layout.pack(*numbers), lambda *pair: layout.pack(*combined(pair))))

    def _merge_along_tree(self, message: bytes, merge: Merge) -> bytes:
        """Go up a binary tree and down again, so no worker talks to more than three. gloo's ring would pass all."""
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.count))
        arrived = {child: _as_tensor(message) for child in children}
        self._swap(arrived, {})
        merged = _as_tensor(reduce(merge, (each.numpy().tobytes() for each in arrived.values()), message))
        if self.rank:
            self._swap({}, parent := {(self.rank - 1) // 2: merged})
            self._swap(parent, {})
        self._swap({}, dict.fromkeys(children, merged))
        self.bytes_sent += len(message)
        return merged.numpy().tobytes()

    def _gather_pickles(self, value: T, *, on_all: bool) -> list[T]:
        own = pickle.dumps(value)
        message = _as_tensor(own.ljust(self.max_numbers([len(own)])[0]))  # a pickle says where it ends
        with self._talking():
            if on_all:
                parts = self._gather_tensor(message)
            else:
                parts = [*message.repeat(self.count * self.is_leader, 1)]
                self._finish([dist.gather(message, parts or None, 0, self._hosts, async_op=True)])
        return [value if rank == self.rank else pickle.loads(part.numpy().data) for rank, part in enumerate(parts)]

    def _broadcast_pickle(self, value: T) -> T:
        own = pickle.dumps(value) if self.is_leader else b""
        length = np.array([len(own)])
        self._finish([dist.broadcast(torch.from_numpy(length), 0, self._hosts, async_op=True)])
        message = _as_tensor(own.ljust(length[0]))
        self._finish([dist.broadcast(message, 0, self._hosts, async_op=True)])
        return value if self.is_leader else pickle.loads(message.numpy().data)

    def _send(self, value: object, peers: Iterable[int]) -> None:
        message = _as_tensor(pickle.dumps(value))
        for peer in peers:
            dist.send(torch.tensor([len(message)], device="cpu"), peer, group=self._hosts)
            dist.send(message, peer, group=self._hosts)

    def _receive(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(length, peer, group=self._hosts)
        message = bytearray(int(length))
        dist.recv(torch.frombuffer(message, dtype=torch.uint8), peer, group=self._hosts)
        return pickle.loads(message)

    def _group(self, tensor: Tensor) -> Any:
        return self._hosts if tensor.is_cpu else None

    def sends_directly(self, tensor: Tensor) -> bool:
        """Say whether this tensor goes straight to each peer. It is no collective."""
        small = tensor.nbytes * (self.count - 1) <= _DIRECT_BYTES
        return tensor.is_cpu and small and self.count <= _DIRECT_WORKERS

    def _gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        if self.sends_directly(tensor):
            return self._gather_directly(tensor)
        self.bytes_sent += tensor.nbytes
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        self._finish([dist.all_gather(parts, tensor, group=self._group(tensor), async_op=True)])
        return parts

    def _gather_directly(self, tensor: Tensor) -> list[Tensor]:
        self.bytes_sent += tensor.nbytes
        parts = [tensor if rank == self.rank else torch.empty_like(tensor) for rank in range(self.count)]
        peers = self._peers()
        self._swap({peer: parts[peer] for peer in peers}, dict.fromkeys(peers, tensor))
        return parts

    def _peers(self) -> list[int]:
        return [rank for rank in range(self.count) if rank != self.rank]

    def _swap(self, incoming: Mapping[int, Tensor], outgoing: Mapping[int, Tensor]) -> None:
        pending: list[Any] = [dist.irecv(tensor, peer, group=self._hosts) for peer, tensor in incoming.items()]
        pending += [dist.isend(tensor, peer, group=self._hosts) for peer, tensor in outgoing.items()]
        for work in pending:
            work.wait()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self.before_talking()
        start = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            if not (torch_private.is_timeout(error) or torch_private.is_lost_connection(error)):
                raise
            if torch_private.is_timeout(error):
                raise WorkerLost(
                    f"samplewise: worker {self.rank} stops, because another has not answered for {self.timeout}; "
                    "if it was only slow, set SAMPLEWISE_TIMEOUT to a longer time, such as '2 h'"
                ) from error
            raise WorkerLost(
                f"samplewise: worker {self.rank} stops, because another worker ended or no longer answers"
            ) from error
        finally:
            self.seconds += time.perf_counter() - start


def with_flags(merge: Merge | None, length: int) -> Merge | None:
    """Return the merge of messages that go on after `length` with bytes of which the largest counts."""
    return merge and (lambda a, b: merge(a[:length], b[:length]) + bytes(map(max, a[length:], b[length:])))


def _as_tensor(message: bytes) -> Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)


def _add_up(parts: Sequence[Tensor], out: Tensor) -> None:
    """Add in the order of rank, so that all workers get the same bits. `out` may be among the parts."""
    first, second, *others = parts
    if others:
        out.copy_(sum(others, first + second))
    else:
        torch.add(first, second, out=out)
