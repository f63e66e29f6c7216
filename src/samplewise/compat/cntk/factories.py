"""CNTK's learner functions. Their signatures are spelled out, because ported calls pass arguments by position."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from samplewise.compat.cntk.learner import CntkLearner, Options, Schedules
from samplewise.compat.cntk.schedules import (
    Schedule,
    Values,
    checked_momentum,
    learning_parameter_schedule_per_sample,
    momentum_schedule_per_sample,
)
from samplewise.errors import UserError
from samplewise.learners.rules import (
    ClassicAdam,
    FSAdaGrad,
    LazyAdadelta,
    NormalizedAdagrad,
    SignRMSProp,
    UnitGainMomentum,
)

Scheduled = Values | Schedule

_VARIANCE_MOMENTUM = momentum_schedule_per_sample(0.9999986111120757)
_ONE_PER_SAMPLE = learning_parameter_schedule_per_sample(1)


def sgd(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """Plain stochastic gradient descent."""
    return _learner(SGD, locals())


def momentum_sgd(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    momentum: Scheduled,
    unit_gain: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """SGD with momentum; see `UnitGainMomentum`."""
    return _learner(UnitGainMomentum, locals(), unit_gain=bool(unit_gain))


def nesterov(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    momentum: Scheduled,
    unit_gain: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """SGD with Nesterov's momentum; see `UnitGainMomentum`."""
    return _learner(UnitGainMomentum, locals(), unit_gain=bool(unit_gain), nesterov=True)


def adagrad(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    need_ave_multiplier: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """Adagrad; see `NormalizedAdagrad`."""
    return _learner(NormalizedAdagrad, locals(), normalize=bool(need_ave_multiplier))


def fsadagrad(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    momentum: Scheduled,
    unit_gain: bool = True,
    variance_momentum: Scheduled = _VARIANCE_MOMENTUM,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """Adagrad with a fading memory and momentum; see `FSAdaGrad`."""
    return _learner(FSAdaGrad, locals(), unit_gain=bool(unit_gain))


def adam(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    momentum: Scheduled,
    unit_gain: bool = True,
    variance_momentum: Scheduled = _VARIANCE_MOMENTUM,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    epsilon: float = 1e-8,
    adamax: bool = False,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """Adam; see `ClassicAdam`. A rate per minibatch is divided by the samples, and so are the steps."""
    return _learner(ClassicAdam, locals(), eps=epsilon, unit_gain=bool(unit_gain), adamax=bool(adamax))


def adadelta(
    parameters: Iterable[Tensor],
    lr: Scheduled = _ONE_PER_SAMPLE,
    rho: float = 0.95,
    epsilon: float = 1e-8,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """Adadelta; see `LazyAdadelta`."""
    return _learner(LazyAdadelta, locals(), rho=rho, eps=epsilon)


def rmsprop(
    parameters: Iterable[Tensor],
    lr: Scheduled,
    gamma: float,
    inc: float,
    dec: float,
    max: float,
    min: float,
    need_ave_multiplier: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Scheduled = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> CntkLearner:
    """RMSProp with a step size for each element; see `SignRMSProp`."""
    sizes = {"increase": inc, "decrease": dec, "largest": max, "smallest": min}
    return _learner(SignRMSProp, locals(), gamma=gamma, normalize=bool(need_ave_multiplier), **sizes)


def _learner(rule: Callable[..., Optimizer], arguments: Mapping[str, Any], **settings: Any) -> CntkLearner:
    """Build a learner from its `rule`, the rule's fixed `settings`, and all `arguments` of CNTK's function."""
    options = Options(**{field.name: arguments[field.name] for field in dataclasses.fields(Options)})
    momenta = [options.schedule(arguments[name]) for name in ("momentum", "variance_momentum") if name in arguments]
    plan = Schedules(
        rate=options.schedule(arguments["lr"]),
        momenta=tuple(map(checked_momentum, momenta)),
        noise=options.schedule(options.gaussian_noise_injection_std_dev),
    )
    return CntkLearner(rule(_listed(arguments["parameters"]), **settings), options, plan)


def _listed(parameters: Any) -> list[Tensor]:
    is_several = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    listed = list(parameters) if is_several else []
    if not listed or not all(isinstance(parameter, Tensor) for parameter in listed):
        raise UserError("a learner needs a list of parameters; pass model.parameters(), with its parentheses")
    if len(set(listed)) < len(listed):
        raise UserError("a learner got the same parameter twice; give each only once")
    return listed
