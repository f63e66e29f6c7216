"""An optimizer, and what drives it."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer, RMSprop

from samplewise import torch_private
from samplewise.clock import Clock, Span
from samplewise.errors import RunError, UserError, warn
from samplewise.learners.clipping import Clip, GlobalNorm, TensorNorm, Value, joint_norm, partial_norms, stored_values
from samplewise.learners.fused import FusedStep
from samplewise.learners.hyperparameters import Hyperparameters, Setting
from samplewise.learners.masters import Masters
from samplewise.learners.schedulers import Scheduler
from samplewise.learners.units import HalfLife
from samplewise.learners.whole_steps import needs_whole_tensors, step_on_whole_tensors
from samplewise.parallel.all_reduce import AllReduce
from samplewise.parallel.sync import Sync
from samplewise.parallel.workers import Workers
from samplewise.tensors import Number, is_sharded, loaded, map_tensors, placed_like, tensors_in, to_device


class Learner:
    """Any `torch.optim.Optimizer`, with its schedules, clipping and way of sharing work.

    Give any hyper-parameter of the optimizer by its own name: a number, a function of the clock,
    `per_sample(...)` or `half_life(...)`. A rate is that of the first parameter group, and the others
    keep their ratios to it. The learner is active from `start` to `until`. A torch, transformers or timm
    `scheduler` is stepped after each update, and checkpointed.

    An optimizer whose `step` has a parameter `samples` receives the update's sample count.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        clip: Clip | None = None,
        sync: Sync | None = None,
        start: str | Span | None = None,
        until: str | Span | None = None,
        scheduler: Any = None,
        **hyperparameters: Setting,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"{optimizer!r} is not an optimizer; build one, as in torch.optim.Adam(model.parameters())")
        if not (clip is None or isinstance(clip, GlobalNorm) or callable(clip)):
            raise UserError(f"clip={clip!r} does not say how to clip; write sw.GlobalNorm({clip!r})")
        if sync is not None and (isinstance(sync, type) or not isinstance(sync, Sync)):
            raise UserError(
                f"sync={sync!r} is unknown; write sw.AllReduce(), sw.Ordered() or sw.BlockMomentum(block_size)"
            )
        if scheduler is not None and "lr" in hyperparameters:
            raise UserError("both lr= and scheduler= would set the learning rate; give one of them")
        self.optimizer = optimizer
        self._scheduler = None if scheduler is None else Scheduler(scheduler, optimizer)
        self.clip = clip
        self.sync: Sync = copy.copy(sync or AllReduce())  # it holds this learner's block, and may be given to several
        self.start = None if start is None else Span.parse(start, "start", wall_time=False)
        self.until = None if until is None else Span.parse(until, "until", wall_time=False)
        self.scale = 1.0
        """Multiplies the rate, and is checkpointed. Plateau decay sets it."""
        self.last_update: dict[str, Number] = {}
        """The rate and the gradient norms of the latest update, as the logs show them."""
        self.joint_norm: Callable[[Sequence[Tensor]], Number] = joint_norm
        """Measures the clipped gradient. A sharded strategy puts in its own."""
        self._hyperparameters = Hyperparameters(optimizer, hyperparameters)
        self._fused = FusedStep(optimizer, steps_scheduler=scheduler is not None)
        self._masters = Masters(optimizer)
        self._skip: Tensor | None = None
        arguments = inspect.signature(optimizer.step).parameters
        self._takes_samples = "samples" in arguments
        self._needs_closure = "closure" in arguments and arguments["closure"].default is inspect.Parameter.empty
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        self.takes_closure = self._needs_closure or ("closure" in arguments and not is_torchs)
        self.has_modes = callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
        """Whether the optimizer trains on other weights than it is judged on, as the schedule-free ones do."""
        self.may_draw_random_numbers = not (
            type(self) is Learner and is_torchs and isinstance(clip, GlobalNorm | TensorNorm | Value | None)
        )

    @property
    def scheduler(self) -> Any:
        return self._scheduler and self._scheduler.scheduler

    @property
    def parameters(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return groups[0]["params"] if len(groups) == 1 else [p for group in groups for p in group["params"]]

    def is_active(self, clock: Clock) -> bool:
        started = self.start is None or self.start.reached(clock)
        return started and not (self.until is not None and self.until.reached(clock))

    def refresh(self) -> None:
        """Expect that the parameters or the optimizer's state have been changed from outside."""
        self._masters.refresh()
        self._fused.recheck()
        if self.has_modes:
            with self._masters.in_place():
                self.optimizer.train()  # type: ignore[attr-defined]

    def prepare_for_shards(self) -> None:
        """Refuse what cannot work on shards. One worker does so too, so that a laptop's script runs on a cluster."""
        name = type(self.optimizer).__name__
        if self.sync.has_local_updates:
            raise UserError("block momentum needs a whole model on each worker; leave it out, or shard=")
        if name == "LBFGS":
            raise UserError(f"{name} works on whole tensors, all at once; use AdamW, or no shard=")
        if self.sync.is_ordered:
            if isinstance(self.clip, TensorNorm):
                raise UserError(
                    "TensorNorm sums over a sharded tensor in an order that depends on the workers; "
                    "leave out sw.Ordered(), or use sw.GlobalNorm"
                )
            if any(parameter.requires_grad and parameter.itemsize < 4 for parameter in self.parameters):
                raise UserError(
                    "an optimizer rounds 16-bit weights by their place in a shard, so sw.Ordered() would not give the "
                    "same bits; keep the trainable ones in float32, and pass precision='bf16'"
                )
            self._fused.switch_off()  # it rounds the last few elements of a shard in another way

    def switch_to_eval(self) -> bool:
        """Have an optimizer with modes put its weights for use in place. Say whether they were not there already."""
        if not self.has_modes:
            return False
        before = [parameter.detach().clone() for parameter in self.parameters]
        with self._masters.in_place():
            self.optimizer.eval()  # type: ignore[attr-defined]
        return not all(map(torch.equal, before, self.parameters))

    def driven_options(self) -> Iterable[str]:
        """Name the optimizer's options that this learner sets at each update."""
        return self._hyperparameters.settings.keys()

    def partial_norms(self) -> Sequence[Tensor]:
        """Return partial norms. The gradient norm is the root of the sum of their squares."""
        dense = self._fused.gradients()
        return torch_private.norms(dense) if dense else partial_norms(self.gradients())

    def gradients(self) -> list[Tensor]:
        """Return the gradients that exist, with each sparse one's repeated rows added up."""
        found = []
        for parameter in self.parameters:
            gradient = parameter.grad
            if gradient is not None:
                if gradient.is_sparse:
                    gradient = parameter.grad = gradient.coalesce()
                found.append(gradient)
        return found

    @property
    def needs_samples(self) -> bool:
        """Whether an update depends on its own number of samples, or the choice of learners on that of the last."""
        bounds = (bound.unit for bound in (self.start, self.until) if bound is not None)
        return "samples" in bounds or self._hyperparameters.needs_samples

    def can_skip_on(self, device: torch.device) -> bool:
        return not (
            self.may_draw_random_numbers or self.sync.has_local_updates or self._masters
        ) and self._fused.can_skip(device)

    def update_unless(self, skip: Tensor, clock: Clock, size: Clock, factor: Any, norm: Any) -> Callable[[bool], None]:
        """Do `update` with tensors for numbers. Tell the result, before the next one, whether it was made."""
        noted, sizes, scheduler = self.last_update, self._hyperparameters.recent_sizes.copy(), self._scheduler
        self._skip, self._scheduler = skip, None
        try:
            self.update(clock, size, factor, norm)
        finally:
            self._skip, self._scheduler = None, scheduler

        def conclude(was_made: bool) -> None:
            if not was_made:
                self.last_update, self._hyperparameters.recent_sizes = noted, sizes
            elif scheduler is not None:
                scheduler.step(clock, size)

        return conclude

    def update(
        self,
        clock: Clock,
        size: Clock,
        factor: float,
        norm: float,
        closure: Callable[[], float] | None = None,
    ) -> None:
        """Make one update of `size` at `clock`. The mean gradient is `factor * .grad`, and has this `norm`."""
        if not self._masters:
            return self._update(clock, size, factor, norm, closure)
        with self._masters.in_place():
            return self._update(clock, size, factor, norm, closure and self._on_weights(closure))

    def _on_weights(self, closure: Callable[[], float]) -> Callable[[], float]:
        def evaluate() -> float:
            with self._masters.set_aside():
                return closure()

        return evaluate

    def _update(
        self, clock: Clock, size: Clock, factor: float, norm: float, closure: Callable[[], float] | None
    ) -> None:
        if self._hyperparameters.settings:
            self._hyperparameters.apply(clock, size)
        self._note_update(clock, norm)
        is_adjusted = self.scale != 1 or "momentum" in self._hyperparameters.settings
        gain, originals = self._adjust_groups() if is_adjusted else (1.0, [])
        had_gradients_on = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        try:
            factor = self._clip(factor, norm) * gain
            if not self._fused(factor, has_new_gradients=callable(self.clip), skip=self._skip):
                self._scale_gradients(factor)
                self._stock_step(size.samples, closure)
        finally:
            torch_private.set_grad_enabled(had_gradients_on)
            for group, name, value in originals:
                group[name] = value
        if self._scheduler is not None:
            self._scheduler.step(clock, size)

    def prepare(self, factor: float, norm: float) -> None:
        """Leave the clipped mean gradient in `.grad`, for an optimizer that evaluates the loss again."""
        with torch.no_grad():
            self._scale_gradients(self._clip(factor, norm))

    def record(self, size: Clock) -> None:
        """Take note of a local update, before it is made."""
        with self._masters.in_place():
            self.sync.record(self.parameters, size)

    def catch_up_scheduler(self, updates: int, clock: Clock) -> None:
        """Step a scheduler that stands at its start to where it would be after so many updates."""
        if self._scheduler is not None:
            self._scheduler.replay(updates, clock)

    def merge(self, workers: Workers) -> None:
        """Give all workers the same weights again, after local updates."""
        with self._masters.in_place():
            self.sync.merge(self.parameters, workers)
        if self.sync.reset_momentum:
            # Adagrad alone builds its state in advance, and may not find it missing.
            kind, groups = type(self.optimizer), [{"params": self.parameters}]
            fresh = kind(groups, **self.optimizer.defaults).state if kind is torch.optim.Adagrad else {}
            self.optimizer.state.clear()
            self.optimizer.state.update(fresh)
            self._fused.recheck()

    def _note_update(self, clock: Clock, norm: Number) -> None:
        groups = self.optimizer.param_groups
        rate = (groups[0].get("lr") or 0.0) * self.scale
        if not rate and self.last_update.get("lr") and not any(group["lr"] for group in groups):
            warn(f"the learning rate is 0 at step {clock.steps:,}; to learn more, start a run with a longer schedule")
        if not math.isfinite(rate):
            raise RunError(f"the learning rate is {rate} at step {clock.steps + 1:,}; correct its schedule")
        self.last_update = {"lr": rate, "gradient_norm": norm}
        for number in range(1, len(groups)):
            if (own := groups[number].get("lr")) is not None and own != groups[0].get("lr"):
                self.last_update[f"lr/group{number}"] = own * self.scale

    def _clip(self, factor: float, norm: float) -> float:
        """Clip, and return the factor that `.grad` still lacks."""
        if self.clip is None:
            return factor
        if isinstance(self.clip, GlobalNorm):
            shrink: float = self.clip.factor(norm)
            self.last_update["clipped_gradient_norm"] = norm * shrink
            return factor * shrink
        self._scale_gradients(factor)
        owners = [parameter for parameter in self.parameters if parameter.grad is not None]
        if owners:
            replaced = self.clip(self.gradients())
            if isinstance(replaced, list | tuple):
                for parameter, gradient in zip(owners, replaced, strict=True):
                    parameter.grad = gradient
        if gradients := self.gradients():
            self.last_update["clipped_gradient_norm"] = self.joint_norm(gradients)
        return 1.0

    def _scale_gradients(self, factor: Number) -> None:
        if (isinstance(factor, Tensor) or factor != 1) and (gradients := self.gradients()):
            torch_private.multiply_(stored_values(gradients), factor)

    def _adjust_groups(self) -> tuple[float, list[tuple[dict[str, Any], str, float]]]:
        """Apply `scale` and unit gain for one step. Return the gradient's gain, and the values to put back."""
        has_unit_gain = isinstance(self._hyperparameters.settings.get("momentum"), HalfLife)
        if self.scale == 1 and not has_unit_gain:
            return 1.0, []
        gain, factors = 1.0, {"lr": self.scale}
        if has_unit_gain:
            unit_gain = 1 - self.optimizer.param_groups[0]["momentum"]
            if isinstance(self.optimizer, SGD):
                # SGD's own `dampening` skips the first step, and is wrong with Nesterov.
                gain = factors["weight_decay"] = unit_gain
            elif isinstance(self.optimizer, RMSprop):
                factors["lr"] = self.scale * unit_gain
        originals = [(group, name, group[name]) for name in factors for group in self.optimizer.param_groups]
        for group, name, value in originals:
            group[name] = value * factors[name]
        return gain, originals

    def _stock_step(self, samples: int, closure: Callable[[], float] | None) -> None:
        arguments: dict[str, Any] = {"samples": samples} if self._takes_samples else {}
        if needs_whole_tensors(self.optimizer) and any(map(is_sharded, self.parameters)):
            step_on_whole_tensors(self.optimizer, arguments)
            return
        if not self._needs_closure:
            try:
                self.optimizer.step(**arguments)
                return
            except Exception as error:
                # SAM declares its closure optional, and then insists. Others would call one for nothing.
                if closure is None or "closure" not in str(error).lower():
                    raise
                self._needs_closure = True
        self.optimizer.step(**arguments, closure=closure)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "dtypes": [str(parameter.dtype) for parameter in self.parameters],
            "ratios": self._hyperparameters.first_values,
            "scale": self.scale,
            "last_update": {name: float(value) for name, value in self.last_update.items()},
            "recent_sizes": [list(size) for size in self._hyperparameters.recent_sizes],
            "block": self.sync.state_dict() if self.sync.has_local_updates else None,
            "scheduler": self._scheduler and self._scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self._own_copy(state)
        self.optimizer.load_state_dict(state["optimizer"])
        if sorted(state["dtypes"]) == sorted(str(parameter.dtype) for parameter in self.parameters):
            self._restore_dtypes(state["optimizer"])
        if state["ratios"]:
            self._hyperparameters.restore_added_groups(state["ratios"])
        for parameter, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                # Checkpoints do not keep channels-last, and kernels round differently on another layout.
                if isinstance(moment, Tensor) and not moment.is_sparse and moment.shape == parameter.shape:
                    moments[name] = moment = placed_like(parameter, moment)
                    if moment.stride() != parameter.stride() or not is_sharded(moment):  # shards may fill the GPU
                        moments[name] = torch.empty_like(parameter, dtype=moment.dtype, device=moment.device).copy_(
                            moment
                        )
        self.scale = state["scale"]
        self.last_update = state["last_update"]
        self._hyperparameters.recent_sizes.clear()
        self._hyperparameters.recent_sizes.extend(Clock(*size) for size in state["recent_sizes"])
        if self._scheduler is not None and state["scheduler"]:
            self._scheduler.load_state_dict(state["scheduler"])
        if state["block"] is not None:
            self.sync.load_state_dict(state["block"])

    def _own_copy(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state's tensors may lie in a checkpoint's files. Of a sharded parameter's, only our piece is read."""

        def take(parameter: Tensor | None, tensor: Tensor) -> Tensor:
            if parameter is not None and is_sharded(parameter) and tensor.shape == parameter.shape:
                return placed_like(parameter, tensor)
            return loaded(tensor).clone()

        saved = state["optimizer"]
        keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
        owners = dict(zip(keys, self.parameters, strict=False))
        own: dict[str, Any] = map_tensors(partial(take, None), state | {"optimizer": saved | {"state": {}}})
        for key, moments in saved.get("state", {}).items():
            own["optimizer"]["state"][key] = map_tensors(partial(take, owners.get(key)), moments)
        if "state" not in saved:  # an optimizer that wraps others has a layout of its own
            del own["optimizer"]["state"]
        return own

    def _restore_dtypes(self, saved: dict[str, Any]) -> None:
        """An optimizer casts what it loads to its parameter's type, which ruins a float32 copy of bfloat16 weights."""
        keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
        for key, parameter in zip(keys, self.parameters, strict=False):
            now = self.optimizer.state.get(parameter, {})
            for name, value in saved["state"].get(key, {}).items():
                dtypes = [[tensor.dtype for tensor in tensors_in(each)] for each in (value, now.get(name))]
                if name in now and name != "step" and dtypes[0] != dtypes[1]:
                    now[name] = to_device(value, parameter.device)
