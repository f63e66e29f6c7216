"""`--optimizer` and `--preset`: the update rules of TensorFlow 1 and CNTK, and settings that bring other defaults."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

import samplewise as sw
from samplewise.compat import cntk, slim
from samplewise.recipes._shared.settings import RecipeSettings

OptimizerName = Literal[
    "adam",
    "adamw",
    "sgd",
    "momentum",
    "nesterov",
    "adagrad",
    "adadelta",
    "rmsprop",
    "ftrl",
    "cntk-sgd",
    "cntk-momentum",
    "cntk-adam",
    "cntk-adagrad",
    "fsadagrad",
]
Groups = Iterable[Tensor] | Iterable[dict[str, Any]]

_TENSORFLOW: dict[str, Callable[[float], Any]] = {
    "sgd": slim.GradientDescentOptimizer,
    "momentum": partial(slim.MomentumOptimizer, momentum=0.9),
    "nesterov": partial(slim.MomentumOptimizer, momentum=0.9, use_nesterov=True),
    "adagrad": slim.AdagradOptimizer,
    "adadelta": partial(slim.AdadeltaOptimizer, epsilon=1e-6),
    "rmsprop": slim.RMSPropOptimizer,
    "ftrl": slim.FtrlOptimizer,
}
CNTK: dict[str, Callable[..., sw.Learner]] = {
    "cntk-sgd": cntk.sgd,
    "cntk-momentum": cntk.momentum_sgd,
    "cntk-adam": cntk.adam,
    "cntk-adagrad": cntk.adagrad,
    "fsadagrad": cntk.fsadagrad,
}
RATES = {"sgd": 0.1, "momentum": 0.02, "nesterov": 0.02, "adagrad": 0.1, "adadelta": 1.0, "rmsprop": 1e-3, "ftrl": 0.1}
RATES |= dict.fromkeys(CNTK, 1e-3)
CNTK_MOMENTUM = 0.9990913221888589
"""Per sample: a time constant of 1,100 samples, as in most of CNTK's examples."""


@dataclass(frozen=True)
class LearnerSettings(RecipeSettings):
    """Adds `--optimizer`. It and a recipe's `--preset` change the defaults of the settings that were not given."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The defaults under each value of a setting `preset`."""
    rates: ClassVar[Mapping[str, float]] = RATES
    """The default of `lr` under each optimizer. The others keep the recipe's own."""

    optimizer: OptimizerName = "adam"
    """The optimizer. Each has its own default --lr. For CNTK's optimizers, --lr is per sample and constant."""

    def __new__(cls, *arguments: Any, **given: Any) -> Self:
        # A value that happens to equal the default was still chosen, and only the call can tell.
        settings = super().__new__(cls)
        fields = cls.__dataclass_fields__
        unset = {name for name in fields if name not in given or (given[name] is None and fields[name].default is None)}
        object.__setattr__(settings, "_unset", unset)
        return settings

    def __post_init__(self) -> None:
        unset = vars(self).pop("_unset")
        preset = dict(self.other_defaults())
        rules = {self.optimizer, preset.get("optimizer", self.optimizer)}
        if "optimizer" not in unset and len(rules) > 1 and rules != {"adam", "adamw"}:
            preset.pop("lr", None)  # it was meant for another rule
        rule = preset.get("optimizer", self.optimizer) if "optimizer" in unset else self.optimizer
        for name, value in (({"lr": self.rates[rule]} if rule in self.rates else {}) | preset).items():
            if name in unset:
                object.__setattr__(self, name, value)
        super().__post_init__()

    def other_defaults(self) -> Mapping[str, Any]:
        return self.presets.get(getattr(self, "preset", ""), {})


@dataclass(frozen=True)
class AdamWSettings(LearnerSettings):
    """For a recipe whose own rule is AdamW."""

    optimizer: OptimizerName = "adamw"


def build_learner(
    name: str,
    parameters: Groups,
    *,
    peak: float,
    lr: sw.Schedule | None = None,
    clip: sw.GlobalNorm | sw.TensorNorm | None = None,
    adam: Mapping[str, Any] | None = None,
    cntk_options: Mapping[str, Any] | None = None,
) -> sw.Learner:
    """Return the learner that `--optimizer` names, with the schedule `lr`, or else the constant rate `peak`.

    `adam` holds options such as `betas` for Adam and AdamW. Only AdamW decays weights.
    CNTK's rules follow no schedule: they take `peak` as a rate per sample, and cut each value of the mean gradient
    at the limit of `clip`. `cntk_options` are further arguments of CNTK's function, such as `momentum`.
    """
    groups = _as_groups(parameters)
    if name in CNTK:
        options = {"momentum": cntk.momentum_schedule_per_sample(CNTK_MOMENTUM), **(cntk_options or {})}
        if clip is not None:
            options["gradient_clipping_threshold_per_sample"] = clip.limit
        options = {key: value for key, value in options.items() if key in inspect.signature(CNTK[name]).parameters}
        every = [parameter for group in groups for parameter in group["params"]]
        return CNTK[name](every, cntk.learning_parameter_schedule_per_sample(peak), **options)
    schedule: dict[str, Any] = {} if lr is None else {"lr": lr}
    return sw.Learner(build_optimizer(name, groups, peak, adam), clip=clip, **schedule)


def build_optimizer(
    name: str, parameters: Groups, rate: float, adam: Mapping[str, Any] | None = None
) -> torch.optim.Optimizer:
    """Return any rule but CNTK's, which are whole learners."""
    groups, options = _as_groups(parameters), dict(adam or {})
    if name == "adamw":
        return torch.optim.AdamW(groups, rate, **options)
    groups = [{key: value for key, value in group.items() if key != "weight_decay"} for group in groups]
    if name == "adam":
        options.pop("weight_decay", None)
        return torch.optim.Adam(groups, rate, **options)
    optimizer: torch.optim.Optimizer = _TENSORFLOW[name](rate).build(groups, rate)
    return optimizer


def decay_groups(parameters: Iterable[Tensor], weight_decay: float) -> list[dict[str, Any]]:
    """Return a group of the matrices, which decay, and one of the biases and norms, which do not."""
    listed = list(parameters)
    return [
        {"params": [each for each in listed if each.ndim > 1], "weight_decay": weight_decay},
        {"params": [each for each in listed if each.ndim <= 1], "weight_decay": 0.0},
    ]


def _as_groups(parameters: Groups) -> list[dict[str, Any]]:
    listed: list[Any] = list(parameters)
    return listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
