"""One update as CNTK makes it: on the summed gradient, with rates and momenta scaled to the minibatch."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from samplewise.clock import Clock, Span
from samplewise.compat.cntk.schedules import IGNORE, Elapsed, Schedule, Values, for_learner
from samplewise.errors import UserError
from samplewise.learners.clipping import partial_norms
from samplewise.learners.learner import Learner
from samplewise.learners.rules.tensors import Tensors
from samplewise.parallel.block_momentum import BlockMomentum

_SWEEP = Span(1, "epochs")


@dataclass(frozen=True)
class Options:
    """The arguments that all of CNTK's learners take."""

    l1_regularization_weight: float
    l2_regularization_weight: float
    gaussian_noise_injection_std_dev: Values | Schedule
    gradient_clipping_threshold_per_sample: float
    gradient_clipping_with_truncation: bool
    use_mean_gradient: bool | None
    minibatch_size: int | None
    epoch_size: int | None

    def __post_init__(self) -> None:
        for name in ("l1_regularization_weight", "l2_regularization_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name}={getattr(self, name)!r} is out of range; give a finite number from 0 up")
        if not (limit := self.gradient_clipping_threshold_per_sample) > 0:
            raise UserError(
                f"gradient_clipping_threshold_per_sample={limit!r} would erase the gradient; give a number above 0"
            )

    @property
    def reference_size(self) -> int | None:
        return IGNORE if self.minibatch_size is None and self.use_mean_gradient else self.minibatch_size

    def schedule(self, given: Values | Schedule) -> Schedule:
        return for_learner(given, self.reference_size, self.epoch_size)


@dataclass
class Schedules:
    """A learner's schedules and its place in them. A distributed learner shares that of the one it wraps."""

    rate: Schedule
    momenta: tuple[Schedule, ...]
    """None, the momentum, or the momentum and the variance momentum."""
    noise: Schedule
    position: Elapsed = dataclasses.field(default_factory=Elapsed)
    reset_at: Elapsed | None = None

    def enter_sweep(self, sweeps: int) -> None:
        """Take the clock's word for the sweep, since a learner sees only its own share of an epoch."""
        position = self.position._replace(sweeps=sweeps)
        self.position, self.reset_at = position, position if self.reset_at == self.position else self.reset_at

    def scheduled_rate(self) -> float:
        start = self.reset_at or Elapsed()
        return self.rate.at(Elapsed(self.position.samples - start.samples, self.position.sweeps - start.sweeps))


class CntkLearner(Learner):
    """A learner that looks its values up by its own count of samples, and scales them to each minibatch."""

    def __init__(
        self, optimizer: Optimizer, options: Options, plan: Schedules, sync: BlockMomentum | None = None
    ) -> None:
        super().__init__(optimizer, sync=sync)
        self.options = options
        self.plan = plan
        self.may_draw_random_numbers = any(deviation for _, deviation in plan.noise.entries)

    @property
    def total_number_of_samples_seen(self) -> int:
        return self.plan.position.samples

    def driven_options(self) -> Iterable[str]:
        return ("lr", "momentum", "betas")

    def learning_rate(self) -> float:
        """Return the schedule's present value, in the schedule's own unit."""
        return self.plan.scheduled_rate()

    def reset_learning_rate(self, learning_rate: Values | Schedule) -> None:
        """Follow this schedule from now on, from its first entry. A bare value keeps the old one's unit."""
        if isinstance(learning_rate, Schedule):
            self.plan.rate = self.options.schedule(learning_rate)
        else:
            self.plan.rate = for_learner(learning_rate, self.plan.rate.minibatch_size, self.options.epoch_size)
        self.plan.reset_at = self.plan.position

    def update(
        self, clock: Clock, size: Clock, factor: float, norm: float, closure: Callable[[], float] | None = None
    ) -> None:
        plan, samples = self.plan, size.samples
        if not samples:  # the loss's first term is empty, and a rate per minibatch would be divided by 0
            return
        plan.enter_sweep(_SWEEP.periods(Clock(epochs=float(clock.epochs))))
        summed_over = 1 if self.options.reference_size == IGNORE else samples
        rate_on_mean = self.scale * plan.scheduled_rate() * plan.rate.minibatches_in(samples)
        self.last_update = {"lr": rate_on_mean, "gradient_norm": norm}
        if rate_on_mean and (weights := Tensors(p for p in self.parameters if p.grad is not None)):
            with torch.no_grad():
                self._prepare_gradients(weights, factor, summed_over)
                self._apply_rule(rate_on_mean / summed_over, samples)
                self._perturb(weights, rate_on_mean)
        after = clock._replace(epochs=clock.epochs + size.epochs)
        plan.position = Elapsed(plan.position.samples + samples, _SWEEP.periods(after))

    def _prepare_gradients(self, weights: Tensors, factor: float, summed_over: int) -> None:
        """Turn `.grad` into the clipped sum, with its L2 term."""
        options, gradients = self.options, Tensors()
        for weight in weights:
            assert weight.grad is not None
            weight.grad = weight.grad.to_dense()
            gradients.append(weight.grad)
        gradients.mul_(factor * summed_over)
        if math.isfinite(limit := options.gradient_clipping_threshold_per_sample * summed_over):
            if options.gradient_clipping_with_truncation:
                gradients.clamp_min_(-limit).clamp_max_(limit)
            else:
                gradients.div_(Tensors(partial_norms(gradients)).div_(limit).clamp_min_(1))
        if options.l2_regularization_weight:
            gradients.add_(weights, alpha=options.l2_regularization_weight * summed_over)

    def _apply_rule(self, rate: float, samples: int) -> None:
        decays = tuple(each.at(self.plan.position) ** each.minibatches_in(samples) for each in self.plan.momenta)
        values = {"momentum": decays[0]} if len(decays) == 1 else {"betas": decays} if decays else {}
        for group in self.optimizer.param_groups:
            group.update(values, lr=rate)
        self._stock_step(samples, None)

    def _perturb(self, weights: Tensors, rate_on_mean: float) -> None:
        """Add the noise, and then take L1's proximal step, which stops at zero."""
        if deviation := self.plan.noise.at(self.plan.position):
            weights.add_([torch.randn_like(weight) for weight in weights], alpha=deviation)
        if shrinkage := rate_on_mean * self.options.l1_regularization_weight:
            weights.sub_(weights.clamp_min(-shrinkage).clamp_max_(shrinkage))

    def state_dict(self) -> dict[str, Any]:
        plan = self.plan
        # Plain tuples, so that `torch.load` reads the state without running code.
        reset = None if plan.reset_at is None else [tuple(plan.reset_at), tuple(plan.rate)]
        return super().state_dict() | {"position": tuple(plan.position), "reset": reset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "position" not in state:
            raise UserError("this state is not that of a CNTK learner; restore the learner, or train in another folder")
        super().load_state_dict(state)
        self.plan.position = Elapsed(*state["position"])
        if state["reset"] is not None:
            self.plan.reset_at, self.plan.rate = Elapsed(*state["reset"][0]), Schedule(*state["reset"][1])
