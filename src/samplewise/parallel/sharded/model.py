"""Sharding a model, or taking over one that is sharded already."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.sharded import first_weights
from samplewise.parallel.sharded.blocks import divide
from samplewise.parallel.sharded.building import Builder
from samplewise.parallel.sharded.lockstep import Lockstep, Stack
from samplewise.parallel.sharded.mesh import Teams, meshes_for
from samplewise.parallel.sharded.narrow import narrow_parameters
from samplewise.parallel.sharded.options import Sharding
from samplewise.parallel.sharded.unit import NEEDS_WEIGHTS, Unit
from samplewise.parallel.workers import Workers
from samplewise.tensors import is_sharded

_STACK = "samplewise_stack"


class ShardedModel:
    """Shards a model as `sharding` says, unless it is sharded already. One process has nobody to share it with.

    `narrow` is the type that autocast computes in.
    """

    def __init__(
        self,
        model: nn.Module,
        sharding: Sharding,
        processes: Workers,
        seed: int,
        device: torch.device,
        narrow: torch.dtype | None,
        *,
        is_ordered: bool,
    ) -> None:
        self._model, self._device = model, device
        self._depth, self._knows_order = 0, False
        self._on_meta = [name for name, each in _named_tensors(model) if each.is_meta]
        self.stacks: list[Stack] = []
        self.lockstep: Lockstep | None = None
        if any(map(is_sharded, model.parameters())):
            self._adopt(processes)
        else:
            self._shard(sharding, processes, seed, narrow, is_ordered)
        self.units = [unit for stack in self.stacks for unit in (*stack.outer, *stack.blocks)]
        team = processes.count // self.units[0].group.data_mesh.size() if self.units else 1
        self.workers = Teams(processes, team) if team > 1 else processes
        """Those that the batch is divided among."""

    def reshard(self) -> None:
        """A call of the model leaves its outermost weights gathered, in place of the parameters."""
        for unit in self.units if not self._depth else ():
            unit.group.release()

    def gather_outer(self) -> None:
        """All workers call this. Afterwards, the objective may use any weight that is not a block's."""
        if self.lockstep is not None:
            self.lockstep.expects_passes = True
            self.lockstep.wait()
            for stack in self.stacks:
                stack.called, stack.calling = [], []
            for unit in self.units:
                if not unit.is_block:
                    unit.gather()
                    unit.watch()

    def learn_order(self) -> None:
        """A model may call its blocks in another order than it lists them in. All workers call this."""
        shares, self._knows_order = self.workers.gather([stack.called for stack in self.stacks]), True
        for number, stack in enumerate(self.stacks):
            stack.reorder(max((share[number] for share in shares), key=len))

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Inside, each worker may call any part of the model, as often as it likes."""
        self.check_initialised()
        if self._depth or self.lockstep is None:
            yield
            return
        self.gather_outer()
        self._depth += 1
        try:
            yield
            self.lockstep.wait()  # the others may still need these weights
            for unit in self.units:
                if not unit.is_block:
                    unit.check_unedited()
        finally:
            self._depth -= 1
            self.reshard()
        if not self._knows_order:
            self.learn_order()

    def check_initialised(self) -> None:
        """Call this before the model is used, since weights may be loaded after the trainer is built."""
        if self._on_meta:
            self.reshard()
            tensors = dict(_named_tensors(self._model))
            unset = [name for name in self._on_meta if name in tensors and first_weights.is_unset(tensors[name])]
            if names := [*dict.fromkeys(chain(*self.workers.processes.gather(unset)))]:
                raise UserError(
                    f"{', '.join(names[:5])}{' and others' * (len(names) > 5)} came from the meta device, and got no "
                    "values; give the module a reset_parameters method that sets them, or call sw.load_weights"
                )
            self._on_meta = []

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.units and torch_private.is_about_missing_weights(error):
                raise UserError(NEEDS_WEIGHTS) from error
            raise

    def _shard(
        self, sharding: Sharding, processes: Workers, seed: int, narrow: torch.dtype | None, is_ordered: bool
    ) -> None:
        parts = divide(self._model, sharding.blocks)
        has_group = dist.is_available() and dist.is_initialized()
        meshes = meshes_for(sharding, processes, self._device, is_ordered=is_ordered) if has_group else None
        builder = Builder(self._model, parts, processes, self._device, narrow)
        builder.build(sharding, meshes, seed)
        if meshes is None:
            return
        blocks = [part.module for part in parts if part.is_block]
        self._take_over(processes, {block: narrow_parameters(block) if narrow else set() for block in blocks})
        summed = {each for layer in builder.summed_over_tensor_axis for each in layer.parameters()}
        for stack in self.stacks:
            for unit in (*stack.outer, *stack.blocks):
                for sharded, gathered in zip(unit.parameters, unit.gathered, strict=True):
                    if sharded in summed:
                        gathered.requires_grad_().register_hook(partial(_sum_over, meshes.tensor))

    def _adopt(self, processes: Workers) -> None:
        if self._on_meta:
            raise UserError(
                f"{self._on_meta[0]} is on the meta device; "
                "call to_empty and initialise it, or leave sharding to Trainer(shard=True)"
            )
        groups = [torch_private.FsdpGroup(module) for _, module in _fsdp_modules(self._model)]
        managed = {parameter for group in groups for parameter in group.sharded_parameters()}
        for group in groups:
            group.release()
        for name, tensor in _named_tensors(self._model):
            if not is_sharded(tensor):
                tensor.data = tensor.data.to(self._device)
            elif tensor not in managed:
                raise UserError(f"{name} is a DTensor outside fully_shard; leave the layout to sw.Sharding")
        for mesh in {group.data_mesh for group in groups if group.sharded_parameters()}:
            team = processes.count // mesh.size()
            is_regular = mesh.mesh.flatten().tolist() == [*range(processes.rank % team, processes.count, team)]
            if not is_regular or mesh.device_type != self._device.type:
                raise UserError(
                    f"the model is sharded over {mesh}, which is not all workers on {self._device.type} in their "
                    "order, with any tensor axis last; leave the layout to sw.Sharding"
                )
        self._take_over(processes, None)

    def _take_over(self, processes: Workers, narrow: dict[nn.Module, set[Tensor]] | None) -> None:
        """`narrow` has each block's weights to gather in 16 bits. It is None if the user has made the units."""
        self.lockstep = Lockstep.of(processes)
        roots = [*_roots(self._model, "")]
        if fresh := {root: _units_of(path, root, narrow) for path, root in roots if _STACK not in vars(root)}:
            self.lockstep.wait()
            # The members of a list that has no forward pass are each their own root, and share their sweeps.
            listed = [root for root, units in fresh.items() if all(unit.is_block for unit in units)]
            for members in filter(None, [*([root] for root in fresh if root not in listed), listed]):
                stack = Stack(members, [unit for root in members for unit in fresh[root]])
                for unit in (*stack.outer, *stack.blocks):
                    unit.start()
                self.lockstep.register(stack)
                for root in members:
                    vars(root)[_STACK] = stack
        self.stacks = [*dict.fromkeys(vars(root)[_STACK] for _, root in roots)]


def _units_of(path: str, root: nn.Module, narrow: dict[nn.Module, set[Tensor]] | None) -> list[Unit]:
    modules = [(f"{path}.{name}".strip(".") or "the model", module) for name, module in _fsdp_modules(root)]
    for _, module in modules if narrow is not None else ():
        torch_private.FsdpGroup(module).narrow_only(narrow.get(module, ()) if narrow else ())
    torch_private.start_fsdp(root)
    units: dict[int, Unit] = {}
    for name, module in modules:
        group = torch_private.FsdpGroup(module)
        if parameters := group.sharded_parameters():  # several modules may have been sharded as one
            is_leaf = not any(each is not module for _, each in _fsdp_modules(module))
            is_block = is_leaf and group.reshards_after_forward
            if id(parameters[0]) not in units:
                units[id(parameters[0])] = Unit(name, module, is_block=is_block)
    for module in {module for _, module in modules} - {unit.module for unit in units.values() if unit.is_block}:
        # Its weights stay gathered, so it may return views.
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(module).__name__}\) returned a view")
    for layer in root.modules():
        # On a GPU, it would move its weights into a buffer for cuDNN, where no later gathering reaches them.
        if isinstance(layer, nn.RNNBase):
            vars(layer)["flatten_parameters"] = _do_nothing
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    return [*units.values()]


def _do_nothing() -> None:
    """Unlike a lambda, this can be pickled with the model."""


def _sum_over(mesh: Any, gradient: Tensor) -> Tensor:
    dist.all_reduce(gradient := gradient.clone(), group=mesh.get_group())
    return gradient


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _is_fsdp(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _fsdp_modules(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if _is_fsdp(module)]


def _roots(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if _is_fsdp(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _roots(child, f"{path}.{name}")
