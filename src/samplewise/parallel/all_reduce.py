"""Summing gradients over the workers, in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samplewise import torch_private
from samplewise.parallel.sync import Numbered, Sync
from samplewise.parallel.workers import Merge, Workers, with_flags

_BUCKET_BYTES = 16 << 20
_ABSENT, _SPARSE, _DENSE = range(3)


@dataclass(frozen=True)
class AllReduce(Sync):
    """Sum the workers' gradients at every update, so that any number of them make the same run."""


class Buckets:
    """A few flat tensors, with a view into them shaped and laid out like each of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.flat: list[Tensor] = []
        views: dict[int, Tensor] = {}
        self.members = fill_buckets(tensors)
        """The places in `tensors` of what each flat tensor holds."""
        for members in self.members:
            sizes = [tensors[member].numel() for member in members]
            self.flat.append(tensors[members[0]].new_zeros(sum(sizes)))
            for member, piece in zip(members, self.flat[-1].split(sizes), strict=True):
                views[member] = view_like(tensors[member], piece)
        self.views = [views[index] for index in range(len(tensors))]

    def fill(self, sources: Sequence[Tensor]) -> None:
        self._copy(self.views, sources)

    def empty_into(self, targets: Sequence[Tensor]) -> None:
        self._copy(targets, self.views)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Given tensors of several types at once, a GPU would copy each with a kernel of its own."""
        with torch.no_grad():
            for members in self.members:
                torch_private.copy_([targets[k] for k in members], [sources[k] for k in members])


def view_like(tensor: Tensor, flat: Tensor) -> Tensor:
    """Return the start of `flat`, with the shape and memory layout of `tensor`."""
    return flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride()).data


def fill_buckets(tensors: Sequence[Tensor], full: int | None = None) -> list[list[int]]:
    """Group the places of the tensors by device and type. A group is closed once it has `full` bytes."""
    full = full or _BUCKET_BYTES
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        members, size = filling.get((tensor.device, tensor.dtype), ([], full))
        if size >= full:
            members, size = [], 0
            buckets.append(members)
        members.append(index)
        filling[tensor.device, tensor.dtype] = members, size + tensor.nbytes
    return buckets


def average(tensors: Sequence[Tensor], workers: Workers) -> list[Tensor]:
    """Return the mean of each floating-point tensor over the workers."""
    buckets = Buckets(tensors)
    buckets.fill(tensors)
    workers.sum_(buckets.flat)
    for flat in buckets.flat:
        flat.div_(workers.count)
    return buckets.views


class _Overlap:
    """Starts each bucket's sum as soon as the last backward pass has filled it, in the same order on all workers.

    The gradients themselves stay as they are, so the sums can be taken again if these turn out to be of no use.
    """

    def __init__(self, workers: Workers, parameters: list[Tensor], buckets: Buckets) -> None:
        self._workers, self._parameters, self._buckets = workers, parameters, buckets
        self._arrived: set[int] = set()
        self._pending: list[Any] = []
        self.is_spoiled = False
        """Whether a gradient grew after it had arrived, as a shared one does under reentrant checkpointing."""

    def passes(self, micro_batches: Sequence[Numbered]) -> Iterator[Numbered]:
        yield from micro_batches[:-1]
        trained = [(place, each) for place, each in enumerate(self._parameters) if each.requires_grad]
        hooks = [each.register_post_accumulate_grad_hook(partial(self._arrive, place)) for place, each in trained]
        try:
            yield from micro_batches[-1:]
        finally:
            for hook in hooks:
                hook.remove()

    def start_the_rest(self) -> None:
        while len(self._pending) < len(self._buckets.flat):
            self._start_next()

    def finish(self) -> None:
        self.start_the_rest()
        self._workers.finish(self._pending)

    def _arrive(self, place: int, _: Tensor) -> None:
        self.is_spoiled |= place in self._arrived
        self._arrived.add(place)
        for members in self._buckets.members[len(self._pending) :]:
            if not self._arrived.issuperset(members):
                break
            self._start_next()

    @torch.no_grad()
    def _start_next(self) -> None:
        number = len(self._pending)
        for place in self._buckets.members[number]:
            _copy_gradient(self._parameters[place], self._buckets.views[place])
        self._pending.append(self._workers.start_sum_(self._buckets.flat[number]))


class GradientSum:
    """Replaces each `.grad` by its sum over the workers. One that no worker has stays None.

    The workers first tell each other which gradients they hold, so that all agree on the buckets. On a small model
    an exchange costs more than the step, so there the last update's bucket is filled and sent along with that message.
    On a large one, the last update's buckets are summed while the last backward pass runs and the message travels.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._dense: list[Tensor] = []
        self._buckets = Buckets([])
        self._overlap: _Overlap | None = None

    def passes(
        self, micro_batches: Sequence[Numbered], parameters: Sequence[Tensor], *, runs_hooks: bool
    ) -> Iterable[Numbered]:
        if len(self._buckets.flat) < 2 or not set(parameters).issuperset(self._dense):
            return micro_batches
        self._overlap = _Overlap(self._workers, self._dense, self._buckets)
        return self._overlap.passes(micro_batches) if runs_hooks else micro_batches

    def __call__(self, parameters: Sequence[Tensor], note: bytes, merge: Merge | None = None) -> list[bytes]:
        workers, flat, overlap, self._overlap = self._workers, self._buckets.flat, self._overlap, None
        if overlap is not None:
            overlap.start_the_rest()
        kinds = [_ABSENT if (grad := p.grad) is None else _SPARSE if grad.is_sparse else _DENSE for p in parameters]
        message = note + bytes([overlap is None or overlap.is_spoiled, *kinds])
        rides_along = bool(parameters) and len(flat) == 1 and workers.sends_directly(flat[0])
        if rides_along:
            self._fill()
            messages = workers.gather_bytes_and_sum_(message, flat[0])
        else:
            messages = workers.gather_bytes(message, with_flags(merge, len(note)))
        if overlap is not None:
            overlap.finish()

        lacks_sums, *kinds = map(max, zip(*(each[len(note) :] for each in messages), strict=True))
        is_summed = rides_along or not lacks_sums
        # The backward pass tends to reach the last parameters first.
        dense = [p for p, kind in zip(parameters, kinds, strict=True) if kind == _DENSE][::-1]
        if dense and list(map(id, dense)) != list(map(id, self._dense)):
            self._dense, self._buckets, is_summed = dense, Buckets(dense), False
        if dense and not is_summed:
            self._sum_dense()
        for parameter, view in zip(dense, self._buckets.views, strict=False):
            parameter.grad = view
        for parameter, kind in zip(parameters, kinds, strict=True):
            if kind == _SPARSE:
                parameter.grad = self._sum_sparse(parameter)
        return [each[: len(note)] for each in messages]

    def _sum_dense(self) -> None:
        """Take the same route as the updates after this one, or a resumed run would round otherwise."""
        if len(self._buckets.flat) > 1:
            _Overlap(self._workers, self._dense, self._buckets).finish()
        else:
            self._fill()
            self._workers.sum_(self._buckets.flat)

    def _fill(self) -> None:
        for parameter, view in zip(self._dense, self._buckets.views, strict=True):
            _copy_gradient(parameter, view)

    def _sum_sparse(self, parameter: Tensor) -> Tensor:
        """Exchange only the rows that were used, so that the cost does not grow with the table."""
        if parameter.grad is None:
            rows = parameter.new_zeros(0, dtype=torch.int64)
            values = parameter.new_zeros(0, *parameter.shape[1:])
        else:
            gradient = parameter.grad.coalesce()
            if gradient.sparse_dim() != 1:
                gradient = gradient.to_dense().to_sparse(1)
            rows, values = gradient.indices()[0], gradient.values()
        counts = [int(count) for (count,) in self._workers.gather_numbers([len(rows)])]

        def join(part: Tensor) -> Tensor:
            padded = part.new_zeros(max(1, *counts), *part.shape[1:])
            padded[: len(part)] = part
            gathered = self._workers.gather_tensor(padded)
            return torch.cat([piece[:count] for piece, count in zip(gathered, counts, strict=True)])

        return torch.sparse_coo_tensor(join(rows)[None], join(values), parameter.shape, check_invariants=False)


def _copy_gradient(parameter: Tensor, view: Tensor) -> None:
    if (gradient := parameter.grad) is None:
        view.zero_()
    else:
        view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
