"""Testing the promises on a user's own model, objective and data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from samplewise.checking.processes import examine
from samplewise.checking.trial import Trial, TrialTrainer
from samplewise.checking.verdict import Verdict
from samplewise.data.iterables import as_source
from samplewise.data.source import check_size
from samplewise.engine.loop.hooks import Callback
from samplewise.engine.persistence.state import Stateful
from samplewise.engine.update.phase import Learners, Phase
from samplewise.errors import UserError
from samplewise.parallel.process import current_seed, setup

STEPS = 4


def check(
    model: nn.Module,
    objective: Callable[..., Any] | None,
    data: Any,
    learner: Learners = (),
    *,
    phases: Sequence[Phase] = (),
    state: Mapping[str, Stateful] | None = None,
    steps: int = STEPS,
    callbacks: Sequence[Callback] = (),
) -> Verdict:
    """Train a few steps whole, split, on two workers and resumed. Print how far they differ, and why.

    The arguments are those of `Trainer` and `fit`; without a learner, Adam trains. They are copied to other
    processes, and stay as they are here. The result is true if no promise is broken: `assert sw.check(...)`.
    Its `inconclusive` lists what could not be ruled out.
    """
    as_source(data)
    if check_size("steps", steps) < 2:
        raise UserError("steps=1 leaves no place to stop and resume; give 2 or more")
    options = {"phases": phases, "state": state, "callbacks": callbacks}
    subject = partial(_fit, current_seed(), model, objective, data, learner, options)
    verdict = examine(subject, steps)
    print(verdict)
    return verdict


def _fit(
    seed: int,
    model: nn.Module,
    objective: Callable[..., Any] | None,
    data: Any,
    learner: Learners,
    options: dict[str, Any],
    trial: Trial,
) -> None:
    setup(seed)
    if learner == () and not options["phases"]:
        learner = torch.optim.Adam(model.parameters())
    TrialTrainer(trial, model, objective, learner, **options).fit(data)
