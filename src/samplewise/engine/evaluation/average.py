"""A moving average of the weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from samplewise import torch_private
from samplewise.clock import Clock
from samplewise.engine.context import Context
from samplewise.learners.units import HalfLife
from samplewise.parallel.all_reduce import fill_buckets
from samplewise.tensors import Number, is_continuous, is_sharded, local, placed_like, summing_dtype

_POWER_ITERATIONS = 30
_CHUNK_BYTES = 128 << 20


class MovingAverage:
    """The exponential average of the weights after each step, normalised so that the first weights take no part."""

    def __init__(self, context: Context, half_life: HalfLife) -> None:
        self._context, self._half_life = context, half_life
        self.mass: Number = 0.0
        """The sum of the steps' weights so far. It is a tensor while only the device knows which were skipped."""
        self._parameters: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}
        self._excluded: list[str] = []
        """Parameters that the run has not averaged so far, and that stay out."""
        self._follow()
        context.inventory.watchers.append(self._follow)

    @property
    def needs_samples(self) -> bool:
        return self._half_life.span.unit == "samples"

    def _follow(self) -> None:
        """Average the run's present parameters from now on. A new one counts as having always had its value."""
        # Pruning renames a parameter.
        known = {parameter: self._values.pop(name) for name, parameter in self._parameters.items()}
        everything = {name: p for name, p in self._context.inventory.parameters().items() if name not in self._excluded}
        self._parameters = {name: parameter for name, parameter in everything.items() if is_continuous(parameter)}
        for name, parameter in self._parameters.items():
            self._values[name] = _fitted(known.get(parameter), parameter)

    @torch.no_grad()
    def update(self, size: Clock, *, only_if: bool | Tensor) -> None:
        decay = self._half_life.decay(size)
        if decay == 1 or only_if is False:
            return
        buffers = self._live_buffers()
        self._values |= {name: _fitted(self._values.get(name), buffer) for name, buffer in buffers.items()}
        if not isinstance(only_if, Tensor):
            self.mass = decay * float(self.mass) + (1 - decay)
            weight = (1 - decay) / self.mass
            for values, parameters in self._in_chunks(self._parameters):
                torch_private.lerp_(values, parameters, weight)
            for name, buffer in buffers.items():
                self._values[name].copy_(_towards(self._values[name], buffer, weight))
            return
        before = only_if.new_zeros((), dtype=torch.float64) + self.mass
        after = decay * before + (1 - decay)
        self.mass, on_device = torch.where(only_if, after, before), only_if * ((1 - decay) / after)
        # No kernel interpolates many tensors by a weight that is on the device.
        for values, parameters in self._in_chunks(self._parameters):
            distances = torch_private.foreach("sub")(parameters, values)
            torch_private.multiply_(distances, on_device.to(values[0].dtype))
            torch_private.foreach("add_")(values, distances)
        for values, live in self._in_chunks(buffers):
            moved = _towards(_flat(values), _flat(live), on_device).split([each.numel() for each in values])
            torch_private.copy_(values, [*map(Tensor.view_as, moved, values)])

    def _in_chunks(self, live: Mapping[str, Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Yield averages of one type, and their tensors in that type. So no step needs a second copy of the model."""
        values, tensors = [local(self._values[name]) for name in live], [*map(local, live.values())]
        for members in fill_buckets(values, _CHUNK_BYTES):
            yield [values[k] for k in members], [tensors[k].to(values[k].dtype) for k in members]

    @torch.no_grad()
    def put_into(self, model: nn.Module) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(self._values[name])
        for name, buffer in self._live_buffers().items():
            if not _is_mask_or_direction(buffer):
                buffer.copy_(_fitted(self._values.get(name), buffer))
        _settle_spectral_norms(model)

    def state_dict(self) -> dict[str, Any]:
        """A frozen weight is its own average, and is not stored again."""
        live = self._parameters | self._live_buffers()
        values = {name: _fitted(self._values.get(name), tensor) for name, tensor in live.items()}
        moved = {
            name for name, each in values.items() if not torch.equal(local(each), local(live[name]).to(each.dtype))
        }
        if any(map(is_sharded, values.values())):  # all workers then save, and have to name the same
            moved = set().union(*self._context.workers.processes.gather(moved))
        values = {name: value for name, value in values.items() if name in moved}
        return {"mass": float(self.mass), "values": values, "excluded": self._excluded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mass, self._excluded = state["mass"], state["excluded"]
        self._follow()
        saved, live = state["values"], self._parameters | self._live_buffers()
        self._values = {name: _fitted(None, tensor) for name, tensor in live.items()}
        for name in saved.keys() & live.keys():
            self._values[name].copy_(placed_like(live[name], saved[name]))

    def _live_buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer for name, buffer in self._context.strategy.buffers.named().items() if is_continuous(buffer)
        }


def _fitted(value: Tensor | None, live: Tensor) -> Tensor:
    """Return the average of a tensor, which starts anew if that has changed its shape."""
    if value is not None and value.shape == live.shape:
        return value.to(live.device)
    # A 16-bit average would round every small change away.
    return live.detach().to(summing_dtype(live), copy=True)


def _towards(value: Tensor, buffer: Tensor, weight: Number) -> Tensor:
    moved = value.lerp(buffer := buffer.to(value.dtype), weight)
    return torch.where(moved.isfinite(), moved, buffer)  # masks and fresh observers hold infinities


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1) for each in tensors])


def _is_mask_or_direction(buffer: Tensor) -> bool:
    """An average of pruning masks is no mask, and one of a power iteration's unit vectors is no unit vector."""
    has_unit_length = buffer.numel() > 1 and abs(float(torch.linalg.vector_norm(buffer)) - 1) < 1e-5
    return has_unit_length or bool(((buffer == 0) | (buffer == 1)).all())


def _settle_spectral_norms(model: nn.Module) -> None:
    """Their vectors belong to the last weights. Both of torch's kinds iterate when the weight is computed."""
    for module in model.modules():
        for hook in torch_private.forward_pre_hooks(module):
            for _ in range(_POWER_ITERATIONS if isinstance(hook, SpectralNorm) else 0):
                hook.compute_weight(module, do_power_iteration=True)
        if isinstance(module, parametrize.ParametrizationList):
            for norm in (each for each in module if hasattr(each, "n_power_iterations")):
                was_training, norm.training = norm.training, True
                for _ in range(_POWER_ITERATIONS):
                    module()
                norm.training = was_training
