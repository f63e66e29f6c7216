"""How workers gather a sharded model's weights, and sum its gradients, without making the same passes.

FSDP2 expects every worker to run the same blocks in the same order. Otherwise it hangs, or joins the shards of two
different blocks. Here the workers first tell each other what they need, and all serve every request. So a worker may
have fewer micro-batches or none, skip a layer, or generate a longer text.
"""

import math
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.scratch import HeapTrimmer
from samplewise.parallel.workers import Workers
from samplewise.tensors import as_sharded, local, summing_dtype

_MESSAGE = struct.Struct("<BiB")
_DTYPES = (torch.uint8, torch.float32, torch.bfloat16, torch.float16, torch.float64)
"""What a unit's weights travel as. One with several types sends bytes."""
_NO_UNIT = -1
NEEDS_WEIGHTS = (
    "the objective needs a sharded block's weights outside its forward pass, as a weight penalty or a gradient "
    "penalty does; leave that block out of shard=[...]. With shard=[], all weights are gathered during an update"
)


class _Need(IntEnum):
    WEIGHTS = 0
    SUM = 1
    NEXT_ROUND = 2
    """This worker has ended a pass, and waits for the others to end theirs."""
    NOTHING = 3
    """This worker waits for all the others to get as far."""


class _Request(NamedTuple):
    need: int
    unit: int
    """For a worker that waits, one of which it still holds gradients."""
    dtype: int = 0


class Unit:
    """One FSDP2 module. FSDP2 decides when its weights are gathered. Its gradients are taken away as they arrive."""

    def __init__(self, module: Any, exchange: "Exchange", *, is_block: bool) -> None:
        self.module, self.is_block, self.number = module, is_block, exchange.register(self)
        self.parameters = torch_private.sharded_parameters(module)
        self.trained: list[Tensor] = []
        self.pending: dict[Tensor, Tensor] = {}
        """This worker's whole gradients that it has yet to send."""
        self.total: Tensor | None = None
        """This worker's rows of the sum so far, of all trained parameters."""
        self.on_gradient: Callable[[Unit, Tensor, Tensor], None] | None = None
        self._exchange = exchange
        module.set_custom_all_gather(self)

    def listen(self) -> None:
        """The gathered parameters come into being with the first gathering, and last."""
        self.module.unshard()
        for parameter, gathered in zip(self.parameters, torch_private.gathered_parameters(self.module), strict=True):
            gathered.requires_grad_(True).register_post_accumulate_grad_hook(partial(self._arrive, parameter))
        self.module.reshard()

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._exchange.workers.scratch.empty(size, dtype, device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        """FSDP2's all-gather. Its input already lies in this worker's slice of the output."""
        if group.size() != self._exchange.workers.count:
            raise UserError("this model is gathered among some of the workers; set reshard_after_forward to a bool")
        self._exchange.gather(self, output_tensor)

    def weights_to_share(self, dtype: torch.dtype) -> Tensor:
        """Return what FSDP2 would have passed to the all-gather, had this worker needed the unit too."""
        workers, pieces = self._exchange.workers, []
        for parameter in self.parameters:
            own = local(parameter).detach().flatten()
            own = F.pad(own, (0, padded_size(parameter.shape, workers.count) - len(own)))
            pieces.append(own.view(dtype) if dtype is torch.uint8 else own.to(dtype))
        flat = self.allocate((workers.count, sum(map(len, pieces))), dtype=dtype, device=pieces[0].device)
        torch.cat(pieces, out=flat[workers.rank])
        return flat.view(-1)

    def gradients_to_send(self) -> Tensor:
        """Give up the pending gradients, as one slice for each worker."""
        count, first = self._exchange.workers.count, local(self.trained[0])
        dtype = max(map(summing_dtype, self.trained), key=lambda each: each.itemsize)
        zero, pending, self.pending = first.new_zeros((), dtype=dtype), self.pending, {}
        gradients = [pending[each].to(dtype) if each in pending else zero.expand(each.shape) for each in self.trained]
        size = sum(padded_size(each.shape, count) for each in self.trained)
        flat = self.allocate((count, size), dtype=dtype, device=first.device)
        torch_private.chunk_cat(gradients, out=flat)
        if self.total is None:
            self.total = flat.new_zeros(size)
        return flat.view(-1)

    def hand_out(self, used: set[Tensor]) -> None:
        """Move the sum into `.grad`. A parameter that no worker has used gets none."""
        total, self.total = self.total, None
        if any(parameter.grad is not None for parameter in self.trained):  # by way of full_tensor(), and not summed
            raise UserError(NEEDS_WEIGHTS)
        sizes = [padded_size(each.shape, self._exchange.workers.count) for each in self.trained]
        for parameter, piece in zip(self.trained, () if total is None else total.split(sizes), strict=False):
            if parameter in used:
                own, mesh = local(parameter), parameter.device_mesh  # type: ignore[attr-defined]
                parameter.grad = as_sharded(piece[: own.numel()].view(own.shape).to(own.dtype), parameter.shape, mesh)

    def _arrive(self, parameter: Tensor, gathered: Tensor) -> None:
        if self.on_gradient is not None and (gradient := gathered.grad) is not None:
            gathered.grad = None
            self.on_gradient(self, parameter, gradient.detach())


class Exchange:
    """One for each process, since a worker that waits has to serve all sharded models."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.is_ordered = False
        self.summed: set[int] = set()
        """The units whose gradients were summed in this round."""
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._registered = 0
        self._is_talking = False
        self._in_flight: tuple[Tensor, Tensor, Any] | None = None
        self._trimmer = HeapTrimmer()

    @classmethod
    def of(cls, workers: Workers) -> "Exchange":
        if not isinstance(workers.before_talking, cls):
            workers.before_talking = cls(workers)
        return workers.before_talking

    def register(self, unit: Unit) -> int:
        self._registered += 1
        self._units[self._registered] = unit
        return self._registered

    def __call__(self) -> None:
        """Serve the others until all of them have called this, as they do before any other collective."""
        if not self._is_talking:
            self._wait(_Need.NOTHING)

    def end_round(self) -> None:
        """Serve the others until none is in a pass, and sum the gradients that are left."""
        self._wait(_Need.NEXT_ROUND)

    def gather(self, unit: Unit, flat: Tensor) -> None:
        self._trimmer.count(flat)
        with self._talking():
            self._meet(_Request(_Need.WEIGHTS, unit.number, _DTYPES.index(flat.dtype)), flat)

    def send_gradients(self, unit: Unit) -> None:
        with self._talking():
            while True:
                requests = self._meet(_Request(_Need.SUM, unit.number))
                if self._sum_next(requests) == unit.number:
                    return

    def _wait(self, need: _Need) -> None:
        with self._talking():
            while True:
                holding = (number for number, unit in self._units.items() if unit.pending)
                requests = self._meet(_Request(need, max(holding, default=_NO_UNIT)))
                if self._sum_next(requests) == _NO_UNIT and min(each.need for each in requests) >= need:
                    break
            self._wait_for_reduce_scatter()
            self.summed.clear()

    def _meet(self, own: _Request, flat: Tensor | None = None) -> list[_Request]:
        """Exchange requests, and serve those for weights."""
        requests = [_Request(*_MESSAGE.unpack(each)) for each in self.workers.gather_bytes(_MESSAGE.pack(*own))]
        for request in sorted({each for each in requests if each.need == _Need.WEIGHTS}):
            if flat is not None and request == own:
                self.workers.all_gather_(flat)
            else:
                self.workers.all_gather_(self._units[request.unit].weights_to_share(_DTYPES[request.dtype]))
        return requests

    def _sum_next(self, requests: list[_Request]) -> int:
        """Choose a unit, once nobody computes, and sum it. Whoever asked for that one may then go on."""
        if any(each.need == _Need.WEIGHTS for each in requests):
            return _NO_UNIT
        asked = {each.unit for each in requests if each.need == _Need.SUM}
        # The backward pass reaches later units first, so a worker that is past this one has most likely skipped it.
        number = max(asked or {each.unit for each in requests})
        # If it has not, its term would be added out of order. The others then keep theirs until the round ends.
        if number != _NO_UNIT and not (self.is_ordered and len(asked) > 1):
            self._sum(self._units[number])
        return number

    def _sum(self, unit: Unit) -> None:
        flat = unit.gradients_to_send()
        assert unit.total is not None
        self.summed.add(unit.number)
        self._wait_for_reduce_scatter()
        if self.is_ordered or self.workers.sends_in_pairs(flat):
            self.workers.reduce_scatter_(unit.total, flat, range(self.workers.count))
        else:  # it travels while the next unit's backward pass runs
            arriving = torch.empty_like(unit.total)
            self._in_flight = unit.total, arriving, self.workers.start_reduce_scatter(arriving, flat)

    def _wait_for_reduce_scatter(self) -> None:
        if self._in_flight is not None:
            (total, arrived, work), self._in_flight = self._in_flight, None
            self.workers.finish([work])
            total += arrived

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self._is_talking = True
        try:
            with torch.no_grad():
                yield
        finally:
            self._is_talking = False


def padded_size(shape: Sequence[int], count: int) -> int:
    """Return the number of elements in the largest shard. All travel at that size."""
    return -(-shape[0] // count) * math.prod(shape[1:])
