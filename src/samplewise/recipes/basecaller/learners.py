"""The optimizers, and their schedule."""

from functools import partial
from typing import Any

import torch

import samplewise as sw
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes.basecaller.model import Network
from samplewise.recipes.basecaller.muon import Muon

_WEIGHT_DECAY = 0.05


def build_learners(model: Network, settings: Any) -> list[sw.Learner]:
    schedule = sw.Span.parse(settings.schedule)
    if settings.decay == "steps":
        drops = [sw.Span(schedule.amount * share, schedule.unit) for share in sorted(settings.drops)]
        rate = sw.step_decay(settings.lr, 0.1, at=drops)
    else:
        rate = sw.linear(settings.lr, over=schedule, warmup="2%")
    clip = settings.max_grad_norm and (sw.GlobalNorm if settings.clip_by == "global" else sw.TensorNorm)(
        settings.max_grad_norm
    )
    own = [sw.Learner(optimizer, lr=rate, clip=clip) for optimizer in _optimizers(model, settings)]
    return own or [build_learner(settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, clip=clip)]


def _optimizers(model: Network, settings: Any) -> list[torch.optim.Optimizer]:
    """Return the rules that differ from those of the same name in other recipes, and nothing for the rest."""
    if (name := settings.optimizer) == "muon":
        matrices = [each for each in model.parameters() if each.ndim > 1 and min(each.flatten(1).shape) > 16]
        others = [each for each in model.parameters() if not any(each is matrix for matrix in matrices)]
        adam = torch.optim.Adam(others, betas=(0.9, 0.99))
        dtype = torch.bfloat16 if settings.precision == "bf16" else None
        return [Muon(matrices, weight_decay=_WEIGHT_DECAY, dtype=dtype), adam] if matrices else [adam]
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "momentum": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        "rmsprop": partial(torch.optim.RMSprop, alpha=0.9),
    }
    return [kinds[name](model.parameters())] if name in kinds else []
