"""Applying tensor parallelism and `fully_shard` to a model.

1. Stand-ins on the meta device take the place of the model's tensors, and PyTorch shards those, which costs no memory.
2. One part at a time gets its values: the leader's, those in its files, or new ones if it is on the meta device.
3. This worker's piece of each goes into the model, and the original object becomes a reference to it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from samplewise import seeds, torch_private
from samplewise.errors import UserError
from samplewise.parallel.pending import is_pending, take_source
from samplewise.parallel.sharded import tensor_plan
from samplewise.parallel.sharded.aliases import find_aliases
from samplewise.parallel.sharded.blocks import Part
from samplewise.parallel.sharded.first_weights import Initialisers, replace_values
from samplewise.parallel.sharded.mesh import Meshes
from samplewise.parallel.sharded.options import Sharding
from samplewise.parallel.sharded.references import Slot, hand_over
from samplewise.parallel.workers import Workers
from samplewise.tensors import box_of, loaded, local


class Builder:
    """`narrow` is the type in which the blocks' matrices are gathered, if not in their own."""

    def __init__(
        self, model: nn.Module, parts: list[Part], workers: Workers, device: torch.device, narrow: torch.dtype | None
    ) -> None:
        self._model, self._parts, self._workers, self._device, self._narrow = model, parts, workers, device, narrow
        self.summed_over_tensor_axis: list[nn.Module] = []
        self._slots: dict[Tensor, list[Slot]] = defaultdict(list)
        self._names: dict[Tensor, str] = {}
        for path, module in model.named_modules():
            for table in (torch_private.member_tables(module)[0], torch_private.buffer_table(module)):
                for name, tensor in table.items():
                    if tensor is not None:
                        self._slots[tensor].append((table, name))
                        self._names[tensor] = f"{path}.{name}".removeprefix(".")
        self._inside = {parameter for part in parts for parameter in part.parameters}
        self._aliases: dict[Tensor, list[Tensor]] = {}

    def build(self, sharding: Sharding, meshes: Meshes | None, seed: int) -> None:
        """With no `meshes` the model stays whole, and gets the values that a sharded one would."""
        results = {tensor: tensor for tensor in self._slots}
        groups = [*(part.parameters for part in self._parts), [each for each in results if each not in self._inside]]
        if meshes is not None:
            # A move to another device leaves aliases behind without sharding too.
            staying = [each for each in self._inside if each.is_meta or each.device == self._device]
            self._aliases = find_aliases(staying, self._names)
        try:
            patterns = {} if meshes is None else self._shard(sharding, meshes)
            stand_ins = self._put(self._stand_ins())
            is_new = any(each.is_meta for each in results)
            initialisers = Initialisers(self._model, self._device) if is_new else None
            for number, group in enumerate(groups):
                new = [stand_ins[each] for each in group if each.is_meta]
                own_seed = seeds.derive(seed, seeds.Purpose.WEIGHTS, number)
                with initialisers.drawn(new, own_seed) if initialisers and new else nullcontext():
                    for tensor in group:
                        values = stand_ins[tensor] if tensor.is_meta else None
                        results[tensor] = self._fill(tensor, values, patterns.get(tensor), offloads=sharding.offload)
        finally:
            self._put(results)

    def _stand_ins(self) -> dict[Tensor, Tensor]:
        def stand_in(tensor: Tensor) -> Tensor:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

        return {tensor: stand_in(tensor) for tensor in self._slots}

    def _put(self, tensors: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        for original, tensor in tensors.items():
            for table, name in self._slots[original]:
                table[name] = tensor
        for layer in self._model.modules():
            if isinstance(layer, nn.RNNBase):
                torch_private.forget_recurrent_weights(layer)
        return tensors

    def _current(self, original: Tensor) -> Any:
        table, name = self._slots[original][0]
        return table[name]

    def _shard(self, sharding: Sharding, meshes: Meshes) -> dict[Tensor, Tensor]:
        """Return, for each parameter that is sharded, a tensor on the meta device that is placed as it will be."""
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        stand_ins = self._put(self._stand_ins())
        if meshes.tensor is not None:
            self.summed_over_tensor_axis = tensor_plan.parallelize(self._model, sharding.plan, meshes.tensor)
            for tensor, slots in self._slots.items():
                is_cut = any(table[name] is not stand_ins[tensor] for table, name in slots)
                if is_cut and (len(slots) > 1 or tensor not in self._inside):
                    raise UserError(f"{self._names[tensor]} is tied, or stays whole; leave its layer out of plan=")
        whole = {each for tensor, each in stand_ins.items() if tensor not in self._inside}
        offload = CPUOffloadPolicy(pin_memory=self._device.type == "cuda") if sharding.offload else OffloadPolicy()
        for part in self._parts:
            narrow = self._narrow if part.is_block and _are_float32(part.parameters) else None
            widens = narrow or any(each.itemsize < 4 for each in part.parameters)
            # Autocast gives each operation its type, so the inputs are left as they are.
            precision = MixedPrecisionPolicy(narrow, torch.float32 if widens else None, cast_forward_inputs=False)
            fully_shard(
                part.module,
                mesh=meshes.data,
                reshard_after_forward=part.is_block,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params={each for each in part.module.parameters() if each in whole},
            )
        return {tensor: self._current(tensor) for tensor in self._inside}

    @torch.no_grad()
    def _fill(self, tensor: Tensor, drawn: Tensor | None, pattern: Tensor | None, *, offloads: bool) -> Tensor:
        tensor.grad = None
        if is_pending(tensor):
            drawn = take_source(tensor)
        if pattern is None and drawn is None:
            moved = tensor.detach().to(self._device)
            tensor.data = moved.contiguous() if isinstance(tensor, nn.Parameter) else moved
            return tensor
        if drawn is None:
            self._workers.broadcast_([drawn := tensor.detach()])
        if pattern is None:
            replace_values(tensor, loaded(drawn).detach().to(self._device, copy=True))
            return tensor
        own = torch.empty_like(pattern, device="cpu" if offloads else self._device)
        local(own).copy_(loaded(drawn, box_of(pattern)))
        sharded = nn.Parameter(own, tensor.requires_grad)
        hand_over(tensor, sharded, self._slots[tensor][0], self._names[tensor], self._aliases.pop(tensor, ()))
        return sharded


def _are_float32(parameters: Sequence[Tensor]) -> bool:
    return any(each.dtype is torch.float32 for each in parameters) and all(each.itemsize <= 4 for each in parameters)
