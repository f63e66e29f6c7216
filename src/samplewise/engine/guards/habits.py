"""PyTorch habits that would train wrongly without a word, and whose intent cannot be known. Each is named once."""

import gc
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from samplewise import torch_private
from samplewise.clock import Clock
from samplewise.data.batches import Batches
from samplewise.data.source import Source
from samplewise.engine.context import Context
from samplewise.errors import UserError, warn
from samplewise.learners.learner import Learner
from samplewise.tensors import named_modules

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_SMALLEST_FLOAT16 = 6e-8


class Habits:
    def __init__(self, context: Context, *, saves: bool) -> None:
        self._context, self._saves = context, saves
        self._named: set[str] = set()
        self._has_looked = False
        self._unstepped: list[tuple[LRScheduler, int, Clock]] = []
        for learner in context.learners:
            _refuse_vanishing_epsilon(learner)

    def check_start(
        self, clock: Clock, saved: list[object], callbacks: Iterable[object] = (), source: Source | None = None
    ) -> None:
        """Call this when training begins, since a script may set things right after it has built the trainer."""
        self._check_split(source)
        if not self._has_looked:
            self._has_looked = True
            self._check_modes()
            for learner in self._context.learners:
                self._check_precision(learner)
                self._check_schedulers(learner, clock, saved, callbacks)

    def check_progress(self, clock: Clock) -> None:
        """A scheduler may be stepped once an epoch, so it is given that long, unless it holds the rate at zero."""
        self._unstepped = [each for each in self._unstepped if each[0].last_epoch == each[1]]
        for scheduler, _, since in self._unstepped:
            is_stuck = clock.steps - since.steps > 1 and not any(g["lr"] for g in scheduler.optimizer.param_groups)
            if is_stuck or clock.epochs - since.epochs > 1.001:
                self._warn(
                    "unstepped",
                    f"nobody has stepped the {type(scheduler).__name__} in {clock.steps - since.steps:,} updates, "
                    f"so the learning rate stays at {scheduler.optimizer.param_groups[0]['lr']:.3g}; "
                    "write sw.Learner(optimizer, scheduler=scheduler)",
                )

    def _check_split(self, source: Source | None) -> None:
        workers = self._context.workers.count
        if workers > 1 and isinstance(source, Batches) and source.cure_for_workers() and not source.finds_micro_size:
            modules = named_modules(self._context.model).items()
            if name := next((name for name, each in modules if isinstance(each, _BATCH_NORMS) and each.training), None):
                self._warn(
                    "split",
                    f"the BatchNorm layer {name} takes its statistics from a worker's share of the batch, so the "
                    f"result depends on there being {workers} workers; give micro_size= (--micro-batch) to fix that",
                )

    def _check_modes(self) -> None:
        """A layer in eval mode was put there on purpose. A whole trainable part more likely arrived that way."""
        if not self._context.model.training:  # the step calls `train`
            return
        for name, module in named_modules(self._context.model).items():
            if not module.training and any(parameter.requires_grad for parameter in module.parameters()):
                loses = any(not each.training and _acts_in_training(each) for each in module.modules())
                if loses and next(module.children(), None) is not None:
                    self._warn(
                        "modes",
                        f"{name} has trainable parameters but is in eval mode, as from_pretrained leaves a model, so "
                        "its dropout and gradient checkpointing are off; call model.train() first, and then eval() on "
                        "any single layer that is to stay so",
                    )

    def _check_precision(self, learner: Learner) -> None:
        """Other people's optimizers may keep a float32 copy, or round stochastically."""
        narrow = (p.dtype for p in learner.parameters if p.requires_grad and p.is_floating_point() and p.itemsize == 2)
        if (dtype := next(narrow, None)) is not None and _is_torchs(learner):
            name = "bf16" if dtype is torch.bfloat16 else "fp16"
            self._warn(
                "precision",
                f"{type(learner.optimizer).__name__} updates {dtype} parameters, which round away changes below "
                f"{torch.finfo(dtype).eps / 2:.2%} of a weight; keep the trainable ones in float32, and pass "
                f"precision={name!r}",
            )

    def _check_schedulers(
        self, learner: Learner, clock: Clock, parts: list[object], callbacks: Iterable[object]
    ) -> None:
        optimizer = learner.optimizer
        if learner.scheduler is not None or not torch_private.is_scheduler_wrapper(vars(optimizer).get("step")):
            return
        # An optimizer does not know its schedulers. `isinstance` would wake up lazily imported modules.
        schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        schedulers = [each for each in schedulers if getattr(each, "optimizer", None) is optimizer]
        counted = [each for each in schedulers if hasattr(each, "last_epoch")]
        # Of a sequence of schedulers, only the one in turn moves.
        self._unstepped += [(counted[0], counted[0].last_epoch, clock)] if len(counted) == 1 else []
        owners = [*parts, *(each for each in callbacks if each.state_dict())]  # type: ignore[attr-defined]
        saved = {id(each) for owner in owners for each in (owner, *getattr(owner, "__dict__", {}).values())}
        if self._saves and schedulers and not any(id(each) in saved for each in schedulers):
            self._warn(
                "unsaved",
                f"the optimizer's {type(schedulers[0]).__name__} is in no checkpoint, so a resumed run would start it "
                "anew; write sw.Learner(optimizer, scheduler=scheduler), or step it yourself and pass it in state=",
            )

    def _warn(self, habit: str, message: str) -> None:
        if habit not in self._named and self._context.workers.is_leader:
            self._named.add(habit)
            warn(message)


def _acts_in_training(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    rates = (value for name, value in vars(module).items() if "drop" in name and type(value) is float)
    return any(rates) or vars(module).get("gradient_checkpointing") is True


def _is_torchs(learner: Learner) -> bool:
    return type(learner.optimizer).__module__.startswith(("torch.optim", "samplewise."))


def _refuse_vanishing_epsilon(learner: Learner) -> None:
    for group in learner.optimizer.param_groups if _is_torchs(learner) else ():
        is_half = any(p.dtype is torch.float16 and p.requires_grad for p in group["params"])
        if is_half and isinstance(eps := group.get("eps"), float) and eps < _SMALLEST_FLOAT16:
            raise UserError(
                f"{type(learner.optimizer).__name__} would divide by zero on float16 parameters, in which eps={eps} is "
                "0; keep the trainable ones in float32, and pass precision='fp16'"
            )


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(
            f"the model is a {type(model).__name__}; pass an nn.Module, such as an nn.ModuleDict of several"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UserError(f"the trainer distributes the work itself; pass the model without {type(model).__name__}")
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise UserError(f"{name} has no shape yet; call the lazy model once before building its optimizer")
