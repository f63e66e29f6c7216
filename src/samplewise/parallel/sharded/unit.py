"""One FSDP2 module, and what must not be lost because its weights are a passing copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.scratch import HeapTrimmer
from samplewise.tensors import local, map_tensors, tensors_in

NEEDS_WEIGHTS = (
    "the objective needs a sharded block's weights outside its forward pass, as a weight penalty or a gradient penalty "
    "does; leave that block out of shard=[...]. With shard=[], all weights are gathered during an update"
)
_TRIMMER = HeapTrimmer()


class Unit:
    """A block is gathered for its own forward and backward pass. Any other unit stays gathered for a whole update."""

    def __init__(self, name: str, module: Any, *, is_block: bool) -> None:
        self.name, self.module, self.is_block = name, module, is_block
        self.group = torch_private.FsdpGroup(module)
        self.parameters = self.group.sharded_parameters()
        self.gathered: list[Tensor] = []
        self.rounds: list[int] = []
        """The round of each reduction in this update."""
        self.contributions: dict[Tensor, list[int]] = {}
        """The reductions in this update to which this worker has given each parameter's gradient."""
        self.awaits_backward = self.is_updating = False
        self.drift: Tensor | None = None
        """Above zero if a forward pass has changed the values of the gathered weights."""
        self._before_reduction: Callable[[], None] = lambda: None
        self._prepared: set[Tensor] = set()
        self._trained: list[bool] = []
        self._marks: list[tuple[int, Any]] = []
        self._norms: Tensor | None = None
        self._first_norms: Tensor | None = None
        self._bytes = sum(each.nbytes for each in self.parameters)
        # The engine divides by the whole batch's count, so the workers' gradients are summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        if is_block:
            module.register_forward_pre_hook(self._before_forward)
            module.register_forward_hook(self._after_forward, prepend=True)
        else:
            module.set_reshard_after_forward(False, recurse=False)
            module.set_reshard_after_backward(False, recurse=False)

    def start(self) -> None:
        """The gathered parameters come into being with the first gathering, and last."""
        self.gather()
        self.gathered = self.group.gathered_parameters()
        for sharded, gathered in zip(self.parameters, self.gathered, strict=True):
            if gathered.dtype is not sharded.dtype:
                gathered.grad_dtype = sharded.dtype  # a unit's gradients travel in one type
                vars(sharded)["computes_in"] = gathered.dtype
        self.group.release()

    def gather(self) -> None:
        """Make the all-gather, even if this worker holds the weights, and wait for it."""
        self.group.release()
        self.group.gather()

    def note_gathering(self) -> None:
        _TRIMMER.count(self._bytes if self.group.device.type == "cpu" else 0)

    def trained(self) -> list[bool]:
        """An update fixes them at its start, since an idle worker has thawed other phases' weights while it serves."""
        return self._trained if self.is_updating else [each.requires_grad for each in self.parameters]

    def has_gradients(self) -> bool:
        return any(self.group.holds_gradients())

    def prepare(self, before_reduction: Callable[[], None]) -> None:
        """Before an update: follow what has been frozen, thawed or given a hook."""
        self._before_reduction, self.awaits_backward, self.is_updating = before_reduction, False, True
        self.group.drop_gradients()
        self.rounds, self.contributions, self._first_norms = [], {}, None
        if (trained := [each.requires_grad for each in self.parameters]) != self._trained:
            if len({each.dtype for each in self.parameters if each.requires_grad}) > 1:
                raise UserError(f"the trainable weights of {self.name} differ in their type; give them one")
            self._trained = trained
            self.group.follow_trainable()
        for sharded, gathered in zip(self.parameters, self.gathered, strict=True):
            if sharded.requires_grad and sharded not in self._prepared:
                self._prepared.add(sharded)
                sharded.register_hook(_refuse_direct_gradient)
                gathered.requires_grad_().register_hook(partial(_run_hooks_of, sharded))

    def reduce(self, round_number: int, *, releases: bool) -> None:
        """Have FSDP2 sum the gradients over the workers. Those that this worker lacks count as zero."""
        held, trained = self.group.holds_gradients(), self.trained()
        for sharded, gathered, is_held, is_trained in zip(self.parameters, self.gathered, held, trained, strict=True):
            if is_held:
                self.contributions.setdefault(sharded, []).append(len(self.rounds))
            elif is_trained:
                gathered.grad = torch.zeros_like(gathered, dtype=gathered.grad_dtype)
        self.rounds.append(round_number)
        self._before_reduction()
        self.group.reduce(releases=releases)

    def watch(self) -> None:
        """Remember the gathered weights well enough to notice an edit, without waiting for the device."""
        self._marks = torch_private.edit_marks(self.gathered)
        if not torch.is_grad_enabled():
            self._norms = None
        elif self.is_updating and self._first_norms is not None:  # each of its passes gathers the same values
            self._norms = self._first_norms
        else:
            self._norms = self._first_norms = self._measure()

    def check_unedited(self) -> None:
        if self._marks != torch_private.edit_marks(self.gathered):
            raise edited(self)
        if self._norms is not None and self.group.is_gathered:  # an edit through `.data` leaves no mark
            drift = (self._measure() - self._norms).abs().nan_to_num().max()
            self.drift = drift if self.drift is None else self.drift + drift
        self._norms = None

    @torch.no_grad()
    def _measure(self) -> Tensor:
        values = [local(each).detach() for each in self.gathered]
        if values[0].is_cpu:  # a sum is several times faster than a norm there
            return torch.stack([each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in values])
        widest = torch.float64 if any(each.dtype is torch.float64 for each in values) else torch.float32
        return torch.stack([*torch_private.norms(values, dtype=widest)])

    @torch_private.never_compiled
    def _before_forward(self, module: nn.Module, inputs: object) -> None:
        if not torch_private.is_in_backward():
            self.watch()

    @torch_private.never_compiled
    def _after_forward(self, module: nn.Module, inputs: object, output: Any) -> Any:
        if not torch_private.is_in_backward():
            self.check_unedited()
            self.awaits_backward |= any(tensor.requires_grad for tensor in tensors_in(output))
        return _copy_views(output)


def edited(unit: Unit) -> UserError:
    return UserError(
        f"a forward pass changes a weight of {unit.name}, and that would be lost with the gathered copy; "
        "clamp or normalise it in a callback, or compute with a changed copy"
    )


def _copy_views(output: Any) -> Any:
    """If a view is changed in place, as by an in-place ReLU, it loses the hook that gathers the block's weights."""
    if any(tensor.requires_grad and torch_private.is_view(tensor) for tensor in tensors_in(output)):
        return map_tensors(lambda tensor: tensor.clone() if torch_private.is_view(tensor) else tensor, output)
    return None


def _refuse_direct_gradient(gradient: Tensor) -> None:
    """Autograd reaches a shard only if the objective has computed with it, and no reduction would sum that."""
    raise UserError(NEEDS_WEIGHTS)


def _run_hooks_of(sharded: Tensor, gradient: Tensor) -> Tensor:
    """The user's hooks see each micro-batch's whole gradient, as they do without sharding."""
    for hook in torch_private.gradient_hooks(sharded):
        if hook is not _refuse_direct_gradient and (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient
