"""A model's buffers during an update.

Every micro-batch starts from the same buffers, and their changes are averaged, weighted by examples.
So running statistics depend neither on the order of the micro-batches nor on who computed them.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.all_reduce import Buckets, average
from samplewise.parallel.workers import Workers
from samplewise.tensors import forms, is_continuous, is_ordinary, named_modules, summing_dtype

_LOOKS_FOR_QUEUES = 4


class Buffers:
    """The buffers that are in the model's `state_dict`. The others are caches and constants."""

    def __init__(self, model: nn.Module, workers: Workers) -> None:
        self._model, self._workers = model, workers
        self._slots = self._find()
        self.unshared: dict[str, Tensor] = {}
        """Those that are new or have a new shape, until `share` has given them to all workers."""
        self._has_shared = False
        self._tensors: list[Tensor] = []
        self._before = self._after = Buckets([])
        self._forms = forms([])
        self._changes: list[Tensor] = []
        self._looks_left = _LOOKS_FOR_QUEUES
        self._queue: tuple[str, int] | None = None
        """A buffer that a micro-batch has used as a queue, and that micro-batch's examples."""

    @property
    def names(self) -> list[str]:
        return [*self._slots]

    def named(self) -> dict[str, Tensor]:
        return dict(zip(self._slots, self.current(), strict=True))

    def current(self) -> list[Tensor]:
        return [table[name] for table, name in self._slots.values()]

    def follow(self) -> None:
        """Take note of buffers that the model has gained or lost."""
        known, self._slots = self._slots, self._find()
        if self._workers.count > 1:  # a forward pass may have made them, which an idle worker never ran
            self.unshared |= {name: _on_host(new) for name, new in self.named().items() if name not in known}

    def remember(self, *, has_shared: bool = False) -> None:
        if not (self._slots or self._tensors):
            return
        tensors = self.current()
        if (now := forms(tensors)) != self._forms:
            self._before, self._after, self._forms = Buckets(tensors), Buckets(tensors), now
        self._tensors, self._changes, self._has_shared = tensors, [], has_shared
        self._before.fill(tensors)

    def rewind(self) -> None:
        """Put back what `remember` saw. A module may have assigned a new tensor, so that is undone too."""
        self._changes = []
        self.assign(self._before)

    def undo_pass(self) -> None:
        """Undo what has changed since the last micro-batch was collected."""
        self.assign(self._before)

    def collect(self, examples: int, number: int) -> None:
        """Note how a micro-batch has changed the buffers, and rewind them for the next."""
        if self._looks_left and self._slots and self.have_kept_their_form():
            self._looks_left -= 1
            self._queue = self._queue or self._find_queue(examples)
        self.count_changes(examples)
        self.assign(self._before)

    def count_changes(self, examples: int) -> None:
        if not self._slots or not examples:
            return
        tensors = self.current()
        for name, tensor, before in zip(self._slots, tensors, self._before.views, strict=True):
            if tensor.shape != before.shape:
                self._note_new_shape(name, tensor)
        if self.unshared:
            return
        self._after.fill(tensors)
        for total, before, after in zip(self._totals(), self._before.flat, self._after.flat, strict=True):
            total.add_(after.to(total.dtype) - _origin(before).to(total.dtype), alpha=examples)

    def collect_whole_batch(self, change: Callable[[], None], examples: int, own: Sequence[int], leads: bool) -> None:
        """Let `change` act once for all `examples`. `own` are this worker's micro-batches' sizes.

        The first of those has just been computed, and is yet to be collected: it carries its share of the change.
        """
        later = sum(own[1:])
        self.count_changes(-later)
        change()
        self.count_changes(later)
        if not own:
            self.rewind()

    def merge(self, examples: int, *, over_workers: bool) -> None:
        """Apply the mean of the changes that were collected."""
        if not self._slots or not examples:
            return
        if self._queue is not None and self._queue[1] < examples:
            raise UserError(
                f"the buffer {self._queue[0]!r} takes a row for each example, as a queue does, and the mean over "
                "micro-batches would ruin it; change it outside the objective, as in a callback, or in the loss of "
                "sw.whole_batch, or do not split the batch"
            )
        if over_workers:
            self._workers.sum_(self._totals())
        for total, before, after in zip(self._totals(), self._before.flat, self._after.flat, strict=True):
            change = total / examples
            if not is_continuous(before):
                change = change.round() if before.dtype is torch.bool else change.round().to(torch.int64)
            after.copy_(_origin(before) + change)
        self.assign(self._after)

    def share(self, device: torch.device) -> None:
        """Start the update again with the `unshared` buffers in place, as though they had been there before it."""
        self.rewind()
        self.follow()
        modules, shares = named_modules(self._model), self._workers.gather(self.unshared)
        for name in dict.fromkeys(name for share in shares for name in share):
            tensor = max((share[name] for share in shares if name in share), key=Tensor.numel)
            owner, _, leaf = name.rpartition(".")
            vars(modules[owner]).pop(leaf, None)
            modules[owner].register_buffer(leaf, tensor.to(device))
        self._slots, self.unshared = self._find(), {}
        self.remember(has_shared=True)

    def peaks(self) -> list[Tensor]:
        """Return a few 0-d tensors, of which one is NaN or +inf if `spoiled` may have something to say."""
        if not self._slots:
            return []
        tensors = self.before_and_after()[1].flat if self.have_kept_their_form() else self.current()
        return [tensor.max() for tensor in tensors if tensor.is_floating_point() and tensor.numel()]

    def spoiled(self) -> str | None:
        """Name a buffer in which a finite value has become NaN or +inf. A mask may well gain a -inf."""
        for (name, tensor), before in zip(self.named().items(), self._before.views, strict=True):
            if tensor.is_floating_point() and tensor.shape == before.shape:  # noqa: SIM102
                if (before.isfinite() & ~(tensor < math.inf)).any():
                    return name
        return None

    def have_kept_their_form(self) -> bool:
        """Say whether all have the shapes, types and devices that `remember` saw."""
        return forms(self.current()) == self._forms

    def before_and_after(self) -> tuple[Buckets, Buckets]:
        """Return flat copies of the buffers as `remember` saw them, and as they are. They must have kept their form."""
        self._after.fill(self.current())
        return self._before, self._after

    @torch.no_grad()
    def average(self) -> None:
        """Give all workers the same buffers, after each has kept its own for a block."""
        floats = [tensor for tensor in self.current() if tensor.is_floating_point()]
        if floats and self._workers.count > 1:
            torch_private.copy_(floats, average(floats, self._workers))
        self._workers.broadcast_([tensor for tensor in self.current() if not tensor.is_floating_point()])

    def lie_on(self, device: torch.device) -> bool:
        return all(flat.device.type == device.type for flat in self._before.flat)

    def _find(self) -> dict[str, tuple[dict[str, Tensor], str]]:
        kept = {id(value) for value in self._model.state_dict(keep_vars=True).values()}
        return {
            f"{owner}.{name}".removeprefix("."): (torch_private.buffer_table(module), name)
            for owner, module in named_modules(self._model).items()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in kept and _can_change(buffer)
        }

    def _find_queue(self, examples: int) -> tuple[str, int] | None:
        modules = named_modules(self._model)
        for (name, after), before in zip(self.named().items(), self._before.views, strict=True):
            is_torchs = type(modules[name.rpartition(".")[0]]).__module__.startswith("torch")
            if examples and not (is_torchs and _is_statistic(name)) and _is_queue(before, after, examples):
                return name, examples
        return None

    def _note_new_shape(self, name: str, tensor: Tensor) -> None:
        """Quantization observers, say, take their shape from their first input."""
        if self._has_shared:
            raise UserError(
                f"the buffer {name!r} changes its shape in every forward pass, so it cannot be averaged over "
                "micro-batches; if it is a cache, register it with persistent=False"
            )
        if name not in self.unshared or tensor.numel() > self.unshared[name].numel():
            self.unshared[name] = _on_host(tensor)

    def _totals(self) -> list[Tensor]:
        if not self._changes:
            self._changes = [torch.zeros_like(flat, dtype=_wide(flat)) for flat in self._before.flat]
        return self._changes

    def assign(self, source: Buckets) -> None:
        """Give the model's buffers these values, in the tensors that `remember` saw."""
        if self._slots:
            for (table, name), tensor, view in zip(self._slots.values(), self._tensors, source.views, strict=True):
                table[name] = tensor if tensor.shape == view.shape else tensor.resize_(view.shape)
            source.empty_into(self._tensors)


class OrderedBuffers(Buffers):
    """Adds the changes in the order of the micro-batches, whichever workers have computed them."""

    def __init__(self, model: nn.Module, workers: Workers) -> None:
        super().__init__(model, workers)
        self._collected: dict[int, list[Tensor]] = {}

    def remember(self, *, has_shared: bool = False) -> None:
        super().remember(has_shared=has_shared)
        self._collected = {}

    def rewind(self) -> None:
        super().rewind()
        self._collected = {}

    def collect(self, examples: int, number: int) -> None:
        super().collect(examples, number)
        if self._changes:
            self._collected[number], self._changes = [change.cpu() for change in self._changes], []

    def collect_whole_batch(self, change: Callable[[], None], examples: int, own: Sequence[int], leads: bool) -> None:
        self.rewind()
        change()
        self.collect(leads * examples, -1)

    def merge(self, examples: int, *, over_workers: bool) -> None:
        for changes in self._workers.in_order(self._collected) if self._slots else ():
            for total, change in zip(self._totals(), changes, strict=True):
                total.add_(change.to(total.device))
        super().merge(examples, over_workers=False)


def _is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var", "min_val", "max_val", "scale", "zero_point"))


def _is_queue(before: Tensor, after: Tensor, examples: int) -> bool:
    """Say whether new rows have pushed the others along an axis, or have overwritten one run of them."""
    for axis in range(before.ndim) if not torch.equal(before, after) else ():
        old, new = (each.movedim(axis, 0).reshape(each.shape[axis], -1) for each in (before, after))
        if len(old) <= examples:
            continue
        changed = (old != new).any(1).nonzero()[:, 0].tolist()
        is_one_run = len(changed) == examples and changed[-1] - changed[0] == examples - 1
        kept = ((new[examples:], old[:-examples]), (new[:-examples], old[examples:]))
        if is_one_run or any(torch.equal(*pair) for pair in kept):
            return True
    return False


def _can_change(buffer: Tensor) -> bool:
    if not is_ordinary(buffer):
        return False
    return not any(size > 1 and not stride for size, stride in zip(buffer.shape, buffer.stride(), strict=True))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _origin(before: Tensor) -> Tensor:
    """Changes from an infinity cannot be measured, so there the new values themselves are averaged."""
    return before.nan_to_num(0, 0, 0) if before.is_floating_point() else before


def _wide(tensor: Tensor) -> torch.dtype:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.device.type == "mps":
        return summing_dtype(tensor)
    return torch.float64
