"""Sharding a model, or taking over one that is sharded already."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from samplewise import seeds, torch_private
from samplewise.errors import UserError
from samplewise.parallel.scratch import temporary
from samplewise.parallel.sharded import first_weights
from samplewise.parallel.sharded.blocks import Blocks, Part, divide, inner_first
from samplewise.parallel.sharded.exchange import NEEDS_WEIGHTS, Exchange, Unit
from samplewise.parallel.sharded.summing import ShardedSum
from samplewise.parallel.sync import Reducer
from samplewise.parallel.workers import Workers
from samplewise.tensors import is_sharded, local, map_tensors, own_rows, placed_like, tensors_in

_UNIT = "samplewise_unit"


class ShardedModel:
    """Shards a model by `blocks`, on its device. One worker has nobody to share it with."""

    def __init__(
        self, model: nn.Module, blocks: Blocks | Literal[False], workers: Workers, seed: int, device: torch.device
    ) -> None:
        self._model, self._workers, self._device = model, workers, device
        self._depth = 0
        self._successors: dict[Tensor, Tensor] = {}
        self._were_trainable: list[bool] = []
        self._on_meta = {name: each for name, each in _named_tensors(model) if each.is_meta}
        was_sharded = any(map(is_sharded, model.parameters()))
        outer = [model]
        if was_sharded or blocks is False:
            if self._on_meta:
                raise UserError(
                    f"{next(iter(self._on_meta))} is on the meta device; "
                    "call to_empty and initialise it, or leave sharding to Trainer(shard=True)"
                )
            self._check_layout()
        else:
            parts = divide(model, blocks)
            self._shard(parts, seed)
            outer = [part.module for part in parts if not part.is_block]
        self.units = self._take_over(outer)

    def reducer(self, *, is_ordered: bool) -> Reducer:
        return ShardedSum(self.units, Exchange.of(self._workers), is_ordered=is_ordered)

    def reshard(self) -> None:
        """A call of the model leaves its outermost weights gathered, in place of the parameters."""
        for unit in self.units if not self._depth else ():
            unit.module.reshard()

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Inside, each worker may call any part of the model, as often as it likes."""
        self.check_initialised()
        for unit in self.units:
            if not unit.is_block:
                unit.module.unshard()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.reshard()
        if self.units:  # the others may still need these weights
            self._workers.before_talking()

    def follow(self, optimizers: Iterable[Optimizer]) -> None:
        """Pass on what has been done with the parameters from before the sharding, in optimizers and by the user."""
        for place, (old, new) in enumerate(self._successors.items()):
            if old.requires_grad != self._were_trainable[place]:
                self._were_trainable[place] = new.requires_grad = old.requires_grad
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if not self._successors.keys().isdisjoint(group["params"]):
                    self._replace_parameters(optimizer, group)
                if group.get("foreach", False) is None and len({*map(is_sharded, group["params"])}) > 1:
                    group["foreach"] = False  # its kernels take one kind of tensor at a time

    def check_initialised(self) -> None:
        """Call this before the model is used, since weights may be loaded after the trainer is built."""
        if self._on_meta:
            unset = [
                name
                for name, tensor in self._on_meta.items()
                if first_weights.is_unset(self._successors.get(tensor, tensor))
            ]
            if names := [*dict.fromkeys(chain(*self._workers.gather(unset)))]:
                raise UserError(
                    f"{', '.join(names[:5])}{' and others' * (len(names) > 5)} came from the meta device, and got no "
                    "values; give the module a reset_parameters method that sets them, or call sw.load_weights"
                )
            self._on_meta = {}

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.units and torch_private.is_about_missing_weights(error):
                raise UserError(NEEDS_WEIGHTS) from error
            raise

    def _replace_parameters(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        for place, old in enumerate(group["params"]):
            if (new := self._successors.get(old)) is not None:
                group["params"][place] = new
                for name, value in optimizer.state.pop(old, {}).items():
                    is_moment = isinstance(value, Tensor) and value.shape == new.shape
                    optimizer.state[new][name] = placed_like(new, value) if is_moment else value

    def _shard(self, parts: list[Part], seed: int) -> None:
        has_group = dist.is_available() and dist.is_initialized()
        mesh = _mesh(self._device) if has_group else None
        inside = {parameter for part in parts for parameter in part.parameters}
        rest = [tensor for _, tensor in _named_tensors(self._model) if tensor not in inside]
        values = self._first_values([*(part.parameters for part in parts), rest], inside, seed)
        for tensor in rest:
            self._place(tensor, values.pop(tensor, None))
        for part in parts:
            for tensor in part.parameters:
                self._place(tensor, values.pop(tensor, None))
            if mesh is not None:
                self._workers.broadcast_([] if self._on_meta else part.parameters)
                self._successors |= _fully_shard(part, mesh, {each for each in rest if isinstance(each, nn.Parameter)})
            elif part.is_block:  # as on several workers: with a hook, torch's attention layers evaluate to other bits
                part.module.register_forward_hook(_copy_views)
        self._were_trainable = [parameter.requires_grad for parameter in self._successors]

    def _first_values(self, groups: Sequence[list[Tensor]], inside: set[Tensor], seed: int) -> dict[Tensor, Tensor]:
        """Return this worker's rows of each tensor on the meta device. All workers draw all of them."""
        if not self._on_meta:
            return {}
        if real := next((name for name, each in self._model.named_parameters() if not each.is_meta), None):
            raise UserError(
                f"{next(iter(self._on_meta))} is on the meta device, and {real} is not; build all of the model there"
            )
        values = {}
        for number, group in enumerate(groups):
            tensors = [tensor for tensor in group if tensor.is_meta]
            own_seed = seeds.derive(seed, seeds.Purpose.WEIGHTS, number)
            first_weights.initialise(self._model, tensors, own_seed, self._device)
            for tensor in tensors:
                own = tensor.detach()[self._rows(tensor)] if tensor in inside else tensor.detach()
                values[tensor] = temporary(own.shape, own.dtype, own.device).copy_(own)
                del own  # a view would keep the tensor from being swapped
                first_weights.replace_values(tensor, torch.empty_like(tensor, device="meta"))
        return values

    def _place(self, tensor: Tensor, own: Tensor | None) -> None:
        if own is None:
            moved = tensor.detach().to(self._device)
            tensor.grad, tensor.data = None, moved.contiguous() if isinstance(tensor, nn.Parameter) else moved
        elif own.shape == tensor.shape:
            first_weights.replace_values(tensor, own.clone())
        else:  # FSDP2 reads only this worker's rows
            first_weights.replace_values(tensor, temporary(tensor.shape, own.dtype, own.device))
            tensor.detach()[self._rows(tensor)] = own

    def _rows(self, tensor: Tensor) -> slice:
        return own_rows(len(tensor), self._workers.rank, self._workers.count)

    def _check_layout(self) -> None:
        managed = {each for module in _fsdp_modules(self._model) for each in torch_private.sharded_parameters(module)}
        for module in _fsdp_modules(self._model):
            module.reshard()
        parameter: Any
        for name, parameter in self._model.named_parameters():
            if not is_sharded(parameter):
                parameter.data = parameter.data.to(self._device)
                continue
            mesh, is_by_rows = parameter.device_mesh, parameter.placements[0].is_shard(0)
            if parameter not in managed or not is_by_rows or mesh.mesh.tolist() != [*range(self._workers.count)]:
                raise UserError(
                    f"{name} is placed as {parameter.placements} on a mesh of shape {mesh.shape}; only fully_shard "
                    "over all workers and along the first axis is supported, so leave sharding to Trainer(shard=True)"
                )
            if local(parameter).device != self._device:
                raise UserError(
                    f"{name} is sharded on {local(parameter).device}, and the trainer is on {self._device}; "
                    "shard it there, with no offloading"
                )

    def _take_over(self, outer: list[nn.Module]) -> list[Unit]:
        modules = _fsdp_modules(self._model)
        if fresh := [module for module in modules if _UNIT not in vars(module)]:
            # FSDP2 wants one type among a unit's trainable parameters, for a sum that it is not going to take.
            trainable = [each.requires_grad_(False) for each in self._model.parameters() if each.requires_grad]
            for module in reversed(fresh):
                torch_private.start_fsdp(module)
            for parameter in trainable:
                parameter.requires_grad_(True)
        for module in fresh:
            vars(module)[_UNIT] = unit = Unit(module, Exchange.of(self._workers), is_block=module not in outer)
            if unit.is_block:
                module.register_forward_hook(_copy_views, prepend=True)
            else:  # its weights stay gathered, so it may return views
                warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(module).__name__}\) returned a view")
                module.set_reshard_after_forward(False, recurse=False)
                module.set_reshard_after_backward(False, recurse=False)
            unit.listen()
            _keep_recurrent_weights_in_place(module)
        return [vars(module)[_UNIT] for module in modules]


def _keep_recurrent_weights_in_place(module: nn.Module) -> None:
    """On a GPU, a recurrent layer moves its weights into a buffer for cuDNN, where no later gathering reaches them."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["flatten_parameters"] = _do_nothing
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _do_nothing() -> None:
    """Unlike a lambda, this can be pickled with the model."""


def _copy_views(module: nn.Module, inputs: object, output: Any) -> Any:
    """If a view is changed in place, as by an in-place ReLU, it loses the hook that gathers the block's weights."""
    if any(tensor.requires_grad and torch_private.is_view(tensor) for tensor in tensors_in(output)):
        return map_tensors(lambda tensor: tensor.clone() if torch_private.is_view(tensor) else tensor, output)
    return None


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _fsdp_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in dict.fromkeys(inner_first(model)) if isinstance(module, kind)]


def _mesh(device: torch.device) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def _fully_shard(part: Part, mesh: Any, ignored: set[Any]) -> dict[Tensor, Tensor]:
    """Return the parameter that FSDP2 has put in the place of each old one."""
    from torch.distributed.fsdp import fully_shard

    names: dict[Tensor, str] = {parameter: name for name, parameter in part.module.named_parameters()}
    fully_shard(part.module, mesh=mesh, reshard_after_forward=part.is_block, ignored_params=ignored)
    for parameter in part.parameters:  # an optimizer, or the user, may still hold it
        parameter.data = parameter.new_empty(0)
    return {parameter: part.module.get_parameter(names[parameter]) for parameter in part.parameters}
